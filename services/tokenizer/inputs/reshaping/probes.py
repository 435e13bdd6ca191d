"""Learns what a chat template can take, by rendering short histories with it."""

import functools
import itertools

from octavo.protocol.messages.requests import Options
from octavo.services.tokenizer.inputs.messages import INSTRUCTION_ROLES, PARTS, knows_role
from octavo.services.tokenizer.inputs.reasoning_effort import template_variables
from octavo.services.tokenizer.inputs.reshaping.repairs import Messages, Repair
from octavo.services.tokenizer.inputs.reshaping.template import THINKING_PART, ChatTemplate, RenderOptions, markers
from octavo.services.tokenizer.tools.definitions import Json
from octavo.services.tokenizer.tools.syntax import ToolCallFormat
from octavo.services.tokenizer.vocabulary import Vocabulary

TOOLS_AS_TEXT = Repair.CALLS_AS_TEXT | Repair.RESULTS_AS_TEXT
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan", "thought", THINKING_PART)
_CALL_REPAIRS = [
    Repair.NAME_RESULTS,
    Repair.ARGUMENTS_AS_TEXT,
    Repair.NAME_RESULTS | Repair.ARGUMENTS_AS_TEXT,
    Repair.CALLS_AS_TEXT,
    Repair.NAME_RESULTS | Repair.CALLS_AS_TEXT,
    Repair.RESULTS_AS_TEXT,
    TOOLS_AS_TEXT,
]
# Histories that a template may fail on, and the repairs to try, mildest first. Later rows rely on earlier ones.
# A history is a list of roles, each with any traits that `_history` knows after a colon.
_PROBES: list[tuple[list[str], list[Repair]]] = [
    (["user assistant user"], [Repair.ADD_REASONING, Repair.ONE_MESSAGE | TOOLS_AS_TEXT]),
    (["user:empty"], [Repair.FILL_USER]),
    (["user assistant:empty user"], [Repair.FILL_ASSISTANT]),
    (["user user", "user assistant user user"], [Repair.MERGE_USERS]),
    (["user assistant assistant user"], [Repair.MERGE_ASSISTANTS]),
    (["system user", "system user assistant user"], [Repair.SYSTEM_INTO_USER]),
    (["system:empty user"], [Repair.FILL_SYSTEM]),
    (["developer user"], [Repair.DEVELOPER_AS_SYSTEM]),
    (["system system user", "system developer user", "developer system user"], [Repair.MERGE_SYSTEM]),
    (["assistant user", "system assistant user"], [Repair.OPEN_WITH_USER]),
    (["system", "system assistant"], [Repair.SOME_USER]),
    (["system user system", "user developer assistant user"], [Repair.SYSTEM_AFTER_USER]),
    (["system user assistant system user", "user assistant developer user"], [Repair.SYSTEM_AFTER_ASSISTANT]),
    (["user assistant:call tool assistant:call tool assistant user"], _CALL_REPAIRS),
    (["user assistant:call,no_content tool"], [Repair.ADD_CONTENT]),
    (["system user assistant:call tool"], [Repair.SYSTEM_INTO_USER]),
    (["user assistant:call,no_id tool:no_id"], [Repair.NAME_RESULTS]),
    (["user assistant:call tool:empty"], [Repair.FILL_RESULT]),
    (["user assistant:call tool user"], [Repair.ASSISTANT_AFTER_RESULTS]),
    (["system user assistant:call tool system assistant user"], [Repair.SYSTEM_AFTER_RESULT]),
    (["user assistant:call,reasoning tool system"], [Repair.SYSTEM_INTO_RESULT]),
    (["user assistant:call,call tool tool"], [Repair.SPLIT_CALLS, Repair.CALLS_AS_TEXT, TOOLS_AS_TEXT]),
    (["user assistant:call,invalid tool"], [Repair.WRAP_ARGUMENTS]),
    (
        ["user assistant:call,text tool assistant:call,text tool"],
        [Repair.SPLIT_PREAMBLE, Repair.SPLIT_PREAMBLE | Repair.USER_AFTER_PREAMBLE],
    ),
    (["user assistant:call,text,old_reasoning tool"], [Repair.PREAMBLE_INTO_REASONING]),
    (["user assistant:call user", "user assistant:call,call tool assistant user"], [Repair.ANSWER_CALLS]),
    (["user tool", "user assistant tool", "user assistant:call user tool"], [Repair.STRAY_RESULTS_AS_TEXT]),
]
_WITH_PARTS = {
    **{(role, True): [f"{role}:parts user"] for role in INSTRUCTION_ROLES},
    **{(role, False): [f"system {role}:parts user", f"user assistant {role}:parts"] for role in INSTRUCTION_ROLES},
    ("user", True): ["user:parts"],
    ("user", False): ["system user:parts assistant user:parts"],
    ("assistant", True): ["assistant:parts user"],
    ("assistant", False): ["user assistant:parts user"],
    ("tool", False): ["user assistant:call tool:parts"],
}


