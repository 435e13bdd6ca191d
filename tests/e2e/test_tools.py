"""Tool calls and reasoning through real clients. Small models call no tool unasked, so one here follows a script."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from support.grammars import closed, schema_format
from support.models import SMOL
from support.scripted import save_scripted_model
from support.servers import Server

# A prompt's last token decides the answer.
TEMPLATE = """{# <tool_call> </think> #}{{ tools | tojson }}{% for m in messages %}{{ m | tojson }}{% endfor %}
{%- if messages[-1].role == 'tool' %}{{ '<warm>' if '21' in messages[-2].content else '<lost>' }}
{%- elif enable_thinking is false %}<quick>{% else %}<ask>{% endif %}"""
CALLS = [
    *("<tool", '_call>\n{"name": "wea', 'ther", "arguments": {"city": "', "</tool_call>", 'Oslo"}}\n</tool_'),
    *('call>\n<tool_call>\n{"name": "clock", "arguments": {', "}}\n</tool_call>", "<end>"),
]
SCRIPTS = [
    ["<ask>", "<think>", "\nI need ", "two tools.\n</th", "ink>\n\n", *CALLS],
    ["<quick>", CALLS[0]],
    ["<warm>", "It is ", "warm.", "<end>"],
]
ASK = [{"role": "user", "content": "Weather and time?"}]
MADE = [("weather", '{"city": "</tool_call>Oslo"}'), ("clock", "{}")]
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": closed(city={"type": "string"})}},
    {"type": "function", "function": {"name": "clock"}},
]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with Server(save_scripted_model(tmp_path_factory.mktemp("scripted"), TEMPLATE, SCRIPTS)) as server:
        yield server.ready()
        server.assert_healthy()


def chat(server, **more):
    return server.openai.chat.completions.create(**{"model": server.model, "messages": ASK, "tools": TOOLS} | more)


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_parallel_calls_after_reasoning_are_the_same_whole_and_streamed(scripted, choice):
    whole = chat(scripted, tool_choice=choice, n=2).choices
    with scripted.openai.chat.completions.stream(
        model=scripted.model, messages=ASK, tools=TOOLS, tool_choice=choice, n=2
    ) as stream:
        fragments = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
        streamed = stream.get_final_completion().choices
    assert "</tool_call>" in fragments
    for one in (*whole, *streamed):
        assert (calls_of(one.message), one.message.content, one.finish_reason) == (MADE, None, "tool_calls")
        assert one.message.reasoning == one.message.reasoning_content == "I need two tools."
    assert len({call.id for one in (*whole, *streamed) for call in one.message.tool_calls}) == 8


def test_each_way_to_limit_the_calls_is_honoured(scripted):
    [one] = chat(scripted, parallel_tool_calls=False, temperature=0).choices
    assert (calls_of(one.message), one.finish_reason) == (MADE[:1], "tool_calls")
    [named] = chat(scripted, tool_choice={"type": "function", "function": {"name": "clock"}}, temperature=0).choices
    assert [(name, json.loads(arguments)) for name, arguments in calls_of(named.message)] == [("clock", {})]
    [none] = chat(scripted, tool_choice="none").choices
    assert (none.message.tool_calls, none.finish_reason) == (None, "stop")
    [cut] = chat(scripted, max_tokens=7).choices
    assert (calls_of(cut.message), cut.finish_reason) == ([("weather", '{"city": "')], "length")
    [beam] = chat(scripted, extra_body={"num_beams": 2}, max_tokens=20).choices
    assert calls_of(beam.message) == MADE


def test_a_schema_begins_when_the_reasoning_ends_and_the_template_gets_its_variables(scripted):
    schema = schema_format(closed(sure={"type": "boolean"}))
    message = chat(scripted, tools=[], response_format=schema).choices[0].message
    assert (message.reasoning, list(json.loads(message.content))) == ("I need two tools.", ["sure"])
    with scripted.sdk() as client:
        [result] = client.generate(ASK, tools=TOOLS, chat_template_kwargs={"enable_thinking": False})
        assert [(call.name, call.arguments) for call in result.tool_calls] == MADE
        assert (result.text, result.reasoning, result.finish_reason) == ("", "", "tool_calls")
        assert "".join(piece.reasoning for piece in client.stream(ASK, tools=TOOLS)) == "I need two tools."


@tool
def weather(city: Literal["Oslo", "Paris", "</tool_call>Oslo"]) -> str:
    """The temperature in a city."""
    return "21 degrees"


@tool
def clock() -> str:
    """The time."""
    return "noon"


@pytest.mark.parametrize("streaming", [False, True])
def test_langchain_completes_a_round_trip(scripted, streaming):
    model = ChatOpenAI(base_url=f"{scripted.url}/v1", api_key="unused", model=scripted.model, streaming=streaming)
    model, history = model.bind_tools([weather, clock]), [HumanMessage("Weather and time?")]
    history.append(model.invoke(history))
    history += [{"weather": weather, "clock": clock}[call["name"]].invoke(call) for call in history[-1].tool_calls]
    assert [message.content for message in history[2:]] == ["21 degrees", "noon"]
    assert model.invoke(history).content == "It is warm."


def test_a_model_whose_template_has_no_tools_makes_a_forced_call_and_reads_its_result(smol_server):
    class Weather(pydantic.BaseModel):
        city: Literal["Oslo", "Paris"]

    messages = [{"role": "user", "content": "How warm is Paris?"}]
    asked = {"model": SMOL, "tools": [openai.pydantic_function_tool(Weather)], "temperature": 0, "max_tokens": 60}
    completions = smol_server.openai.chat.completions
    message = (
        completions.parse(messages=messages, tool_choice="required", parallel_tool_calls=False, **asked)
        .choices[0]
        .message
    )
    [call] = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "Paris has 37 degrees"}]
    assert "37" in completions.create(messages=messages, tool_choice="none", **asked).choices[0].message.content


@pytest.mark.parametrize(
    ("given", "field", "cause"),
    [
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type", "custom"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools[0].function.name", "letters"),
        ({"tools": TOOLS * 2}, "tools[2].function.name", "earlier"),
        ({"tools": TOOLS * 600}, "tools", "the limit is 1024"),
        ({"tool_choice": "always"}, "tool_choice", "always"),
        ({"tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice", "not among the tools"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice", "at least one tool"),
        ({"tool_choice": "required", "response_format": {"type": "json_object"}}, "response_format", "no effect"),
        ({"tool_choice": "required", "num_beams": 2}, "num_beams", "cannot be combined"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs", "cannot set"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_tools_are_a_400_that_names_the_field(scripted, given, field, cause):
    status, reply = scripted.call("/v1/chat/completions", {"messages": ASK, "tools": TOOLS} | given)
    assert (status, reply["error"]["param"]) == (400, field)
    assert cause in reply["error"]["message"]
