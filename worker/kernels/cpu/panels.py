"""Repacks weights into panels: strips of a few outputs each, in the order in which the CPU's matmul reads them."""

import torch
from torch import Tensor
from torch.nn import functional

from octavo.worker import device
from octavo.worker.kernels.columns import Format
from octavo.worker.kernels.cpu.library import Library
from octavo.worker.kernels.interface import Packed, Panels

DOT_GROUP = 64
_CELL_INPUTS = 16
_SLAB_BYTES, _LINE_BYTES, _PIECE_ROWS = 64 << 20, 64, 2048

# Matrices of one shape that each start a new panel, as experts do. Each is given as parts of its rows.
_Stack = list[list[Tensor]]

FLOAT_FORMATS = {torch.float32: Format.FLOAT32, torch.bfloat16: Format.BFLOAT16, torch.float16: Format.FLOAT16}
# The format of the codes, and that of the scales unless they are floats.
_PACKED_FORMATS = {
    "int4": (Format.INT4, None),
    "int8": (Format.INT8, None),
    "fp8": (Format.FLOAT8, None),
    "mxfp4": (Format.FLOAT4, Format.E8M0),
    "nvfp4": (Format.FLOAT4, Format.FLOAT8),
}


class Packer:
    """Packs matrices end to end in memory, so that prefetching past the end of one starts on the next."""

    def __init__(self, library: Library) -> None:
        self._library, self._panel = library, library.panel_outputs
        self._free = torch.empty(0, dtype=torch.uint8)

    def floats(self, weight: Tensor, outputs: int, dtype: torch.dtype, narrow_inputs: bool = False) -> Panels:
        """Packs float weights, padded to `outputs` rows. `narrow_inputs` lets the matmul round inputs to `dtype`."""
        return self.stacked_floats([[weight]], outputs, dtype, narrow_inputs)

    def stacked_floats(self, experts: _Stack, outputs: int, dtype: torch.dtype, narrow_inputs: bool) -> Panels:
        dots = narrow_inputs and dtype == torch.bfloat16 and self._library.has_bfloat16_dots
        word = torch.float16 if dtype == torch.float16 else torch.int32
        words = self._transpose(experts, outputs, dtype, word, -experts[0][0].shape[1] % _CELL_INPUTS)
        return Panels(Format.BFLOAT16_BY_BFLOAT16 if dots else FLOAT_FORMATS[dtype], outputs, words)

    def codes(self, packed: Packed, narrow_inputs: bool = False, experts: int = 1) -> Panels:
        outputs, zeros = len(packed.codes) // experts, packed.zeros

        def lay_out(rows: Tensor, dtype: torch.dtype) -> Tensor:
            return self._transpose([[own] for own in rows.chunk(experts)], outputs, dtype)

        kind, scale_format = _PACKED_FORMATS[packed.format]
        # Without offsets, the matmul takes the middle code as zero.
        offsets, scales = None, packed.scales
        if zeros is not None and bool(torch.as_tensor(zeros != 1 << (packed.bits - 1)).any()):
            offsets = lay_out(-(scales.float() * zeros).T, torch.float32)
        elif narrow_inputs and kind == Format.INT8 and packed.group == DOT_GROUP and self._library.has_int8_dots:
            kind, scales = Format.INT8_BY_INT8, scales.float()
        if scale_format is None:
            scales = scales if scales.dtype in FLOAT_FORMATS else scales.float()
            scale_format = FLOAT_FORMATS[scales.dtype]
        codes = packed.codes.view(torch.uint8) if kind == Format.FLOAT8 else packed.codes
        words, scales = lay_out(codes, codes.dtype), lay_out(scales.T, scales.dtype)
        row_scales = None if packed.row_scales is None else lay_out(packed.row_scales[:, None], torch.float32)
        return Panels(kind, outputs, words, scales, offsets, packed.group, scale_format, row_scales)

    def _transpose(
        self, stack: _Stack, outputs: int, dtype: torch.dtype, word: torch.dtype | None = None, padding: int = 0
    ) -> Tensor:
        """Lays rows out as panels, a piece at a time so that no second copy of a large matrix is made."""
        word, panel = word or dtype, self._panel
        width, count = (stack[0][0].shape[1] + padding) * dtype.itemsize // word.itemsize, -(-outputs // panel)
        room = self._allocate(len(stack) * count * width * panel * word.itemsize).view(word).view(-1, width, panel)
        for parts, panels in zip(stack, room.split(count), strict=True):
            rows = parts[0] if len(parts) == 1 else torch.cat(parts)
            for first in range(0, len(rows), _PIECE_ROWS):
                piece = rows[first : first + _PIECE_ROWS].to(dtype)
                if padding or len(piece) % panel:
                    piece = functional.pad(piece, (0, padding, 0, -len(piece) % panel))
                own = piece.contiguous().view(-1).view(word).view(-1, panel, width)
                panels[first // panel :][: len(own)] = own.mT
        return room

    def _allocate(self, size_bytes: int) -> Tensor:
        """Takes zeroed bytes from a slab. The rest of a slab is never touched, and so takes no memory."""
        if size_bytes > len(self._free):
            self._free = device.huge_page_zeros(max(size_bytes, _SLAB_BYTES))
        taken, self._free = self._free[:size_bytes], self._free[size_bytes + -size_bytes % _LINE_BYTES :]
        return taken
