"""The grammars of whole answers, the process that compiles them, and tools in chat templates."""

import json
import random
import re

import jsonschema
import pytest

from octavo.protocol.errors import RequestError
from octavo.protocol.matchers import Matchers
from octavo.protocol.messages.requests import Chat, Options
from octavo.protocol.messages.sequences import Tokens
from octavo.services.tokenizer.grammar.compiler import build
from octavo.services.tokenizer.grammar.constraints import build_grammar_spec
from octavo.services.tokenizer.inputs.chat import Conversation
from octavo.services.tokenizer.params.defaults import ModelDefaults
from octavo.services.tokenizer.tools import formats
from octavo.services.tokenizer.tools.definitions import allowed_tools
from octavo.services.tokenizer.tools.formats import HERMES, LLAMA, MISTRAL_LIST, MISTRAL_NAMED
from octavo.services.tokenizer.tools.parser import OutputFormat, OutputParser
from octavo.services.tokenizer.tools.syntax import ReasoningFormat
from octavo.services.tokenizer.vocabulary import Vocabulary
from support.grammars import SCHEMAS, accepts, closed, grammar_of, wander
from support.models import llama2_style_tokenizer
from support.texts import prepare

FORMS = [HERMES, LLAMA, MISTRAL_LIST, MISTRAL_NAMED]
PARAMETERS = {"get": SCHEMAS[0], "get_more": SCHEMAS[5], "now": None}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": own}} for name, own in PARAMETERS.items()]
MAY_THINK, THINKING = ReasoningFormat("<think>", "</think>", False), ReasoningFormat("<think>", "</think>", True)


@pytest.mark.parametrize(
    ("options", "good", "bad"),
    [
        ({"regex": r"^\d{2}/a\/b\.$"}, ["12/a/b."], ["12/a/b", "١٢/a/b."]),
        ({"regex": "é|\n+|"}, ["é", "\n\n", ""], ["e"]),
        ({"regex": ""}, [""], ["a"]),
        ({"choice": ["a", "ab", 'q"/\\\n', "😀", ""]}, ["a", "ab", 'q"/\\\n', "😀", ""], ["b", "abb"]),
        ({"choice": [f"item {number}" for number in range(5000)]}, ["item 4999"], ["item 5000"]),
        ({"grammar": 'root ::= "(" root ")" | [0-9]+'}, ["((12))"], ["(1"]),
        ({"grammar": '%llguidance {"no_forcing": false}\nstart: "go " WAY\nWAY: "up" | "down"'}, ["go up"], ["go "]),
        ({"json_schema": {}}, ["1", '{"a": [null]}', '{\n  "a": 1\n}'], ["{", " 1", "[1,  2]", "[\n\n1]"]),
        ({"json_schema": {"x-guidance": {"whitespace_flexible": False}}}, ["[1,2]"], ["[1, 2]"]),
    ],
)
def test_each_kind_takes_its_texts_and_no_others(options, good, bad):
    grammar = grammar_of(**options)
    assert [text for text in good + bad if accepts(grammar, text)] == good
    assert accepts(grammar, wander(grammar, random.Random(0), favourites=b'"}]0'))


def test_a_model_that_favours_white_space_still_ends():
    grammar, pick = grammar_of(json_schema=SCHEMAS[2]), random.Random(0)
    pick.random = lambda: 0
    text = wander(grammar, pick, favourites=b" \n\t")
    jsonschema.validate(json.loads(text), SCHEMAS[2])
    assert 1 < max(map(len, re.findall(r"\s+", text))) <= 21


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("thought", [None, MAY_THINK, THINKING])
def test_whatever_a_forced_call_lets_through_parses_into_valid_calls(form, thought):
    named, pick, counts = {"type": "function", "function": {"name": "get_more"}}, random.Random(0), set()
    for choice, parallel in (("required", True), ("required", False), (named, True)):
        options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": parallel}
        answer = OutputFormat(thought, allowed_tools(Options(**options), form))
        grammar = grammar_of(answer, **options)
        for _ in range(8):
            lead = b"" if thought is None else b"<think>{ <tool_call></think>"
            parts = OutputParser(answer).feed(wander(grammar, pick, lead), ended=True)
            assert (parts.content, parts.reasoning) == ("", "{ <tool_call>" if thought else "")
            for call in parts.calls:
                jsonschema.validate(json.loads(call.arguments), PARAMETERS[call.name] or closed())
                assert choice == "required" or call.name == "get_more"
                assert re.fullmatch(r"[a-zA-Z0-9]{9}" if form.short_ids else r"call_\w{24}", call.id)
            counts.add((choice == "required" and parallel and form is not LLAMA, min(len(parts.calls), 2)))
    assert counts == {(False, 1)} | (set() if form is LLAMA else {(True, 1), (True, 2)})


