"""Real chat templates write an assistant's turn. The format that is detected must read it back, and allow it."""

import functools
import json

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from octavo.services.tokenizer.tools.formats import LFM2, Parsers
from octavo.services.tokenizer.tools.syntax import ChannelFormat
from support.grammars import accepts
from support.parsing import call_grammar, parse, tool
from support.templates import real_templates

TEXT = {"type": "string", "description": "Text."}
ARGUMENTS = {
    "code": '    if a < b:\n\t\tprint("it\'s <b>é\\n</b>")\n\n',
    "digits": "007",
    "word": "true",
    "looks_like_json": '{"a": 1}',
    "empty": "",
    "count": -12,
    "ratio": 1.5e-07,
    "flag": False,
    "nothing": None,
    "maybe": "null and void",
    "nested": {"list": [1, "2", None, True, {"a b": " x\n"}], "empty": {}},
    "items": ["a, b", "]"],
}
PROPERTIES = {
    # The schema's order is not that of the call.
    **{name: {"type": kind, "description": "A value."} for name, kind in (("items", "array"), ("nested", "object"))},
    **{name: {"type": ["string", "null"], "description": "Text or none."} for name in ("maybe", "nothing")},
    **{name: {"type": kind} for name, kind in (("flag", "boolean"), ("ratio", "number"), ("count", "integer"))},
    **dict.fromkeys(("empty", "looks_like_json", "word", "digits", "code"), TEXT),
}
TOOLS = [tool("edit", PROPERTIES, ["code"]), tool("edit_more")]
ANY_TOOL = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}}
QUESTION = [{"role": "user", "content": "Question"}]
ENDS = ("<eos>", "<|im_end|>", "[e~[", "<seed:eos>", "<\uff5cend▁of", "<|end_of_text|>", "<|role_end|>", "<sep>")
ENDS += ("</assistant>", "<SPECIAL_12>", "<end_of_sentence>", "<|message_sep|>")
# These show tools or calls, in a format that Octavo does not have.
UNKNOWN = (
    *("Apertus", "Cohere", "GigaChat3-", "IFM", "Kimi-K3", "MiniMax-M3", "meetkai-functionary-medium-v3.2"),
    *("openbmb", "tencent", "thinkingmachines", "inkling", "upstage"),
)


def render(template, messages, **more):
    variables = {"bos_token": "", "eos_token": "<eos>", "enable_thinking": True, "thinking": True} | more
    try:
        return render_jinja_template([messages], tools=TOOLS, chat_template=template, **variables)[0][0]
    except Exception:  # a template may refuse anything
        return ""


def written_turn(template, calls):
    """The prompt, and the conversation with a turn of the calls, in the first shape that the template shows."""
    for content, as_text in (("Looking.", False), ("", False), (None, False), ("", True), (None, True)):
        functions = [{"name": name, "arguments": json.dumps(own) if as_text else own} for name, own in calls]
        made = [{"id": f"abcdefgh{at}", "type": "function", "function": one} for at, one in enumerate(functions)]
        thought = dict.fromkeys(("reasoning_content", "thinking"), "Hmm.")
        turn = {"role": "assistant", "content": content, "tool_calls": made, **thought}
        if "007" in (whole := render(template, [*QUESTION, turn])):
            return render(template, QUESTION, add_generation_prompt=True), whole
    return None


@pytest.fixture(scope="module")
def turns():
    """For each template that writes calls: its text, the calls, the prompt, and the whole conversation."""
    found = {}
    for name, template in real_templates().items():
        if "tool_calls" in template and not name.endswith("_training"):
            form, arguments = Parsers().calls(template), ARGUMENTS
            if form is LFM2 and 'replace("\\\\"' not in template:  # these escape nothing, so some texts are ambiguous
                arguments = arguments | {"code": "    f(a < b, é) ", "looks_like_json": "{1}"}
            calls = [("edit", arguments), ("edit_more", {})][: 2 if form and form.parallel else 1]
            if turn := written_turn(template, calls):
                found[name] = template, calls, *turn
    return found


def answer_in(template, prompt, whole):
    """The text that the model would have generated, and the format of its reasoning."""
    parsers, (asked, answered) = Parsers(), (text.rpartition("Question")[2] for text in (prompt, whole))
    form, thought = parsers.calls(template), parsers.reasoning(template, prompt)
    if answered.startswith(asked) and not (getattr(thought, "begun", False) and thought.closer not in answered):
        answer = answered[len(asked) :]
    else:  # the history differs from the prompt in its reasoning
        answer, thought = answered[answered.index(form.opener) :], None
    ends = (
        *ENDS,
        *parsers.tokens([template]).turn_ends,
        *(() if isinstance(thought, ChannelFormat) else ["\n<|end|>"]),
    )
    return answer[: min((answer.index(end) for end in ends if end in answer), default=None)], thought


def test_only_the_listed_templates_have_calls_in_an_unknown_format(turns):
    unknown = [name for name, (template, *_) in turns.items() if Parsers().calls(template) is None]
    assert unknown == [name for name in turns if name.startswith(UNKNOWN)]
    assert len(turns) - len(unknown) >= 110


def test_each_templates_calls_are_read_back_and_allowed(turns):
    faults, grammar = [], functools.cache(lambda *forms: call_grammar(*forms, TOOLS, tool_choice=ANY_TOOL))
    for name, (template, calls, prompt, whole) in turns.items():
        if (form := Parsers().calls(template)) is None:
            continue
        answer, thought = answer_in(template, prompt, whole)
        content, reasoning, found = result = parse([answer], form, thought, tools=TOOLS)
        expected = ["Looking." * ("Looking." in answer), "Hmm." * ("Hmm." in answer), calls]
        assert [content.strip(), reasoning, [(own, json.loads(text)) for own, text in found]] == expected, name
        assert parse([*answer], form, thought, tools=TOOLS) == result, name
        # A grammar allows no text after the calls, where some templates put it.
        if not accepts(grammar(form, thought), answer.removesuffix("Looking.")):
            faults.append(name)
    assert not faults, str(faults)
