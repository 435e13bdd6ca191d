"""The work between matmuls: norms, activations, RoPE and the KV write."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from octavo.worker.kernels.interface import Activation, AttentionRule, Norm
from octavo.worker.kernels.twins.fp8 import write_cells

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.weight.dtype != x.dtype:
        return normalize(x.to(norm.weight.dtype), norm).to(x.dtype)
    if norm.bias is None:
        return torch.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
    return torch.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    """When gated, the first half of each row is activated and multiplies the second."""
    if not gated:
        return _ACTIVATIONS[activation](x)
    gate, up = x.chunk(2, dim=1)
    return _ACTIVATIONS[activation](gate).mul_(up)


def rotate_and_store(
    qkv: Tensor,
    rule: AttentionRule,
    turns: Tensor | None,
    qk_norms: tuple[Norm, Norm] | None,
    cache: Tensor,
    cells: Tensor,
) -> Tensor:
    """Norms and rotates the queries and keys, writes keys and values to `cells`, and returns the queries.

    `qkv` is overwritten. `turns` is [tokens, 2, rotated]: the cosines, then the sines with their first half negated.
    Only a head's first `rotated` dimensions turn.
    """
    heads = qkv.view(len(qkv), -1, rule.head_dim)
    qk = heads[:, : rule.heads + rule.kv_heads]
    if qk_norms:
        for part, norm in zip(qk.split([rule.heads, rule.kv_heads], dim=1), qk_norms, strict=True):
            part.copy_(normalize(part, norm))
    if turns is not None:
        part = qk[:, :, : turns.shape[2]]
        part.copy_((part * turns[:, :1]).addcmul_(part.roll(turns.shape[2] // 2, dims=2), turns[:, 1:]))
    write_cells(cache, cells, heads[:, rule.heads :].unflatten(1, (2, rule.kv_heads)))
    return heads[:, : rule.heads]
