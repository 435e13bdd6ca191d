"""The tasks of `tool_prompt.py`. A model wrote them, with their expected calls and answers.

The prompt is tuned on `TUNING` and measured on `REPORTED`. The two share no tool and no question.
"""

from typing import NamedTuple


class Task(NamedTuple):
    question: str
    # A pattern that the final answer must match. If there are calls, only their results can tell it.
    answer: str
    # Each right call's name, its arguments and its result.
    calls: tuple[tuple[str, dict, str], ...] = ()


class Agent(NamedTuple):
    system: str | None
    tools: list[dict]
    tasks: list[Task]


def tool(name: str, description: str, /, **parameters: str | list[str]) -> dict:
    """A parameter is given by its type, or by the values of its enum. All are required."""
    properties = {
        key: {"type": kind} if isinstance(kind, str) else {"type": "string", "enum": kind}
        for key, kind in parameters.items()
    }
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def calling(question: str, name: str, arguments: dict, result: str, answer: str) -> Task:
    return Task(question, answer, ((name, arguments, result),))


# fmt: off
TUNING = [
    Agent(None, [
        tool("get_tide", "Gives the time of the next high tide at a port.", port="string"),
        tool("multiply", "Multiplies two numbers.", a="number", b="number"),
        tool("roll_die", "Rolls a die."),
    ], [
        calling("When is the next high tide in Leith?", "get_tide", {"port": "Leith"}, "16:42", "16:42|4:42"),
        calling("What is 317 times 29?", "multiply", {"a": 317, "b": 29}, "9193", "9,?193"),
        calling("Roll a die for me.", "roll_die", {}, '{"face": 5}', "5|five"),
        Task("Give me the high tides for Dover and for Hull.", "(?s)8:15.*11:50", (
            ("get_tide", {"port": "Dover"}, "08:15"), ("get_tide", {"port": "Hull"}, "11:50"))),
        Task("Who wrote Hamlet?", "Shakespeare"),
        Task("Good morning!", "morning|hello|help|assist"),
        Task("What is the opposite of cold?", "hot|warm"),
    ]),
    Agent("You are the assistant of a public library.", [
        tool("find_book", "Finds the shelf that a book is on.", title="string"),
        tool("renew_loan", "Renews a loan for some weeks.", loan_id="string", weeks="integer"),
    ], [
        calling("Where can I find Dune?", "find_book", {"title": "Dune"}, '{"shelf": "F12", "copies": 2}', "F12"),
        calling("Please renew loan L-88 for three weeks.", "renew_loan", {"loan_id": "L-88", "weeks": 3},
                "Renewed until 19 March.", "19"),
        calling("Do you have Emma? I can't see it.", "find_book", {"title": "Emma"}, "Error: on loan until July",
                "July"),
        Task("How many days are in a week?", "7|seven"),
        Task("Thanks, that's all for today.", "welcome|glad|day|bye"),
    ]),
    Agent("You run a smart home.", [
        tool("read_sensor", "Reads the sensors of a room.", room="string"),
        tool("set_light", "Switches the light of a room.", room="string", state=["on", "off"]),
        tool("share_price", "Gives the price of a share.", ticker="string"),
    ], [
        calling("How humid is the cellar?", "read_sensor", {"room": "cellar"}, '{"degrees": 11, "humidity": 83}', "83"),
        calling("Should I open a window in the attic?", "read_sensor", {"room": "attic"}, "Stuffy, 31 degrees",
                "31|stuffy"),
        calling("Switch off the kitchen light. Did it work?", "set_light", {"room": "kitchen", "state": "off"},
                "Failed: the hub is offline", "offline"),
        calling("What is ACME trading at?", "share_price", {"ticker": "ACME"}, "52.75", r"52\.75"),
        Task("What do bees make?", "honey"),
        Task("Spell the word cat backwards.", "t.?a.?c"),
    ]),
    Agent(None, [
        tool("get_weather", "Gives the current weather in a city.", city="string"),
        tool("convert_currency", "Converts money. Currencies are ISO codes.", amount="number", source="string",
             target="string"),
        tool("flight_status", "Gives the status of a flight.", flight_number="string"),
    ], [
        calling("What's the weather in Lisbon?", "get_weather", {"city": "Lisbon"}, "Sunny, 27 C", "27"),
        calling("Do I need an umbrella in Oslo right now?", "get_weather", {"city": "Oslo"},
                '{"sky": "heavy rain", "celsius": 6}', "heavy rain|raining"),
        calling("Convert 250 USD to EUR.", "convert_currency", {"amount": 250, "source": "USD", "target": "EUR"},
                "231.40", r"231\.4"),
        calling("How many yen do I get for 40 British pounds?", "convert_currency",
                {"amount": 40, "source": "GBP", "target": "JPY"}, '{"amount": 7612}', "7,?612"),
        calling("Is flight BA249 on time?", "flight_status", {"flight_number": "BA249"}, "Delayed by 35 minutes", "35"),
        calling("Which gate does LH401 leave from?", "flight_status", {"flight_number": "LH401"},
                '{"status": "boarding", "gate": "B22"}', "B22"),
        Task("Tell me the weather in Rome and in Cairo.", "(?s)18.*34", (
            ("get_weather", {"city": "Rome"}, "Cloudy, 18 C"), ("get_weather", {"city": "Cairo"}, "Clear, 34 C"))),
        Task("What is the capital of Japan?", "Tokyo"),
        Task("Hello, how are you?", "hello|well|fine|good|help|assist"),
        Task("How do you say 'thank you' in French?", "merci"),
    ]),
    Agent("You answer the customers of an online shop. Be brief.", [
        tool("track_order", "Tells where an order is.", order_id="string"),
        tool("check_stock", "Tells how many units of a product are in stock.", product="string",
             size=["small", "medium", "large"]),
        tool("opening_hours", "Gives the hours of the help desk."),
    ], [
        calling("Where is my order A1734?", "track_order", {"order_id": "A1734"}, "At the depot in Leeds", "Leeds"),
        calling("I ordered a lamp last week and it hasn't come. The order is Z902.", "track_order",
                {"order_id": "Z902"}, '{"status": "shipped", "arrives": "Friday"}', "Friday"),
        calling("Track order Q55, please.", "track_order", {"order_id": "Q55"}, "Error: this order was cancelled",
                "cancel"),
        calling("Do you have the raincoat in large?", "check_stock", {"product": "raincoat", "size": "large"},
                '{"units": 14}', "14"),
        calling("How many units of the small backpack are left?", "check_stock",
                {"product": "backpack", "size": "small"}, "63", "63"),
        calling("When is your help desk open?", "opening_hours", {}, "Weekdays, 7:30 to 19:00", "7:30"),
        Task("Thank you, you've been very helpful.", "welcome|glad|pleasure|happy"),
        Task("Which animal does wool come from?", "sheep"),
    ]),
    Agent("You are a helpful assistant on the user's computer.", [
        tool("read_file", "Gives the text of a file.", path="string"),
        tool("set_timer", "Starts a timer, and tells when it will ring.", minutes="integer"),
        tool("find_contact", "Gives a person's phone number and email address.", name="string"),
    ], [
        calling("What does notes.txt say?", "read_file", {"path": "notes.txt"}, "Buy oat milk and stamps.", "oat milk"),
        calling("Which port is set in /etc/app.conf?", "read_file", {"path": "/etc/app.conf"},
                "host = localhost\nport = 8431\ndebug = false", "8431"),
        calling("Set a timer for 12 minutes and tell me when it rings.", "set_timer", {"minutes": 12},
                "It will ring at 10:47.", "10:47"),
        calling("I need a timer for half an hour. When will it go off?", "set_timer", {"minutes": 30},
                '{"rings_at": "09:05"}', "9:05"),
        calling("What is Maria's phone number?", "find_contact", {"name": "Maria"},
                '{"phone": "555-0142", "email": "maria@example.com"}', "555-0142"),
        calling("Look up the email address of Tom Baker.", "find_contact", {"name": "Tom Baker"},
                '{"phone": "555-0199", "email": "tb@example.org"}', "tb@example.org"),
        Task("What does CPU stand for?", "central processing unit"),
        Task("Name the largest planet.", "Jupiter"),
    ]),
]

