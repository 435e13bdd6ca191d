"""The GPU path end to end: on the card if there is one, else under the interpreter with capture stood in for."""

import re

import pytest

from octavo.protocol.messages.grammars import TokenBytes
from octavo.protocol.transport import codec
from octavo.worker.graphs import cuda_steps
from support.adapters import KINDS, peft_tokens, save_adapter
from support.card import stand_in
from support.engine import CLIENT, Engine
from support.grammars import BYTES, grammar_of
from support.models import random_ids, reference_logprobs, reference_tokens, save_model, smallest_model
from support.multimodal import GEMMA4_SMALL
from support.parity import VARIANTS, assert_matches_reference
from support.quantised import save_packed
from support.triton_kernels import DEVICE, IS_HOPPER, triton_kernels

pytestmark = pytest.mark.slow


@pytest.fixture
def triton_engine(monkeypatch):
    triton_kernels()

    def start(folder, own_matmuls=False, **settings):
        small = {"device": DEVICE.type, "dtype": "float32", "max_sequences": 4, "step_tokens": 24, "max_length": 64}
        if DEVICE.type == "cpu":
            stand_in(monkeypatch, 90 if own_matmuls else 89, checked=False)
        if own_matmuls and (IS_HOPPER or DEVICE.type == "cpu"):
            settings["gpu_trial"] = ["matmuls", *["overlap"] * IS_HOPPER]
        return Engine.of(folder, **small | {"kv_cache_tokens": 512} | settings)

    return start


@pytest.mark.parametrize("variant", ["gemma3", "phi3", "starcoder", "qwen3 moe", "t5", "bart"])
def test_logits_match_transformers(triton_engine, variant, tmp_path):
    model_type, overrides = VARIANTS[variant]
    folder = save_model(tmp_path, model_type, **overrides)
    assert_matches_reference(triton_engine(folder), folder, lengths=(35, 18), new_tokens=4, width=2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a sigmoid's exponential overflows, and rightly gives 0
def test_gemma_4s_packed_pages_and_shared_kv_match_transformers(triton_engine, tmp_path):
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16, "global_head_dim": 32}
    folder = save_model(tmp_path, "gemma4", text_config=GEMMA4_SMALL | sizes | {"sliding_window": 8})
    assert_matches_reference(triton_engine(folder), folder, lengths=(11,), new_tokens=2, width=2)


