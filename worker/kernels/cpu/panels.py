"""Repacks weights into panels: strips of a few outputs each, in the order in which the CPU's matmul reads them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from octavo.worker import device
from octavo.worker.kernels.columns import CODE_BLOCK, SUPER_BLOCK, Format
from octavo.worker.kernels.cpu.library import Library
from octavo.worker.kernels.interface import Packed, Panels
from octavo.worker.kernels.reference.packed import byte_codes

_CELL_INPUTS = 16
_SLAB_BYTES, _LINE_BYTES, _PIECE_WEIGHTS = 64 << 20, 64, 1 << 20

FLOAT_FORMATS = {torch.float32: Format.FLOAT32, torch.bfloat16: Format.BFLOAT16, torch.float16: Format.FLOAT16}
_INTEGER_FORMATS = {4: Format.INT4, 5: Format.INT5, 6: Format.INT6, 8: Format.INT8}


class Packer:
    """Packs matrices end to end in memory, so that prefetching past the end of one starts on the next."""

    def __init__(self, library: Library) -> None:
        self._library, self._panel = library, library.panel_outputs
        self._free = torch.empty(0, dtype=torch.uint8)

    def floats(self, weight: Tensor, outputs: int, dtype: torch.dtype, narrow_inputs: bool = False) -> Panels:
        """Packs float weights, padded to `outputs` rows. `narrow_inputs` lets the matmul round inputs to `dtype`."""
        return self.stacked_floats([[weight]], outputs, dtype, narrow_inputs)

    def stacked_floats(
        self, experts: list[list[Tensor]], outputs: int, dtype: torch.dtype, narrow_inputs: bool
    ) -> Panels:
        """Packs matrices of one shape, each given as parts of its rows. Each starts a new panel."""
        dots = narrow_inputs and dtype == torch.bfloat16 and self._library.has_bfloat16_dots
        inputs, word = experts[0][0].shape[1], torch.float16 if dtype == torch.float16 else torch.int32
        padded = inputs + -inputs % _CELL_INPUTS

        def lay_out(weight: Tensor, rows: slice) -> Tensor:
            return self._interleave(_padded(weight[rows].to(dtype), padded).view(word)).flatten(1)

        words = self._allocate(len(experts), outputs, padded * dtype.itemsize * self._panel)
        for parts, panels in zip(experts, words, strict=True):
            weight = parts[0] if len(parts) == 1 else torch.cat(parts)
            self._fill(panels, range(len(weight)), inputs, partial(lay_out, weight))
        return Panels(Format.BFLOAT16_BY_BFLOAT16 if dots else FLOAT_FORMATS[dtype], outputs, words.flatten(0, 1))

    def codes(self, packed: Packed, narrow_inputs: bool = False, experts: int = 1) -> Panels:
        """Packs quantised weights. `narrow_inputs` lets the matmul round inputs to 8 bits, where that is quicker."""
        outputs, (kind, scale_format) = len(packed.codes) // experts, _formats(packed)
        tables, places, header_bytes = _tables(packed), {}, 0
        for name, (table, group) in tables.items():
            places[f"{name}_at"] = header_bytes
            header_bytes += SUPER_BLOCK // group * table.itemsize * self._panel
        header_bytes += -header_bytes % (2 * self._panel)
        blocks, super_blocks = -(-packed.inputs // CODE_BLOCK), -(-packed.inputs // SUPER_BLOCK)
        size_bytes = super_blocks * header_bytes + blocks * CODE_BLOCK * packed.bits // 8 * self._panel

        def by_super_block(rows: Tensor) -> Tensor:
            return self._interleave(rows).view(-(-len(rows) // self._panel), super_blocks, -1)

        def lay_out(rows: slice) -> Tensor:
            own = [_padded(table[rows], super_blocks * SUPER_BLOCK // group) for table, group in tables.values()]
            header = _padded(torch.cat(list(map(by_super_block, own)), dim=2), header_bytes)
            codes = by_super_block(_code_words(_padded(byte_codes(packed, rows), super_blocks * SUPER_BLOCK), packed))
            whole = torch.cat([header, codes], dim=2).flatten(1)[:, :size_bytes]
            if packed.row_scales is None:
                return whole
            return torch.cat([whole, self._interleave(packed.row_scales[rows, None]).flatten(1)], dim=1)

        if packed.row_scales is not None:
            places["row_scales_at"] = size_bytes
        words = self._allocate(experts, outputs, size_bytes + 4 * self._panel * (packed.row_scales is not None))
        for expert, panels in enumerate(words):
            self._fill(panels, range(expert * outputs, (expert + 1) * outputs), packed.inputs, lay_out)
        del places["scales_at"]
        int8_inputs = narrow_inputs and self._library.has_int8_dots and kind != Format.FLOAT8
        sizes = (packed.group, packed.super_group, scale_format)
        return Panels(kind, outputs, words.flatten(0, 1), *sizes, int8_inputs, header_bytes, **places)

    def _interleave(self, rows: Tensor) -> Tensor:
        """[panels, columns, bytes] from [outputs, columns]: each column's elements for a panel's outputs together."""
        if missing := -len(rows) % self._panel:
            rows = torch.cat([rows, rows.new_zeros(missing, rows.shape[1])])
        by_column = torch.unflatten(rows, 0, (-1, self._panel)).mT
        return by_column.clone(memory_format=torch.contiguous_format).view(torch.uint8)

    def _fill(self, panels: Tensor, rows: range, inputs: int, lay_out: Callable[[slice], Tensor]) -> None:
        """Lays rows out a piece at a time, so that no second copy of a large matrix is made."""
        size = -(-_PIECE_WEIGHTS // (inputs * self._panel)) * self._panel
        for first in rows[::size]:
            piece = lay_out(slice(first, min(first + size, rows.stop)))
            panels[(first - rows.start) // self._panel :][: len(piece)] = piece

    def _allocate(self, matrices: int, outputs: int, panel_bytes: int) -> Tensor:
        """Takes [matrices, panels, bytes] of zeros from a slab. Its untouched rest takes no memory."""
        size_bytes = matrices * -(-outputs // self._panel) * panel_bytes
        if size_bytes > len(self._free):
            self._free = device.huge_page_zeros(max(size_bytes, _SLAB_BYTES))
        taken, self._free = self._free[:size_bytes], self._free[size_bytes + -size_bytes % _LINE_BYTES :]
        return taken.view(matrices, -1, panel_bytes)


def _padded(rows: Tensor, width: int) -> Tensor:
    """A contiguous copy, with zeros up to that width."""
    padded = rows.new_empty(*rows.shape[:-1], width)
    padded[..., : rows.shape[-1]], padded[..., rows.shape[-1] :] = rows, 0
    return padded


def _formats(packed: Packed) -> tuple[Format, Format]:
    """The format of the codes, and that of their scales."""
    if packed.format in ("mxfp4", "nvfp4"):
        return Format.FLOAT4, Format.E8M0 if packed.format == "mxfp4" else Format.FLOAT8
    kind = Format.IQ4 if packed.levels else Format.FLOAT8 if packed.zeros is None else _INTEGER_FORMATS[packed.bits]
    if packed.scales.dtype == torch.uint8:  # MXFP8
        return kind, Format.E8M0
    return kind, Format.INT8 if packed.super_group else FLOAT_FORMATS[packed.scales.dtype]


def _tables(packed: Packed) -> dict[str, tuple[Tensor, int]]:
    """What begins each super-block, by its name in `Panels`: [outputs, groups], and the size of those groups."""
    zeros, usual = packed.zeros, 1 << (packed.bits - 1) if packed.mins is None else 0
    if zeros is not None:
        zeros = torch.as_tensor(zeros, dtype=torch.uint8).expand_as(packed.scales)
    tables = {
        "scales": (packed.scales, packed.group),
        "mins": (packed.mins, packed.group),
        "zeros": (zeros if zeros is not None and bool((zeros != usual).any()) else None, packed.group),
        "super_scales": (packed.super_scales, packed.super_group),
        "super_mins": (packed.super_mins, packed.super_group),
    }
    return {name: (table.T, group) for name, (table, group) in tables.items() if table is not None}


def _code_words(codes: Tensor, packed: Packed) -> Tensor:
    """Each row's words, as `source/codes.h` describes them, from its codes at a byte each."""
    if packed.format == "fp8":
        return codes
    words = codes.view(torch.int32).unflatten(1, (-1, CODE_BLOCK // 4))

    def join(fields: Tensor, bits: int) -> Tensor:
        while bits < 8:
            fields, bits = fields[..., ::2] | fields[..., 1::2] << bits, 2 * bits
        return fields

    if packed.high_bits is None:
        return join(words, packed.bits).flatten(1)
    return torch.cat([join(words & 0x0F0F0F0F, 4), join(words >> 4 & 0x03030303, packed.bits - 4)], dim=2).flatten(1)
