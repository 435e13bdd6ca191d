"""`reasoning_effort` and `continue_final_message`, under real chat templates."""

import pytest

from octavo.protocol.client.keywords import make_options, make_prompt
from octavo.protocol.errors import RequestError
from octavo.protocol.messages.requests import Chat, Options
from octavo.services.tokenizer.inputs.chat import Conversation
from octavo.services.tokenizer.vocabulary import Vocabulary
from support.models import llama2_style_tokenizer
from support.templates import real_templates

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def tokenizer_with():
    templates, tokenizer = real_templates(), llama2_style_tokenizer()

    def choose(name):
        tokenizer.chat_template = templates[name]
        return tokenizer

    return choose


@pytest.mark.parametrize(
    ("name", "effort", "given", "meant"),
    [
        ("Qwen-Qwen3-0.6B", "none", {}, {"enable_thinking": False}),
        ("Qwen-Qwen3-0.6B", "none", {"enable_thinking": True}, {}),
        ("Qwen-Qwen2.5-7B-Instruct", "anything", {}, {}),
        ("deepseek-ai-DeepSeek-V3.1", "low", {}, {"thinking": True}),
        ("deepseek-ai-DeepSeek-V3.1", "low", {"enable_thinking": False}, {}),
        ("deepseek-ai-DeepSeek-V4", "max", {}, {"thinking": True, "reasoning_effort": "max"}),
        ("openai-gpt-oss-120b", "none", {}, {"reasoning_effort": "low"}),
        ("openai-gpt-oss-120b", "xhigh", {}, {"reasoning_effort": "high"}),
        ("openai-gpt-oss-120b", "high", {"reasoning_effort": "low"}, {}),
        ("tencent-Hy3", "none", {}, {"reasoning_effort": "no_think"}),
        ("tencent-Hy3", "medium", {}, {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", "minimal", {}, {"reasoning_effort": "high"}),
        ("Kimi-K3", "low", {}, {"thinking_effort": "low"}),
        ("MiniMax-M3", "none", {}, {"thinking_mode": "disabled"}),
        ("ByteDance-Seed-OSS", "none", {}, {"thinking_budget": 0}),
    ],
)
def test_an_effort_sets_the_templates_own_variables(tokenizer_with, name, effort, given, meant):
    tokenizer, options = tokenizer_with(name), make_options({"reasoning_effort": effort, "chat_template_kwargs": given})
    expected = tokenizer.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True, **given, **meant)
    assert Conversation(Chat(HELLO), options, Vocabulary(tokenizer)).text == expected


def test_no_effort_closes_the_reasoning_that_a_template_always_opens(tokenizer_with):
    vocabulary = Vocabulary(tokenizer_with("qwen3_thinking_2507"))
    chat = Conversation(Chat([{"role": "user", "content": "a</s>"}]), Options(reasoning_effort="none"), vocabulary)
    assert chat.text.endswith("assistant\n<think>\n\n</think>\n\n") and chat.form.reasoning is None
    assert chat.masked(lambda text: text.replace("</s>", "?")) == chat.text.replace("</s>", "?")


def test_an_unknown_effort_is_refused_by_a_model_that_reasons(tokenizer_with):
    with pytest.raises(RequestError, match="reasoning_effort: must be one of none"):
        Conversation(Chat(HELLO), Options(reasoning_effort="<|end|>"), Vocabulary(tokenizer_with("gptoss")))


def test_the_final_message_is_continued(tokenizer_with):
    keywords = {"continue_final_message": True}
    chat = make_prompt([*HELLO, {"role": "assistant", "content": "Well,"}], keywords)
    text = Conversation(chat, make_options(keywords), Vocabulary(tokenizer_with("smollm2"))).text
    assert text.endswith("hello<|im_end|>\n<|im_start|>assistant\nWell,")
    chat.messages.append({"role": "tool", "content": "noon"})
    with pytest.raises(RequestError, match="continue_final_message: cannot continue a tool call"):
        Conversation(chat, Options(), Vocabulary(tokenizer_with("smollm2")))
    with pytest.raises(RequestError, match="continue_final_message: needs the prompt to be chat"):
        make_prompt("hello", keywords)
