"""The pre-norm decoder that all the families share."""

from dataclasses import dataclass

from torch import Tensor

from octavo.worker.kernels.interface import Activation, Norm
from octavo.worker.layers.handles import Attention, Embedding, Linear
from octavo.worker.layers.ops import Ops


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    qkv: Linear
    attention: Attention
    out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Decoder:
    embedding: Embedding
    blocks: list[Block]
    final_norm: Norm
    head: Linear
    activation: Activation
    gated: bool

    def hidden_states(self, ops: Ops) -> Tensor:
        x = ops.embed(self.embedding)
        for block in self.blocks:
            qkv = ops.linear(x, block.qkv, norm=block.attention_norm)
            x = ops.linear(ops.attention(qkv, block.attention), block.out, residual=x)
            wide = ops.linear(x, block.up, norm=block.mlp_norm, activation=self.activation, gated=self.gated)
            x = ops.linear(wide, block.down, residual=x)
        return x

    def logits(self, ops: Ops, hidden_states: Tensor) -> Tensor:
        """This rank's share of the vocabulary."""
        return ops.linear(hidden_states, self.head, norm=self.final_norm)
