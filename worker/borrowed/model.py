"""A `transformers` model as one of ours. The step's flat batch passes through it as one sequence."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from octavo.worker.kernels.interface import AttentionRule
from octavo.worker.layers.handles import Attention
from octavo.worker.layers.ops import Ops

_NAME = "octavo"


class BorrowedModel:
    def __init__(self, model: Any, rules: list[AttentionRule]) -> None:
        self.attentions = [Attention(layer, rule) for layer, rule in enumerate(rules)]
        self._model, self._body = model, model.get_decoder()
        self._output: Any = None
        transformers.AttentionInterface.register(_NAME, _attend)
        model.set_attn_implementation(_NAME)
        # Only the whole model knows what follows its head. So it is called for logits, with its body cut out.
        self._run_body, self._body.forward = self._body.forward, lambda *_, **__: self._output

    def hidden_states(self, ops: Ops) -> Tensor:
        _calls[:] = [(ops, iter(self.attentions))]
        ids, positions = ops.inputs.token_ids[None].long(), ops.inputs.positions[None].long()
        try:
            self._output = self._run_body(input_ids=ids, position_ids=positions, use_cache=False)
        finally:
            _calls.clear()
        states: Tensor = self._output.last_hidden_state[0]
        return states

    def logits(self, ops: Ops, hidden_states: Tensor) -> Tensor:
        self._output.last_hidden_state = hidden_states[None]
        ids = hidden_states.new_zeros((1, len(hidden_states)), dtype=torch.long)
        logits: Tensor = self._model(input_ids=ids, use_cache=False).logits[0]
        return logits


# The pass in progress. Not every class hands its keyword arguments on to attention.
_calls: list[tuple[Ops, Iterator[Attention]]] = []


def _attend(
    module: object, q: Tensor, k: Tensor, v: Tensor, *_: object, s_aux: Tensor | None = None, **__: object
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, dim], and returns [1, tokens, heads, dim]. Narrower heads are padded with zeros."""
    [(ops, attentions)] = _calls
    attention = next(attentions)
    if s_aux is not None:
        attention = replace(attention, rule=replace(attention.rule, sinks=s_aux.float()))
    dim = attention.rule.head_dim
    parts = [part if part.shape[3] == dim else functional.pad(part, (0, dim - part.shape[3])) for part in (q, k, v)]
    qkv = torch.cat([part[0].transpose(0, 1) for part in parts], dim=1).to(ops.dtype).flatten(1).contiguous()
    return ops.attention(qkv, attention).view(1, len(qkv), -1, dim)[..., : v.shape[3]].to(v.dtype).contiguous(), None
