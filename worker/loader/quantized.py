"""Reads a range of a layer's outputs and inputs from each published layout."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.interface import FP4_GROUPS, FP8
from octavo.worker.kernels.reference.packed import float_scales
from octavo.worker.loader.checkpoint import Checkpoint, RandomWeights
from octavo.worker.quantization.codes import Codes
from octavo.worker.quantization.formats import QuantizationConfig, format_of
from octavo.worker.quantization.random_codes import random_codes

# Which of a word's eight fields holds each of eight outputs.
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}
# gpt-oss's own endings for the names of its stacked tensors.
_MXFP4_ENDINGS = {"weight": ["_blocks"], "weight_scale": ["_scales"]}


@dataclass(frozen=True)
class QuantizedReader:
    """Reads one linear layer of a quantised checkpoint. `StoredLinear` explains the last two fields."""

    source: Checkpoint
    quant_config: QuantizationConfig
    device: torch.device
    name: str
    inputs: int
    outputs: int
    stacked: tuple[int, int] | None = None
    transposed: bool = False

    def read(self, rows: range, columns: range) -> Codes | None:
        """Reads those outputs and inputs, or returns None if the layer is not quantised."""
        if isinstance(self.source, RandomWeights):
            return self._random_codes(rows, columns)
        if self._has("qweight"):
            return self._awq(rows, columns) if self.quant_config.method == "awq" else self._gptq(rows, columns)
        part = "weight_packed" if self._has("weight_packed") else "weight"
        if not self._has(part):
            return None
        if (dtype := self.source.stored(self._name(part)).dtype) == torch.uint8:
            return self._fp4(part, rows, columns)
        if part == "weight_packed":
            return self._compressed(rows, columns)
        return self._bytes(rows, columns) if dtype.itemsize == 1 else None

    def _awq(self, rows: range, columns: range) -> Codes:
        words = self._words("qweight", (self.inputs, -(-self.outputs // 8)))[columns.start : columns.stop]
        scales = self._tensor("scales", (None, self.outputs))
        zeros = self._words("qzeros", (len(scales), words.shape[1]))
        values, zeros = (self._fields(part, 4, rows, _AWQ_FIELDS).T for part in (words, zeros))
        return Codes(values, self._own(scales.T, rows), zeros, self._groups("g_idx", len(scales), columns), 4)

    def _gptq(self, rows: range, columns: range) -> Codes:
        bits = self._bits("qweight", 0)
        words = self._words("qweight", (-(-self.inputs * bits // 32), self.outputs)).T[rows.start : rows.stop]
        scales = self._tensor("scales", (None, self.outputs))
        zeros = self._words("qzeros", (len(scales), -(-self.outputs * bits // 32)))
        if self.quant_config.lowers_zeros:  # GPTQ lowered whole words, with borrows, so one addition restores each
            zeros = zeros + _ONE_IN_EACH_FIELD[bits]
        groups = self._groups("g_idx", len(scales), columns)
        values, zeros = self._fields(words, bits, columns), self._fields(zeros, bits, rows).T
        return Codes(values, self._own(scales.T, rows), zeros, groups, bits)

    def _compressed(self, rows: range, columns: range) -> Codes:
        bits = self._bits("weight_packed", 1)
        words = self._words("weight_packed", (self.outputs, -(-self.inputs * bits // 32)))
        words = words[rows.start : rows.stop : rows.step]
        scales = self._scale_rows("weight_scale", rows)
        if self._has("weight_zero_point") and self._tensor("weight_zero_point").dtype == torch.int32:
            stored = self._words("weight_zero_point", (-(-self.outputs * bits // 32), scales.shape[1]))
            zeros = self._fields(stored.T, bits, rows).T
        else:
            zeros = self._signed_zeros(scales, bits, rows)
        if self._has("weight_shape"):  # the layer's sizes are known
            self.source.stored(self._name("weight_shape"))
        groups = self._groups("weight_g_idx", scales.shape[1], columns)
        return Codes(self._fields(words, bits, columns), scales, zeros, groups, bits)

    def _bytes(self, rows: range, columns: range) -> Codes:
        weight = self._tensor("weight", (self.outputs, self.inputs))
        if weight.dtype not in (FP8, torch.int8):
            raise StartupError(f"the tensor {self._name('weight')} is {weight.dtype}, which is not supported")
        values = self._own(weight.view(torch.uint8)[:, columns.start : columns.stop], rows)
        # Despite its name, weight_scale_inv multiplies the weights.
        scales = self._scale_rows("weight_scale_inv" if self._has("weight_scale_inv") else "weight_scale", rows)
        groups = self._groups("weight_g_idx", scales.shape[1], columns)
        if weight.dtype != torch.int8:
            if self._has("weight_zero_point") and self._tensor("weight_zero_point").float().any():
                raise StartupError(f"the tensor {self.name}.weight_zero_point is not zero, which FP8 needs it to be")
            return Codes(values, scales, None, groups, 8)
        return Codes(values + 128, scales, self._signed_zeros(scales, 8, rows), groups, 8)

    def _fp4(self, part: str, rows: range, columns: range) -> Codes:
        """Two e2m1 numbers in each byte, the first in its low half. The type of the scales tells NVFP4 from MXFP4."""
        pairs = self._tensor(part, (self.outputs, -(-self.inputs // 2)))[rows.start : rows.stop : rows.step]
        scales = self._tensor("weight_scale", (self.outputs, None))
        if scales.dtype not in (FP8, torch.uint8, torch.float8_e8m0fnu):
            raise StartupError(f"the tensor {self._name('weight_scale')} is {scales.dtype}, which no FP4 format has")
        if not (group := next((one for one in FP4_GROUPS.values() if one * scales.shape[1] == self.inputs), None)):
            raise self._misshapen("weight_scale")
        row_scales = None
        if scales.dtype == FP8:
            # ModelOpt's second scale multiplies, and compressed-tensors' divides.
            divides = part == "weight_packed"
            second = self._scale_rows(name := "weight_global_scale" if divides else "weight_scale_2", rows).float()
            if second.shape[1] != 1:
                raise self._misshapen(name)
            row_scales = 1 / second[:, 0] if divides else second[:, 0]
        groups = torch.arange(columns.start, columns.stop) // group
        return Codes(
            self._fields(pairs, 4, columns), self._own(scales.view(torch.uint8), rows), None, groups, 4, row_scales
        )

    def _signed_zeros(self, scales: Tensor, bits: int, rows: range) -> Tensor:
        """Signed zero points, or none, moved to the middle of the unsigned range as the codes are."""
        zeros = torch.full_like(scales, 1 << (bits - 1), dtype=torch.uint8)
        if self._has("weight_zero_point"):
            zeros += self._scale_rows("weight_zero_point", rows).to(torch.int8).view(torch.uint8)
        return zeros

    def _random_codes(self, rows: range, columns: range) -> Codes | None:
        if not (kind := format_of(self.name, self.quant_config)):
            return None
        weights = self.source.view(f"{self.name}.weight", (self.outputs, self.inputs))
        group = next((size for size in self.quant_config.block_sizes if size > 0), self.inputs)
        return random_codes(
            self._own(weights[:, columns.start : columns.stop], rows), kind, group, self.inputs, columns
        )

    def _name(self, part: str) -> str:
        """A stacked tensor's name is that of its weights. Its other parts add an ending, which differs by quantiser."""
        if not self.stacked:
            return f"{self.name}.{part}"
        names = [
            self.name + ending for ending in (part.removeprefix("weight"), f"_{part}", *_MXFP4_ENDINGS.get(part, ()))
        ]
        return next(filter(self.source.has, names), names[0])

    def _has(self, part: str) -> bool:
        return self.source.has(self._name(part))

    def _tensor(self, part: str, shape: tuple[int | None, ...] | None = None) -> Tensor:
        tensor = self.source.stored(name := self._name(part))
        if self.stacked and tensor.numel() > 1:  # a single scale serves all the experts
            index, count = self.stacked
            if len(tensor) != count:
                raise self._misshapen(part)
            tensor = tensor[index]
            if name.endswith("_blocks") and tensor.ndim == 3:
                tensor = tensor.flatten(1)
            elif self.transposed and tensor.ndim == 2 and not name.endswith("_scales"):
                tensor = tensor.T
        if shape and (
            tensor.ndim != len(shape) or any(n not in (None, m) for n, m in zip(shape, tensor.shape, strict=True))
        ):
            raise self._misshapen(part)
        return tensor

    def _words(self, part: str, shape: tuple[int, int]) -> Tensor:
        if (tensor := self._tensor(part, shape)).dtype != torch.int32:
            raise StartupError(f"the tensor {self._name(part)} is {tensor.dtype}, and packed weights must be int32")
        return tensor

    def _misshapen(self, part: str) -> StartupError:
        shape, layer = (
            list(self.source.stored(self._name(part)).shape),
            f"{self.inputs} inputs and {self.outputs} outputs",
        )
        kind = f"{self.quant_config.method} layer of {layer}"
        return StartupError(f"the tensor {self._name(part)} has shape {shape}, which fits no {kind}")

    def _bits(self, part: str, packed_dim: int) -> int:
        """The bits of each weight, found from the shape, since a checkpoint may give some layers more than others."""
        words = self._tensor(part, (None, None)).shape[packed_dim]
        for bits in (4, 8):
            if words == -(-self.inputs * bits // 32):
                return bits
        raise self._misshapen(part)

    def _own(self, tensor: Tensor, rows: range) -> Tensor:
        return tensor[rows.start : rows.stop : rows.step].to(self.device)

    def _fields(self, words: Tensor, bits: int, span: range, order: list[int] | None = None) -> Tensor:
        """Unpacks the last dimension, reading only the words that hold `span` of it."""
        per_word = 8 * words.element_size() // bits
        first, end = span.start // per_word, -(-span.stop // per_word)
        fields = words[:, first:end].to(self.device).flatten().contiguous().view(torch.uint8)
        if bits == 4:
            fields = torch.stack([fields & 15, fields >> 4], dim=1)
        if order:
            fields = fields.view(-1, 8)[:, order]
        skipped = span.start - first * per_word
        return fields.reshape(len(words), (end - first) * per_word)[
            :, skipped : skipped + span.stop - span.start : span.step
        ]

    def _scale_rows(self, part: str, rows: range) -> Tensor:
        """[rows, groups], from one value for the tensor, or one for each row or block of rows."""
        stored = self._tensor(part)
        if stored.ndim == 4:  # ModelOpt's blocks keep a dimension of 1 for the weights of each
            stored = stored.squeeze((1, 3))
        if stored.ndim > 2 or not stored.numel():
            raise self._misshapen(part)
        table = stored.reshape(len(stored) if stored.ndim else 1, -1)
        if table.dtype in (torch.uint8, torch.float8_e8m0fnu) and part != "weight_zero_point":
            table = float_scales(table.view(torch.uint8), None).bfloat16()  # powers of two lose nothing
        elif table.element_size() == 1:
            table = table.float()
        own = torch.arange(rows.start, rows.stop, rows.step) // self._block_size(self.outputs, len(table))
        return table[own].to(self.device)

    def _groups(self, part: str, count: int, columns: range) -> Tensor:
        if not self._has(part) or (listed := self._tensor(part, (self.inputs,)).long()).max() < 0:
            return torch.arange(columns.start, columns.stop) // self._block_size(self.inputs, count)
        if listed.min() < 0 or listed.max() >= count:
            raise StartupError(f"the tensor {self._name(part)} names groups other than the layer's {count}")
        return listed[columns.start : columns.stop]

    def _block_size(self, size: int, count: int) -> int:
        for block in (*self.quant_config.block_sizes, size // count * (size % count == 0)):
            if block > 0 and -(-size // block) == count:
                return block
        raise StartupError(f"the layer {self.name} has {count} scales along {size} weights, which fits no group size")
