"""A class's experts, as Octavo's where they compute the same, and otherwise through their own `forward`."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from octavo.worker.kernels import reference
from octavo.worker.kernels.interface import Activation, ClampedSwiGLU
from octavo.worker.layers import Batch, Layer
from octavo.worker.layers.mlp import GATED_NAMES
from octavo.worker.loader.experts import StoredExperts
from octavo.worker.loader.loader import Loader
from octavo.worker.transformers_backend.fusion import are_same, matching_activation, probe
from octavo.worker.transformers_backend.graph import ExpertsOp
from octavo.worker.transformers_backend.tracing import llama4


def describe_experts(op: ExpertsOp) -> tuple[StoredExperts, Activation | ClampedSwiGLU] | str:
    """How they are stored and activated, or else why our kernels cannot compute them."""
    module: Any = llama4.with_interface(op.module)
    if not hasattr(module, "is_concatenated"):
        return "they do not use the experts interface"
    up = "gate_up_proj" if module.has_gate else "up_proj"
    known = {f"{name}{ending}" for name in (up, "down_proj") for ending in ("", "_bias")}
    if extras := sorted(module.state_dict().keys() - known):
        return f"they have a weight that Octavo's lack, {extras[0]}"
    if getattr(module, "has_post_expert_norm", False):
        return "they normalise each expert's output"
    count, size, inner_size = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
    if not (activation := _activation(module, inner_size)):
        return "Octavo has no kernel for their activation"
    own, names = op.name.rpartition(".")[2], GATED_NAMES if module.has_gate else GATED_NAMES[1:]
    options = (module.has_bias, module.is_transposed, not module.is_concatenated)
    return StoredExperts(count, size, inner_size, names, (f"{own}.{up}", f"{own}.down_proj"), *options), activation


def _activation(module: Any, inner_size: int) -> Activation | ClampedSwiGLU | None:
    if not module.has_gate:
        return matching_activation(x := probe(inner_size), module.act_fn(x.clone()))
    x = probe(2 * inner_size)
    result = module._apply_gate(x.clone() if module.is_concatenated else x.unflatten(1, (2, -1)).mT.flatten(1))
    numbers = [one for one in vars(module).values() if type(one) in (int, float)]
    clamped = itertools.starmap(ClampedSwiGLU, itertools.permutations(map(float, numbers), 2))
    same = (one for one in clamped if are_same(result, reference.experts.clamped_swiglu(x, one)))
    return matching_activation(x, result) or next(same, None)


class RoutedExperts(Layer):
    """Octavo's experts, given the routes that the class chose. Every rank holds a share of every expert."""

    def __init__(
        self, loader: Loader, op: ExpertsOp, stored: StoredExperts, activation: Activation | ClampedSwiGLU
    ) -> None:
        self.experts = stored.load(loader.scope(op.name.rpartition(".")[0]), activation)

    def forward(self, x: Tensor, routes: Tensor, batch: Batch) -> Tensor:
        return batch.all_reduce(batch.kernels.mix_experts(x, routes, self.experts, None, None, None))


class EagerExperts(Layer):
    """The class's own module, whole on every rank. It reads the routes on the host, so no CUDA graph can hold it."""

    def __init__(self, op: ExpertsOp, read: Callable[[str, Tensor], Tensor]) -> None:
        self._module, self._batch_dims = copy.deepcopy(op.module), (None,) * op.batch_dims
        weights = {name: read(f"{op.name}.{name}", one) for name, one in op.module.state_dict().items()}
        nn.Module.load_state_dict(self._module.requires_grad_(False), weights, assign=True)

    def forward(self, x: Tensor, routes: Tensor, batch: Batch) -> Tensor:
        return batch.kernels.run_in_torch(self._mix, x, routes)

    def _mix(self, x: Tensor, routes: Tensor) -> Tensor:
        ids, weights = routes.chunk(2, dim=1)
        y: Tensor = self._module(x.contiguous()[self._batch_dims], ids.long(), weights.to(x.dtype))
        return y.reshape(x.shape).to(x.dtype)