@functools.lru_cache(maxsize=16)
def probe(vocabulary: Vocabulary, source: str, form: ToolCallFormat, has_tools: bool, as_text: bool) -> ChatTemplate:
    """Studies a template, for requests with or without tools. `as_text` keeps calls and results from it."""
    template = ChatTemplate(vocabulary, source, form, has_tools)
    settings = RenderOptions(template_variables(Options(reasoning_effort="high"), vocabulary, source))

    def passes(repairs: Repair, *histories: str) -> bool:
        return all(template.shows(_history(one), repairs, settings) for one in histories)

    if as_text or not ("tool_calls" in source or knows_role(source, "tool")):
        template.always |= TOOLS_AS_TEXT
    if not knows_role(source, "developer"):
        template.always |= Repair.DEVELOPER_AS_SYSTEM
    basics = (Repair.NONE, Repair.CONTENT_AS_PARTS, Repair.EMPTY_TOOLS)
    template.always |= next((one for one in basics if passes(template.always | one, "user")), Repair.NONE)
    template.is_understood = passes(template.always, "user")

    def shows_reasoning(key: str) -> bool:
        template.reasoning_key = key
        histories = ("user assistant:call,reasoning tool", "user assistant:reasoning")
        # Some templates show reasoning only beside calls. One that crashes on a list cannot take a part.
        repairs, wanted = template.always | Repair.NAME_RESULTS, all if key == THINKING_PART else any
        return wanted(passes(repairs, one) for one in histories)

    template.reasoning_key = next(filter(shows_reasoning, _REASONING_KEYS), _REASONING_KEYS[0])
    needed = template.always
    for histories, choices in _PROBES:
        needed |= next((one for one in (Repair.NONE, *choices) if passes(needed | one, *histories)), Repair.NONE)
    template.needed = needed
    turn = "user assistant:call,text tool"
    template.forgets_preambles = passes(needed, turn) and not passes(needed, f"{turn} assistant user")
    template.takes_parts = frozenset(_WITH_PARTS)  # so that the probes' parts reach the template
    template.takes_parts = frozenset(key for key, histories in _WITH_PARTS.items() if passes(needed, *histories))
    return template


def _history(words: str) -> Messages:
    """Builds a marked history. Each result answers the next call that has none."""
    marker, call_ids, result_ids = markers(), *(map("id{:07}".format, itertools.count()) for _ in range(2))
    messages = []
    for word in words.split():
        role, *traits = word.replace(":", ",").split(",")
        message: Json = {"role": role, "content": marker()}
        if "empty" in traits or ("call" in traits and "text" not in traits):
            message["content"] = ""
        if "no_content" in traits:
            message[PARTS] = []
        if "parts" in traits:
            message[PARTS] = [message["content"], marker()]
            message["content"] = "\n".join(message[PARTS])
        if "reasoning" in traits or "old_reasoning" in traits:
            message["reasoning_content"] = marker() if "reasoning" in traits else "thought"
        for _ in range(traits.count("call")):
            function = {"name": "look", "arguments": marker() if "invalid" in traits else {"at": marker()}}
            call = {"type": "function", "function": function} | ({} if "no_id" in traits else {"id": next(call_ids)})
            message.setdefault("tool_calls", []).append(call)
        if role == "tool" and "no_id" not in traits:
            message["tool_call_id"] = next(result_ids)
        messages.append(message)
    return messages
