"""Traces a `transformers` model's forward pass, with Octavo's layers in place of its matmuls, attention and experts."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._python_dispatch import _get_current_dispatch_mode

from octavo.worker.loader.sharding import Heads, Shard
from octavo.worker.loader.stored import StoredLinear
from octavo.worker.transformers_backend.graph import (
    TOKEN_IDS,
    AttentionOp,
    EmbeddingOp,
    ExpertsOp,
    LinearOp,
    Node,
    UnsupportedModelError,
    Weight,
    aten,
    walk,
)
from octavo.worker.transformers_backend.tracing import llama4
from octavo.worker.transformers_backend.tracing.tracer import Tracer

ATTENTION = "octavo"
_KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}


@dataclass(frozen=True)
class Mask:
    """The operator of an attention mask, which is never computed. A class may make one that no layer uses."""

    window: int = 0
    chunked: bool = False
    # Why our attention cannot apply it, if it cannot.
    fault: str | None = None


@dataclass(frozen=True)
class Shares:
    """One rank's part of each module that tensor parallelism splits."""

    outputs: dict[str, range] = field(default_factory=dict)
    inputs: dict[str, range] = field(default_factory=dict)
    heads: dict[str, Heads] = field(default_factory=dict)


@torch.inference_mode()
def trace_logits(model: Any, tokens: int, shares: Shares | None = None) -> Node:
    """The graph of the logits of one sequence of that many tokens, as [tokens, vocabulary]."""
    try:
        tracer = ModelTracer(model, tokens, shares or Shares())
        with tracer.following_modules(tracer.run_module), tracer:
            logits = model(**tracer.inputs(tokens), use_cache=False, return_dict=True).logits
            if logits.shape[:-1] != (1, tokens):
                raise UnsupportedModelError("it does not give one row of logits for each token")
            return tracer.node(logits.reshape(tokens, -1))
    except UnsupportedModelError:
        raise
    except Exception as error:  # a class may raise anything
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        raise UnsupportedModelError(f"a test run of {type(model).__name__} on text alone failed ({cause})") from None


