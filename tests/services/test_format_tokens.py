"""Formats in the tokenizer's work on a request: their special tokens, stop tokens, ids and flags."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from octavo.protocol.errors import StartupError
from octavo.protocol.matchers import Matchers
from octavo.protocol.messages.requests import Chat, Options
from octavo.protocol.messages.sequences import Tokens
from octavo.protocol.transport import codec
from octavo.services.cli.vllm import translate
from octavo.services.tokenizer.grammar.compiler import build
from octavo.services.tokenizer.inputs.chat import Conversation
from octavo.services.tokenizer.params.defaults import ModelDefaults
from octavo.services.tokenizer.tools import formats
from octavo.services.tokenizer.tools.formats import Parsers
from octavo.services.tokenizer.tools.writer import Call, write_calls
from octavo.services.tokenizer.vocabulary import Vocabulary
from support.models import VOCAB
from support.parsing import tool
from support.templates import real_templates
from support.texts import prepare

TOOLS = [tool("tide", {"port": {"type": "string", "description": "Where."}}, ["port"])]
HI = {"role": "user", "content": "Hi"}
PORT = {"port": "Leith"}
PLAIN = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}"
HARMONY_TOKENS = ("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>", "<|return|>")
ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|>"


def vocabulary_of(template, special=(), parsers=None):
    """A token for each byte, and the special ones."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: place for place, letter in enumerate(letters)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", bos_token="<bos>")
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = template
    return Vocabulary(tokenizer, parsers)


def answer(vocabulary, prepared, text, finish_reason="stop_token"):
    """The delta of a choice that generates the text."""
    prepared.choices[0].feed(Tokens(0, 0, vocabulary.encode(text, False), [], finish_reason))
    return prepared.choices[0].take_delta(0, 0)


def call_in(name):
    return write_calls([Call("tide", PORT, json.dumps(PORT))], formats.call_format("", name))


BAR = "\uff5c"
# A template, the markers that are special tokens, an answer's reasoning, its call, and the token that ends it.
FAMILIES = {
    "openai-gpt-oss-120b": (
        HARMONY_TOKENS,
        ANALYSIS,
        '<|start|>assistant<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port": "Leith"}',
        "<|call|>",
    ),
    "gemma4": (
        ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        "<|channel>thought\nHm\n<channel|>",
        call_in("gemma4"),
        "<|tool_response>",
    ),
    "GLM-4.7-Flash": (
        (
            "<think>",
            "</think>",
            "<tool_call>",
            "</tool_call>",
            "<arg_key>",
            "</arg_key>",
            "<arg_value>",
            "</arg_value>",
        ),
        "Hm</think>",
        call_in("glm47"),
        "<|observation|>",
    ),
    "deepseekv4_1_flash": (
        ("</think>", f"{BAR}DSML{BAR}"),
        "Hm</think>",
        call_in("deepseek_v4").replace("tool_calls", "calls").replace(f"DSML{BAR}", f"DSML{BAR} "),
        "<eos>",
    ),
    "deepseek-ai-DeepSeek-V3.1": (formats.DEEPSEEK_V31.markers, "", call_in("deepseek_v31"), "<eos>"),
    "moonshotai-Kimi-K2": (formats.KIMI.markers, "", call_in("kimi_k2"), "<|im_end|>"),
    "LFM2-8B-A1B": (("<|tool_call_start|>", "<|tool_call_end|>"), "", call_in("lfm2"), "<eos>"),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_markers_that_are_special_tokens_are_parsed_enforced_and_kept_from_users(name):
    special, thought, call, end = FAMILIES[name]
    vocabulary = vocabulary_of(real_templates()[name], [*special, end])
    options = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True} if name == "gemma4" else {}}
    for choice in ("auto", "required"):
        prepared = prepare(vocabulary, Chat([HI]), Options(tool_choice=choice, **options))
        delta = answer(vocabulary, prepared, thought + call + end)
        assert (delta.text, delta.reasoning, delta.finish_reason) == ("", "Hm" * bool(thought), "tool_calls")
        assert [(one.name, json.loads(one.arguments)) for one in delta.calls] == [("tide", PORT)]
        assert delta.reasoning_tokens == len(vocabulary.encode(thought, False))
    assert vocabulary.encode(end, False)[0] in prepared.submit.sampling.end_token_ids
    matchers = Matchers(vocabulary.all_token_bytes(VOCAB))
    matcher = matchers.compile(build(prepared.spec, matchers))
    assert matcher.consume_tokens(vocabulary.encode(thought + call, False)) and matcher.is_accepting()

    imitation = prepare(vocabulary, Chat([HI | {"content": thought + call + end}]), Options(**options))
    prompts = [codec.unpack(one.submit.prompt) for one in (prepared, imitation)]
    assert [*filter(vocabulary.special_ids.__contains__, prompts[0])] == [
        *filter(vocabulary.special_ids.__contains__, prompts[1])
    ]


