"""`--quantize fp8` and `--kv-cache-dtype fp8`. `benchmarks/perplexity.py` measures what they cost a real model."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from octavo.worker.kernels import cards, choice, reference
from octavo.worker.kernels.interface import FP8, AttentionParams, Weights
from octavo.worker.loader.layouts import Layout
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Shard
from octavo.worker.quantization import rounding
from octavo.worker.quantization.rounding import ROUNDINGS, round_to_fp8
from octavo.worker.startup.model_config import read_model_config
from support.adapters import KINDS, save_adapter, with_adapter
from support.engine import Engine
from support.models import make_model, random_ids, reference_logprobs, save_model
from support.triton_kernels import DEVICE, triton_kernels

PROMPT = random_ids(60)
META = torch.device("meta")


def error(engine, reference, **options):
    scores = torch.tensor(engine.generate(PROMPT, 1, score_prompt=True, **options).prompt_scores)
    return float((scores - reference_logprobs(reference, PROMPT)[range(59), PROMPT[1:]]).abs().median())


def test_the_kernel_stores_the_same_bits_as_torch():
    """At every level, at every tie between two, just beside each tie, and beyond FP8's range."""
    levels = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (levels[1:] + levels[:-1]) / 2
    sizes = torch.cat([levels, ties, ties * 1.000001, ties * 0.999999, torch.tensor([1e-30, 460, 1e9, torch.inf])])
    kv = torch.cat([sizes, -sizes, torch.full((6,), torch.nan)]).view(1, -1).to(DEVICE)
    params, slot_mapping = AttentionParams(0, 4, 128, 1.0), torch.zeros(1, 1, dtype=torch.int64, device=DEVICE)
    ours, theirs = torch.zeros(2, 1, 2, 4, 128, dtype=FP8, device=DEVICE)
    triton_kernels().rotate_and_store(kv.clone(), params, None, None, ours, slot_mapping)
    reference.KERNELS.rotate_and_store(kv.clone(), params, None, None, theirs, slot_mapping)
    torch.testing.assert_close(ours.float(), theirs.float(), atol=0, rtol=0, equal_nan=True)
    assert ours.float().isnan().sum() == 6


def test_the_matmul_rounds_each_token_on_its_own():
    if 0 < cards.capability(DEVICE) < cards.ADA:
        pytest.skip("needs a card with FP8")
    torch.manual_seed(0)
    sizes = torch.tensor([1, 1e-3, 1e3, 0], device=DEVICE)[:, None]
    x, matrix = (torch.randn(4, 80, device=DEVICE) * sizes).half(), torch.randn(48, 80, device=DEVICE)
    codes, scales = reference.fp8.round_rows(matrix)
    weights, exact = Weights(codes, scales.flatten(), None), x.float() @ matrix.T
    ours, theirs = (kernels.multiply_scaled(x, weights).float() for kernels in (triton_kernels(), reference.KERNELS))
    assert ((ours - theirs).norm(dim=1) <= 0.01 * exact.norm(dim=1)).all()
    assert ((theirs - exact).norm(dim=1) <= 0.06 * exact.norm(dim=1)).all()


def test_a_matmul_that_fails_its_check_leaves_fp8_to_the_weights(monkeypatch, caplog):
    triton_kernels()
    monkeypatch.setattr(cards, "capability", lambda _: 89)
    monkeypatch.setattr(torch, "_scaled_mm", lambda x, weights, *_, **__: x.float() @ weights.float())
    assert not choice.multiplies_in_fp8(DEVICE, torch.float16)
    assert "failed its check, so fp8 is for the weights only" in caplog.text


@pytest.mark.parametrize(
    ("capability", "version", "is_used"), [(89, "2.11.0", False), (89, "2.12.0", True), (90, "2.11.0", True)]
)
def test_the_matmul_that_graphs_would_leave_out_is_not_used(capability, version, is_used, monkeypatch):
    monkeypatch.setattr(cards, "capability", lambda _: capability)
    monkeypatch.setattr(choice, "_mismatch", lambda *_: None)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    triton_kernels()
    assert choice.multiplies_in_fp8(DEVICE, torch.float16) == is_used


