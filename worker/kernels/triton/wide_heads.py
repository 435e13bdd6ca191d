"""The online softmax that latent and sparse attention share, and its tiles.

With ROPE it is MLA: a cached vector is a latent of DIM values, which is both key and value, and then a rotated key.
The two parts are multiplied apart, since their sum is no power of two.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.worker.kernels import cards
from octavo.worker.kernels.interface import MOST_SCORES, AttentionParams
from octavo.worker.kernels.triton.attention import MOST_SPLITS
from octavo.worker.kernels.triton.fp8 import widen
from octavo.worker.kernels.triton.grids import power_of_two

_LOG2_E = tl.constexpr(1.4426950408889634)
# These have 227 KiB of shared memory, where others may have 99.
_ROOMY_CARDS = (cards.HOPPER, 100)


@triton.jit
def load_part(starts, live, DIM: tl.constexpr, BLOCK: tl.constexpr):
    dims = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + dims, live[:, None] & (dims < DIM), 0.0)


@triton.jit
def add_keys(
    q, rotated, top, total, acc, sources, visible, scale,
    DIM: tl.constexpr, ROPE: tl.constexpr, VALUE_OFFSET: tl.constexpr,
):  # fmt: skip
    """Adds the keys at `sources` to the softmax, whose running maximum is `top` and running sum is `total`."""
    dims = tl.arange(0, q.shape[1])[None, :]
    k = widen(tl.load(sources[:, None] + dims, dims < DIM, 0.0), q.dtype)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if ROPE > 0:
        rope_dims = tl.arange(0, rotated.shape[1])[None, :]
        rotated_keys = widen(tl.load(sources[:, None] + DIM + rope_dims, rope_dims < ROPE, 0.0), q.dtype)
        scores, v = tl.dot(rotated, tl.trans(rotated_keys), scores, input_precision="ieee"), k
    else:
        v = widen(tl.load(sources[:, None] + VALUE_OFFSET + dims, dims < DIM, 0.0), q.dtype)
    scores = tl.where(visible, scores * (scale * _LOG2_E), -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    acc = tl.dot(weights.to(q.dtype), v, acc * decay[:, None], input_precision="ieee")
    return new_top, total * decay + tl.sum(weights, 1), acc


@triton.jit
def finish(out, partials, log_sums, places, live, top, total, acc, is_whole, split, splits, DIM: tl.constexpr):
    """Stores the result, or else one split's part of it for `merge_splits`."""
    dims, total = tl.arange(0, acc.shape[1])[None, :], tl.maximum(total, 1e-30)
    acc, writable = acc * (1 / total)[:, None], live[:, None] & (dims < DIM)
    if is_whole:
        tl.store(out + places[:, None] * DIM + dims, acc, writable)
    else:
        tl.store(partials + (places * splits + split)[:, None] * DIM + dims, acc, writable)
        tl.store(log_sums + places * splits + split, top + tl.log2(total), live)


class Tiling(NamedTuple):
    pairs: int
    keys: int
    warps: int
    stages: int


@functools.cache
def tiling(device: torch.device, dim: int, element_bytes: int, pairs: int) -> Tiling:
    """For about that many (query, head) pairs that read the same keys."""
    row_bytes, roomy = max(power_of_two(dim) * element_bytes, 512), cards.capability(device) in _ROOMY_CARDS
    most_pairs = min((65536 if roomy else 32768) // row_bytes, 64)
    tile = max(min(power_of_two(pairs), most_pairs), 16)
    keys = max((32768 if roomy else 16384) // row_bytes, 16)
    return Tiling(tile, keys, 8 if tile * dim > 8192 else 4, 3 if roomy or row_bytes <= 1024 else 1)


def launch_options(params: AttentionParams, dim: int, tiles: Tiling) -> dict[str, object]:
    rope_dim = params.latent.rope_dim if params.latent else 0
    blocks = {"DIM_BLOCK": max(power_of_two(dim), 16), "ROPE_BLOCK": max(power_of_two(rope_dim), 16)}
    sizes = {"HEADS": params.heads, "DIM": dim, "ROPE": rope_dim, "PAIR_BLOCK": tiles.pairs, "KEY_BLOCK": tiles.keys}
    return blocks | sizes | {"num_warps": tiles.warps, "num_stages": tiles.stages}


def most_splits(out: Tensor, tokens: int) -> int:
    """How many ways each token's keys may be split, within the memory for partial sums."""
    return min(max(MOST_SCORES // (2 * tokens * out.shape[1] * out.shape[2]), 1), MOST_SPLITS)


def split_buffers(out: Tensor, tokens: int, splits: int) -> tuple[Tensor, Tensor]:
    shape = (tokens if splits > 1 else 1, out.shape[1], splits, out.shape[2])
    return out.new_empty(shape, dtype=torch.float32), out.new_empty(shape[:3], dtype=torch.float32)
