"""Layers that mix tokens through a state of fixed size. `kv_cache.py` gives them the memory for it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.worker.kernels.interface import Activation, ConvParams, Kernels, ScanParams, StateMemory, StatePlan
from octavo.worker.layers.base import Batch, Layer
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Heads


def by_head(loader: Loader, name: str, heads: Heads) -> Tensor:
    """This rank's part of a tensor that has one value for each head, in float32."""
    return loader.place([loader.view(name, heads.count)[heads.queries.start : heads.queries.stop]], dtype=torch.float32)


class RecurrentLayer(Layer):
    """A sequence's state in this layer is a float32 matrix of `state_shape`, none of whose rows straddles pages."""

    state: StateMemory

    def __init__(self, state_shape: tuple[int, int], input_widths: Sequence[int]) -> None:
        self.state_shape, self._input_widths = state_shape, input_widths
        self.draft_inputs: list[Tensor] = []

    def mix(self, kernels: Kernels, plan: StatePlan, *inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, *inputs: Tensor, batch: Batch) -> Tensor:
        assert batch.states
        if self in batch.attended:
            raise ValueError(
                "a recurrent layer holds one state, so a model that repeats a layer needs one for each use"
            )
        batch.attended.add(self)
        for x, width in zip(inputs, self._input_widths, strict=True):
            self.check_width(x, width)
        for x, buffer in zip(inputs, self.draft_inputs, strict=False):
            batch.kernels.keep_draft_inputs(x, buffer, batch.states)
        return self.mix(batch.kernels, batch.states, *inputs)

    def allocate_draft_inputs(self, most_tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        self.draft_inputs = [torch.zeros(most_tokens, one, dtype=dtype, device=device) for one in self._input_widths]

    def replay(self, kernels: Kernels, plan: StatePlan, tokens: int) -> None:
        """Updates the state from the inputs that were kept."""
        assert tokens <= len(self.draft_inputs[0])
        self.mix(kernels, plan, *(buffer[:tokens] for buffer in self.draft_inputs))


class CausalConv(RecurrentLayer):
    """A short depthwise convolution over a sequence's latest inputs. This rank has those `shares` of the channels."""

    def __init__(
        self,
        loader: Loader,
        name: str,
        channels: int,
        kernel_size: int,
        *shares: range,
        bias: bool = False,
        activation: Activation | None = None,
        dilation: int = 1,
    ) -> None:
        def own(values: Tensor) -> Tensor:
            return loader.place([values[one.start : one.stop] for one in shares], dtype=torch.float32)

        taps = own(loader.view(f"{name}.weight", channels, 1, kernel_size)[:, 0]).T
        weight = taps.new_zeros((kernel_size - 1) * dilation + 1, taps.shape[1])
        weight[::dilation] = taps
        self.params = ConvParams(weight, own(loader.view(f"{name}.bias", channels)) if bias else None, activation)
        super().__init__(((len(weight) - 1) * weight.shape[1], 1), [weight.shape[1]])

    def mix(self, kernels: Kernels, plan: StatePlan, *inputs: Tensor) -> Tensor:
        return kernels.convolve(inputs[0], self.params, self.state, plan)


class Scan(RecurrentLayer):
    """Linear attention with a decaying state: the gated delta rule, or Mamba2's selective scan.

    It takes the queries, keys and values side by side, and the gates. `ScanParams` has the equations.
    """

    def __init__(self, params: ScanParams) -> None:
        self.params, values = params, params.heads * params.value_dim
        widths = [2 * params.key_heads * params.key_dim + values, params.heads * (1 + params.delta_rule)]
        super().__init__((params.heads * params.key_dim, params.value_dim), widths)

    def mix(self, kernels: Kernels, plan: StatePlan, *inputs: Tensor) -> Tensor:
        return kernels.scan(inputs[0], inputs[1], self.params, self.state, plan)