def test_the_search_for_scales_beats_filling_the_reach():
    weight = torch.randn(64, 96, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    codes, scales = reference.fp8.round_rows(weight)
    plain, searched = (
        (one - weight).norm(dim=1) for one in (codes.float() * scales, round_to_fp8(weight, weight.device).weights())
    )
    assert (searched <= plain * 1.001).all()
    assert searched.norm() < 0.92 * plain.norm()


@pytest.mark.parametrize("route", ["auto", "torch", "as on a card"])
def test_fp8_weights_stay_near_the_floats_and_take_adapters(route, tiny, tmp_path, monkeypatch):
    if route == "as on a card":
        monkeypatch.setattr(choice, "multiplies_in_fp8", lambda *_: True)
    settings = {"quantize": "fp8", "cpu_kernels": "auto" if route == "auto" else "torch", "lora_slots": 1}
    settings["weight_cache_gb"] = 0  # its key does not cover the patch below
    narrow = Engine.of(tiny, **settings)
    monkeypatch.setattr(rounding, "_WIDE", 0)  # so that the adapter's layers are rounded
    engine = Engine.of(tiny, **settings)
    assert engine.weight_bytes < narrow.weight_bytes < Engine.of(tiny).weight_bytes
    assert 1e-3 < error(narrow, tiny) < error(engine, tiny) < 0.4
    adapted = with_adapter(tiny, adapter := save_adapter(tiny, tmp_path, **KINDS["query and value"]))
    assert error(engine, adapted, adapter=engine.store(adapter)) < error(engine, adapted) / 2


def skipped_layers(config, monkeypatch, quantize="fp8", shard=None):
    """Loads shapes alone. Returns the weights in each layer that stays in floats, and their share of all layers'."""
    monkeypatch.setitem(ROUNDINGS, quantize, lambda weight, _: rounded.append(weight.numel()) or weight)
    model_config, rounded, skipped, read = read_model_config(config), [], Counter(), Loader.read
    source = SimpleNamespace(
        has=lambda _: False, skip=lambda *_: None, view=lambda _, shape: torch.empty(shape, device=META)
    )
    loader = Loader(
        source, shard or Shard(), Layout(META, torch.bfloat16), None, quantize, model_config.depth_and_width
    )

    def watch(stored, rows, columns, is_head=False):
        before, weight = len(rounded), read(loader, stored, rows, columns, is_head)
        if len(rounded) == before and not (stored.sensitive or is_head):
            skipped[stored.name] += weight.numel()
        return weight

    loader.read = watch
    model_config.load(loader)
    return skipped, skipped.total() / (skipped.total() + sum(rounded))


def llama(depth, width, inner, heads, kv_heads):
    sizes = {"num_hidden_layers": depth, "hidden_size": width, "intermediate_size": inner, "vocab_size": 256}
    return {"model_type": "llama", "num_attention_heads": heads, "num_key_value_heads": kv_heads} | sizes


def test_a_wide_model_spares_only_its_ends_on_every_rank(monkeypatch):
    eight_b = llama(32, 4096, 14336, 32, 8)
    skipped, share = skipped_layers(eight_b, monkeypatch)
    modules = {name.removeprefix("model.layers.").rpartition(".")[0] for name in skipped}
    assert modules == {"0.self_attn", "0.mlp", "30.mlp", "31.mlp"}
    assert share < 0.082
    assert skipped_layers(eight_b, monkeypatch, shard=Shard(7, 8))[0].keys() == skipped.keys()
    assert not skipped_layers(eight_b, monkeypatch, "int8")[0]
    assert not skipped_layers(llama(12, 4096, 14336, 32, 8), monkeypatch)[0]


def test_most_of_smollm2s_bytes_are_still_fp8(monkeypatch):
    _, share = skipped_layers(llama(30, 576, 1536, 9, 3), monkeypatch)
    assert 0 < 2 * share < 1 - share


@pytest.mark.parametrize("kind", ["gpt2", "gpt_bigcode", "gpt_neox", "mixtral", "phi3", "starcoder2"])
def test_a_narrow_model_spares_its_attention_whatever_the_names(kind, monkeypatch):
    model = make_model(kind)
    attentions = [name for name, module in model.named_modules() if type(module).__name__.endswith("Attention")]
    matrices = [name.removesuffix(".weight") for name, one in model.named_parameters() if one.ndim == 2]
    expected = {name for name in matrices if name.rpartition(".")[0] in attentions}
    assert expected == skipped_layers(model.config.to_dict(), monkeypatch)[0].keys() != set()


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
    cache_bytes = sum(cache.nbytes for cache in engine.runner.kv_cache.tensors)
    assert {cache.dtype for cache in engine.runner.kv_cache.tensors} == {FP8}
    assert f"{cache_bytes / 2**30:.2f} GiB of" in caplog.text
    assert 1e-3 < error(engine, tiny) < 0.4
    assert len(set(map(tuple, engine.generate(PROMPT, 4, seqs=3, beams={}).seqs))) == 3
