"""Each format's parser and grammar: against each other, on text that strays from the format, and on cut answers."""

import functools
import json
import random
from dataclasses import replace

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.protocol.errors import RequestError
from octavo.services.tokenizer.tools import formats
from octavo.services.tokenizer.tools.formats import GEMMA, GLM, HARMONY, HERMES, HERMES_LIST, LFM2, LLAMA, QWEN_XML
from octavo.services.tokenizer.tools.formats import HARMONY_CHANNELS as CHANNELS
from octavo.services.tokenizer.tools.parser import OutputParser
from octavo.services.tokenizer.tools.writer import Call, write_calls
from support.grammars import SCHEMAS, accepts, byte_matchers, closed, wander
from support.parsing import call_grammar, in_every_split, output_format, parse, tool

DSML = formats.call_format("", "deepseek_v32")
NAMED = {name: formats.call_format("", name) for name in formats.TOOL_CALL_PARSERS}
FORMS = {name: form for form, name in {form: name for name, form in NAMED.items() if form.opener}.items()}
# One format for each way to write arguments.
SYNTAXES = {"json": HERMES, "qwen": QWEN_XML, "glm": GLM, "dsml": DSML, "gemma": GEMMA, "python": LFM2}
THINK, THINKING = formats.THINK, replace(formats.THINK, begun=True)
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
TOOLS = [tool("f", {"text": TEXT, "n": NUMBER, "more": {"type": "object"}}), tool("g")]


def each(forms):
    return pytest.mark.parametrize("form", forms.values(), ids=forms)


def written(form, *calls):
    return write_calls([Call(name, own, json.dumps(own, ensure_ascii=False)) for name, own in calls], form)


def loaded(calls):
    return [(name, json.loads(text)) for name, text in calls]


@each(FORMS)
def test_a_length_limit_anywhere_leaks_no_markup_and_completes_no_arguments(form):
    calls = [("f", {"text": ' a<\n"é\\', "n": 12, "more": {"k": [True, "x"]}}), ("g", {})]
    text = form.opener + written(form, *calls[: 1 + form.parallel]).removeprefix(form.opener)
    whole = in_every_split(f"Hi{text}", form, tools=TOOLS)[2]
    assert loaded(whole) == calls[: 1 + form.parallel]
    for end in range(2, len(text)):
        content, _, found = parse([f"Hi{text[:end]}"], form, cut=True, tools=TOOLS)
        assert content == "Hi", text[:end]
        assert all(name == own[0] and own[1].startswith(part) for (name, part), own in zip(found, whole, strict=False))