class ModelTracer(Tracer):
    def __init__(self, model: Any, tokens: int, shares: Shares) -> None:
        super().__init__(model, tokens)
        self.token_ids, self._shares = Node(TOKEN_IDS, (), (tokens,), torch.int32), shares
        self._dtype = model.config.dtype
        self.handlers |= {
            "linear": self._linear,
            "addmm": self._addmm,
            "matmul": self._matmul,
            "embedding": self._embed,
        }

    def inputs(self, length: int) -> dict[str, Tensor]:
        """Given an attention mask, of the sequence's length, a class does not search for packed sequences."""
        ids, positions = (self.tensor(one).long()[None] for one in (self.token_ids, self.positions))
        return {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones(1, length, dtype=torch.long)}

    def run_module(self, module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tensors = [one for one in (*args, *kwargs.values()) if isinstance(one, Tensor)]
        if llama4.is_mixture(module):
            return llama4.mix(module, tensors[0], lambda *given: self._experts(f"{self.module}.experts", *given))
        if _are_routed_tokens(tensors):
            return self._experts(self.module, *tensors)
        given = self.node(tensors[0]) if len(tensors) == 1 and not any(module.children()) else None
        result = forward(*args, **kwargs)
        if given and isinstance(result, Tensor) and result.shape == given.shape and self.node(result) is not given:
            self.node(result).module_input = given
        return result

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        """From [1, heads, tokens, size] to [1, tokens, heads, size]. Narrower heads are padded."""
        own_mask = self.node(mask).op if isinstance(mask, Tensor) else None
        if mask is None or options.get("is_causal", getattr(module, "is_causal", True)) is False:
            raise UnsupportedModelError(f"the attention of {self.module} is not causal")
        if not isinstance(own_mask, Mask):
            raise UnsupportedModelError(f"{self.module} computes its own attention mask")
        if own_mask.fault:
            raise UnsupportedModelError(f"the attention of {self.module} {own_mask.fault}")
        if extras := [name for name, one in options.items() if isinstance(one, Tensor) and name not in _KNOWN_TENSORS]:
            raise UnsupportedModelError(f"the attention of {self.module} takes {extras[0]!r}, which Octavo's lacks")
        if any((one.shape[0], one.shape[2]) != (1, self.tokens) for one in (q, k, v)):
            raise UnsupportedModelError(f"the attention of {self.module} has not one key and one query for each token")
        size, scale = max(q.shape[3], v.shape[3]), options.get("scaling") or q.shape[3] ** -0.5
        heads = self._shares.heads.get(self.module) or Shard().heads(q.shape[1], k.shape[1], size)
        if (len(heads.queries), len(heads.kv), len(heads.kv)) != (q.shape[1], k.shape[1], v.shape[1]):
            raise UnsupportedModelError(f"the heads of {self.module} do not match")
        parts = [one if one.shape[3] == size else functional.pad(one, (0, size - one.shape[3])) for one in (q, k, v)]
        op = AttentionOp(heads, scale, own_mask.window, own_mask.chunked, options.get("softcap") or 0.0)
        sinks = {} if options.get("s_aux") is None else {"sinks": options["s_aux"].float()}
        inputs, shape = [one.transpose(1, 2).to(self._dtype) for one in parts], (1, self.tokens, q.shape[1], size)
        return self.layer(op, inputs, shape, self._dtype, **sinks)[..., : v.shape[3]].to(v.dtype)

    def mask(self, mask_function: Callable[..., Tensor], window: int, dtype: torch.dtype) -> Tensor:
        """A chunk shows only past its end. But some masks can be asked about no more tokens than there are."""
        reach = 2 * window + 256
        with contextlib.suppress(IndexError):
            if not (mask := _identify_mask(mask_function, window, reach)).fault:
                return self.tensor(Node(mask, (), (1, 1, self.tokens, self.tokens), dtype))
        mask = _identify_mask(mask_function, window, min(reach, self.tokens))
        return self.tensor(Node(mask, (), (1, 1, self.tokens, self.tokens), dtype))

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False) -> Tensor | None:
        """Any other product, such as one for each head, stays with torch."""
        name = self.weight_name(weight) or ""
        module = name.removesuffix(".weight")
        is_layer = module != name and weight.ndim == 2 and x.shape[:-1].numel() == self.tokens
        if not is_layer or not x.dtype == weight.dtype == self._dtype:
            return None
        outputs, inputs = weight.shape[:: -1 if transposed else 1]
        has_bias = bias is not None and self.weight_name(bias) == f"{module}.bias"
        stored = StoredLinear(module, inputs, outputs, has_bias, transposed)
        rows, columns = self._shares.outputs.get(module, range(outputs)), self._shares.inputs.get(module)
        if x.shape[-1] != len(columns or range(inputs)):
            raise UnsupportedModelError(f"{module} is given {x.shape[-1]} inputs")
        y = self.layer(LinearOp(((stored, rows),), columns), [x], (*x.shape[:-1], len(rows)), self._dtype)
        return y if bias is None or has_bias else self.tensor(self.emit(aten.add.Tensor, self.node(y), self.node(bias)))

    def _addmm(self, bias: Tensor, x: Tensor, weight: Tensor, **factors: float) -> Tensor | None:
        return None if factors else self._linear(x, weight, bias, transposed=True)

    def _matmul(self, x: Tensor, other: Tensor) -> Tensor | None:
        """Some classes write a linear layer as `x @ weight.T`."""
        node = self.node(other)
        if node.op in (aten.t.default, aten.numpy_T.default) and isinstance(op := node.args[0].op, Weight):
            return self._linear(x, self.model.get_parameter(op.name))
        return None

    def _embed(self, table: Tensor, ids: Tensor, *_: object) -> Tensor | None:
        name, steps = self.weight_name(table) or "", walk(self.node(ids))
        are_token_ids = all(one is self.token_ids or one.op in (aten.reshape.default, aten.to.dtype) for one in steps)
        if not (are_token_ids and name.endswith(".weight") and table.dtype == self._dtype):
            return None
        op = EmbeddingOp(name.removesuffix(".weight"), len(table))
        return self.layer(op, [ids], (*ids.shape, table.shape[1]), table.dtype)

    def _experts(self, name: str, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if x.shape[:-1].numel() != self.tokens:
            raise UnsupportedModelError(f"the experts of {name} are not given each token once")
        op = ExpertsOp(name, self.model.get_submodule(name), x.ndim - 2)
        routes = torch.cat([ids.float(), weights.float()], dim=1)
        for node in walk(self.node(routes), lambda one: not one.is_torch):
            if isinstance(node.op, LinearOp):  # a router is never quantised
                node.op = LinearOp(tuple((replace(stored, sensitive=True), rows) for stored, rows in node.op.parts))
        return self.layer(op, [x.to(self._dtype), routes], tuple(x.shape), self._dtype).to(x.dtype)


def _identify_mask(mask_function: Callable[..., Tensor], window: int, tokens: int) -> Mask:
    """Asks the mask which keys some queries see, around the window's end."""
    rows = sorted({min(row, tokens - 1) for row in (0, 1, tokens // 2, window, window + 1, tokens)})
    zero, queries, keys = torch.tensor(0), torch.tensor(rows)[:, None], torch.arange(tokens)[None]
    seen, size = mask_function(zero, zero, queries, keys), window or tokens
    try:
        if (seen & (keys > queries)).any():
            return Mask(fault="is not causal")
        for chunked, first in ((False, queries - size + 1), (True, queries - queries % size)):
            if (seen == (first <= keys) & (keys <= queries)).all():
                return Mask(window, chunked)
    except UnsupportedModelError:
        return Mask(fault="has a mask that depends on its input")
    return Mask(fault="hides keys other than by a sliding window or chunks")


def _are_routed_tokens(tensors: list[Tensor]) -> bool:
    """Whether they are what the experts interface takes: tokens, their experts' ids, and a weight for each id."""
    kinds = [one.is_floating_point() for one in tensors]
    return kinds == [True, False, True] and tensors[1].ndim == 2 and tensors[1].shape == tensors[2].shape


def _tracer() -> ModelTracer:
    tracer = _get_current_dispatch_mode()
    assert isinstance(tracer, ModelTracer)
    return tracer


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    return _tracer().attend(module, query, key, value, attention_mask, options), None


def _mask(mask_function: Any, local_size: int | None = None, dtype: torch.dtype = torch.float32, **_: Any) -> Tensor:
    return _tracer().mask(mask_function, local_size or 0, dtype)


transformers.AttentionInterface.register(ATTENTION, _attend)
transformers.AttentionMaskInterface.register(ATTENTION, _mask)
