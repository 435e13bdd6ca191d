"""What every layer is, and the batch that its `forward` is given."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from octavo.worker.distributed import TensorParallel
from octavo.worker.kernels.interface import ApplyLora, Attend, Kernels, StatePlan
from octavo.worker.layers.rope import Rope

Found = TypeVar("Found")


class ImageEmbeddings(NamedTuple):
    """A row for each of a step's tokens, which is all zeros for a token of text."""

    # One of the decoder's hidden states, or several side by side.
    values: Tensor
    # A column of ones and zeros.
    is_image: Tensor

    def merge(self, x: Tensor, kernels: Kernels) -> Tensor:
        """The tokens' embeddings, with the images' in place of their placeholders'."""
        return kernels.run_in_torch(lambda own, values, mask: values[:, : own.shape[1]].where(mask > 0, own), x, *self)


@dataclass(frozen=True)
class Batch:
    """One step's tokens. All its sequences lie end to end, so an activation is [tokens, width], with no padding."""

    kernels: Kernels
    ranks: TensorParallel
    dtype: torch.dtype
    token_ids: Tensor
    positions: Tensor
    slot_mapping: Tensor
    # Attention over the decoder's keys, and over the encoder's.
    attend: Attend | None = None
    attend_encoder: Attend | None = None
    # None in a step that uses no adapter.
    apply_lora: ApplyLora | None = None
    # For each set of RoPE frequencies and head size, the cosines and sines of every token.
    cos_sin: Mapping[tuple[Rope, int], Tensor] = field(default_factory=dict)
    # Likewise, those of every position.
    rope_tables: Mapping[tuple[Rope, int], Tensor] = field(default_factory=dict)
    # The attention and recurrent layers that have run in this pass.
    attended: set["Layer"] = field(default_factory=set)
    # For a chunk of an encoder's input, this replaces the layers' relative position bias.
    chunk_bias: Tensor | None = None
    # None for a model without recurrent layers.
    states: StatePlan | None = None
    # None in a step that has no image's token.
    images: ImageEmbeddings | None = None
    # In a pipeline, the hidden states from the stage before. None in the first.
    received: Tensor | None = None

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of `x` over the tensor-parallel ranks. It may overwrite `x`."""
        ranks = self.ranks
        return x if ranks.is_single else self.kernels.run_in_torch(lambda own: ranks.all_reduce(own.contiguous()), x)


class Layer:
    """Like `nn.Module`, but it loads its weights when it is made, and calling it costs less."""

    forward: Callable[..., Tensor]

    def __call__(self, *arguments: Any, **keywords: Any) -> Tensor:
        return self.forward(*arguments, **keywords)

    def check_width(self, x: Tensor, width: int, what: str = "input") -> None:
        """Kernels index by the weights' sizes, and would read or write past a tensor of any other shape."""
        if x.shape[1:] != (width,):
            given = ", ".join(["tokens", *map(str, x.shape[1:])])
            raise ValueError(f"this {type(self).__name__}'s {what} must be [tokens, {width}], and is [{given}]")

    def find(self, kind: type[Found]) -> list[Found]:
        """The layers of that class within this one, in the order in which they were made."""
        return list(dict.fromkeys(one for one in _walk(self) if isinstance(one, kind)))


def _walk(value: object) -> Iterator[object]:
    if isinstance(value, Layer | nn.Module):
        yield value
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _walk(part)