REPORTED = [
    Agent(None, [
        tool("next_train", "Gives the next train between two stations.", origin="string", destination="string"),
        tool("air_quality", "Gives today's air quality index of a city.", city="string"),
        tool("square_root", "Computes the square root of a number.", x="number"),
    ], [
        calling("When is the next train from York to Bath?", "next_train", {"origin": "York", "destination": "Bath"},
                "11:26, platform 4", "11:26"),
        calling("I'm in Bern and want to get to Basel by rail. Which platform?", "next_train",
                {"origin": "Bern", "destination": "Basel"}, '{"leaves": "08:04", "platform": 9}', "9"),
        calling("How is the air in Delhi today?", "air_quality", {"city": "Delhi"}, '{"index": 212}', "212"),
        calling("Check the air quality of Atlantis.", "air_quality", {"city": "Atlantis"}, "Error: unknown city",
                "unknown|not (be )?(a )?(found|known|recogni)"),
        calling("What is the square root of 7569?", "square_root", {"x": 7569}, "87", "87"),
        Task("Compare the air quality in Paris and in Seoul.", "(?s)41.*96|96.*41", (
            ("air_quality", {"city": "Paris"}, "41"), ("air_quality", {"city": "Seoul"}, "96"))),
        Task("Which language is spoken in Brazil?", "Portuguese"),
        Task("Hi there!", "hi|hello|help|assist"),
        Task("Who discovered penicillin?", "Fleming"),
    ]),
    Agent("You are a bank's assistant. Keep your answers short.", [
        tool("get_balance", "Gives the balance of one of the user's accounts.", account=["checking", "savings"]),
        tool("freeze_card", "Freezes a card, given its last four digits.", last_digits="string"),
        tool("nearest_branch", "Gives the address of the branch nearest to the user."),
    ], [
        calling("How much is in my savings account?", "get_balance", {"account": "savings"}, "4,310.55", r"4,?310\.55"),
        calling("Show my checking balance.", "get_balance", {"account": "checking"}, '{"euros": 978}', "978"),
        calling("I lost my card that ends in 6021. Block it and give me the reference.", "freeze_card",
                {"last_digits": "6021"}, "Frozen. Reference K7Q4.", "K7Q4"),
        calling("Where is the closest branch?", "nearest_branch", {}, '{"address": "18 Mill Lane"}', "18 Mill Lane"),
        Task("Goodbye, and thanks a lot.", "welcome|bye|pleasure|day"),
        Task("What does ATM stand for?", "automat(ed|ic) teller machine"),
    ]),
    Agent("You help a team of programmers.", [
        tool("get_issue", "Gives the title and the owner of an issue.", number="integer"),
        tool("run_tests", "Runs the tests of a branch.", branch="string"),
        tool("latest_version", "Gives the latest version of a package.", package="string"),
    ], [
        calling("Who owns issue 482?", "get_issue", {"number": 482}, '{"title": "Slow login", "owner": "priya"}',
                "priya"),
        calling("What is issue #17 about?", "get_issue", {"number": 17}, "Title: Broken CSV export\nOwner: none",
                "CSV"),
        calling("Run the tests on main. How many pass?", "run_tests", {"branch": "main"}, "341 passed, 0 failed",
                "341"),
        calling("Are any tests failing on the branch fix-cache?", "run_tests", {"branch": "fix-cache"},
                '{"failed": ["test_expiry"]}', "test_expiry"),
        calling("What's the newest release of numpy?", "latest_version", {"package": "numpy"}, "3.1.4", r"3\.1\.4"),
        calling("We use flask 2.0. Is there a later version?", "latest_version", {"package": "flask"},
                '{"version": "4.2.7"}', r"4\.2\.7"),
        Task("Which keyword defines a function in Python?", r"\bdef\b"),
        Task("How many bits are in a byte?", "8|eight"),
    ]),
]
# fmt: on
