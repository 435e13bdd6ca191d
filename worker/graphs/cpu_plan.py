"""A recorded pass: runs of C++ kernels, with torch operations between them."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from octavo.worker.kernels.cpu.kernels import CpuAttention, CpuLora
from octavo.worker.kernels.cpu.launcher import Launcher
from octavo.worker.kernels.cpu.library import Library, Struct, kernel_name, pack
from octavo.worker.kernels.cpu.structs import Instruction, Step
from octavo.worker.layers import Batch

# Every run of a plan starts with the batch's tensors in these registers.
TOKEN_IDS, POSITIONS = 0, 1


@dataclass(frozen=True)
class Frame:
    """The memory of one run of a plan. Kernels work in the arena, and torch's results are kept in registers."""

    tokens: int
    arena: Tensor
    registers: dict[int, Tensor]


# Finds one of a plan's tensors in a frame.
Read = Callable[[Frame], Tensor]


class Plan:
    """It suits any batch, because its arena is laid out as so many floats for each token."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self.floats_per_token = 0
        self.inputs: list[Read] = []
        self.result: Read | None = None
        self._parts: list[bytearray | Callable[[Frame], object]] = []
        # Instructions hold the addresses of these structs, and of the tensors in them.
        self._kept_alive: list[object] = []

    def add_kernel(self, arguments: Struct) -> None:
        if not self._parts or not isinstance(run := self._parts[-1], bytearray):
            self._parts.append(run := bytearray())
        packed = ctypes.create_string_buffer(pack(arguments))
        self._kept_alive += [packed, arguments]
        run += pack(Instruction(self._library.address(kernel_name(arguments)), ctypes.addressof(packed)))

    def add_torch(self, work: Callable[[Frame], object]) -> None:
        self._parts.append(work)

    def run(self, launcher: Launcher, kept: Tensor, batch: Batch, inputs: Sequence[Tensor]) -> Tensor | None:
        """`kept` is the arena if it is large enough."""
        tokens = len(inputs[0] if inputs else batch.token_ids)
        arena = kept if self.floats_per_token * tokens <= len(kept) else torch.empty(self.floats_per_token * tokens)
        frame = Frame(tokens, arena, {TOKEN_IDS: batch.token_ids, POSITIONS: batch.positions})
        for read, given in zip(self.inputs, inputs, strict=True):
            launcher.submit(partial(read(frame).copy_, given))
        attentions = (batch.attend, batch.attend_encoder)
        decoder, encoder = (one.sequences if isinstance(one, CpuAttention) else None for one in attentions)
        lora_slots = batch.apply_lora.slots if isinstance(batch.apply_lora, CpuLora) else None
        by_token = (batch.token_ids, batch.positions, batch.slot_mapping, lora_slots)
        step = Step(tokens, arena, *by_token, decoder, encoder, batch.states)
        packed_step = pack(step)
        for part in self._parts:
            if isinstance(part, bytearray):
                launcher.submit(self._library.bind("run", bytes(part) + _END, packed_step, kept_alive=step))
            else:
                launcher.submit(partial(part, frame))
        return self.result(frame) if self.result else None


_END = pack(Instruction(kernel=0, arguments=0))
