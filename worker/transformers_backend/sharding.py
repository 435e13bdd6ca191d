"""Splits a traced model among the tensor-parallel ranks. What cannot be split stays whole on every rank."""

import fnmatch
import logging
from dataclasses import replace
from typing import Any

from octavo.worker.loader.sharding import Heads, Shard, scaled
from octavo.worker.transformers_backend.graph import (
    AttentionOp,
    LayerOp,
    LinearOp,
    Node,
    UnsupportedModelError,
    describe,
    find_users,
    walk,
)
from octavo.worker.transformers_backend.tracing.forward import Shares, trace_logits
from octavo.worker.transformers_backend.tracing.inspection import TRACED_TOKENS, first_mixer, pair_nodes

log = logging.getLogger(__name__)


def follow_plan(model: Any, shard: Shard) -> Shares:
    """This rank's shares by the class's `tp_plan`, if traces show that the class computes correctly with them."""
    if shard.ranks == 1:
        return Shares()
    whole = walk(trace_logits(model, TRACED_TOKENS))
    every = [_planned_shares(model.tp_plan or {}, whole, replace(shard, rank=rank)) for rank in range(shard.ranks)]
    # All ranks must decide alike, so each checks the shares of every size.
    by_sizes = {tuple(map(len, (*one.outputs.values(), *one.inputs.values()))): one for one in every}
    try:
        for shares in by_sizes.values():
            _check(whole, walk(trace_logits(model, TRACED_TOKENS, shares)))
    except UnsupportedModelError as error:
        log.warning("the tp_plan of %s is not used, since with it %s", type(model).__name__, error)
        return Shares()
    return every[shard.rank]


def _planned_shares(plan: dict[str, str], nodes: list[Node], shard: Shard) -> Shares:
    """A share for each `rowwise` layer, and for the `colwise` layers and the attention that lead to it."""

    def style(node: Node) -> str | None:
        return next((one for pattern, one in plan.items() if fnmatch.fnmatchcase(_name(node), pattern)), None)

    shares = Shares()
    for row in (node for node in nodes if isinstance(node.op, LinearOp) and style(node) == "rowwise"):
        size, sources = row.args[0].shape[1], _nearest_layers(row.args[0])
        attention = next((one for one in sources if isinstance(one.op, AttentionOp)), None)
        # Each input is split into `count` equal parts, of which the rank takes a range.
        splits = {row.args[0]: (size, shard.features(size))}
        if attention:
            heads, (q, k, v) = _own_heads(attention, shard), attention.args
            by_query, by_key = (heads.count, heads.queries), (heads.kv_count, heads.kv)
            splits = {row.args[0]: by_query, q: by_query, k: by_key, v: by_key}
        columns = {
            _name(one): scaled(own, one.shape[1] // count)
            for value, (count, own) in splits.items()
            for one in _nearest_layers(value)
            if isinstance(one.op, LinearOp) and style(one) == "colwise" and one.shape[1] % count == 0
        }
        if columns:
            count, own = splits[row.args[0]]
            shares.outputs.update(columns)
            shares.inputs[_name(row)] = scaled(own, size // count)
            shares.heads.update({attention.module: heads} if attention else {})
    return shares


def _check(whole: list[Node], own: list[Node]) -> None:
    pairs = list(pair_nodes(whole, own, lambda a, b: type(a) is type(b) if isinstance(a, LayerOp) else a == b))
    if mixer := first_mixer(pairs):
        raise UnsupportedModelError(f"{describe(mixer)} would need the values of other ranks")
    if whole[-1].shape != own[-1].shape:
        raise UnsupportedModelError("the logits are incomplete")


def split_fused_blocks(output: Node, shard: Shard) -> None:
    """Splits each attention or MLP that is still whole and consists of Octavo's layers alone. It needs no plan."""
    users = find_users(nodes := walk(output))
    for row in nodes if shard.ranks > 1 else ():
        if not isinstance(row.op, LinearOp) or row.op != LinearOp(row.op.parts[:1]) or len(users[row.args[0]]) > 1:
            continue
        middle = row.args[0]
        if isinstance(middle.op, AttentionOp) and isinstance((column := middle.args[0]).op, LinearOp):
            heads = _own_heads(middle, shard)
            keys, values = (scaled(heads.kv_share, 1, heads.size + skip) for skip in (0, heads.kv_size))
            middle.op, shares = replace(middle.op, heads=heads), [heads.share, keys, values]
        elif isinstance(middle.op, LinearOp) and middle.op.activation:
            column, share = middle, shard.features(middle.shape[1])
            shares = [share, scaled(share, 1, middle.shape[1])][: 1 + middle.op.gated]
        else:
            continue
        column.op = replace(column.op, parts=tuple(_part(column.op, share) for share in shares))
        row.op = replace(row.op, columns=shares[0])


def _part(op: LinearOp, outputs: range) -> tuple[Any, range]:
    """The stored layer that holds these outputs of a merged layer, and their place in it."""
    for stored, rows in op.parts:
        if outputs.start < len(rows):
            return stored, rows[outputs.start : outputs.stop]
        outputs = scaled(outputs, 1, -len(rows))
    raise AssertionError("the outputs lie past the layer's end")


def _own_heads(attention: Node, shard: Shard) -> Heads:
    heads = attention.op.heads
    return shard.heads(heads.count, heads.kv_count, heads.dim)


def _nearest_layers(node: Node) -> list[Node]:
    return [one for one in walk(node, lambda one: not one.is_torch) if isinstance(one.op, LayerOp)]


def _name(linear: Node) -> str:
    name: str = linear.op.parts[0][0].name
    return name
