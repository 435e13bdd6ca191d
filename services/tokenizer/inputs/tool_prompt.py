"""Describes tools, calls and results in plain text, for a model whose template cannot.

Small models are sensitive to every word here, so run `benchmarks/tool_prompt.py` after any change.
"""

import json
import re

from octavo.services.tokenizer.inputs.messages import ARGUMENTS_TEXT, PARTS, join_texts, split_opening
from octavo.services.tokenizer.tools import writer
from octavo.services.tokenizer.tools.definitions import Json
from octavo.services.tokenizer.tools.formats import HERMES_LIST
from octavo.services.tokenizer.tools.syntax import ToolCallFormat

# The format for a model that has none that the parser knows.
FALLBACK_FORMAT = HERMES_LIST
AFTER_RESULTS = "Use this to answer me in plain words, unless you need another tool."

_TOOL_PROMPT = """You can call these tools:
<tools>{tools}</tools>

To call tools, reply with the calls alone, in exactly this format:
{example}

Always call a tool if one can be used for the request, even if you could guess the answer. \
Only if no tool is relevant, answer by yourself."""
_EXAMPLE = {"function": {"name": "tool_name", "arguments": {"parameter": "value"}}}
# A small model that is shown tools calls one for every message, until it has seen itself reply in words. An example
# with a made-up tool would teach that too, but the model then makes up tools of its own.
_QUESTION = "When do you call a tool?"
_ANSWER = (
    "Whenever a request fits {names}. They give me real-time information and exact results, so I never guess or "
    "refuse. Small talk and well-known facts I answer myself."
)


def with_tool_prompt(messages: list[Json], tools: list[Json], form: ToolCallFormat) -> list[Json]:
    """Adds the tools, and how to call them, to the opening system messages."""
    prompt = _TOOL_PROMPT.format(tools=json.dumps(tools, ensure_ascii=False), example=write_calls([_EXAMPLE], form))
    opening, rest = split_opening(messages)
    last = opening.pop() if opening else {"role": "system", "content": ""}
    opening.append(last | {"content": join_texts(last["content"], prompt), PARTS: None})
    if form is FALLBACK_FORMAT:
        answer = _ANSWER.format(names=", ".join(tool["function"]["name"] for tool in tools))
        opening += [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": answer}]
    return opening + rest


def write_calls(calls: list[Json], form: ToolCallFormat) -> str:
    made = [
        writer.Call(one["function"]["name"], one["function"]["arguments"], arguments_text(one), one.get("id", ""))
        for one in calls
    ]
    return writer.write_calls(made, form)


def write_result(result: Json) -> str:
    """Quotes a result. The quotes are longer than any in it, so that it cannot end them and speak as the user.

    They are not tags, since small models copy those into their answers.
    """
    content, source = result["content"], f"The tool {result['name']}" if result.get("name") else "A tool"
    quotes = max(re.findall('"{3,}', content), key=len, default='""') + '"'
    return f"{source} returned:\n{quotes}\n{content}\n{quotes}"


def arguments_text(call: Json) -> str:
    text: str = call.get(ARGUMENTS_TEXT) or json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return text
