"""Loads a traced graph through Octavo's layers, as a model like any other."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from octavo.worker.layers import Attention, Batch, Layer, Linear, RowParallelLinear, VocabParallelEmbedding
from octavo.worker.layers.embedding import load_vocabulary
from octavo.worker.layers.linear import merge
from octavo.worker.layers.norm import NormLayer
from octavo.worker.loader.checkpoint import RandomWeights
from octavo.worker.loader.loader import Loader
from octavo.worker.models.base import Model
from octavo.worker.transformers_backend.experts import EagerExperts, RoutedExperts, describe_experts
from octavo.worker.transformers_backend.fusion import norm_params
from octavo.worker.transformers_backend.graph import (
    POSITIONS,
    TOKEN_IDS,
    TOKENS,
    AddOp,
    AttentionOp,
    Constant,
    EmbeddingOp,
    ExpertsOp,
    Input,
    LayerOp,
    LinearOp,
    Node,
    NormOp,
    Weight,
    aten,
    call,
    find_users,
    map_leaves,
    walk,
)
from octavo.worker.transformers_backend.program import LoadedLayer, Program
from octavo.worker.transformers_backend.stages import RECEIVED, cut_stage

_INPUTS = (TOKEN_IDS, POSITIONS)


class TransformersModel(Model):
    """`logits` is the graph, fused and split among the ranks. `state` has the class's tensors, without values.

    `width` is that of the hidden states, at which a pipeline cuts the graph.
    """

    def __init__(self, logits: Node, state: dict[str, Tensor], loader: Loader, width: int) -> None:
        head = _find_head(logits)
        tail = _elementwise_tail(logits, head)
        logits = _contiguous(tail or logits)
        for node in walk(logits):
            if isinstance(node.op, LayerOp):
                node.args = tuple(map(_contiguous, node.args))
        nodes, hidden = walk(logits), head.args[0] if head else logits
        embeddings = [(one.op, one.shape[1]) for one in nodes if isinstance(one.op, EmbeddingOp)]
        if loader.stage.partition:
            loader.divided.add("graph")
            if passed_on := cut_stage(nodes, loader.stage, width, loader.dtype):
                hidden = logits = passed_on
            nodes = walk(logits)
        weights = _Weights(nodes, state, loader, head if tail else None, embeddings)
        self.layers, self.weight_names = weights.layers, weights.names
        inputs = [next((one for one in nodes if one.op is op), Node(op, (), (TOKENS,), torch.int32)) for op in _INPUTS]
        inputs += [one for one in nodes if one.op is RECEIVED]
        self._body = Program(inputs, hidden, weights.loaded, weights.constants)
        self._head = Program([hidden], logits, weights.loaded, weights.constants)

    def forward(self, batch: Batch) -> Tensor:
        return self._body(
            batch, batch.token_ids, batch.positions, *([] if batch.received is None else [batch.received])
        )

    def compute_logits(self, batch: Batch, x: Tensor) -> Tensor:
        """A head that is not split gives each rank all logits. Once they are gathered, the first rank's are kept."""
        return self._head(batch, x)


def _find_head(logits: Node) -> Node | None:
    """The last linear layer, if the logits follow from it alone. It then runs only for the tokens that need them."""
    sources = [one for one in walk(logits, lambda one: not one.is_torch) if isinstance(one.op, LayerOp | Input)]
    return (
        sources[0] if len(sources) == 1 and isinstance(sources[0].op, LinearOp) and len(sources[0].args) == 1 else None
    )


def _elementwise_tail(logits: Node, head: Node | None) -> Node | None:
    """What follows the head, for a share of its outputs, if that treats all alike, as scaling and soft-capping do."""
    if head is None or logits.shape != head.shape or head.op != LinearOp(head.op.parts[:1], norm=head.op.norm):
        return None
    tail = head
    for node in walk(logits, lambda one: one is head)[1:]:
        if len(node.inputs) != 1 or node.args[0] is not node.inputs[0]:
            return None
        if node.op is aten.to.dtype or torch.Tag.pointwise in getattr(node.op, "tags", ()):
            tail = Node(node.op, (tail, *node.args[1:]), head.shape, node.dtype, node.kwargs)
        elif node.op is not aten.reshape.default:
            return None
    return tail


def _contiguous(node: Node) -> Node:
    """Kernels and collectives read a token's values together, and torch's operators may leave them apart."""
    return Node(aten.contiguous.default, (node,), node.shape, node.dtype) if node.is_torch else node


