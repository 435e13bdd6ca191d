"""The official client, unmodified, against SmolLM2."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.models import SMOL, reference_logprobs, reference_tokenizer, reference_tokens

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = "Once upon a time, in a village at the foot of a mountain, there lived an old clockmaker who"


def story(server, **arguments):
    extra = {"return_token_ids": True} | arguments.pop("extra", {})
    arguments = {"prompt": STORY, "max_tokens": 12, "temperature": 0} | arguments
    return server.openai.completions.create(model=SMOL, extra_body=extra, **arguments)


def answer(server, **arguments):
    arguments = {"messages": QUESTION, "temperature": 0} | arguments
    return server.openai.chat.completions.create(model=SMOL, **arguments)


def test_models(smol_server):
    assert [model.id for model in smol_server.openai.models.list()] == [SMOL]
    assert smol_server.openai.models.retrieve(SMOL).max_model_len == 8192


def test_a_chat_equals_transformers_and_its_stream_equals_it(smol_server):
    tokenizer = reference_tokenizer(SMOL)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    expected = reference_tokens(SMOL, prompt, 50, eos_token_id=2)
    reply = answer(smol_server, extra_body={"return_token_ids": True})
    [choice] = reply.choices
    assert (choice.token_ids, choice.finish_reason, choice.message.role) == (expected, "stop", "assistant")
    assert choice.message.content == tokenizer.decode(expected[:-1])
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(expected))

    options = {"temperature": 0, "stream_options": {"include_usage": True}}
    with smol_server.openai.chat.completions.stream(model=SMOL, messages=QUESTION, **options) as stream:
        streamed = stream.get_final_completion()
    assert (streamed.choices[0].message.content, streamed.choices[0].finish_reason) == (choice.message.content, "stop")
    assert streamed.usage.total_tokens == reply.usage.total_tokens
    assert streamed.usage.prompt_tokens_details.cached_tokens == (len(prompt) - 1) // 16 * 16


def test_the_developer_role_and_max_completion_tokens(smol_server):
    replies = [
        answer(smol_server, messages=[{"role": role, "content": "Be brief."}, *QUESTION], max_completion_tokens=3)
        for role in ("developer", "system")
    ]
    assert replies[0].choices == replies[1].choices
    assert replies[0].usage.total_tokens == replies[1].usage.total_tokens
    assert (replies[0].usage.completion_tokens, replies[0].choices[0].finish_reason) == (3, "length")


@pytest.mark.parametrize("stream", [False, True])
def test_several_prompts_with_several_choices_keep_their_order(smol_server, stream):
    prompts = [reference_tokenizer(SMOL).encode(text) for text in (STORY, "1, 2, 3,")]
    reply, tokens = story(smol_server, prompt=prompts, n=2, max_tokens=5, stream=stream), [[], [], [], []]
    for choice in (choice for chunk in (reply if stream else [reply]) for choice in chunk.choices):
        tokens[choice.index] += choice.token_ids
    assert tokens == [reference_tokens(SMOL, prompt, 5) for prompt in prompts for _ in range(2)]


def test_the_default_length_is_16_and_null_means_the_default(smol_server):
    nulls = dict.fromkeys(["max_tokens", "top_p", "n", "stop", "seed", "logit_bias", "stream", "presence_penalty"])
    assert smol_server.complete(STORY, **nulls, user="me", best_of=1, echo=False)["usage"]["completion_tokens"] == 16


@pytest.mark.parametrize(
    "narrow", [{"temperature": 1e-6}, {"top_p": 1e-9}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}], ids=str
)
def test_the_narrowest_settings_are_greedy(smol_server, narrow):
    assert smol_server.tokens(STORY, 8, **{"temperature": 5.0} | narrow) == smol_server.tokens(STORY, 8)


def test_seeds_repeat_and_everything_else_differs(smol_server):
    def draw(**extra):
        return [tuple(choice.token_ids) for choice in story(smol_server, temperature=1.5, extra=extra).choices]

    three = draw(seed=42, n=3)
    assert draw(seed=42) == draw(seed=42, top_k=9_999_999) == draw(seed=42, top_k=-1) == three[:1]
    assert len({*three, *draw(seed=-43), *draw(), *draw()}) == 6


def test_each_penalty_makes_the_text_more_varied(smol_server):
    wishes = [{}, {"repetition_penalty": 3}, {"presence_penalty": 2}, {"frequency_penalty": 2}]
    with ThreadPoolExecutor(4) as pool:
        plain, *penalised = pool.map(lambda wish: smol_server.tokens("I like cats. I like", 40, **wish), wishes)
    assert [len(set(tokens)) > len(set(plain)) for tokens in penalised] == [True] * 3


def test_logit_bias_stop_ids_min_tokens_and_eos(smol_server):
    def run(**body):
        choice = smol_server.complete(STORY, max_tokens=6, **body)["choices"][0]
        return choice["token_ids"], choice["text"], choice["finish_reason"]

    assert run(logit_bias={"2": 100}) == ([2], "", "stop")
    assert run(logit_bias={"2": 100}, ignore_eos=True) == ([2] * 6, "", "length")
    assert run(logit_bias={"2": 100}, ignore_eos=True, skip_special_tokens=False)[1] == "<|im_end|>" * 6
    plain = run()[0]
    assert run(logit_bias={"2": 100}, min_tokens=3)[0] == [*plain[:3], 2]
    assert run(stop_token_ids=[plain[2]]) == (plain[:3], reference_tokenizer(SMOL).decode(plain[:2]), "stop")


def test_a_stop_string_across_tokens_is_never_streamed(smol_server):
    text = story(smol_server).choices[0].text
    cut = text.index(" ", 8) - 1
    stop = text[cut : cut + 4]
    whole, chunks = story(smol_server, stop=[stop, "never"]), list(story(smol_server, stop=stop, stream=True))
    assert whole.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(stop)]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (whole.usage.completion_tokens - 1) + [
        "stop"
    ]


def test_a_salt_keeps_a_cached_prefix_private(smol_server):
    def cached(salt):
        return story(smol_server, max_tokens=1, extra={"cache_salt": salt}).usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 16, 0]


def test_logprobs_are_the_models_own_and_finite_under_any_filter(smol_server):
    prompt = reference_tokenizer(SMOL).encode(STORY)
    choice = smol_server.complete(STORY, max_tokens=6, temperature=0.5, top_k=1, logprobs=5)["choices"][0]
    expected = reference_logprobs(SMOL, prompt + choice["token_ids"][:-1])[len(prompt) - 1 :].topk(5).values
    scores = choice["logprobs"]
    torch.testing.assert_close(
        torch.tensor([list(top.values()) for top in scores["top_logprobs"]]), expected, atol=1e-3, rtol=0
    )
    assert scores["token_logprobs"] == [max(top.values()) for top in scores["top_logprobs"]]
    assert [
        choice["text"][at : at + len(token)] for at, token in zip(scores["text_offset"], scores["tokens"], strict=True)
    ] == scores["tokens"]

    chat = answer(smol_server, max_tokens=4, logprobs=True, top_logprobs=2).choices[0]
    assert b"".join(bytes(entry.bytes) for entry in chat.logprobs.content).decode() == chat.message.content
    assert [len(entry.top_logprobs) for entry in chat.logprobs.content] == [2] * 4


@pytest.mark.parametrize("max_tokens", [7, 8, 9])
def test_chunks_join_to_the_whole_text_even_when_the_limit_cuts_a_character(smol_server, max_tokens):
    arguments = {"prompt": "한국어😀" * 6, "max_tokens": max_tokens}
    whole = story(smol_server, **arguments).choices[0]
    text = "".join(chunk.choices[0].text for chunk in story(smol_server, stream=True, **arguments))
    assert text == whole.text == reference_tokenizer(SMOL).decode(whole.token_ids)
    assert "�" not in text[:-1]
