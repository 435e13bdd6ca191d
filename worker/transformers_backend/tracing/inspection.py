"""Shows that a traced pass suits any batch, or says why it does not.

Traces of one sequence at several lengths are compared. That tells which sizes count the tokens, and whether the class
computes the same at every length. Each operator is then tried on random values, to see that it keeps tokens apart.
"""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from octavo.worker.transformers_backend.graph import (
    POSITIONS,
    TOKENS,
    AttentionOp,
    Node,
    Tokens,
    UnsupportedModelError,
    Weight,
    aten,
    call,
    describe,
    leaves,
    map_leaves,
    walk,
)
from octavo.worker.transformers_backend.tracing.forward import Mask, Shares, trace_logits

# Few models have another size that equals one of these.
TRACED_TOKENS, _FEWER_TOKENS = 13, 11
_SIZE_ARGUMENTS = {"size", "shape"}
_LARGEST_RANDOM = 1 << 22


def trace_any_batch(model: Any, shares: Shares | None = None) -> Node:
    """The graph of the logits, for any tokens of any sequences side by side."""
    nodes, fewer = (walk(trace_logits(model, tokens, shares)) for tokens in (TRACED_TOKENS, _FEWER_TOKENS))
    _check_attention(model, nodes)
    pairs = list(pair_nodes(nodes, fewer))
    if mixer := first_mixer([pair for pair in pairs if not _counts_positions(*pair)]):
        if torch.Tag.pointwise in getattr(mixer.op, "tags", ()):  # so one of its numbers differs
            raise _depends_on_length(mixer)
        raise UnsupportedModelError(f"{describe(mixer)} mixes tokens outside the attention interface")
    positions = next((one for one in nodes if one.op is POSITIONS), Node(POSITIONS, (), (TOKENS,), torch.int32))
    counters = {node for node, other in pairs if _counts_positions(node, other)}
    for node, other in pairs:
        if node in counters:
            node.become(_by_position(node, positions))
        else:
            _generalise_arguments(node, other)
        node.shape = _generalise(node, node.shape, other.shape)
    return nodes[-1]


def longest_alike(model: Any, lengths: Iterable[int]) -> tuple[int, str | None]:
    """The first of these lengths at which the class computes as for a short sequence, and why no earlier one does."""
    nodes, fewer = (walk(trace_logits(model, tokens)) for tokens in (TRACED_TOKENS, _FEWER_TOKENS))
    cause = None
    for tokens in lengths:
        try:
            for (node, long), short in zip(pair_nodes(nodes, walk(trace_logits(model, tokens))), fewer, strict=True):
                for sizes in zip(*(leaves((one.args, one.kwargs)) for one in (node, short, long)), strict=True):
                    if not isinstance(sizes[0], Node) and not _lie_on_a_line(tokens, *sizes):
                        raise _depends_on_length(node)
            return tokens, cause
        except UnsupportedModelError as error:
            cause = str(error)
    raise UnsupportedModelError(cause)


def first_mixer(pairs: Iterable[tuple[Node, Node]]) -> Node | None:
    """The first operator whose result on the last part of its inputs is not the last part of its whole result.

    Each pair is a node, and the same node in a trace with fewer tokens or fewer heads.
    """
    tried, random = set(), torch.Generator().manual_seed(0)
    for whole, part in pairs:
        shapes = [[(one.shape, one.dtype) for one in node.inputs] for node in (whole, part)]
        if not whole.is_torch or whole.op is operator.getitem or (shapes[0] == shapes[1] and whole.shape == part.shape):
            continue
        constants = [one for one in leaves((whole.args, whole.kwargs)) if not isinstance(one, Node)]
        if (key := repr((whole.op, shapes, constants))) not in tried:
            tried.add(key)
            if not _keeps_parts_apart(whole, part, random):
                return whole
    return None


def _keeps_parts_apart(whole: Node, part: Node, random: torch.Generator) -> bool:
    with contextlib.suppress(IndexError, RuntimeError):  # it may index a table of one row
        return _commutes_with_slicing(whole, part, random, highest=1)
    try:
        return _commutes_with_slicing(whole, part, random, highest=0)
    except (IndexError, RuntimeError) as error:
        raise UnsupportedModelError(f"{describe(whole)} fails on random values ({error})") from None


def _commutes_with_slicing(whole: Node, part: Node, random: torch.Generator, highest: int) -> bool:
    """`highest` is that of the integers among its inputs."""
    values = {one: _random_like(one, random, highest) for one in whole.inputs}
    parts = {own: _last_part(values[one], own.shape) for one, own in zip(whole.inputs, part.inputs, strict=True)}
    results = [leaves(call(*one, 0, torch.device("cpu"))) for one in ((whole, values), (part, parts))]
    tolerance = 0.05 if any(one.dtype.itemsize == 2 for one in (whole, *values)) else 1e-3
    return "empty" in whole.op.__name__ or all(
        torch.allclose(_last_part(one, own.shape), own, tolerance, tolerance, equal_nan=True)
        for one, own in zip(*results, strict=True)
    )