SCRAPS = st.sampled_from([*"{}[]()<>\"',:=\\ \n\té😀", "null", "12", "</", "<tool_call>", "</function>", "\\u00", "x"])
TEXTS = st.lists(SCRAPS, max_size=6).map("".join)
SCALARS = TEXTS | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
KEYS = st.sampled_from(["a", "b c", "é", "1"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=5)


@functools.cache
def forced(form):
    return call_grammar(form, None, TOOLS, tool_choice="required")


@settings(max_examples=25)
@given(TEXTS, st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_arguments_come_back_whole_and_are_allowed(text, more):
    calls = [("f", {"more": more, "text": text})]
    for form in SYNTAXES.values():
        answer = written(form, *calls)
        content, _, found = parse([*answer], form, tools=TOOLS)
        assert (content, loaded(found)) == ("", calls)
        assert accepts(forced(form), answer), answer


@each(SYNTAXES | {"harmony": HARMONY, "kimi": formats.KIMI, "deepseek": formats.DEEPSEEK_V3})
def test_damaged_calls_parse_the_same_however_they_are_cut_up(form):
    pick, thought = random.Random(0), CHANNELS if form is HARMONY else THINK
    call = written(form, ("f", {"text": "a\n", "n": 1, "more": {"k": ["v"]}}), ("g", {}))
    whole = f"{ANALYSIS}{CALL}<|end|>{FINAL}" if form is HARMONY else f"<think>So {call}</think> Hi {call}"
    for _ in range(150):
        text = whole
        for _ in range(pick.randint(1, 3)):
            start, other = pick.randrange(len(text) + 1), pick.randrange(len(whole))
            text = (
                text[:start] + whole[other : other + pick.choice((0, 1, 15))] + text[start + pick.choice((0, 1, 9)) :]
            )
        text, options = text[: pick.choice((None, pick.randrange(len(whole))))], {"cut": pick.random() < 0.5}
        assert parse([*text, ""], form, thought, tools=TOOLS, **options) == parse(
            [text], form, thought, tools=TOOLS, **options
        ), text


STRINGS = [
    {"type": "string", "format": name} for name in ("date-time", "duration", "email", "hostname", "ipv6", "uuid")
]
MIXED = [
    {"type": ["string", "integer"], "minimum": 10, "maximum": 20, "maxLength": 2, "pattern": "^[0-9a]+$"},
    {"anyOf": [{"enum": ["none", "{a}", "1"]}, {"type": "null"}, closed(a={"type": "boolean"})]},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 2},
]
_YES = {"type": "boolean"}
WHOLE = [
    SCHEMAS[5],
    SCHEMAS[7],
    {"properties": {"a": _YES}, "additionalProperties": {"enum": ["x", 1]}},
    {"allOf": [{"properties": {"a": _YES}, "required": ["a"]}, closed(a={"const": True}, b=_YES)]},
]


@each(SYNTAXES)
def test_whatever_the_grammar_lets_through_parses_into_valid_arguments(form):
    schemas = [one for one in (*SCHEMAS, *STRINGS, *MIXED) if "$defs" not in one]
    tools = [tool(f"t{at}", {"a": one, "b": {"type": "boolean"}}, ["a"]) for at, one in enumerate(schemas)]
    tools += [{"type": "function", "function": {"name": "whole", "parameters": one}} for one in WHOLE]
    pick = random.Random(0)
    for one in tools:
        own = one["function"]
        own["strict"] = True
        grammar = call_grammar(form, None, [one], tool_choice="required", parallel_tool_calls=False)
        for _ in range(3):
            text = wander(grammar, pick, favourites=b"\"'}])<|>/\n@")
            content, _, [(name, arguments)] = parse([text], form, tools=[one], tool_choice="required")
            assert (content, name) == ("", own["name"]), text
            jsonschema.validate(json.loads(arguments), own["parameters"], format_checker=jsonschema.FormatChecker())


@each(SYNTAXES)
def test_a_grammar_takes_arguments_in_any_order_and_each_once(form):
    inner = {"type": "object", "properties": {"x": NUMBER, "y": NUMBER}, "additionalProperties": False}
    tools = [tool("f", {"first": NUMBER, "second": TEXT, "third": inner}, ["second"])]
    grammar = call_grammar(form, None, tools, tool_choice="required")
    good = written(form, ("f", {"third": {"y": 1, "x": 2}, "second": "b", "first": 1}))
    assert accepts(grammar, good)
    for bad in ({"first": 1}, {"second": "b", "fourth": 1}, {"second": "b", "first": "one"}):
        assert not accepts(grammar, written(form, ("f", bad)))
    assert not accepts(grammar, written(form, ("f", {"second": "b", "first": 1, "twin": 2})).replace("twin", "first"))


@pytest.mark.parametrize("required", [0, 3, 64, 70])
@each({"json": HERMES, "glm": GLM})
def test_a_tool_with_more_arguments_than_the_grammar_can_count_loses_none(form, required):
    names = [f"k{number}" for number in range(80)]
    grammar = call_grammar(
        form, None, [tool("f", dict.fromkeys(names, NUMBER), names[:required])], tool_choice="required"
    )
    order = [*names[: required - 1 : -1], *names[:required]] if required else names[::-1]
    assert accepts(grammar, written(form, ("f", dict.fromkeys(order, 1))))
    assert accepts(grammar, written(form, ("f", dict.fromkeys(names[1:], 1)))) == (not required)


@each(SYNTAXES)
def test_a_string_with_a_generous_limit_can_end(form):
    schema = {"anyOf": [{"type": "string", "minLength": 1, "maxLength": 100_000}, {"type": "object"}]}
    grammar = call_grammar(form, None, [tool("f", {"a": schema})], tool_choice="required")
    text = written(form, ("f", {"a": "<b>"}))
    matcher = byte_matchers().compile(grammar)
    assert all(matcher.compute_logit_bias()[byte] and matcher.consume_token(byte) for byte in text.encode())
    assert matcher.is_accepting()


def test_what_tags_cannot_enforce_is_refused_only_for_a_strict_tool():
    odd = tool("f", {"a": NUMBER, "b": NUMBER}, minProperties=1)
    assert accepts(call_grammar(GLM, None, [odd], tool_choice="required"), written(GLM, ("f", {"b": 1})))
    odd["function"]["strict"] = True
    with pytest.raises(RequestError, match=r"tools\[0\].function.parameters: cannot be enforced: minProperties"):
        call_grammar(GLM, None, [odd])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (TEXT, "  12\n", "  12\n"),
        (TEXT, "a </parameter> b", "a </parameter> b"),
        (NUMBER, " 12345678901234567890123 ", 12345678901234567890123),
        (NUMBER, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [TEXT, {"type": "array"}]}, "[1] is a list", "[1] is a list"),
        ({"anyOf": [TEXT, {"type": "array"}]}, "[1]", [1]),
        ({"$ref": "#/$defs/code"}, "1", "1"),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "array"}, "['\\x41\\U0001F600\\d', (1,), None]", ["A😀\\d", [1], None]),
        ({"type": [["bad"]], "anyOf": 3}, '{"a": 1}', {"a": 1}),
    ],
)
def test_a_value_in_tags_takes_its_type_from_the_schema(schema, text, value):
    tools = [tool("f", {"a": schema}, **{"$defs": {"code": TEXT}})]
    answer = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert loaded(in_every_split(answer, QWEN_XML, tools=tools)[2]) == [("f", {"a": value})]


