"""Llama 4's class gives every token to every expert, mostly as zeros. Here each goes only to its own."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def is_mixture(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextMoe"


def mix(module: Any, x: Tensor, experts: Callable[[Tensor, Tensor, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The class's `forward`. A token's score multiplies the expert's input, and not its output."""
    x = x.flatten(0, -2)
    logits = functional.linear(x, module.router.weight)
    best, ids = logits.topk(module.top_k)
    y = module.shared_expert(x)
    for score, own in zip(best.float().sigmoid().to(x.dtype).split(1, dim=1), ids.split(1, dim=1), strict=True):
        y = y + experts(x * score, own, torch.ones_like(score))
    return y, logits


def with_interface(module: Any) -> Any:
    """Describes Llama 4's experts as the experts interface would. Any other module is returned as it is."""
    if type(module).__name__ != "Llama4TextExperts":
        return module
    described = copy.copy(module)
    vars(described).update(has_gate=True, has_bias=False, is_transposed=True, is_concatenated=True)
    described._apply_gate = lambda x: module.act_fn(x.chunk(2, dim=1)[0]) * x.chunk(2, dim=1)[1]
    return described
