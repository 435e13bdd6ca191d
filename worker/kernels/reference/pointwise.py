"""The work between matmuls: embeddings, norms, activations, RoPE and the KV write."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from octavo.worker.kernels.interface import Activation, AttentionParams, GateActivation, GatedNorm, HeadTransform, Norm
from octavo.worker.kernels.reference.fp8 import store_kv

_ACTIVATIONS: dict[GateActivation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square_(),
    "sigmoid": torch.sigmoid,
    "identity": torch.clone,
}


def embed(table: Tensor, ids: Tensor, dtype: torch.dtype, first_id: int | None) -> Tensor:
    """The table's rows for these ids. With `first_id` it is one rank's shard, and the other ranks' ids give zeros."""
    if first_id is None:
        return functional.embedding(ids, table).to(dtype)
    own = (ids - first_id).clamp_(0, len(table) - 1)
    return functional.embedding(own, table).to(dtype).masked_fill_((own + first_id != ids)[..., None], 0)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.weight.dtype != x.dtype:
        return normalize(x.to(norm.weight.dtype), norm).to(x.dtype)
    if norm.bias is None:
        return torch.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
    return torch.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)


def add_normalized(residual: Tensor, x: Tensor, norm: Norm, scale: Tensor | None) -> Tensor:
    """(residual + norm(x)) * scale, in place. Each run of the norm's size is normed alone. `scale` is one float32."""
    residual.add_(normalize(x.unflatten(1, (-1, len(norm.weight))), norm).flatten(1))
    return residual if scale is None else residual.mul_(scale)


def rescale(x: Tensor, factor: float, softcap: float) -> Tensor:
    """x * factor, in place, and then softcap * tanh(x / softcap) unless `softcap` is 0."""
    return x.mul_(factor / softcap).tanh_().mul_(softcap) if softcap else x.mul_(factor)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    """When gated, the first half of each row is activated and multiplies the second."""
    if not gated:
        return _ACTIVATIONS[activation](x)
    gate, up = x.chunk(2, dim=1)
    return _ACTIVATIONS[activation](gate).mul_(up)


def gate(x: Tensor, gates: Tensor, activation: GateActivation, norm: GatedNorm | None) -> Tensor:
    """x * activation(gates), with the norm before or after that product."""
    factors = _ACTIVATIONS[activation](gates.float())
    if norm is None:
        return (x * factors).to(x.dtype)
    groups = (x.float() if norm.before_gate else x * factors).unflatten(1, (-1, norm.group))
    y = torch.rms_norm(groups, [norm.group], None, norm.eps).flatten(1) * norm.weight
    return (y * factors if norm.before_gate else y).to(x.dtype)


def rotate_and_store(
    qkv: Tensor,
    params: AttentionParams,
    cos_sin: Tensor | None,
    qk_norms: tuple[Norm, Norm] | None,
    cache: Tensor,
    slot_mapping: Tensor,
) -> Tensor:
    """Norms and rotates the queries and keys, writes keys and values to the cache, and returns the queries.

    `qkv` is overwritten. `cos_sin` is [tokens, 2 * rotated]: the cosines, then the sines with their first half negated.
    Only a head's first `rotated` dimensions are rotated. One more column, if it has one, scales the queries.
    With no KV heads, nothing is written.
    """
    heads = qkv.view(len(qkv), -1, params.head_dim)
    qk = heads[:, : params.heads + params.kv_heads]
    if qk_norms:
        for part, norm in zip(qk.split([params.heads, params.kv_heads], dim=1), qk_norms, strict=True):
            part.copy_(normalize(part, norm))
        if params.norms_values:
            values = heads[:, params.heads + params.kv_heads :]
            values.copy_(torch.rms_norm(values, [params.head_dim], None, qk_norms[0].eps))
    if cos_sin is not None:
        rotated = cos_sin.shape[1] // 2
        cos, sin, *query_scale = cos_sin[:, None].split(rotated, dim=2)
        part = qk[:, :, :rotated]
        part.copy_((part * cos).addcmul_(part.roll(rotated // 2, dims=2), sin))
        if query_scale:
            heads[:, : params.heads].mul_(*query_scale)
    if params.kv_heads:
        store_kv(cache, slot_mapping[params.page_table], heads[:, params.heads :].unflatten(1, (2, params.kv_heads)))
    return heads[:, : params.heads]


def transform_heads(x: Tensor, transform: HeadTransform, cos_sin: Tensor) -> Tensor:
    """Takes and returns [tokens, heads * dim]."""
    heads, rotated = x.to(torch.float32, copy=True).view(len(x), -1, transform.dim), cos_sin.shape[1] // 2
    if norm := transform.norm:
        part = heads[:, :, : len(norm.weight)]
        part.copy_(
            normalize(part, Norm(norm.weight.float(), None if norm.bias is None else norm.bias.float(), norm.eps))
        )
    if transform.rope_start >= 0:
        part = heads[:, :, transform.rope_start : transform.rope_start + rotated]
        cos, _, _, sin = cos_sin[:, None, : 2 * rotated].chunk(4, dim=2)
        first, second = (part[:, :, 0::2], part[:, :, 1::2]) if transform.interleaved else part.chunk(2, dim=2)
        first[:], second[:] = first * cos - second * sin, second * cos + first * sin
    return heads.flatten(1).to(x.dtype)
