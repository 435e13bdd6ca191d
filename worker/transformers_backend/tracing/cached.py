"""Checks that a class decodes from its cache as it computes without one, since only the latter is traced."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from octavo.worker.transformers_backend.graph import LayerOp, Node, UnsupportedModelError, walk
from octavo.worker.transformers_backend.tracing.forward import ModelTracer, Shares

_TOKENS = 7


class _KeyTracer(ModelTracer):
    """Notes where each attention's keys come from: after how many attention calls a layer computed them."""

    def __init__(self, model: Any) -> None:
        super().__init__(model, _TOKENS, Shares())
        self.calls: list[tuple[str, list[int]]] = []
        self._stages: dict[Node, int] = {}

    def layer(self, *args: Any, **kwargs: Any) -> Tensor:
        result = super().layer(*args, **kwargs)
        self._stages[self.node(result).args[0]] = len(self.calls)
        return result

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        sources = walk(self.node(k), self._stages.__contains__)
        self.calls.append((self.module, [self._stages[one] for one in sources if one in self._stages]))
        return self.layer(LayerOp(), [], (1, _TOKENS, q.shape[1], v.shape[3]), v.dtype)

    def mask(self, mask_function: Callable[..., Tensor], window: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(1, 1, 1, 1, dtype=dtype)


@torch.inference_mode()
def check_cached_keys(model: Any) -> None:
    """In a second step, each attention must get back its own keys. A model that loops may take another loop's."""
    tracer, cache = _KeyTracer(model), dict[str, Any]()
    try:
        with tracer.following_modules(tracer.run_module), tracer:
            for step in (1, 2):
                first_step = list(tracer.calls)
                output = model(**tracer.inputs(step * _TOKENS), **cache, use_cache=True, return_dict=True)
                cache = {name: one for name, one in output.items() if isinstance(one, transformers.Cache)}
    except Exception:  # a class whose cache does not work can generate only without one
        return
    count = len(first_step)
    for (module, own), (_, later) in zip(first_step, tracer.calls[count:], strict=False):
        cached = [stage for stage in later if stage < count]
        if own and cached and max(cached) != max(own):
            raise UnsupportedModelError(f"when it decodes, {module} attends to cached keys other than its own")
