"""Echo, `client.score` and vLLM's token routes, against `transformers`."""

import openai
import pytest
import torch

import octavo
from support.models import SMOL, random_ids, reference_logprobs, reference_tokenizer

TEXT = "Zoë wrote 你好 twice.<|im_end|> The capital of France is"


def test_a_long_prompt_gets_the_same_scores_and_alternatives_each_time_streamed_or_not(tiny_server, tiny):
    prompt = random_ids(1100)
    asked = {"model": tiny, "prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": 0}
    first, again = (tiny_server.openai.completions.create(**asked) for _ in range(2))
    [choice], expected = first.choices, reference_logprobs(tiny, prompt)[:-1]
    assert first.choices == again.choices
    assert (first.usage.prompt_tokens, first.usage.completion_tokens, choice.finish_reason) == (1100, 0, "length")
    scores, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
    assert scores[0] is tops[0] is None
    torch.testing.assert_close(torch.tensor(scores[1:]), expected[range(1099), prompt[1:]], atol=2e-3, rtol=0)
    best = torch.tensor([sorted(top.values())[:-3:-1] for top in tops[1:]])
    torch.testing.assert_close(best, expected.topk(2).values, atol=2e-3, rtol=0)
    chunks = [chunk.choices[0] for chunk in tiny_server.openai.completions.create(**asked, stream=True)]
    assert len(chunks) > 3 and "".join(chunk.text for chunk in chunks) == choice.text
    for field in ("token_logprobs", "text_offset"):
        streamed = [one for chunk in chunks if chunk.logprobs for one in getattr(chunk.logprobs, field)]
        assert streamed == getattr(choice.logprobs, field)


def test_echo_puts_each_prompt_before_each_of_its_answers(smol_server):
    prompts = [TEXT, "One"]
    plain = smol_server.complete(prompts, max_tokens=2, n=2)
    for logprobs in (None, 1):
        echoed = smol_server.complete(prompts, max_tokens=2, n=2, echo=True, logprobs=logprobs)
        assert echoed["usage"]["completion_tokens"] == plain["usage"]["completion_tokens"] == 8
        for one, alone in zip(echoed["choices"], plain["choices"], strict=True):
            assert (one["text"], one["token_ids"]) == (prompts[one["index"] // 2] + alone["text"], alone["token_ids"])
    text, listed = echoed["choices"][1]["text"], echoed["choices"][1]["logprobs"]
    assert len(listed["tokens"]) == len(reference_tokenizer(SMOL).encode(TEXT)) + 2
    for token, offset in zip(listed["tokens"], listed["text_offset"], strict=True):
        assert token.startswith("bytes:") or text.startswith(token, offset)


def test_score_gives_each_continuation_its_likelihood_and_shares_the_prompt(smol_server):
    tokenizer, endings = reference_tokenizer(SMOL), [" Paris.", " a banana split", "land"]
    prompt = "Geography quiz. The capital of Italy is Rome. The capital of Spain is Madrid. The capital of France is"
    with smol_server.sdk() as client:
        scores = client.score(prompt, endings)
        for ending, score in zip(endings, scores, strict=True):
            whole, count = tokenizer.encode(prompt + ending), len(score.logprobs)
            expected = reference_logprobs(SMOL, whole)[range(len(whole) - 1), whole[1:]][-count:]
            assert [one.token_id for one in score.logprobs] == whole[-count:]
            assert score.logprob == pytest.approx(expected.sum().item(), abs=1e-3)
        assert tokenizer.decode([one.token_id for one in scores[2].logprobs]) == " island"
        assert [(score.is_greedy, score.cached_tokens) for score in scores] == [(True, 0), (False, 16), (False, 16)]
        [by_ids] = client.score(tokenizer.encode(prompt), [tokenizer.encode(endings[0])], logprobs=3)
        assert (by_ids.logprob, len(by_ids.logprobs[0].top)) == (pytest.approx(scores[0].logprob, abs=1e-3), 3)
        good, bad = client.score([{"role": "user", "content": "Capital of France?"}], ["Paris", "Oslo"])
        assert good.logprob > bad.logprob
        [read] = client.generate(prompt, max_new_tokens=0, prompt_logprobs=True)
        assert (read.text, read.token_ids, len(read.prompt_logprobs)) == ("", [], read.prompt_tokens - 1)
        for given, more, cause in (
            (["a", ""], {}, r"continuation\[1\]: has 0 tokens"),
            ([[10**6]], {}, "outside the vocabulary"),
            ([1, 2], {}, "continuations: must be a list"),
            ([" a b c"], {"truncate_prompt_tokens": 3}, "leaves no token of the prompt"),
            (["a"], {"temperature": 1}, "temperature: is not supported"),
        ):
            with pytest.raises(octavo.RequestError, match=cause):
                client.score(prompt, given, **more)


def test_too_many_echoed_scores_are_refused(tiny_server, tiny):
    with pytest.raises(openai.BadRequestError, match="echo: would give 6300000 scores"):
        tiny_server.openai.completions.create(model=tiny, prompt=[1] * 10_000, echo=True, logprobs=20, n=30)


def test_the_token_routes_tell_vllms_bodies_from_tgis(smol_server):
    tokenizer, messages = reference_tokenizer(SMOL), [{"role": "user", "content": "Hi"}]
    token_ids = tokenizer.encode(TEXT)
    found = {"count": len(token_ids), "max_model_len": 8192, "tokens": token_ids, "token_strs": None}
    assert smol_server.call("/tokenize", {"model": SMOL, "prompt": TEXT}) == (200, found)
    assert [one["id"] for one in smol_server.call("/tokenize", {"inputs": TEXT})[1]] == token_ids
    assert smol_server.call("/detokenize", {"tokens": token_ids}) == (200, {"prompt": TEXT})
    for opens in (True, False):
        asked = {"messages": messages, "add_generation_prompt": opens, "return_token_strs": True}
        reply = smol_server.call("/tokenize", asked)[1]
        assert reply["tokens"] == tokenizer.apply_chat_template(messages, add_generation_prompt=opens)["input_ids"]
        assert reply["token_strs"] == tokenizer.convert_ids_to_tokens(reply["tokens"])
    for path, body, status, field in (
        ("/tokenize", {"prompt": 1}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "model"),
        ("/tokenize", {"prompt": "a", "messages": messages}, 400, "prompt"),
        ("/tokenize", {"messages": []}, 400, "messages"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens"),
    ):
        code, reply = smol_server.call(path, body)
        assert (code, reply["error"]["param"]) == (status, field)
    assert smol_server.call("/tokenize", {})[1]["error_type"] == "validation"


def test_a_stream_can_carry_its_usage_in_every_chunk(tiny_server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = tiny_server.open_stream(prompt=[1, 2], max_tokens=3, stream_options=options)
    assert [(one.usage.prompt_tokens, one.usage.completion_tokens) for one in chunks] == [
        (2, 1),
        (2, 2),
        (2, 3),
        (2, 3),
    ]
