"""Choosing the CPU's kernels, and `--quantize int8`."""

import itertools
import math
import shutil
import statistics
import time
from pydoc_data.topics import topics
from types import SimpleNamespace

import gguf
import psutil
import pytest
import torch
import transformers

from octavo.protocol.errors import StartupError
from octavo.worker.kernels import choice, reference
from octavo.worker.kernels.cpu import library
from support.adapters import KINDS, save_adapter, with_adapter
from support.engine import Engine
from support.models import SMOL, random_ids, reference_logprobs, reference_tokenizer, reference_tokens, save_model
from support.parity import VARIANTS
from support.quantised import save_packed

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="the CPU's kernels need a C++ compiler")


def test_the_best_build_is_the_default_and_weights_stay_as_narrow_as_they_were_stored(tiny, caplog):
    caplog.set_level("INFO")
    wide, narrow = (Engine.of(tiny, random_weights=True, dtype=dtype) for dtype in ("float32", "float16"))
    assert f"with {library.runnable_builds()[0]} kernels" in caplog.text
    assert narrow.weight_bytes < 0.65 * wide.weight_bytes


def test_an_install_without_a_compiler_works_and_says_what_it_lacks(tiny, monkeypatch, caplog):
    monkeypatch.setattr(library, "_open", lambda _: None)
    engine = Engine.of(tiny)
    assert engine.runner.executor.kernels is reference.KERNELS
    assert caplog.text.count("installed without a C++ compiler") == 1
    assert engine.generate(random_ids(9), 9).tokens == reference_tokens(tiny, random_ids(9), 9)
    library.open_library.cache_clear()
    with pytest.raises(StartupError, match="--cpu-kernels is portable, and these can run here: torch"):
        Engine.of(tiny, cpu_kernels="portable")


def test_a_pass_is_one_call_whatever_the_batch_and_decoding_is_replayed(tiny, monkeypatch):
    engine, calls, call = Engine.of(tiny), [], library.Library.bind
    monkeypatch.setattr(library.Library, "bind", lambda *given, **more: calls.append(given[1]) or call(*given, **more))
    for length in (3, 40, 200):
        engine.submit(random_ids(length), 4)
    engine.finish()
    # Of the three decoding steps, only the first builds its calls.
    assert (len(engine.steps), calls) == (4, ["advance", "run", "run", "choose", "record", "advance", "run", "run"])


def test_threads_go_to_sleep_when_there_is_no_work(tiny):
    def awake():
        own = (psutil.Process(thread.id) for thread in psutil.Process().threads())
        return sum(thread.status() == psutil.STATUS_RUNNING for thread in own)

    engine, before = Engine.of(tiny), awake()
    library.open_library(library.runnable_builds()[0]).use_threads(6)
    assert engine.generate(random_ids(200), 9).tokens == reference_tokens(tiny, random_ids(200), 9)
    deadline_s = time.monotonic() + 60
    while awake() > before:
        assert time.monotonic() < deadline_s


def passages(count):
    texts = (reference_tokenizer(SMOL).encode(" ".join(text.split())) for text in topics.values())
    return [ids[:384] for ids in itertools.islice((ids for ids in texts if len(ids) >= 384), count)]


def perplexity(engine, prompts):
    scores = [x for ids in prompts for x in engine.generate(ids, 1, score_prompt=True).prompt_scores]
    return math.exp(-statistics.fmean(scores))


def test_int8_perplexity_is_within_one_percent():
    exact, rounded = (Engine.of(SMOL, quantize=kind) for kind in (None, "int8"))
    # The tied embedding has no copy of its own.
    assert rounded.weight_bytes < 0.53 * exact.weight_bytes < 0.53 * 2.01 * 135e6
    assert 0 < abs(perplexity(rounded, passages(5)) / perplexity(exact, passages(5)) - 1) < 0.01