@pytest.mark.parametrize(
    ("form", "call"),
    [
        (HERMES, '<tool_call>\n{"name": "NAME", "arguments": {}}\n</tool_call>'),
        (LLAMA, '<|python_tag|>{"name": "NAME", "parameters": {}}'),
        (MISTRAL_LIST, '[TOOL_CALLS][{"name": "NAME", "arguments": {}}]'),
        (MISTRAL_NAMED, "[TOOL_CALLS]NAME[ARGS]{}"),
    ],
)
def test_a_choice_between_text_and_calls_constrains_only_what_it_should(form, call):
    def takes(text, **more):
        options = {"tools": TOOLS} | more
        return accepts(grammar_of(OutputFormat(MAY_THINK, allowed_tools(Options(**options), form)), **options), text)

    good, wrong, thought = call.replace("NAME", "now"), call.replace("NAME", "get"), f"<think>{call}</think>\n\n"
    strict = [{**tool, "function": tool["function"] | {"strict": True}} for tool in TOOLS]
    for lead in ("", thought):
        assert all(takes(lead + text, tools=strict) for text in ("Any <text>", "", good, f"First,\n{good}"))
        assert not takes(lead + wrong, tools=strict)
        assert [takes(lead + text, regex="[0-9]+") for text in ("12", good, "x", wrong)] == [True, True, False, False]
    assert not takes("<think>unfinished", tools=strict)
    assert not takes(f"{good}\n{good}", parallel_tool_calls=False)
    for mode in ("auto", "required"):
        only_get = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[:1]}}
        assert [takes(text, tool_choice=only_get) for text in (good, "text")] == [False, mode == "auto"]
    if form is LLAMA:
        assert [takes(one.removeprefix(form.opener), tools=strict) for one in (good, wrong)] == [True, False]


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced():
    def compile_with(strict):
        odd = {"name": "odd", "strict": strict, "parameters": closed(a={"type": "array", "contains": {}})}
        options = {"tools": [*TOOLS, {"type": "function", "function": odd}], "tool_choice": "required"}
        return grammar_of(OutputFormat(None, allowed_tools(Options(**options), LLAMA)), **options)

    assert accepts(compile_with(False), '{"name": "odd", "parameters": {"a": [1]}}')
    with pytest.raises(RequestError, match=r"tools\[3\].function.parameters: .*contains"):
        compile_with(True)


def test_a_rules_own_temperature_is_refused_since_nothing_would_apply_it():
    assert accepts(grammar_of(grammar='start: a\na[suffix="temperature="]: /b/'), "btemperature=")
    with pytest.raises(RequestError, match="grammar: cannot be enforced: a rule cannot have a temperature"):
        grammar_of(grammar='start: a\na[suffix="]", temperature=0.1]: /b/')


def test_a_vocabulary_that_cannot_begin_the_text_is_refused():
    recipe = build_grammar_spec(Options(json_schema='{"type": "object"}'), OutputFormat(), True)
    with pytest.raises(RequestError, match="json_schema: cannot be enforced: the model has no token"):
        build(recipe, Matchers([b" ", b"a", b" a", b"}"]))


CALLED = [
    {"role": "user", "content": "Q"},
    {
        "role": "assistant",
        "reasoning": "R",
        "tool_calls": [{"id": "call_1", "function": {"name": "now", "arguments": ""}}],
    },
    {"role": "tool", "tool_call_id": "call_1", "content": "1"},
    {"role": "tool", "tool_call_id": "call_2", "content": "2"},
]
PLAIN = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}"


def render(*arguments):
    conversation = Conversation(*arguments)
    return conversation.text, conversation.form


def vocabulary_with(template, *special):
    tokenizer = llama2_style_tokenizer()
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = template
    return Vocabulary(tokenizer)


@pytest.mark.parametrize(
    ("template", "form"),
    [
        ("tools <tool_call>", HERMES),
        ('tools <|start_header_id|> "parameters"', LLAMA),
        ("tools [TOOL_CALLS]", MISTRAL_LIST),
        ("tools [TOOL_CALLS] [ARGS]", MISTRAL_NAMED),
        ("tools <tool_call> <function=", formats.QWEN_XML),
        ("<|start_header_id|>", None),
    ],
)
def test_the_format_is_chosen_from_the_template(template, form):
    assert formats.call_format(template) is form


