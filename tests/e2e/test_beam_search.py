"""Beam search and encoder-decoders as users reach them, with real checkpoints."""

import asyncio
import functools
import shutil

import huggingface_hub
import openai
import pytest
import torch

import octavo
from support.models import (
    BART,
    FLAN,
    GPT2,
    T5,
    reference_beams,
    reference_logprobs,
    reference_model,
    reference_tokenizer,
)
from support.servers import Server, wait_until
from support.triton import Triton

TOWER = "The tower is 324 metres."
TRANSLATE = "translate English to German: I like the house and the garden, and I want to live there."
ARTICLE = (
    "The town council voted on Tuesday to rebuild the stone bridge that the spring floods swept away. Work will begin "
    "in June and is expected to take fourteen months, at a cost of 3.2 million pounds. Until then, a ferry will carry "
    "people across the river every twenty minutes, and lorries will have to use the motorway, nine miles to the north. "
    "Shop owners on the east bank say that their takings have halved since the flood. The council has promised them a "
    "year without business rates, and has asked the government to pay for a third of the new bridge."
)
WIDTHS = (1, 2, 3, 4, 8, 16)


@functools.cache
def expected_beams(name, text, new_tokens, width, **options):
    return reference_beams(name, reference_tokenizer(name).encode(text), new_tokens, width, **options)


def assert_fastertransformer_takes_a_width_for_each_request(name, address):
    prompt = reference_tokenizer(name).encode(TOWER)
    values = {"input_ids": prompt, "sequence_length": len(prompt), "max_output_len": 16}
    with Triton("grpc", address, "fastertransformer") as triton:
        triton.start_stream()
        for width in (1, 2, 4):
            triton.send(str(width), values | {"beam_width": width})
        replies, errors = triton.gather(3)
    assert not errors
    for width in (1, 2, 4):
        rules = {"length_penalty": 0.0, "early_stopping": True} if width > 1 else {}
        [reply], (beams, _) = replies[str(width)], expected_beams(name, TOWER, 16, width, **rules)
        assert reply["output_ids"] == [[beam + [1] * (16 - len(beam)) for beam in beams]]
        assert reply["sequence_length"] == [list(map(len, beams))]


def texts_of(name, beams):
    return reference_tokenizer(name).batch_decode(beams, skip_special_tokens=True)


@pytest.fixture(scope="module")
def _flan_server():
    with Server(FLAN, "--max-length", 700) as server:
        yield server.ready()


@pytest.fixture
def flan(_flan_server):
    yield _flan_server
    _flan_server.assert_healthy()


@pytest.mark.parametrize(("name", "ranks"), [(FLAN, 1), (T5, 2), (FLAN, 4), (GPT2, 2)])
def test_widths_from_1_to_16_at_once_equal_transformers_beam_for_beam(name, ranks):
    cases = [(TRANSLATE if width % 8 else TOWER, width) for width in WIDTHS] + [(TOWER, 2), (TOWER, 4)]
    count = 6 if name == GPT2 else 16  # the T5s need that many to end some of their beams
    triton = {} if name == GPT2 else {"grpc_port": 0, "lora_slots": 0}

    async def run():
        async with await octavo.serve_async(name, tensor_parallel=ranks, device="cpu", **triton) as client:
            if triton:
                await asyncio.to_thread(
                    assert_fastertransformer_takes_a_width_for_each_request, name, client.grpc_address
                )
            calls = [
                client.generate(text, max_new_tokens=count, num_beams=n, num_return_sequences=n) for text, n in cases
            ]
            *searches, _ = await asyncio.gather(*calls, client.generate(TOWER, max_new_tokens=count, temperature=1.0))
            assert (await client.status())["kv_pages_in_use"] == 0
            return searches

    for (text, width), results in zip(cases, asyncio.run(run()), strict=True):
        beams, scores = expected_beams(name, text, count, width)
        assert [result.token_ids for result in results] == beams
        assert [result.text for result in results] == texts_of(name, beams)
        assert width == 1 or [result.score for result in results] == pytest.approx(scores, abs=1e-4)


def test_bart_gives_the_summary_of_transformers_from_its_own_settings_which_a_request_can_replace():
    ids, model = reference_tokenizer(BART)(ARTICLE, return_tensors="pt").input_ids, reference_model.__wrapped__(BART)
    summary, short = (
        model.generate(ids, **more)[0, 1:].tolist() for more in ({}, {"max_new_tokens": 8, "num_beams": 1})
    )
    del model
    with Server(BART) as server:
        [choice] = server.ready().complete(ARTICLE, temperature=None)["choices"]
        assert (choice["token_ids"], [choice["text"]]) == (summary, texts_of(BART, [summary]))
        [plain] = server.complete(ARTICLE, max_tokens=8, use_beam_search=False, logprobs=0)["choices"]
        assert (plain["token_ids"], "score" in plain) == (short, False)
        offsets = plain["logprobs"]["text_offset"]
        assert (offsets[:2], offsets[-1]) == ([0, 0], len(plain["text"]))
        with server.sdk() as client:
            [result] = client.generate(ARTICLE, max_new_tokens=8, num_beams=1)
            assert (result.token_ids, result.finish_reason) == (short, "length")
            assert client.generate(ARTICLE, max_new_tokens=3, temperature=0.5)[0].score is None
            with pytest.raises(octavo.RequestError, match="number of beams, 4 by the model's default"):
                client.generate(ARTICLE, num_return_sequences=5)
            with pytest.raises(octavo.RequestError, match=r"has 1025 tokens, .* is 1024 tokens, .* cannot raise it"):
                client.generate([5] * 1025)
        assert "'num_beams': 4" in server.log


