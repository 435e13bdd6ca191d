"""Finds the parts of a graph that Octavo's kernels can compute.

Nothing is matched by its name or by the way in which it is written. A part is run on random inputs, from very small to
very large, and is replaced only if it gives what the kernel's reference does.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from octavo.worker.kernels import reference
from octavo.worker.kernels.interface import Activation, Norm
from octavo.worker.layers.rope import Rope
from octavo.worker.transformers_backend.graph import (
    POSITIONS,
    TOKEN_IDS,
    TOKENS,
    AddOp,
    AttentionOp,
    Constant,
    EmbeddingOp,
    LayerOp,
    LinearOp,
    Node,
    NormOp,
    Tokens,
    Weight,
    aten,
    depending_on,
    evaluate,
    find_users,
    leaves,
    walk,
)

# Rows of a probe run from a size that shows a norm's epsilon to one that shows any clamp.
_SCALES = torch.logspace(-4, 5, 28)[:, None]
_TOLERANCE = 2e-5


def probe(width: int, seed: int = 0) -> Tensor:
    return torch.randn(len(_SCALES), width, generator=torch.Generator().manual_seed(seed)) * _SCALES


def are_same(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool(((actual - expected).norm(dim=1) <= _TOLERANCE * expected.norm(dim=1)).all())


def matching_activation(x: Tensor, result: Tensor) -> Activation | None:
    """The activation that gives this result, gated if `x` is twice as wide."""
    is_gated = x.shape[1] == 2 * result.shape[1]
    found = (one for one in get_args(Activation) if are_same(result, reference.KERNELS.activate(x, one, is_gated)))
    return next(found, None)


class TracedRope(Rope, frozen=True, kw_only=True):
    """Its table is computed by the class's own operators, whatever their scheme. `pairs` is half the rotated size."""

    cos: Node
    sin: Node
    pairs: int
    # Whether the values that rotate together are neighbours, and not half the rotated size apart.
    interleaved: bool
    # How many times in a row each angle is repeated in `cos` and `sin`.
    repeats: int
    # The class's own operators have no use for these.
    max_position_embeddings: int = 1
    original_max_position_embeddings: int = 1

    def table(self, head_dim: int, positions: int, device: torch.device) -> Tensor:
        cos, sin = self.angles(torch.arange(positions, dtype=torch.int32))
        return torch.cat([cos, cos, -sin, sin], dim=1).to(device)

    def angles(self, positions: Tensor) -> list[Tensor]:
        return [
            _run(_flat(one), {}, positions)[:, :: self.repeats][:, : self.pairs].float() for one in (self.cos, self.sin)
        ]

    def order(self, head_dim: int) -> Tensor:
        """The order of a head's values in which the first of all pairs come before the second of all."""
        places = torch.arange(head_dim)
        rotated = places[: 2 * self.pairs].view(-1, 2).T.flatten()
        return torch.cat([rotated, places[2 * self.pairs :]]) if self.interleaved else places

    def rotate(self, head_dim: int, positions: Tensor, x: Tensor) -> Tensor:
        cos, sin = (one[:, None] for one in self.angles(positions))
        heads = x.unflatten(1, (-1, head_dim))[:, :, self.order(head_dim)]
        first, second, rest = heads.split([self.pairs, self.pairs, head_dim - 2 * self.pairs], dim=2)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)
        return rotated[:, :, self.order(head_dim).argsort()].flatten(1)


def _run(node: Node, given: dict[Node, Tensor], positions: Tensor) -> Tensor:
    inputs = {one: positions for one in walk(node, given.__contains__) if one.op is POSITIONS}
    result: Tensor = evaluate(node, given | inputs, len(positions), widen=True)
    return result


def _token_axis(node: Node) -> int:
    return next(axis for axis, size in enumerate(node.shape) if isinstance(size, Tokens))


def _flat(node: Node) -> Node:
    """The same values as [tokens, width]."""
    width = math.prod(size.factor if isinstance(size, Tokens) else size for size in node.shape)
    axis, moved = _token_axis(node), node
    if any(size != 1 for size in node.shape[:axis]):
        moved = Node(aten.movedim.int, (node, axis, 0), _tokens_first(node), node.dtype)
    return Node(aten.reshape.default, (moved, (TOKENS, width)), (TOKENS, width), node.dtype)


def _shaped_like(flat: Node, node: Node) -> Node:
    moved = Node(aten.reshape.default, (flat, _tokens_first(node)), _tokens_first(node), node.dtype)
    return Node(aten.movedim.int, (moved, 0, _token_axis(node)), node.shape, node.dtype)