ONE = ("f", '{"n": 1}')


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (QWEN_XML, "So:\n<function=f>\n<parameter=n>1</parameter>\n</function>\n</tool_call>", "So:", [ONE]),
        (QWEN_XML, "Write <function=other> or <tool_call>.", "Write <function=other> or <tool_call>.", []),
        (QWEN_XML, '<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>', "", [ONE]),
        (QWEN_XML, "<tool_call><function=f><parameter=n>1</parameter>", "", [ONE]),
        (QWEN_XML, "<tool_call><function=f><parameter=text>half a fi", "", [("f", '{"text": "half a fi')]),
        (GLM, "Use <tool_call> tags here", "Use <tool_call> tags here", []),
        (GEMMA, "<|tool_call>call:f{n:1<tool_call|>Done", "Done", [("f", '{"n": 1')]),
        (LFM2, "<|tool_call_start|>[f('positional'), g()]<|tool_call_end|>", "", [("f", "{")]),
        (LFM2, "<|tool_call_start|>[f(text='it's\n')]<|tool_call_end|>", "", [("f", '{"text": "it\'s\\n"}')]),
        (HERMES_LIST, '<tool_call>[\n{"name": "f", "arguments": {"n": 1}}\n]</tool_call>', "", [ONE]),
        (HERMES_LIST, "<tool_call>[]</tool_call>\nNo need.", "No need.", []),
    ],
)
def test_text_that_strays_from_its_format_is_read_as_it_was_meant(form, text, content, calls):
    assert in_every_split(text, form, tools=TOOLS) == (content, "", calls)


def test_an_empty_list_of_calls_is_allowed_unless_a_call_is_required():
    text = "<tool_call>[]</tool_call>"
    assert accepts(call_grammar(HERMES_LIST, parallel_tool_calls=False), text)
    assert not accepts(call_grammar(HERMES_LIST, tool_choice="required"), text)


def test_a_grammar_checks_a_call_that_leaves_out_its_opener():
    grammar = call_grammar(QWEN_XML, None, TOOLS, parallel_tool_calls=False)
    good, bad = (written(QWEN_XML, ("f", {"n": n})).removeprefix(QWEN_XML.opener) for n in (1, "one"))
    assert [accepts(grammar, f"So:{text}") for text in (good, bad)] == [True, False]


@each(SYNTAXES)
@pytest.mark.parametrize("key", ["text", "more"])
def test_a_long_argument_streams_and_is_never_read_twice(form, key):
    code = "    x = a < b\n" * 700 + " " * 5000
    text = written(form, ("f", {key: code if key == "text" else {"k": code}}))
    parser, sent, held = OutputParser(output_format(form, tools=TOOLS)), "", 0
    for at in range(0, len(text), 4):
        sent += "".join(call.arguments for call in parser.feed(text[at : at + 4]).calls)
        held = max(held, len(parser._reader._text))
        assert len(sent) > at - 200
    assert held < 50 and json.loads(sent) == {key: code if key == "text" else {"k": code}}