def test_int4_costs_less_perplexity_than_q4_0():
    model, kind = (
        transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32),
        gguf.GGMLQuantizationType.Q4_0,
    )
    prompts, engine = passages(2), Engine.of(SMOL, quantize="int4")
    with torch.no_grad():
        for weight in (one for one in model.model.layers.parameters() if one.dim() == 2):
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
        assert perplexity(engine, prompts) < model(ids := torch.tensor(prompts), labels=ids).loss.exp()
    assert engine.weight_bytes < 92e6


@pytest.mark.parametrize("variant", ["llama, tied, with biases and MHA", "qwen3 moe", "t5"])
def test_int4_gives_the_same_scores_with_each_set_of_kernels(variant, tmp_path):
    model_type, overrides = VARIANTS[variant]
    folder = save_model(tmp_path, model_type, **overrides, **{"moe_intermediate_size": 32} if "moe" in variant else {})

    def scores(**settings):
        outcome = Engine.of(folder, max_length=64, **settings).generate(random_ids(30), 1, logprobs=5)
        return torch.tensor(outcome.scores[0].top_logprobs)

    expected = scores(quantize="int4", cpu_kernels="torch")
    assert not torch.allclose(scores(), expected, atol=1e-3)
    for kernels in library.runnable_builds():
        assert torch.allclose(scores(quantize="int4", cpu_kernels=kernels, dtype="float32"), expected, atol=5e-4)
        assert torch.allclose(scores(quantize="int4", cpu_kernels=kernels), expected, atol=0.15)


def test_integer_weights_take_the_first_build_that_has_dot_products(monkeypatch):
    builds = {"avx512": SimpleNamespace(has_int8_dots=False), "avx2": SimpleNamespace(has_int8_dots=True)}
    monkeypatch.setattr(choice, "runnable_builds", lambda: list(builds))
    monkeypatch.setattr(choice, "open_library", builds.get)
    chosen = [choice.choose_library(torch.device("cpu"), "auto", int8_dots) for int8_dots in (False, True)]
    assert chosen == list(builds.values())


@pytest.mark.parametrize("variant", ["gpt2", "qwen3", "t5 v1.1", "bart"])
def test_int8_stays_near_the_floats_with_each_set_of_kernels(variant, tmp_path):
    folder = save_model(tmp_path, VARIANTS[variant][0], **VARIANTS[variant][1])
    for kernels in ("torch", *library.runnable_builds()):
        engine, prompt = Engine.of(folder, quantize="int8", cpu_kernels=kernels, max_length=64), random_ids(30)
        outcome = engine.generate(prompt, 8, logprobs=0)
        start, encoder_ids = ([0], prompt) if engine.capacity.has_encoder else (prompt, None)
        logprobs = reference_logprobs(str(folder), start + outcome.tokens[:-1], encoder_ids)
        expected = logprobs[-8:][range(8), outcome.tokens]
        assert [one.logprob for one in outcome.scores] == pytest.approx(expected.tolist(), abs=0.25)
        assert len(set(map(tuple, engine.generate(prompt, 4, seqs=3, beams={}).seqs))) == 3


def test_int8_takes_adapters_and_experts(tiny, tmp_path):
    def error(engine, reference, **options):
        scores = engine.generate(prompt, 1, score_prompt=True, **options).prompt_scores
        return (torch.tensor(scores) - reference_logprobs(reference, prompt)[range(59), prompt[1:]]).abs().median()

    adapter, prompt = save_adapter(tiny, tmp_path / "adapter", **KINDS["query and value"]), random_ids(60)
    engine, adapted = Engine.of(tiny, quantize="int8", lora_slots=1), with_adapter(tiny, adapter)
    assert error(engine, adapted, adapter=engine.store(adapter)) < error(engine, adapted) / 5
    folder = save_model(tmp_path / "experts", "mixtral", hidden_size=192, intermediate_size=128)
    assert 0 < error(Engine.of(folder, quantize="int8"), str(folder)) < 0.25


def test_a_quantised_checkpoint_is_not_quantised_again(tmp_path):
    with pytest.raises(StartupError, match="--quantize int8 needs floats, and this checkpoint is in awq"):
        Engine.of(save_packed(tmp_path, "awq")[0], quantize="int8")