def test_the_openai_client_gets_n_beams_with_their_scores(flan):
    beams, scores = expected_beams(FLAN, TOWER, 16, 4)
    reply = flan.openai.completions.create(model=FLAN, prompt=TOWER, n=4, extra_body={"use_beam_search": True})
    assert [choice.text for choice in reply.choices] == texts_of(FLAN, beams)
    assert [choice.score for choice in reply.choices] == pytest.approx(scores, abs=1e-4)
    assert reply.usage.prompt_tokens == len(reference_tokenizer(FLAN).encode(TOWER))
    assert reply.usage.completion_tokens == sum(map(len, beams))
    [lone] = flan.complete(TOWER, num_beams=1, length_penalty=2, logprobs=0, temperature=None)["choices"]
    assert lone["token_ids"] == expected_beams(FLAN, TOWER, 16, 1)[0][0]
    assert lone["score"] == pytest.approx(sum(lone["logprobs"]["token_logprobs"]) / len(lone["token_ids"]) ** 2)


@pytest.mark.parametrize("stop", [None, "Haus", "es "])
def test_a_stream_sends_what_the_beams_agree_on_and_stop_strings_trim_each_beam(flan, stop):
    with flan.sdk() as client:
        wish = {"num_beams": 4, "num_return_sequences": 2, "max_new_tokens": 16, "stop_strings": stop}
        pieces, results = list(client.stream(TRANSLATE, **wish)), client.generate(TRANSLATE, **wish)
    beams, scores = expected_beams(FLAN, TRANSLATE, 16, 4)
    for index, (result, text) in enumerate(zip(results, texts_of(FLAN, beams)[:2], strict=True)):
        *early, last = own = [piece for piece in pieces if piece.index == index]
        assert "".join(map(str, own)) == result.text == (text.partition(stop)[0] if stop else text)
        assert (result.text != text) == bool(stop)
        assert (last.finish_reason, last.score) == (result.finish_reason, pytest.approx(scores[index], abs=1e-4))
        assert early
        assert all(piece.token_ids and not piece.finish_reason for piece in early)


def test_hanging_up_on_a_search_returns_its_pages(flan):
    body = {"prompt": TOWER, "num_beams": 8, "max_tokens": 600, "ignore_eos": True, "stream": True}
    connection = flan.send("/v1/completions", body)
    wait_until(lambda: flan.status()["kv_pages_in_use"] > 8)
    connection.close()
    assert wait_until(lambda: flan.status()["kv_pages_in_use"] == 0, 10)


def test_an_input_past_the_limit_is_refused_with_the_numbers_or_cut_on_request_and_reported(flan):
    text, tokenizer = f"summarize: {ARTICLE * 8}", reference_tokenizer(FLAN)
    length = len(tokenizer.encode(text))
    with pytest.raises(openai.BadRequestError, match=f"has {length} tokens, and the limit for an input.* is 700"):
        flan.openai.completions.create(model=FLAN, prompt=text)
    reply = flan.complete(text, truncate_prompt_tokens=-1, max_tokens=4)
    assert (reply["usage"]["prompt_tokens"], reply["choices"][0]["truncated_tokens"]) == (700, length - 700)
    kept = flan.complete(tokenizer.encode(text, truncation=True, max_length=700), max_tokens=4)
    assert kept["usage"]["prompt_tokens_details"]["cached_tokens"] == 700
    with flan.sdk() as client:
        [result] = client.generate(text, truncate_prompt_tokens=20, truncation_side="left", max_new_tokens=2)
        assert (result.prompt_tokens, result.truncated_tokens) == (20, length - 20)
        assert client.generate(tokenizer.encode(text)[-20:], max_new_tokens=2)[0].cached_tokens == 20
        with pytest.raises(octavo.RequestError, match="prompt_logprobs: is not available"):
            client.generate(TOWER, prompt_logprobs=True)


def test_an_encoder_decoder_scores_continuations_and_keeps_to_what_its_vocabulary_can_spell(flan):
    question, answers, tokenizer = "Is the sky blue? yes or no", ["yes", "no, it is green ."], reference_tokenizer(FLAN)
    with flan.sdk() as client:
        for answer, score in zip(answers, client.score(question, answers), strict=True):
            token_ids = tokenizer.encode(answer, add_special_tokens=False)
            expected = reference_logprobs(FLAN, [0, *token_ids], tokenizer.encode(question))
            assert score.logprob == pytest.approx(expected[range(len(token_ids)), token_ids].sum().item(), abs=1e-3)
        [chosen] = client.generate(question, choice=["yes", "no"])
        assert chosen.text in ("yes", "no") and chosen.token_ids == tokenizer.encode(chosen.text)
        assert client.generate(question, choice=answers[1:])[0].text == answers[1]
        with pytest.raises(octavo.RequestError, match="json_schema: cannot be enforced: the model has no token"):
            client.generate(question, json_schema={"type": "object"})
    with pytest.raises(openai.BadRequestError, match="echo: with logprobs is not available"):
        flan.openai.completions.create(model=FLAN, prompt=question, echo=True, logprobs=1)


def test_a_folder_with_only_bin_weights_and_a_sentencepiece_model_loads(tmp_path):
    for file in ("config.json", "spiece.model"):
        shutil.copy(huggingface_hub.hf_hub_download(T5, file), tmp_path)
    torch.save(reference_model(T5).state_dict(), tmp_path / "pytorch_model.bin")
    with Server(tmp_path) as server:
        [choice] = server.ready().complete(TRANSLATE, num_beams=4)["choices"]
        assert "WARNING" not in server.log
    assert choice["text"] == texts_of(T5, expected_beams(T5, TRANSLATE, 16, 4)[0])[0]
