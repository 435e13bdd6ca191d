"""`--quantize fp8` and `--kv-cache-dtype fp8`. `benchmarks/perplexity.py` measures what they cost a real model."""

import shutil

import pytest
import torch

from octavo.protocol.errors import StartupError
from octavo.worker.kernels import cards, choice, twins
from octavo.worker.kernels.interface import FP8, AttentionRule, Weights
from octavo.worker.quantization.rounding import round_to_fp8
from support.adapters import KINDS, save_adapter, with_adapter
from support.engine import Engine
from support.fused import DEVICE, fused_kernels
from support.models import random_ids, reference_logprobs, save_model

PROMPT = random_ids(60)


def error(engine, reference, **options):
    scores = torch.tensor(engine.generate(PROMPT, 1, score_prompt=True, **options).prompt_scores)
    return float((scores - reference_logprobs(reference, PROMPT)[range(59), PROMPT[1:]]).abs().median())


def test_the_kernel_stores_the_same_bits_as_torch():
    """At every level, at every tie between two, just beside each tie, and beyond the reach."""
    levels = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (levels[1:] + levels[:-1]) / 2
    sizes = torch.cat([levels, ties, ties * 1.000001, ties * 0.999999, torch.tensor([1e-30, 460, 1e9, torch.inf])])
    kv = torch.cat([sizes, -sizes, torch.full((6,), torch.nan)]).view(1, -1).to(DEVICE)
    rule, cells = AttentionRule(0, 4, 128, 1.0), torch.zeros(1, dtype=torch.int64, device=DEVICE)
    ours, theirs = torch.zeros(2, 1, 2, 4, 128, dtype=FP8, device=DEVICE)
    fused_kernels().rotate_and_store(kv.clone(), rule, None, None, ours, cells)
    twins.KERNELS.rotate_and_store(kv.clone(), rule, None, None, theirs, cells)
    torch.testing.assert_close(ours.float(), theirs.float(), atol=0, rtol=0, equal_nan=True)
    assert ours.float().isnan().sum() == 6


def test_the_matmul_rounds_each_token_on_its_own():
    if 0 < cards.capability(DEVICE) < cards.ADA:
        pytest.skip("needs a card with FP8")
    torch.manual_seed(0)
    sizes = torch.tensor([1, 1e-3, 1e3, 0], device=DEVICE)[:, None]
    x, matrix = (torch.randn(4, 80, device=DEVICE) * sizes).half(), torch.randn(48, 80, device=DEVICE)
    codes, scales = twins.fp8.round_rows(matrix)
    weights, exact = Weights(codes, scales.flatten(), None), x.float() @ matrix.T
    ours, theirs = (kernels.multiply_scaled(x, weights).float() for kernels in (fused_kernels(), twins.KERNELS))
    assert ((ours - theirs).norm(dim=1) <= 0.01 * exact.norm(dim=1)).all()
    assert ((theirs - exact).norm(dim=1) <= 0.06 * exact.norm(dim=1)).all()


def test_a_matmul_that_fails_its_check_leaves_fp8_to_the_weights(monkeypatch, caplog):
    fused_kernels()
    monkeypatch.setattr(cards, "capability", lambda _: 89)
    monkeypatch.setattr(torch, "_scaled_mm", lambda x, weights, *_, **__: x.float() @ weights.float())
    assert not choice.multiplies_in_fp8(DEVICE, torch.float16)
    assert "failed its check, so fp8 is for the weights only" in caplog.text


def test_the_search_for_scales_beats_filling_the_reach():
    weight = torch.randn(64, 96, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    codes, scales = twins.fp8.round_rows(weight)
    plain, searched = (
        (one - weight).norm(dim=1) for one in (codes.float() * scales, round_to_fp8(weight, weight.device).weights())
    )
    assert (searched <= plain * 1.001).all()
    assert searched.norm() < 0.92 * plain.norm()


@pytest.mark.parametrize("route", ["auto", "torch", "as on a card"])
def test_fp8_weights_stay_near_the_floats_and_take_adapters(route, tiny, tmp_path, monkeypatch):
    if route == "as on a card":
        monkeypatch.setattr(choice, "multiplies_in_fp8", lambda *_: True)
    kernels = "auto" if route == "auto" else "torch"
    engine, exact = Engine.of(tiny, quantize="fp8", cpu_kernels=kernels, lora_slots=1), Engine.of(tiny)
    assert engine.weight_bytes < exact.weight_bytes
    assert 1e-3 < error(engine, tiny) < 0.4
    adapted = with_adapter(tiny, adapter := save_adapter(tiny, tmp_path, **KINDS["query and value"]))
    assert error(engine, adapted, adapter=engine.store(adapter)) < error(engine, adapted) / 2


def test_experts_and_odd_sizes_stay_packed_beside_fp8_matmuls(tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "multiplies_in_fp8", lambda *_: True)
    for kind, sizes in (
        ("mixtral", {"hidden_size": 192, "intermediate_size": 128}),
        ("qwen2", {"intermediate_size": 100}),
    ):
        folder = save_model(tmp_path / kind, kind, **sizes)
        assert 1e-3 < error(Engine.of(folder, quantize="fp8", cpu_kernels="torch"), str(folder)) < 0.6


def test_a_checkpoint_in_fp8_already_has_what_was_asked_for(tiny):
    given = {"random_weights": True, "hf_overrides": {"quantization_config": {"quant_method": "fp8"}}}
    assert Engine.of(tiny, quantize="fp8", **given).weight_bytes == Engine.of(tiny, **given).weight_bytes


def test_an_fp8_cache_takes_a_byte_a_value_and_stays_near_the_floats(tiny, caplog):
    caplog.set_level("INFO")
    engine = Engine.of(tiny, kv_cache_dtype="fp8", cpu_kernels="torch", kv_cache_tokens=1 << 19)
    cache_bytes = sum(cache.nbytes for cache in engine.runner.network._caches)
    assert {cache.dtype for cache in engine.runner.network._caches} == {FP8}
    assert f"{cache_bytes / 2**30:.2f} GiB of" in caplog.text
    assert 1e-3 < error(engine, tiny) < 0.4
    assert len(set(map(tuple, engine.generate(PROMPT, 4, lanes=3, beams={}).lanes))) == 3


@pytest.mark.skipif(not shutil.which("c++"), reason="the CPU's kernels need a C++ compiler")
def test_the_cpus_own_kernels_refuse_an_fp8_cache(tiny):
    with pytest.raises(StartupError, match=r"--kv-cache-dtype fp8 .* --cpu-kernels torch"):
        Engine.of(tiny, kv_cache_dtype="fp8")
