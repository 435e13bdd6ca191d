"""Encoder-decoders through the scheduler and a real worker."""

from unittest import mock

import pytest
import torch

from octavo.protocol import host
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.messages.requests import Abort
from octavo.worker import device
from support.engine import CLIENT, Engine
from support.models import (
    FLAN,
    make_model,
    random_ids,
    reference_beams,
    reference_logprobs,
    reference_model,
    reference_tokens,
    save_model,
)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("t5"), "t5", feed_forward_proj="gated-gelu", n_positions=64)


def encodings(engine):
    return [
        len(new.encoder_input.tokens) // 4
        for step in engine.steps
        for new in step.admissions
        if new.encoder_input.tokens
    ]


@pytest.mark.parametrize("settings", [{}, {"kv_cache_tokens": 640, "step_tokens": 8}], ids=["roomy", "preempted"])
def test_short_long_and_prefix_sharing_inputs_in_one_batch_for_150_tokens(t5, settings):
    engine, prompts = Engine.of(t5, **settings), [random_ids(300)[:length] for length in (5, 300, 299, 160)]
    outcomes = [engine.submit(prompt, 150, temperature=1.0, logprobs=0) for prompt in prompts]
    engine.finish()
    for prompt, outcome in zip(prompts, outcomes, strict=True):
        expected = reference_logprobs(t5, [0, *outcome.tokens[:-1]], prompt)[range(150), outcome.tokens]
        assert [step.logprob for step in outcome.scores] == pytest.approx(expected.tolist(), abs=5e-4)
        assert outcome.cached_tokens == 0
    assert bool(engine.scheduler.load().preemptions) == bool(settings)


def test_identical_inputs_are_encoded_once_and_share_their_pages_unless_salted(t5):
    engine, prompt = Engine.of(t5), random_ids(160)
    outcomes = [engine.submit(prompt, 20, seqs) for seqs in (1, 3)] + [engine.submit(prompt, 20, 2, beams={})]
    engine.turn()
    assert engine.scheduler.load().kv_pages_in_use == 10 + 6
    engine.finish()
    outcomes += [engine.generate(prompt, 20), engine.generate(prompt, 20, scope=b"another tenant")]
    assert [outcome.cached_tokens for outcome in outcomes] == [0, 160, 160, 160, 0]
    assert encodings(engine) == [160, 160]
    assert [outcomes[place].tokens for place in (0, 1, 3, 4)] == [reference_tokens(t5, prompt, 20)] * 4


def test_a_partly_evicted_input_is_encoded_again_and_then_found_again(t5):
    engine, prompt = Engine.of(t5, kv_cache_tokens=256), random_ids(160)
    outcomes = [engine.generate(one, 4) for one in (prompt, random_ids(130), prompt, prompt)]
    assert encodings(engine) == [160, 130, 160]
    assert outcomes[2].tokens == outcomes[3].tokens == reference_tokens(t5, prompt, 4)


def assert_scores_match(folder, prompt, outcome):
    expected = reference_logprobs(folder, [0, *outcome.tokens[:-1]], prompt).max(dim=1)
    assert outcome.tokens == expected.indices.tolist()
    assert [step.logprob for step in outcome.scores] == pytest.approx(expected.values.tolist(), abs=5e-4)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_a_stream_gains_a_token_in_every_step_while_long_inputs_are_encoded(
    model_type, kernels, t5, tmp_path, monkeypatch
):
    folder = t5 if model_type == "t5" else save_model(tmp_path, model_type, max_position_embeddings=1200)
    engine = Engine.of(folder, step_tokens=64, cpu_kernels=kernels, speculate="off")
    long, medium = random_ids(1100), random_ids(200, 1)
    stream = engine.submit(random_ids(5), 80)
    engine.turn()
    encoder, work = engine.runner.executor.chunked_encoder, []

    def run_chunk(slot, progress, number, chunk, run=encoder._run_chunk):
        costs = [stage.cost(progress.encoder_input.length) for stage in encoder._stages]
        work.append(len(chunk) * costs[number] / sum(costs))
        run(slot, progress, number, chunk)

    monkeypatch.setattr(encoder, "_run_chunk", run_chunk)
    greedy, choices = engine.submit(long, 4, logprobs=0), engine.submit(long, 4, 3)
    search = engine.submit(medium, 4, 3, beams={})
    while not greedy.tokens:
        before, work[:] = len(stream.tokens), []
        engine.turn()
        assert len(stream.tokens) == before + 1
        assert sum(work) <= 64
    assert search.endings == [None]
    engine.finish()
    assert_scores_match(folder, long, greedy)
    assert (choices.seqs, choices.cached_tokens) == ([greedy.tokens] * 3, 1100)
    assert (search.seqs, pytest.approx(search.beam_scores, abs=5e-4)) == reference_beams(folder, medium, 4, 3)