@each({"json": HERMES, "qwen": QWEN_XML, "glm": GLM, "gemma": GEMMA})
def test_calls_that_end_an_open_thought_count_and_earlier_ones_are_drafts(form):
    draft, last = written(form, ("g", {})), written(form, ("f", {"n": 1}), ("g", {}))
    thought = f"I could use {form.opener} tags, as in\n{draft}\nBut no."
    assert in_every_split(f"<think>{thought}\n{last}\n", form, THINK, tools=TOOLS) == ("", thought, [ONE, ("g", "{}")])
    assert in_every_split(thought, form, THINKING, tools=TOOLS) == ("", thought, [])
    for end in range(len(last) + 1):
        assert parse([f"{thought}\n{last[:end]}"], form, THINKING, cut=True, tools=TOOLS) == ("", thought, [])


ANALYSIS = "<|channel|>analysis<|message|>Three threes.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>Nine."
CALL = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1}'
PREAMBLE = "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (FINAL, "Nine.", []),
        (CALL, "", [ONE]),
        (' to=functions.f<|channel|>commentary json<|message|>{"n": 1}', "", [ONE]),
        ('<|channel|>analysis to=functions.f<|message|>{"n": 1}', "", [ONE]),
        (PREAMBLE + CALL, "Looking.", [ONE]),
    ],
)
def test_harmonys_channels_are_parsed_and_allowed(text, content, calls):
    grammar = call_grammar(HARMONY, CHANNELS, TOOLS, parallel_tool_calls=False)
    for lead, reasoning in (("", ""), (ANALYSIS, "Three threes.")):
        assert in_every_split(lead + text, HARMONY, CHANNELS, tools=TOOLS) == (content, reasoning, calls)
        assert accepts(grammar, lead + text)
        assert accepts(grammar, lead + text.replace("1}", '"1"}')) == (not calls)
    for end in range(len(ANALYSIS + text)):
        found = parse([(ANALYSIS + text)[:end]], HARMONY, CHANNELS, cut=True, tools=TOOLS)
        assert content.startswith(found[0]) and "Three threes.".startswith(found[1])


def test_a_message_to_a_function_with_no_name_is_a_call_that_a_client_can_refuse():
    nameless = CALL.replace("functions.f", "functions.")
    assert in_every_split(nameless, HARMONY, CHANNELS, tools=TOOLS) == ("", "", [("functions.", '{"n": 1}')])


def test_harmony_without_tools_keeps_its_channels_apart():
    to_python = "<|channel|>analysis to=python code<|message|>3 * 3<|end|><|start|>assistant"
    assert in_every_split(ANALYSIS + to_python + FINAL, None, CHANNELS) == ("Nine.", "Three threes.\n3 * 3", [])
    assert in_every_split("No header at all", None, CHANNELS) == ("No header at all", "", [])


@pytest.mark.parametrize(
    ("name", "lead"),
    [
        ("qwen3", "\n<think>Three threes.</think>\n\n"),
        ("mistral", "[THINK]Three threes.[/THINK]"),
        ("gemma4", "<|channel>thought\nThree threes.\n<channel|>"),
        ("openai_gptoss", ANALYSIS + "<|channel|>final <|constrain|>json<|message|>"),
    ],
)
def test_a_schema_holds_after_each_kind_of_reasoning(name, lead):
    thought = formats.Parsers(reasoning_parser=name).reasoning("")
    grammar, answer = call_grammar(None, thought, [], json_schema=closed(a=TEXT)), '{"a": "<|end|></think>"}'
    assert [accepts(grammar, lead + text) for text in (answer, "Nine.", "")] == [True, False, False]
    assert in_every_split(lead + answer, None, thought, plain_content=True) == (answer, "Three threes.", [])


def test_llama_cannot_pad_a_forced_call():
    call = '{"name": "g", "parameters": {}}'
    assert [accepts(forced(LLAMA), space + call) for space in ("", " ", "  ")] == [True, True, False]


@pytest.mark.parametrize("schema", [None, closed(name=TEXT), {"type": "object"}])
def test_a_grammar_tells_llamas_json_answer_from_its_call(schema):
    options = {"tools": TOOLS, "parallel_tool_calls": False}
    grammar = call_grammar(LLAMA, json_schema=schema, **options)
    call = '{"name": "f", "parameters": {"n": 1}}'
    for text in ('{"name": "Ada"}', '{"name": "f"}'):
        assert accepts(grammar, text)
        assert in_every_split(text, LLAMA, plain_content=bool(schema), **options) == (text, "", [])
    for text in (call, '{"type": "function", ' + call[1:], '{"name":"f","parameters":{"n": 1}}'):
        assert accepts(grammar, text) and not accepts(grammar, text.replace("1", '"1"'))
        assert in_every_split(text, LLAMA, plain_content=bool(schema), **options) == ("", "", [ONE])
