"""Test cases for the kernels of a forward pass. Head sizes are real models', and other sizes are odd on purpose."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from octavo.worker.graphs import cuda
from octavo.worker.kernels import reference
from octavo.worker.kernels.accuracy import Comparison, RandomInputs
from octavo.worker.kernels.interface import (
    FP4_GROUPS,
    FP8,
    NIBBLE_GROUPS,
    Activation,
    AttentionParams,
    Experts,
    GatedNorm,
    Kernels,
    LoraMapping,
    LoraTables,
    LoraTargets,
    Norm,
    Packed,
    PackedFormat,
    Routing,
)
from octavo.worker.kernels.reference import nibbles
from octavo.worker.loader.layouts import PanelLayout
from octavo.worker.lora.slots import tile_tokens
from octavo.worker.quantization import random_codes
from octavo.worker.quantization.formats import StoredFormat

Case = Callable[[Kernels, RandomInputs], list[Tensor]]

GROUPED = AttentionParams(heads=8, kv_heads=2, head_dim=128, scale=128**-0.5)
_NARROW = replace(GROUPED, heads=1, kv_heads=1)
_SMALL = AttentionParams(heads=3, kv_heads=1, head_dim=64, scale=0.125)
# Each row's queries and keys. Those with few queries decode, and the second is long enough to be split.
_ROWS = ((1, 5), (3, 700), (37, 37), (18, 83))
# Long enough for the kernel's main loop.
_LONG_PREFILL = ((200, 1500),)
# A step of one token, one of several tiles, and one that takes a GPU's largest tile.
MATMUL_TOKENS = (1, 70, 260)
CODES: tuple[StoredFormat, ...] = (*get_args(PackedFormat), "q4_0", "q8_0")


def against_reference(name: str, case: Case, kernels: Kernels, rounding: float = 0.0) -> Comparison:
    return Comparison(name, partial(case, kernels), partial(case, reference.KERNELS), rounding)


def _embed(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    """Looks up ids in tables of each dtype, each of which is one rank's shard of the vocabulary."""
    tables = [rand.float32(9, 70).to(dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    return [kernels.embed(table, rand.ints([5, 3, 11, 7]), torch.float32, 3) for table in tables]


def _normalize(has_bias: bool, kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    norm = Norm(rand.floats(1100), rand.floats(1100) if has_bias else None, 1e-5)
    return [kernels.normalize(rand.floats(3, 1100, scale=3), norm)]


def _add_normalized(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    norm, scale = Norm(rand.floats(550), None, 1e-5), rand.float32(1)
    return [kernels.add_normalized(rand.floats(3, 1100), rand.floats(3, 1100, scale=3), norm, scale)]


def _rescale(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    return [kernels.rescale(rand.floats(3, 1100), 4.0, softcap) for softcap in (0.0, 5.0)]


def _activate(activation: Activation, gated: bool, kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    return [kernels.activate(rand.floats(3, 2200, scale=2), activation, gated)]


def _gate(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    (x, gates), weight = rand.floats(3, 2304).chunk(2, dim=1), rand.float32(1152)
    norms = (GatedNorm(weight, 128, 1e-6, True), GatedNorm(weight, 576, 1e-5, False))
    return [kernels.gate(x, gates, "sigmoid", None), *(kernels.gate(x, gates, "silu", norm) for norm in norms)]


def _rotate(params: AttentionParams, rotated: int, normed: bool, kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    dim, angles = params.head_dim, rand.float32(5, rotated // 2)
    cos_sin = torch.cat([angles.cos(), angles.cos(), -angles.sin(), angles.sin()], dim=1)
    norms = (Norm(rand.floats(dim), None, 1e-6), Norm(rand.floats(dim), None, 1e-6)) if normed else None
    qkv, cache = rand.floats(5, (params.heads + 2 * params.kv_heads) * dim), rand.floats(9, 2, params.kv_heads, dim)
    return [kernels.rotate_and_store(qkv, params, cos_sin, norms, cache, rand.shuffled(9)[None, :5].long()), cache]


def attend(
    params: AttentionParams,
    kernels: Kernels,
    rand: RandomInputs,
    beams: bool = False,
    shapes: Sequence[tuple[int, int]] = _ROWS,
    in_fp8: bool = False,
) -> list[Tensor]:
    rows, keys, queries, cache = rand.attention(params, shapes, beams, FP8 if in_fp8 else None)
    return [kernels.plan_attention(rows, keys)(queries, cache, params)]


def _attend_with_extras(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    extras = replace(_SMALL, window=21, softcap=2.5, sinks=rand.float32(_SMALL.heads), bidirectional_images=True)
    return attend(extras, kernels, rand)


def _attend_as_encoder(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    return attend(replace(_SMALL, causal=False, bias=rand.float32(_SMALL.heads, 41)), kernels, rand)


def random_packed(rand: RandomInputs, codes: StoredFormat, outputs: int, inputs: int, group: int = 128) -> Packed:
    """`group` is for the formats that have no size of their own."""
    group = FP4_GROUPS.get(codes, group)
    return random_codes.random_packed(codes, outputs, inputs, group, lambda *shape: rand.below(256, *shape).byte())


def _embed_packed(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    """The types in which GGUF files usually have their embeddings. Each table is one rank's shard."""
    tables = [random_packed(rand, codes, 9, 256) for codes in ("q8_0", "q4_k", "q6_k")]
    return [kernels.embed_packed(table, rand.ints([5, 2, 3, 12, 11]), torch.float32, 3) for table in tables]


def _multiply_packed(codes: StoredFormat, kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    packed, bias = random_packed(rand, codes, 70, 384), rand.floats(70)
    return [kernels.multiply_packed(rand.floats(tokens, 384), packed, bias) for tokens in MATMUL_TOKENS]


def _unpack_nibbles(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    matrices = [random_packed(rand, "int4", 70, 512, group) for group in NIBBLE_GROUPS]
    types = [torch.float16] + [torch.bfloat16] * (rand.device.type == "cuda")
    return [kernels.unpack_nibbles(nibbles.repack(one, None, dtype)).float() for one in matrices for dtype in types]


def _mix_experts(
    layout: PanelLayout | None, codes: PackedFormat | None, kernels: Kernels, rand: RandomInputs
) -> list[Tensor]:
    count, width = 5, 128
    up, down = (
        random_packed(rand, codes, outputs, width) if codes else rand.floats(outputs, width, scale=0.1)
        for outputs in (2 * count * width, count * width)
    )
    experts, steps = Experts(count, up, down, "silu"), []
    if layout and kernels.multiply_panels:
        stacks = (one if isinstance(one, Packed) else list(one.chunk(count)) for one in (up, down))
        panels_up, panels_down = (layout.experts(one, count) for one in stacks)
        experts = Experts(count, panels_up, panels_down, "silu")
    for tokens in (3, 20):  # a step of few tokens takes its own path
        routes = torch.cat([rand.float32(tokens, count).argsort()[:, :2], rand.float32(tokens, 2)], dim=1)
        x, residual, shared = (rand.floats(tokens, width) for _ in range(3))
        steps.append(kernels.mix_experts(x, routes, experts, residual, shared, rand.floats(tokens, 1)))
    return steps


def _route(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    logits = rand.cast(rand.float32(9, 24).argsort() / 8)  # all different, since a tie may go either way
    grouped = Routing(4, sigmoid=True, scale=2.5, groups=3, top_groups=2, correction_bias=rand.float32(24))
    ids, weights = torch.cat([kernels.route(logits, routing) for routing in (Routing(4), grouped)]).chunk(2, dim=1)
    return [ids.int(), weights]


def _apply_lora(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    """Applies two adapters of different ranks to a merged layer and an embedding. Some tokens have no adapter."""
    places = [[[5, 0, 4000, -1], [20, 5008, 17008, 24000]], [[16, 16, 9616, 12000], [0, 0, 0, 0]]]
    tables = LoraTables(rand.floats(2, 25008, scale=0.1), rand.ints(places), 20)
    slots = np.array([1, -1, *[0] * 19, 1, -1], np.int32)
    apply_lora = kernels.plan_adapters(tables, LoraMapping(slots, *map(rand.ints, tile_tokens(slots))))
    projected, embedded = rand.floats(len(slots), 340), rand.floats(len(slots), 300)
    apply_lora(rand.floats(len(slots), 600), projected, LoraTargets(0, (0, 40, 340)))
    apply_lora(rand.below(600, len(slots)), embedded, LoraTargets(1, (0, 300)))
    return [projected, embedded]


def _layer(kernels: Kernels, in_graph: bool, rand: RandomInputs) -> list[Tensor]:
    x, matrix, norm = rand.floats(8, 256), rand.floats(512, 256, scale=0.1), Norm(rand.floats(256), None, 1e-5)
    out = torch.empty_like(x)

    def work() -> None:
        out.copy_(kernels.activate(kernels.normalize(x, norm) @ matrix.T, "silu", True))

    run = cuda.cuda_capture()(work) if in_graph else work
    x.copy_(rand.floats(8, 256))
    run()
    return [out]


def graph_comparison(kernels: Kernels) -> Comparison:
    """Checks that a CUDA graph replays Triton's kernels and torch's on new inputs."""
    return Comparison("a replayed layer", partial(_layer, kernels, True), partial(_layer, reference.KERNELS, False))


# The fields of `Kernels` that each case calls, and its name.
CASES: list[tuple[tuple[str, ...], str, Case]] = [
    (("embed",), "embeddings", _embed),
    (("embed_packed",), "quantised embeddings", _embed_packed),
    (("normalize",), "RMSNorm", partial(_normalize, False)),
    (("normalize",), "LayerNorm", partial(_normalize, True)),
    (("add_normalized",), "RMSNorm, added to a residual", _add_normalized),
    (("rescale",), "scaling and soft-capping", _rescale),
    (("activate",), "gated silu", partial(_activate, "silu", True)),
    (("activate",), "gated gelu_tanh", partial(_activate, "gelu_tanh", True)),
    (("activate",), "gelu", partial(_activate, "gelu", False)),
    (("activate",), "relu", partial(_activate, "relu", False)),
    (("gate",), "gates and gated RMSNorms", _gate),
    (("rotate_and_store",), "QK norm, RoPE and the KV write", partial(_rotate, GROUPED, 128, True)),
    (("rotate_and_store",), "partial RoPE", partial(_rotate, _SMALL, 16, False)),
    (("plan_attention",), "attention", partial(attend, GROUPED)),
    (("plan_attention",), "attention for a lone row", partial(attend, _SMALL, shapes=[(1, 1100)])),
    (("plan_attention",), "attention for a long prefill", partial(attend, _NARROW, shapes=_LONG_PREFILL)),
    (("plan_attention",), "attention for beams", partial(attend, _SMALL, beams=True)),
    (("plan_attention",), "attention with a window, a soft cap, sinks and images", _attend_with_extras),
    (("plan_attention",), "attention of an encoder", _attend_as_encoder),
    *((("multiply_packed",), f"matmul, {codes}", partial(_multiply_packed, codes)) for codes in CODES),
    (("unpack_nibbles",), "unpacking, int4", _unpack_nibbles),
    (("route",), "routing", _route),
    (("plan_adapters",), "adapters", _apply_lora),
]


def expert_cases(layout: PanelLayout | None) -> list[tuple[tuple[str, ...], str, Case]]:
    """`layout` arranges the weights for the CPU's kernels."""
    formats: dict[str, PackedFormat | None] = {"experts": None, "experts, int4": "int4", "experts, mxfp4": "mxfp4"}
    formats["experts, q5_k"] = "q5_k"
    return [(("mix_experts",), name, partial(_mix_experts, layout, codes)) for name, codes in formats.items()]