def _random_like(node: Node, random: torch.Generator, highest: int) -> Tensor:
    shape = node.shape if torch.Size(node.shape).numel() <= _LARGEST_RANDOM else node.shape[-1:]
    if node.dtype.is_floating_point or node.dtype.is_complex:
        return torch.randn(shape, generator=random).to(node.dtype).expand(node.shape)
    return torch.randint(highest + 1, shape, generator=random).to(node.dtype).expand(node.shape)


def _last_part(x: Tensor, shape: Iterable[int]) -> Tensor:
    part = x[tuple(slice(max(whole - size, 0), None) for whole, size in zip(x.shape, shape, strict=True))]
    return part if part.shape == x.shape else part.contiguous()


def _check_attention(model: Any, nodes: list[Node]) -> None:
    if not any(isinstance(node.op, AttentionOp) for node in nodes):
        raise UnsupportedModelError(f"{type(model).__name__} has no layer that uses the attention interface")
    if user := next((node for node in nodes if any(isinstance(one.op, Mask) for one in node.inputs)), None):
        raise UnsupportedModelError(f"{describe(user)} computes with the attention mask")
    used = {node.op.name for node in nodes if isinstance(node.op, Weight)}
    for module in {node.module for node in nodes if isinstance(node.op, AttentionOp)}:
        for name, _ in model.get_submodule(module).named_parameters(module, recurse=False):
            if name not in used:
                raise UnsupportedModelError(f"only the class's own attention function can use {name}")


def pair_nodes(
    nodes: list[Node], others: list[Node], are_alike: Callable[[Any, Any], bool] = operator.eq
) -> Iterator[tuple[Node, Node]]:
    """Pairs the nodes of two traces, which must have the same operators and wiring."""
    twins = dict(zip(nodes, others, strict=False))
    for node, other in twins.items():
        is_alike = are_alike(node.op, other.op) and len(node.shape) == len(other.shape) and node.dtype == other.dtype
        forms = [map_leaves(lambda _: None, (one.args, one.kwargs)) for one in (node, other)]
        if not is_alike or forms[0] != forms[1] or [twins[one] for one in node.inputs] != other.inputs:
            raise _depends_on_length(node if node.module else other)
        yield node, other


def _depends_on_length(node: Node) -> UnsupportedModelError:
    return UnsupportedModelError(f"what {node.module or 'it'} computes depends on the length of the whole sequence")


def _lie_on_a_line(tokens: int, size: Any, fewer: Any, other: Any) -> bool:
    if size == fewer:
        return bool(size == other)
    return bool((size - fewer) * (tokens - TRACED_TOKENS) == (other - size) * (TRACED_TOKENS - _FEWER_TOKENS))


def _counts_positions(node: Node, other: Node) -> bool:
    """Whether it is `arange(tokens)` or `table[:tokens]`, perhaps from an offset. In a batch, that means positions."""
    counts = [(size, own) for size, own in zip(node.shape, other.shape, strict=True) if size != own]
    if counts != [(TRACED_TOKENS, _FEWER_TOKENS)]:
        return False
    if node.op is aten.slice.Tensor:
        has_plain_step = node.args[4:] in ((), (1,))
        return has_plain_step and node.args[0].shape == other.args[0].shape and node.args[2] == other.args[2] >= 0
    is_arange = getattr(node.op, "overloadpacket", None) is aten.arange
    return is_arange and node.args[2:] in ((), (1,)) and (len(node.args) == 1 or node.args[0] == other.args[0])


def _by_position(node: Node, positions: Node) -> Node:
    is_slice = node.op is aten.slice.Tensor
    start = node.args[2] if is_slice else node.args[0] if len(node.args) > 1 else 0
    counted = Node(aten.add.Tensor, (positions, start), (TOKENS,), torch.int32)
    if is_slice:
        return Node(aten.index_select.default, (*node.args[:2], counted), node.shape, node.dtype)
    return Node(aten.to.dtype, (counted, node.dtype), node.shape, node.dtype)


def _generalise_arguments(node: Node, other: Node) -> None:
    """The number of tokens may shape a tensor. As a value it would mean the sequence's length, which a batch lacks."""
    names = [one.name for one in node.op._schema.arguments] if hasattr(node.op, "_schema") else []
    args = list(node.args)
    for at, (own, fewer) in enumerate(zip(node.args, other.args, strict=True)):
        if names and names[at] in _SIZE_ARGUMENTS:
            args[at] = _generalise(node, own, fewer)
        elif any(a != b for a, b in zip(leaves(own), leaves(fewer), strict=True) if not isinstance(a, Node)):
            raise _depends_on_length(node)
    if any(one != other.kwargs[name] for name, one in node.kwargs.items() if not isinstance(one, Node)):
        raise _depends_on_length(node)
    node.args = tuple(args)


def _generalise(node: Node, sizes: tuple[Any, ...], fewer: tuple[int, ...]) -> tuple[Any, ...]:
    changed = {at for at, size in enumerate(sizes) if size != fewer[at]}
    if len(changed) > 1 or any(sizes[at] * _FEWER_TOKENS != fewer[at] * TRACED_TOKENS for at in changed):
        raise UnsupportedModelError(f"{describe(node)} mixes tokens outside the attention interface")
    return tuple(Tokens(size // TRACED_TOKENS) if at in changed else size for at, size in enumerate(sizes))
