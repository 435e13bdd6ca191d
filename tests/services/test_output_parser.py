"""Reasoning and tool calls, taken out of text that arrives in pieces."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.services.tokenizer.tools.formats import HERMES, LLAMA, MISTRAL_LIST, MISTRAL_NAMED
from octavo.services.tokenizer.tools.syntax import ReasoningFormat
from support.parsing import in_every_split, parse

MAY_THINK, THINKING = ReasoningFormat("<think>", "</think>", False), ReasoningFormat("<think>", "</think>", True)
NASTY = '{"a": "</tool_call> <tool_call> [TOOL_CALLS] \\" } \\\\", "b": [{}]}'


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


F, G = ("f", '{"x": 1}'), ("g", "{}")


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (HERMES, hermes('{"name": "f", "arguments": {"x": 1}}') + "\n" + hermes('{"name": "g"}') + "\n", "", [F, G]),
        (HERMES, "Let me see.\n\n" + hermes(f'{{"name": "f", "arguments": {NASTY}}}'), "Let me see.", [("f", NASTY)]),
        (HERMES, hermes('{"arguments": {"x": 1}, "name": "f"}') + "\nDone.", "Done.", [F]),
        (HERMES, "A" + hermes('{"name": "g", "arguments": null}') + " B ", "A B", [G]),
        (HERMES, hermes('{"name": "f", "arguments": "{\\"x\\": 1}"}'), "", [F]),
        (HERMES, '<tool_call>{"name":"f","arguments":{"x": 1}}', "", [F]),
        (HERMES, hermes('{"name": "f", "arguments": {"x": 1}}}') + hermes('{"name": "g"'), "", [F, G]),
        (HERMES, hermes('{"name": "f", "arguments": {"x": [1') + hermes('{"name": "g"}'), "", [("f", '{"x": [1\n'), G]),
        (HERMES, " Use <tool_call> tags, or <tool \n", " Use <tool_call> tags, or <tool \n", []),
        (HERMES, hermes('{"no": "name"}'), hermes('{"no": "name"}'), []),
        (HERMES, '{"name": "f", "arguments": {}}', '{"name": "f", "arguments": {}}', []),
        (LLAMA, '{"name": "f", "parameters": {"x": 1}}; {"name": "g", "parameters": {}}', "", [F, G]),
        (LLAMA, f'<|python_tag|>{{"type": "function", "name": "f", "parameters": {NASTY}}}', "", [("f", NASTY)]),
        (LLAMA, 'Sure.\n<|python_tag|>{"name": "g"}', "Sure.", [G]),
        (LLAMA, '{"name": "Ada", "parameters": {}}', '{"name": "Ada", "parameters": {}}', []),
        (LLAMA, ' {"name": "f", "age": 3} ', ' {"name": "f", "age": 3} ', []),
        (LLAMA, "<|python_tag|>print(1)", "print(1)", []),
        (MISTRAL_LIST, '[TOOL_CALLS] [{"name": "f", "arguments": {"x": 1}, "id": "a"}, {"name": "g"}]', "", [F, G]),
        (MISTRAL_LIST, f'Hm.[TOOL_CALLS][{{"name": "f", "arguments": {NASTY}}}]', "Hm.", [("f", NASTY)]),
        (MISTRAL_NAMED, '[TOOL_CALLS]f[CALL_ID]abc123XYZ[ARGS]{"x": 1}[TOOL_CALLS]g[ARGS]', "", [F, G]),
        (MISTRAL_NAMED, f"[1][TOOL_CALLS]f{NASTY}", "[1]", [("f", NASTY)]),
        (MISTRAL_NAMED, '[TOOL_CALLS][{"name": "g"}]', "", [G]),
    ],
)
def test_every_split_gives_the_same_calls_and_no_markup(form, text, content, calls):
    assert in_every_split(text, form) == (content, "", calls)


@pytest.mark.parametrize(
    ("thought", "text", "reasoning", "content"),
    [
        (MAY_THINK, "<think>\na < b\n</think>\n\nYes. </think> ", "a < b", "Yes. </think> "),
        (MAY_THINK, "\n<think>\n\n</think>\n\nYes", "", "Yes"),
        (MAY_THINK, " No <think>x</think>", "", " No <think>x</think>"),
        (MAY_THINK, "<thin", "", "<thin"),
        (THINKING, "so\n</think>Yes", "so", "Yes"),
        (THINKING, "<think>so </th", "so </th", ""),
        (THINKING, hermes('{"name": "g"}') + "</think>", hermes('{"name": "g"}'), ""),
    ],
)
@pytest.mark.parametrize("form", [None, HERMES])
def test_reasoning_is_kept_apart(thought, text, reasoning, content, form):
    assert in_every_split(text, form, thought) == (content, reasoning, [])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, hermes('{"name": "f", "arguments": {"x": 1}}') + "\n" + hermes('{"name": "g", "arguments": {}}')),
        (MISTRAL_LIST, '[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {}}]'),
        (MISTRAL_NAMED, '[TOOL_CALLS]f[ARGS]{"x": 1}[TOOL_CALLS]g[CALL_ID]abc123XYZ[ARGS]{}'),
        (LLAMA, '<|python_tag|>{"name": "f", "parameters": {"x": 1}}; {"name": "g", "parameters": {}}'),
    ],
)
def test_a_length_limit_anywhere_in_the_calls_leaks_no_markup(form, text):
    for end in range(len(form.opener), len(text) + 1):
        content, _, calls = parse(["Hi" + text[:end]], form, cut=True)
        assert content == "Hi", text[:end]
        assert all(name == own[0] and own[1].startswith(part) for (name, part), own in zip(calls, [F, G], strict=False))
    assert calls == [F, G]


def test_an_answer_under_a_schema_keeps_what_looks_like_a_call():
    for form, text in ((MISTRAL_NAMED, '{"a": "[TOOL_CALLS]f{}"}'), (LLAMA, '{"name": "f", "id": {}}')):
        assert in_every_split(text, form, plain_content=True) == (text, "", [])


FORMS = st.sampled_from([HERMES, LLAMA, MISTRAL_LIST, MISTRAL_NAMED])
MARKUP = ["<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<t"]
SCRAPS = st.sampled_from([*MARKUP, *'{}[]",:;\\ \nfé', '{"name": "f"', ', "arguments": ', '{"x": 1}', '"\\ud83d"'])


@settings(max_examples=250)
@given(st.lists(SCRAPS, max_size=14), FORMS, st.sampled_from([None, MAY_THINK, THINKING]), st.booleans())
def test_any_text_parses_the_same_whole_as_by_scraps_or_characters(scraps, form, thought, cut):
    text = "".join(scraps)
    whole = parse([text], form, thought, cut)
    assert parse([*scraps, ""], form, thought, cut) == parse([*text, ""], form, thought, cut) == whole
    if not (thought or whole[2] or cut) and form is HERMES:
        assert whole[0] == text


@settings(max_examples=40)
@given(st.dictionaries(SCRAPS, st.lists(SCRAPS).map("".join) | st.lists(SCRAPS), max_size=3))
def test_any_arguments_come_back_whole(arguments):
    text = hermes(json.dumps({"name": "f", "arguments": arguments}, ensure_ascii=False))
    content, _, [(name, rebuilt)] = parse([*text], HERMES)
    assert (content, name, json.loads(rebuilt)) == ("", "f", arguments)