def test_a_template_without_tools_is_shown_them_as_text():
    text, form = render(Chat(CALLED), Options(tools=TOOLS), vocabulary_with(PLAIN))
    lesson, history = text.split(";user=Q;")
    assert form.calls.format is formats.HERMES_LIST and json.dumps(TOOLS) in lesson
    assert history == (
        'assistant=<tool_call>[{"name": "now", "arguments": {}}]</tool_call>;'
        'user=The tool now returned:\n"""\n1\n"""\nThe tool now returned:\n"""\n2\n"""\n'
        "Use this to answer me in plain words, unless you need another tool.;"
    )
    text, form = render(Chat(CALLED), Options(tools=TOOLS, tool_choice="none"), vocabulary_with(PLAIN))
    assert (text, form.calls) == (f"user=Q;{history}", None)


def test_a_template_gets_tools_variables_reasoning_and_ids_that_it_takes():
    own = "{# [TOOL_CALLS] #}{{ tools | length }} {{ mood }} {{ messages[1].reasoning_content }} "
    own += "{{ messages[1].tool_calls[0].id }} {{ messages[2].tool_call_id }}"
    vocabulary = vocabulary_with({"default": PLAIN, "tool_use": own})
    text, _ = render(Chat(CALLED), Options(tools=TOOLS, chat_template_kwargs={"mood": "{{ 1 }}"}), vocabulary)
    assert re.fullmatch(r"3 \{\{ 1 \}\} R ([a-z0-9]{9}) \1", text)
    for name in ("chat_template", "tokenize", "messages", "tools", "self"):
        with pytest.raises(RequestError, match=f"chat_template_kwargs: cannot set {name}"):
            render(Chat(CALLED), Options(chat_template_kwargs={name: "x"}), vocabulary)


@pytest.mark.parametrize(("ending", "thought"), [("", MAY_THINK), ("<think>\n", THINKING), ("<think></think>\n", None)])
def test_the_end_of_the_prompt_says_whether_reasoning_comes(ending, thought):
    assert (
        render(Chat(CALLED[:1]), Options(), vocabulary_with(f"{{# </think> #}}{PLAIN}{ending}"))[1].reasoning == thought
    )


def test_markers_that_are_special_tokens_are_enforced_and_parsed():
    special = ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]")
    vocabulary = vocabulary_with(f"{{# tools {' '.join(special)} #}}{PLAIN}", *special)
    letters = [[3 + byte for byte in text] for text in (b"hm", b"now", b"{}")]
    calls, arguments, opener, closer = (vocabulary.marker_ids[marker] for marker in special)
    token_ids = [opener, *letters[0], closer, calls, *letters[1], arguments, *letters[2]]
    for choice in ("auto", "required"):
        prepared = prepare(vocabulary, Chat(CALLED[:1]), Options(tools=TOOLS, tool_choice=choice))
        prepared.choices[0].feed(Tokens(0, 0, [*token_ids, 2], [], "stop_token"))
        delta = prepared.choices[0].take_delta(0, 0)
        assert (delta.text, delta.reasoning, delta.finish_reason) == ("", "hm", "tool_calls")
        assert [(call.name, call.arguments) for call in delta.calls] == [("now", "{}")]
    matchers = Matchers(vocabulary.all_token_bytes(331))
    matcher = matchers.compile(build(prepared.spec, matchers))
    assert matcher.consume_tokens(token_ids) and matcher.is_accepting()


def test_a_constraint_declines_the_checkpoints_beams_and_bans_and_keeps_its_length():
    own = Options(num_beams=4, min_new_tokens=55, max_new_tokens=141, no_repeat_ngram_size=3)
    submit = prepare(vocabulary_with(PLAIN), "hello", Options(regex="a"), ModelDefaults([2], own), True).submit
    assert (submit.beams, submit.num_seqs, submit.max_new_tokens) == (None, 1, 141)
    assert (submit.sampling.min_new_tokens, submit.sampling.no_repeat_ngram_size) == (0, 0)


def test_the_space_that_sentencepiece_drops_may_begin_only_a_text_of_its_own():
    vocabulary = vocabulary_with(PLAIN)
    matchers, word = Matchers(vocabulary.all_token_bytes(331)), vocabulary.encode("hello", False)
    for prompt, allowed in ((Chat(CALLED[:1]), True), ("world", False)):
        recipe = prepare(vocabulary, prompt, Options(choice=["hello"])).spec
        assert matchers.compile(build(recipe, matchers)).consume_tokens(word) == allowed