def _tokens_first(node: Node) -> tuple[object, ...]:
    axis = _token_axis(node)
    return (node.shape[axis], *node.shape[:axis], *node.shape[axis + 1 :])


class Fuser:
    """Each method is one pass over the graph. `dtype` is that of the activations."""

    def __init__(self, output: Node, dtype: torch.dtype, context: int) -> None:
        self._output, self._dtype = output, dtype
        self._positions = torch.logspace(0, math.log10(context), len(_SCALES)).int().clamp(1, context) - 1
        linears = [node for node in walk(output) if isinstance(node.op, LinearOp)]
        uses = Counter(node.op.parts[0][0].name for node in linears)
        for node in linears:
            node.op = replace(node.op, is_reused=uses[node.op.parts[0][0].name] > 1)

    def fuse_blocks(self) -> None:
        """Leaves each norm, attention and MLP as our layers, with nothing between them where the class has nothing."""
        self._each(lambda node: node.module_input is not None, self._fuse_norm)
        self._each(lambda node: isinstance(node.op, AttentionOp), self._fuse_rope)
        self._each(lambda node: isinstance(node.op, AttentionOp), self._merge_qkv)
        self._each(lambda node: isinstance(node.op, LinearOp), self._fuse_activation)
        self._each(lambda node: node.op is aten.add.Tensor, self._flatten_sum)
        self._each(lambda node: isinstance(node.op, LayerOp), self._skip_reshapes)

    def fuse_neighbours(self, ranks: int) -> None:
        """Gives linear layers the norm before them and the residual after them."""
        self._each(lambda node: isinstance(node.op, AddOp), partial(self._fuse_residual, ranks=ranks))
        self._each(lambda node: isinstance(node.op, LinearOp), self._fuse_input_norm)

    def _each(self, suits: Callable[[Node], bool], fuse: Callable[[Node], None]) -> None:
        nodes = walk(self._output)
        self._users, self._order = find_users(nodes), {node: place for place, node in enumerate(nodes)}
        self._activations = depending_on(nodes, [TOKEN_IDS])
        self._by_position = depending_on(nodes, [POSITIONS]) - self._activations
        for node in filter(suits, nodes):
            fuse(node)

    def _sources(self, node: Node, tables: Sequence[Node] = ()) -> list[Node]:
        """The one or two layers from which torch computes this value, with constants and those `tables` by position.

        There are none if it needs anything else.
        """
        found: list[Node] = []

        def is_source(one: Node) -> bool:
            is_varying = one in self._by_position or not (one.is_torch or isinstance(one.op, Constant))
            found.extend([one] if is_varying and one not in tables else [])
            return is_varying or len(found) > 2

        walk(node, is_source)
        return found if len(found) <= 2 and all(isinstance(one.op, LayerOp) for one in found) else []

    def _try(self, node: Node, given: dict[Node, Tensor]) -> Tensor:
        """The value at a spread of positions. It is empty, and so matches nothing, if the inputs do not suit."""
        try:
            return _run(node, given, self._positions)
        except (IndexError, RuntimeError):
            return torch.empty(0, 0)

    def _are_private(self, sources: Sequence[Node], user: Node) -> bool:
        """Whether nothing but `user` needs these values, or what is computed from them on the way to it."""
        between = set(walk(user, lambda one: one is not user and not one.is_torch))
        needed = (one for one in between if one in sources or (one.is_torch and one in self._activations))
        return all(set(self._users[one]) <= between for one in needed)

    def _fuse_norm(self, node: Node) -> None:
        """Tries each innermost module whose result has its input's shape, with random weights."""
        given = node.module_input
        if given is None or given not in self._activations or not node.dtype == given.dtype == self._dtype:
            return
        inside = [one for one in walk(node, lambda one: one is given or not one.is_torch) if one is not given]
        weights, size = [one for one in inside if not one.is_torch], node.shape[-1]
        if isinstance(size, Tokens) or any(not isinstance(one.op, Weight) or one.shape != (size,) for one in weights):
            return
        flat = _flat(given)
        x, values = probe(flat.shape[1]), {one: probe(size, seed)[12] for seed, one in enumerate(weights, 1)}
        source = Node(TOKEN_IDS, (), flat.shape, flat.dtype)
        shaped = _run(_shaped_like(source, given), {source: x}, self._positions)
        result = self._try(_flat(node), values | {given: shaped})
        numbers = {one for own in inside for one in leaves((own.args, own.kwargs)) if isinstance(one, float)}
        by_name = {one.op.name: value for one, value in values.items()}
        for op in _possible_norms(size, list(by_name), {one for one in numbers if 0 < one < 0.1}):
            params = norm_params(op, by_name.__getitem__, torch.float32, torch.device("cpu"))
            if are_same(result, reference.KERNELS.normalize(x.unflatten(1, (-1, size)), params).flatten(1)):
                node.become(_shaped_like(Node(op, (flat,), flat.shape, node.dtype), node))
                return

    def _columns(self, node: Node, start: int, rope: TracedRope | None = None, size: int = 0) -> Node | None:
        """The layer's result that `rope` rotates into this value, or its columns from `start` if it is wider."""
        sources = self._sources(node, (rope.cos, rope.sin) if rope else ())
        if len(sources) != 1 or sources[0].dtype != node.dtype:
            return None
        (source,), width = sources, node.shape[1]
        x, start = probe(source.shape[1]), start if source.shape[1] > width else 0
        if start + width > x.shape[1]:
            return None
        own = x[:, start : start + width]
        if not are_same(self._try(node, {source: x}), rope.rotate(size, self._positions, own) if rope else own):
            return None
        columns = Node(aten.slice.Tensor, (source, 1, start, start + width), node.shape, node.dtype)
        return source if source.shape == node.shape else columns

    def _fuse_rope(self, node: Node) -> None:
        """Also takes the norms of queries and keys, which the kernel applies before it rotates them."""
        (q, k, v), size = node.args, node.op.heads.dim
        for rope in (None, *self._possible_ropes(q, size)):
            if (plain_q := self._columns(q, 0, rope, size)) and (plain_k := self._columns(k, q.shape[1], rope, size)):
                q, k, node.op = plain_q, plain_k, replace(node.op, rope=rope)
                break
        are_normed = all(isinstance(one.op, NormOp) and one.op.size == size and not one.op.is_centred for one in (q, k))
        if are_normed and q.op.eps == k.op.eps and not (node.op.rope and node.op.rope.interleaved):
            node.op, q, k = replace(node.op, qk_norms=(q.op, k.op)), q.args[0], k.args[0]
        starts = itertools.accumulate((q.shape[1], k.shape[1]), initial=0)
        node.args = tuple(self._columns(one, start) or one for one, start in zip((q, k, v), starts, strict=True))

    def _possible_ropes(self, q: Node, size: int) -> Iterator[TracedRope]:
        inside = walk(q, lambda one: one in self._by_position or not one.is_torch)
        tables = [one for one in inside if one in self._by_position and one.dtype.is_floating_point]
        if len(tables) != 2 or not self._sources(q, tables):
            return
        width, other_width = (_flat(table).shape[1] for table in tables)
        if width != other_width or any(isinstance(one.op, Weight) for table in tables for one in walk(table)):
            return
        layouts = ((width // 2, False, 1), (width, False, 1), (width // 2, True, 2), (width, True, 1))
        for (pairs, interleaved, repeats), (cos, sin) in itertools.product(layouts, itertools.permutations(tables)):
            if 0 < 2 * pairs <= size:
                yield TracedRope(cos=cos, sin=sin, pairs=pairs, interleaved=interleaved, repeats=repeats)

    def _merge_qkv(self, node: Node) -> None:
        """Attention overwrites its input, so nothing else may need that."""
        parts, widths = node.args, [one.shape[1] for one in node.args]
        whole, bounds = parts[0].inputs[0], itertools.pairwise(itertools.accumulate(widths, initial=0))
        are_slices = all(
            one.op is aten.slice.Tensor and one.args == (whole, 1, *own) for one, own in zip(parts, bounds, strict=True)
        )
        if are_slices and whole.shape[1] == sum(widths) and self._are_private([whole], node):
            node.args = (whole,)
        elif self._are_private(parts, node) and (merged := _merged(parts)):
            node.args = (merged,)
        else:
            node.args = (Node(aten.cat.default, (parts, 1), (TOKENS, sum(widths)), node.dtype),)

    def _fuse_activation(self, node: Node) -> None:
        """Merges the one or two linear layers before this one, with the activation or gate between them and it."""
        sources, width = self._sources(node.args[0]), node.args[0].shape[1]
        if not (sources and _merged(sources) and self._are_private(sources, node)):
            return
        values = {one: probe(one.shape[1], seed) for seed, one in enumerate(sources)}
        result = self._try(node.args[0], values)
        for ordered in itertools.permutations(sources):
            x, merged = torch.cat([values[one] for one in ordered], dim=1), _merged(ordered)
            if merged and x.shape[1] in (width, 2 * width) and (activation := matching_activation(x, result)):
                merged.op = replace(merged.op, activation=activation, gated=x.shape[1] > width)
                merged.shape, node.args = (TOKENS, width), (merged,)
                return

    def _flatten_sum(self, node: Node) -> None:
        """Sums of the residual stream have a kernel."""
        alike = [one for one in node.inputs if (one.shape, one.dtype) == (node.shape, self._dtype)]
        is_stream = node in self._activations and node.shape[:-1] in ((TOKENS,), (1, TOKENS))
        if len(alike) == 2 and is_stream and not node.kwargs:
            parts = tuple(map(_flat, alike))
            node.become(_shaped_like(Node(AddOp(), parts, parts[0].shape, node.dtype), node))

    def _skip_reshapes(self, node: Node) -> None:
        if isinstance(node.op, EmbeddingOp):  # it reads the ids from the batch
            node.args = tuple(one for one in walk(node) if one.op is TOKEN_IDS)
        found = [self._columns(one, 0) if one.is_torch else None for one in node.args]
        node.args = tuple(new if new and not new.is_torch else old for old, new in zip(node.args, found, strict=True))

    def _fuse_residual(self, node: Node, ranks: int) -> None:
        choices = [(x, y) for x, y in itertools.permutations(node.args) if self._may_overwrite(x, y, node)]
        for x, y in choices:
            is_plain = isinstance(y.op, LinearOp) and y.op == LinearOp(y.op.parts[:1], y.op.columns)
            is_free = len(y.args) == len(self._users[y]) == 1 and y.args[0] is not x
            if is_plain and is_free and (y.op.columns or ranks == 1):
                node.op, node.args = replace(y.op, columns=y.op.columns or range(y.args[0].shape[1])), (y.args[0], x)
                return
        if choices:
            node.op, node.args = AddOp(in_place=True), choices[0]

    def _may_overwrite(self, x: Node, y: Node, total: Node) -> bool:
        """Whether all else that reads `x` is a layer that `y` needs. What torch makes of `x` might be a view of it."""
        earlier = set(walk(y, lambda one: self._order[one] <= self._order[x]))
        others = [one for one in self._users[x] if one is not total]
        return x is not y and isinstance(x.op, LayerOp) and all(one in earlier and not one.is_torch for one in others)

    def _fuse_input_norm(self, node: Node) -> None:
        x = node.args[0]
        if isinstance(x.op, NormOp) and x.op.size == x.shape[1] and len(self._users[x]) == 1 and not node.op.columns:
            node.op, node.args = replace(node.op, norm=x.op), x.args


def _merged(nodes: Sequence[Node]) -> Node | None:
    """One linear layer that computes these side by side, if they are linear layers of one input."""
    if not all(isinstance(one.op, LinearOp) and one.op == LinearOp(one.op.parts) for one in nodes):
        return None
    parts = tuple(part for one in nodes for part in one.op.parts)
    if len({one.args[0] for one in nodes}) > 1 or len({stored.has_bias for stored, _ in parts}) > 1:
        return None
    if len(set(nodes)) < len(nodes):
        return None
    return Node(LinearOp(parts), nodes[0].args, (TOKENS, sum(one.shape[1] for one in nodes)), nodes[0].dtype)


def _possible_norms(size: int, weights: list[str], epsilons: set[float]) -> Iterator[NormOp]:
    """An operator's default epsilon does not show among its arguments, so torch's own is always tried."""
    if len(weights) > 2:
        return
    for names, eps, is_centred, offset in itertools.product(
        itertools.permutations(weights), (*sorted(epsilons), 1e-5), (False, True), (0.0, 1.0)
    ):
        weight, bias = (*names, None, None)[:2]
        if is_centred or not bias:
            yield NormOp(size, eps, is_centred, weight, offset, bias)


def norm_params(op: NormOp, read: Callable[[str], Tensor], dtype: torch.dtype, device: torch.device) -> Norm:
    """`read` gives a weight by its name. An RMSNorm's gain with an offset stays exact, in float32."""
    zeros = torch.zeros(op.size, dtype=dtype, device=device)
    gain = read(op.weight).float() + op.offset if op.weight else zeros + 1
    bias = read(op.bias).to(dtype) if op.bias else zeros if op.is_centred else None
    return Norm(gain if op.offset and not op.is_centred else gain.to(dtype), bias, op.eps)