@pytest.mark.parametrize("mishap", ["abort", "failed step"])
def test_a_half_encoded_input_is_dropped_and_never_found_in_the_cache(t5, mishap, monkeypatch):
    engine, prompt = Engine.of(t5, step_tokens=32), random_ids(300)
    outcome, encoder = engine.submit(prompt, 4, logprobs=0), engine.runner.executor.chunked_encoder
    for _ in range(5):
        engine.turn()
    assert encoder._inputs
    if mishap == "abort":
        engine.scheduler.handle(CLIENT, Abort(outcome.id))
        engine.generate(random_ids(5), 1)
        assert not encoder._inputs
        outcome = engine.submit(prompt, 4, logprobs=0)
    else:
        with monkeypatch.context() as patch:
            patch.setattr(encoder, "_run_stage", mock.Mock(side_effect=MemoryError))
            engine.turn()
    engine.finish()
    assert (outcome.endings, outcome.cached_tokens, encodings(engine).count(300)) == ([None], 0, 2)
    assert_scores_match(t5, prompt, outcome)


def test_t5s_limit_comes_from_memory_and_not_from_n_positions(t5, monkeypatch):
    engine, prompt = Engine.of(t5), random_ids(4000)
    assert engine.capacity.max_length == 16384
    assert engine.generate(prompt, 3).tokens == reference_tokens(t5, prompt, 3)
    assert Engine.of(t5, max_length=50_000).capacity.max_length == 50_000
    monkeypatch.setattr(host, "free_bytes", lambda: host.GIB)
    wide = Engine.of(
        t5, random_weights=True, hf_overrides={"d_ff": 8192}, memory_fraction=1.0, max_sequences=4
    ).capacity
    assert 1500 < wide.max_length < 2500
    assert "what memory allows" in wide.max_length_advice


def test_activations_past_the_range_of_float16_are_served_in_bfloat16(tmp_path, monkeypatch):
    model, prompt = make_model("t5", feed_forward_proj="gated-gelu"), random_ids(20)
    for name, parameter in model.named_parameters():
        parameter.data *= 60 if ".wi_" in name or ".wo." in name else 1
    model.save_pretrained(tmp_path)
    peaks = []
    model.decoder.block[0].layer[2].register_forward_hook(lambda _, __, out: peaks.append(out.abs().max()))
    expected = reference_logprobs(model, [0], prompt)[0]
    assert peaks[0] > torch.finfo(torch.float16).max
    [step] = Engine.of(tmp_path, dtype="bfloat16").generate(prompt, 1, logprobs=5).scores
    assert step.top_logprobs == pytest.approx(expected[step.top_ids].tolist(), abs=0.2)
    with pytest.raises(StartupError, match="overflow float16"):
        Engine.of(tmp_path, dtype="float16")
    for capability, expected in (((9, 0), torch.bfloat16), ((7, 5), torch.float32)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, given=capability: given)
        assert device.choose_dtype(Settings(model="m"), {"dtype": "float16"}, torch.device("cuda"), True) == expected


def test_flan_t5_saved_again_by_transformers_5_keeps_its_own_head_and_its_scale(tmp_path, caplog):
    reference_model(FLAN).save_pretrained(tmp_path)
    assert '"tie_word_embeddings": true' in (tmp_path / "config.json").read_text()
    prompt = [37, 7293, 19, 220, 2266, 14604, 5, 1]
    outcome = Engine.of(tmp_path).generate(prompt, 6, logprobs=0)
    expected = reference_logprobs(FLAN, [0, *outcome.tokens[:-1]], prompt).max(dim=1)
    assert outcome.tokens == expected.indices.tolist()
    assert [step.logprob for step in outcome.scores] == pytest.approx(expected.values.tolist(), abs=5e-4)
    assert "no place" not in caplog.text


def test_t5_v1_1_without_its_head_does_not_start(t5):
    with pytest.raises(StartupError, match=r"no tensor lm_head\.weight"):
        Engine.of(t5, hf_overrides={"tie_word_embeddings": False})
