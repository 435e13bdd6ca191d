"""Test cases for the kernels of latent and sparse attention. The sizes of heads are real models'."""

from functools import partial

import torch
from torch import Tensor

from octavo.worker.doctor.layers import GROUPED, Case
from octavo.worker.kernels.accuracy import RandomInputs
from octavo.worker.kernels.interface import (
    AttentionParams,
    HeadTransform,
    Kernels,
    KeyBudget,
    LatentShape,
    Norm,
    UpProjection,
)
from octavo.worker.loader.layouts import PanelLayout

_LATENT = AttentionParams(heads=5, kv_heads=5, head_dim=192, scale=0.07, latent=LatentShape(512, 64, 128))
_INDEXER = AttentionParams(heads=20, kv_heads=1, head_dim=128, scale=1.0)
# Each row's queries and keys. The first two decode, and the second is long enough to be split.
_ROWS = ((1, 5), (2, 300), (6, 23))


def _cos_sin(rand: RandomInputs, rows: int) -> Tensor:
    angles = rand.float32(rows, 32)
    return torch.cat([angles.cos(), angles.cos(), -angles.sin(), angles.sin()], dim=1)


def _store(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    """As MLA does, and then as an indexer does."""
    latent_norm, key_norm = Norm(rand.floats(512), None, 1e-6), Norm(rand.floats(128), rand.floats(128), 1e-6)
    results = []
    for query, key in (
        (HeadTransform(192, None, 128, True), HeadTransform(576, latent_norm, 512, True)),
        (HeadTransform(128, Norm(rand.floats(128), None, 1e-6), 0), HeadTransform(128, key_norm, 0)),
    ):
        inputs, cache = (rand.floats(3, 9 * query.dim), rand.floats(3, key.dim)), rand.floats(7, 1, 1, key.dim)
        slot_mapping = rand.shuffled(7)[None, :3].long()
        results += [kernels.store_latents(*inputs, query, key, _cos_sin(rand, 3), cache, slot_mapping, 0), cache]
    return results


def _selected(rand: RandomInputs) -> Tensor:
    """Every other key, up to 140 of them."""
    positions = rand.ints([at for queries, keys in _ROWS for at in range(keys - queries, keys)])[:, None]
    return (every_other := rand.ints(range(0, 280, 2))).where(every_other <= positions, -1)


def _attend_latent(layout: PanelLayout | None, sparse: bool, kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    rows, keys, queries, cache, *halves = rand.latent_attention(_LATENT, _ROWS, True, None)
    up = UpProjection(*(layout.by_head(half) if layout and kernels.multiply_panels else half for half in halves))
    plan, selected = kernels.plan_attention(rows, keys), _selected(rand) if sparse else None
    return [kernels.attend_latent(plan, queries, cache, _LATENT, up, selected)]


def _attend_selected(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    rows, keys, queries, cache = rand.attention(GROUPED, _ROWS, True, None)
    return [kernels.attend_selected(kernels.plan_attention(rows, keys), queries, cache, GROUPED, _selected(rand))]


def _pool(kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    rows, keys, queries, cache = rand.attention(_INDEXER, _ROWS, False, None)
    cache, transform = cache[:, :1].contiguous(), HeadTransform(128, Norm(rand.floats(128), None, 1e-6), 0)
    kernels.pool_keys(kernels.plan_attention(rows, keys), queries, cache, _INDEXER, transform, _cos_sin(rand, 300), 4)
    return [cache]


def _select(group: int, kernels: Kernels, rand: RandomInputs) -> list[Tensor]:
    """The inputs are whole numbers, so that no rounding decides a tie."""
    rows, keys, queries, cache = rand.attention(_INDEXER, _ROWS, True, None)
    weights = rand.floats(len(queries), _INDEXER.heads).round() if group == 1 else None
    inputs = (queries.flatten(1).round(), weights, cache[:, :1].round().contiguous(), _INDEXER, KeyBudget(16, group))
    selected = kernels.select_keys(kernels.plan_attention(rows, keys), *inputs)
    assert selected is not None
    return [selected.int()]


def cases(layout: PanelLayout | None) -> list[tuple[tuple[str, ...], str, Case]]:
    return [
        (("store_latents",), "norms, RoPE and the write of latents", _store),
        (("attend_latent",), "latent attention", partial(_attend_latent, layout, False)),
        (("attend_latent",), "sparse latent attention", partial(_attend_latent, layout, True)),
        (("attend_selected",), "sparse attention", _attend_selected),
        (("pool_keys",), "pooling an indexer's keys", _pool),
        (("select_keys",), "an indexer's choice of keys", partial(_select, 1)),
        (("select_keys",), "an indexer's choice of groups", partial(_select, 4)),
    ]