def test_prefill_through_flash_attention_gives_the_reference_scores(triton_engine, tmp_path, monkeypatch, caplog):
    """Fresh prompts share a step, and later chunks gather their keys from the cache, beside a decoding row."""
    from octavo.worker.kernels.triton import flash

    caplog.set_level("INFO")
    folder = save_model(tmp_path, spread=0.08)
    engine, plans, call = triton_engine(folder, dtype="float16"), [], flash.FlashPrefill.__call__
    monkeypatch.setattr(flash.FlashPrefill, "__call__", lambda *given: plans.append(given[0]) or call(*given))
    prompts = [random_ids(length, length) for length in (5, 9, 50)]
    outcomes = [engine.submit(prompt, 3, logprobs=0, score_prompt=True) for prompt in prompts]
    engine.finish()
    assert plans and re.search("flash.* for prefill", caplog.text, re.IGNORECASE)
    for prompt, outcome in zip(prompts, outcomes, strict=True):
        tokens = prompt + outcome.tokens
        expected = reference_logprobs(folder, tokens)[range(len(tokens) - 1), tokens[1:]].tolist()
        assert outcome.prompt_scores + [one.logprob for one in outcome.scores] == pytest.approx(expected, abs=0.02)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding tokens hold whatever their memory did
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_short_steps_replay_graphs_that_suit_any_rows(triton_engine, kind, tmp_path, monkeypatch):
    sizes = {
        "llama": {"num_attention_heads": 2, "num_key_value_heads": 1},
        "t5": {"num_layers": 1, "num_heads": 1},
    }
    folder, replayed, replay = save_model(tmp_path, kind, **sizes[kind]), set(), cuda_steps._PassGraphs.__call__
    monkeypatch.setattr(
        cuda_steps._PassGraphs,
        "__call__",
        lambda self, batch: replayed.add(len(batch.token_ids)) or replay(self, batch),
    )
    engine = triton_engine(folder, gpu_trial=["step-graphs"])
    assert_matches_reference(engine, folder, lengths=(29, 11), new_tokens=3, width=2)
    assert max(replayed) > 16 > min(replayed)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_draft_model_and_its_checking_replay_graphs_too(triton_engine, tmp_path):
    folder = save_model(tmp_path, num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)
    engine = triton_engine(folder, gpu_trial=["step-graphs"], speculate=folder)
    assert engine.generate(random_ids(5), 8).tokens == reference_tokens(folder, random_ids(5), 8)
    assert any(step.decode_rows and max(codec.unpack(step.counts)) > 1 for step in engine.steps)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_default_drafts_nothing_and_ngram_drafts_what_a_grammar_forces(triton_engine, tmp_path):
    folder, grammar = smallest_model(tmp_path), grammar_of(regex="[a-z]bcde[0-9]")
    plain, drafting = engines = [triton_engine(folder, speculate=speculate) for speculate in ("auto", "ngram")]
    for engine in engines:
        engine.scheduler.handle(CLIENT, TokenBytes(BYTES))
    tokens = [engine.generate([1, 2], 6, grammar=grammar).tokens for engine in engines]
    assert tokens[0] == tokens[1] and bytes(tokens[0][1:5]) == b"bcde"
    assert (plain.scheduler.load().guessed_tokens, drafting.scheduler.load().accepted_tokens) == (0, 3)


@pytest.mark.parametrize("kind", ["gemma2", "gpt_neox"])
def test_one_launch_layers_give_the_reference_scores(triton_engine, kind, tmp_path):
    """The models are as small as can be, since the interpreter takes a while over every two rows."""
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1} | ({"num_key_value_heads": 1, "head_dim": 16} if kind == "gemma2" else {})
    folder, prompt = save_model(tmp_path, kind, **sizes, **heads), [3, 9, 4, 20, 7]
    engine = triton_engine(folder, own_matmuls=True)
    outcome = engine.generate(prompt, 2, logprobs=0, score_prompt=True)
    tokens = prompt + outcome.tokens
    expected = reference_logprobs(str(folder), tokens)[range(6), tokens[1:]].tolist()
    assert outcome.prompt_scores + [one.logprob for one in outcome.scores] == pytest.approx(expected, abs=5e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_adapters_over_a_quantised_base_through_padded_graphs(triton_engine, tmp_path):
    quantised, floats = save_packed(tmp_path, "awq")
    folders = [save_adapter(floats, tmp_path / kind, **KINDS[kind]) for kind in ("dora", "query and value")]
    engine = triton_engine(quantised, lora_slots=2, max_lora_rank=8, gpu_trial=["step-graphs"])
    outcomes = [engine.submit(random_ids(5), 3, adapter=one) for one in (*map(engine.store, folders), None)]
    engine.finish()
    assert [one.tokens for one in outcomes] == [peft_tokens(floats, one, random_ids(5), 3) for one in (*folders, None)]


def test_sampled_tokens_equal_the_reference_kernels_through_padding_and_preemption(triton_engine, tiny):
    params = {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "repetition_penalty": 1.3}
    plain, engine = Engine.of(tiny), triton_engine(tiny, kv_cache_tokens=80)
    assert engine.runner.executor.kernels is not plain.runner.executor.kernels
    outcomes = [engine.submit(random_ids(14, seed), 6, seed=seed, **params) for seed in range(3)]
    engine.finish()
    assert engine.scheduler.load().preemptions
    expected = [plain.generate(random_ids(14, seed), 6, seed=seed, **params).tokens for seed in range(3)]
    assert [outcome.tokens for outcome in outcomes] == expected
