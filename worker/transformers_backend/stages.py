"""Cuts a traced model into a pipeline's stages, at values through which everything passes."""

import torch

from octavo.protocol.errors import StartupError
from octavo.worker.loader.sharding import Stage
from octavo.worker.transformers_backend.graph import TOKENS, AttentionOp, Input, LayerOp, Node, find_users

RECEIVED = Input("received")


def cut_stage(nodes: list[Node], stage: Stage, width: int, dtype: torch.dtype) -> Node | None:
    """Makes the stage's first hidden states an input of the graph. Returns its last ones, unless it has the head."""
    cuts = {count: node for count, node in _bottlenecks(nodes) if (node.shape, node.dtype) == ((TOKENS, width), dtype)}
    for index in range(1, len(stage.partition)):
        if (layer := sum(stage.partition[:index])) not in cuts:
            raise StartupError(
                f"--pipeline-parallel cannot begin a stage at layer {layer} of this `transformers` class, since more "
                "than the hidden states would have to be passed to it"
            )
    own = stage.layers(sum(stage.partition))
    if not stage.is_first:
        first = cuts[own.start]
        first.op, first.args, first.kwargs = RECEIVED, (), {}
    return None if stage.is_last else cuts[own.stop]


def _bottlenecks(nodes: list[Node]) -> list[tuple[int, Node]]:
    """Each value that is all that later nodes need of the layers so far, after how many attention layers."""
    users, found, attentions = find_users(nodes), [], 0
    # For each result that follows from a layer, its users that have yet to run.
    needed: dict[Node, set[Node]] = {}
    for node in nodes:
        attentions += isinstance(node.op, AttentionOp)
        if not (inputs := needed.keys() & node.inputs) and not isinstance(node.op, LayerOp):
            continue
        for one in inputs:
            needed[one].remove(node)
            if not needed[one]:
                del needed[one]
        needed[node] = set(users[node])
        if len(needed) == 1:
            found.append((attentions, node))
    return found
