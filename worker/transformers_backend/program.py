"""Runs a graph whose layers and constants are loaded. CUDA graphs and the CPU's recorder take it like any model."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, overrides

from octavo.worker.layers import Batch
from octavo.worker.transformers_backend.graph import Node, call, find_users, walk

# It takes the batch, and then the values of its node's arguments.
LoadedLayer = Callable[..., Tensor]


class _Step(NamedTuple):
    """Either one layer, or a run of torch's operators."""

    layer: LoadedLayer | None
    run: Callable[..., list[Any]] | None
    inputs: list[Node]
    outputs: list[Node]


class Program:
    """Computes `output` from `inputs`, the first of which has a row for each token."""

    def __init__(
        self, inputs: Sequence[Node], output: Node, layers: Mapping[Node, LoadedLayer], constants: Mapping[Node, Tensor]
    ) -> None:
        self._inputs, self._output, self._steps = inputs, output, list[_Step]()
        nodes = walk(output, lambda node: node in inputs or node in constants)
        self._constants = {node: constants[node] for node in nodes if node in constants}
        nodes = [node for node in nodes if node not in inputs and node not in constants]
        users = find_users(nodes)
        for is_torch, group in itertools.groupby(nodes, lambda node: node.is_torch):
            own = dict.fromkeys(group)
            if not is_torch:
                self._steps += (_Step(layers[node], None, list(node.args), [node]) for node in own)
                continue
            given = list(dict.fromkeys([inputs[0], *(one for node in own for one in node.inputs if one not in own)]))
            kept = [node for node in own if node is output or any(user not in own for user in users[node])]
            self._steps.append(_Step(None, _as_one_operation(list(own), given, kept), given, kept))
        self._freed = _last_uses([step.inputs for step in self._steps], [output])

    def __call__(self, batch: Batch, *inputs: Tensor) -> Tensor:
        values = self._constants | dict(zip(self._inputs, inputs, strict=True))
        for (layer, run, given, kept), freed in zip(self._steps, self._freed, strict=True):
            if layer:
                values[kept[0]] = layer(batch, *[values[one] for one in given])
            elif run:
                values.update(zip(kept, run(*[values[one] for one in given]), strict=True))
            for one in freed:
                del values[one]
        return values[self._output]


def _as_one_operation(nodes: list[Node], given: list[Node], kept: list[Node]) -> Callable[..., list[Any]]:
    """The CPU's recorder takes the function whole, so inside it the number of tokens may be read."""
    freed = _last_uses([node.inputs for node in nodes], kept)

    @overrides.wrap_torch_function(lambda *tensors: tensors)
    def run(*tensors: Tensor) -> list[Any]:
        values, tokens, device = dict(zip(given, tensors, strict=True)), len(tensors[0]), tensors[0].device
        for node, done in zip(nodes, freed, strict=True):
            values[node] = call(node, values, tokens, device)
            for one in done:
                del values[one]
        return [values[one] for one in kept]

    return run


def _last_uses(inputs: list[list[Node]], kept: list[Node]) -> list[set[Node]]:
    """For each step, those of its inputs that nothing later needs."""
    last = {one: step for step, own in enumerate(inputs) for one in own}
    return [{one for one in own if last[one] == step and one not in kept} for step, own in enumerate(inputs)]