def test_harmonys_end_of_a_message_ends_no_chat_and_a_chat_without_tools_is_parsed():
    vocabulary = vocabulary_of(real_templates()["gptoss"], HARMONY_TOKENS)
    end, call, last, eos = vocabulary.encode("<|end|><|call|><|return|><eos>", False)
    defaults = ModelDefaults([end], Options())
    prepared = prepare(vocabulary, Chat([HI]), Options(), defaults)
    assert set(prepared.submit.sampling.end_token_ids) == {call, last, eos}
    assert prepare(vocabulary, "Hi", Options(), defaults).submit.sampling.end_token_ids == [end]
    delta = answer(vocabulary, prepared, f"{ANALYSIS}<|start|>assistant<|channel|>final<|message|>Nine.<|return|>")
    assert (delta.text, delta.reasoning) == ("Nine.", "Hm")


def test_another_familys_marker_is_no_text_to_a_grammar():
    vocabulary = vocabulary_of(PLAIN, ["<|end|>"])  # Phi's end of a turn
    assert vocabulary.all_token_bytes(VOCAB)[vocabulary.encode("<|end|>", False)[0]] == b""


@pytest.mark.parametrize(
    ("name", "prefill", "text", "parts"),
    [
        ("gptoss", "Three", " threes", (" threes", "")),
        ("qwen3", "Three", " threes", (" threes", "")),
        ("qwen3_instruct_2507", "<think>Three", " threes</think>Nine", ("Nine", " threes")),
    ],
)
def test_an_answer_goes_on_from_where_the_last_message_stops(name, prefill, text, parts):
    vocabulary = vocabulary_of(
        real_templates()[name], HARMONY_TOKENS, Parsers(None, "qwen3" if "<" in prefill else None)
    )
    chat = Chat([HI, {"role": "assistant", "content": prefill}], continue_final_message=True)
    delta = answer(vocabulary, prepare(vocabulary, chat, Options()), f"{text}<eos>")
    assert (delta.text, delta.reasoning) == parts


def test_kimis_ids_carry_the_name_and_count_on_from_the_history():
    template = "{# <|tool_calls_section_begin|> #}{{ tools | tojson }}{{ messages | tojson }}"
    vocabulary, history = vocabulary_of(template), [HI]
    for given in ("toolu_1", "functions.tide:4", "toolu_1"):
        call = {"id": given, "function": {"name": "tide", "arguments": "{}"}}
        history += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": given, "content": "1"},
        ]
    text = Conversation(Chat(history), Options(tools=TOOLS), vocabulary).text
    assert [text.count(f'"functions.tide:{number}"') for number in (0, 4, 5)] == [2, 2, 2]
    delta = answer(
        vocabulary, prepare(vocabulary, Chat(history), Options(tools=TOOLS)), call_in("kimi_k2") * 2 + "<eos>"
    )
    assert [call.id for call in delta.calls] == ["functions.tide:6", "functions.tide:7"]


def test_a_parser_that_is_named_overrides_the_template():
    flags = ["--tool-call-parser", "qwen3_coder", "--reasoning-parser", "deepseek_r1"]
    assert translate(["m", *flags]) == ["m", "--tool-call-parser=qwen3_coder", "--reasoning-parser=deepseek_r1"]
    vocabulary = vocabulary_of(PLAIN, parsers=Parsers(*flags[1::2]))
    assert "<function=tool_name>" in Conversation(Chat([HI]), Options(tools=TOOLS), vocabulary).text
    prepared = prepare(vocabulary, Chat([HI]), Options(tools=TOOLS))
    delta = answer(vocabulary, prepared, f"<think>Hm</think>{call_in('qwen3_coder')}<eos>")
    assert (delta.reasoning, [call.name for call in delta.calls]) == ("Hm", ["tide"])
    assert Parsers("mistral").calls("[TOOL_CALLS] [ARGS]") is formats.MISTRAL_NAMED
    with pytest.raises(StartupError, match=r"--reasoning-parser other is not supported\. These are: deepseek_r1"):
        Parsers(None, "other").check()