class _Weights:
    """Loads each layer of a graph, and computes each value that is the same for all batches."""

    def __init__(
        self,
        nodes: list[Node],
        state: dict[str, Tensor],
        loader: Loader,
        head: Node | None,
        embeddings: list[tuple[EmbeddingOp, int]],
    ) -> None:
        """`head` and `embeddings`, which come with their widths, are the whole model's, even in a pipeline."""
        self._loader, self._state, self._users = loader, state, find_users(nodes)
        self.layers: list[Layer] = []
        self.names: set[str] = set()
        self.loaded: dict[Node, LoadedLayer] = {}
        self._shared: dict[object, Any] = {}
        varying = _sized_by_batch(nodes)
        self.constants = self._compute_constants([node for node in nodes if node not in varying], varying)
        if head:
            self._load_vocabulary(embeddings, head)
        for node in nodes:
            if isinstance(node.op, LayerOp):
                self.loaded[node] = self._load(node)

    def _compute_constants(self, nodes: list[Node], varying: set[Node]) -> dict[Node, Tensor]:
        values: dict[Node, Any] = {}
        for node in nodes:
            if isinstance(node.op, Weight):
                values[node] = self._read(node.op.name)
            elif isinstance(node.op, Constant):
                values[node] = node.op.value.to(self._loader.device)
            else:
                values[node] = call(node, values, 0, self._loader.device)
        return {node: value for node, value in values.items() if not varying.isdisjoint(self._users[node])}

    def _read(self, name: str, like: Tensor | None = None) -> Tensor:
        like, loader = self._state[name] if like is None else like, self._loader
        self.names.add(name)
        if like.is_floating_point():
            stored = loader.view(name, *like.shape)
        elif isinstance(loader.source, RandomWeights):
            stored = torch.zeros(like.shape, dtype=like.dtype)
        else:
            stored = loader.source.stored(name)
        return loader.place([stored[None]], dtype=like.dtype)[0]

    def _once(self, key: object, load: Callable[[], Any]) -> Any:
        """A class may run one module several times."""
        if key not in self._shared:
            self._shared[key] = load()
            self.layers.append(self._shared[key])
        return self._shared[key]

    def _load_vocabulary(self, tables: list[tuple[EmbeddingOp, int]], head: Node) -> None:
        """Splits the head among the ranks. On a GPU it shares the memory of an embedding that it is tied to."""
        stored, _ = head.op.parts[0]
        shape = (stored.outputs, stored.inputs)
        embeddings = [op for op, width in tables if (op.rows, width) == shape]
        if embeddings and not stored.transposed:
            tied = self._state[f"{embeddings[0].name}.weight"] is self._state[f"{stored.name}.weight"]
            bias = f"{stored.name}.bias" if stored.has_bias else None
            both = load_vocabulary(self._loader, [embeddings[0].name], stored.name, *shape, tied=tied, bias=bias)
            self._once(embeddings[0], lambda: both[0])
            self._once((head.op.parts, None), lambda: both[1])

    def _load(self, node: Node) -> LoadedLayer:
        op, loader = node.op, self._loader
        if isinstance(op, AddOp):
            return lambda _, x, y: x.add_(y) if op.in_place else x + y
        if isinstance(op, LinearOp):
            return self._linear(op)
        if isinstance(op, NormOp):
            norm = self._norm(op)
            if node.shape[1] == op.size:
                return lambda batch, x: norm(x, batch)
            return lambda batch, x: batch.kernels.run_in_torch(partial(_norm_each_head, norm, batch), x)
        if isinstance(op, EmbeddingOp):
            self.names.add(f"{op.name}.weight")
            embed = self._once(op, partial(VocabParallelEmbedding, loader, op.name, op.rows, node.shape[1]))
            return lambda batch, _: embed(batch)
        if isinstance(op, AttentionOp):
            return self._attention(node)
        experts = self._once(op, partial(self._experts, op))
        return lambda batch, x, routes: experts(x, routes, batch)

    def _linear(self, op: LinearOp) -> LoadedLayer:
        stored, loader = op.parts[0][0], self._loader
        self.names |= {f"{one.name}.{part}" for one, _ in op.parts for part in ("weight", "bias")[: 1 + one.has_bias]}
        if op.columns is not None:
            options: dict[str, Any] = {"bias": stored.has_bias, "transposed": stored.transposed}
            load = partial(RowParallelLinear, loader, stored.name, stored.inputs, stored.outputs, op.columns, **options)
            row = self._once((op.parts, op.columns), load)
            return lambda batch, x, residual=None: row(x, batch, residual=residual)
        linear = self._once((op.parts, None), lambda: Linear(*merge(loader, op.parts)))
        norm = self._norm(op.norm) if op.norm else None
        return lambda batch, x: linear(x, batch, norm=norm, activation=op.activation, gated=op.gated)

    def _norm(self, op: NormOp) -> Any:
        return self._once(op, lambda: NormLayer(norm_params(op, self._read, self._loader.dtype, self._loader.device)))

    def _attention(self, node: Node) -> LoadedLayer:
        op = node.op
        norms = map_leaves(self._norm, op.qk_norms) if op.qk_norms else None
        options = {"scale": op.scale, "window": op.window, "chunked": op.chunked, "softcap": op.softcap}
        if sinks := node.kwargs.get("sinks"):
            options["sinks"] = self.constants[sinks].flatten()[op.heads.queries.start : op.heads.queries.stop].clone()
        self.layers.append(layer := Attention(op.heads, rope=op.rope, qk_norms=norms, **options))
        if not (op.rope and op.rope.interleaved):
            return lambda batch, qkv: layer(qkv, batch)
        # The kernel rotates halves. Queries and keys that are reordered alike have the same products.
        size, kv_heads = op.heads.dim, len(op.heads.kv)
        starts = torch.arange(len(op.heads.queries) + 2 * kv_heads)[:, None] * size
        parts = (starts[:-kv_heads] + op.rope.order(size), starts[-kv_heads:] + torch.arange(size))
        order = torch.cat(parts).flatten().to(self._loader.device)
        return lambda batch, qkv: layer(qkv.index_select(1, order), batch)

    def _experts(self, op: ExpertsOp) -> Layer:
        if isinstance(described := describe_experts(op), str):
            return EagerExperts(op, self._read)
        self.names |= {f"{op.name}.{name}" for name in op.module.state_dict()}
        return RoutedExperts(self._loader, op, *described)


def _sized_by_batch(nodes: list[Node]) -> set[Node]:
    """The values that have a row for each token, or follow from one that has."""
    found: set[Node] = set()
    for node in nodes:
        if any(not isinstance(size, int) for size in node.shape) or not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _norm_each_head(norm: NormLayer, batch: Batch, x: Tensor) -> Tensor:
    return norm(x.unflatten(1, (-1, norm.size)), batch).flatten(1)
