"""A fused linear layer in one or two launches, for small steps, which are bound by reading the weights."""

import functools

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from octavo.protocol.config.tuning import Shape
from octavo.worker.kernels.interface import Activation, Norm, Weights
from octavo.worker.kernels.triton.fp8 import round_rows
from octavo.worker.kernels.triton.grids import ceil_div
from octavo.worker.kernels.triton.matmul import multiply_tiles
from octavo.worker.kernels.triton.matvec import multiply_one
from octavo.worker.kernels.triton.overlap import overlapping
from octavo.worker.kernels.triton.pointwise import normalize
from octavo.worker.kernels.triton.tiles import MOST_SPLIT_TILES, WEIGHT_FORMATS, Tile, choose_tile
from octavo.worker.kernels.tuned import UNTUNED, TunedTiles


@functools.cache
def _arrivals(device: torch.device) -> Tensor:
    """For each tile, how many splits have finished. Every launch leaves it at zero."""
    return torch.zeros(MOST_SPLIT_TILES, dtype=torch.int32, device=device)


def _maps(x: Tensor, matrix: Tensor, parts: int, tile: Tile) -> tuple[TensorDescriptor, TensorDescriptor]:
    """TMA descriptors for the weights and the inputs. The first pairs each gate's row with its up row."""
    width, inputs = len(matrix) // parts, x.shape[1]
    block = [parts, tile.rows // parts, tile.inputs]
    paired = TensorDescriptor(matrix, [parts, width, inputs], [width * inputs, inputs, 1], block)
    return paired, TensorDescriptor.from_tensor(x, [tile.tokens, tile.inputs])


def _choose_tile(x: Tensor, weights: Weights, parts: int, normed: bool, tiles: TunedTiles) -> Tile | None:
    matrix, details = weights.values, (parts, int(normed), weights.group)
    sizes = (len(x), len(matrix), x.shape[1], matrix.dtype)
    shape = Shape("matmuls", WEIGHT_FORMATS.get(matrix.dtype, "floats"), *sizes[1:3], details)
    if (tuned := tiles.find(shape, len(x))) is None:
        return choose_tile(*sizes)
    return Tile._make(tuned).fitted(*sizes) if tuned else None


def multiply_few(
    x: Tensor,
    weights: Weights,
    norm: Norm | None,
    activation: Activation | None,
    gated: bool,
    into: Tensor | None,
    overlap: bool = False,
    tile: Tile | None = None,
    tiles: TunedTiles = UNTUNED,
) -> Tensor | None:
    (tokens, inputs), matrix, parts = x.shape, weights.values, 2 if activation and gated else 1
    if not (tile := tile or _choose_tile(x, weights, parts, norm is not None, tiles)):
        return None
    # A LayerNorm needs its mean first. On the tensor cores, gain without scale could overflow float16.
    folds = tile.tokens == 1 or (tile.folds_norm and x.dtype == torch.bfloat16)
    if norm and (norm.bias is not None or not folds):
        x, norm = normalize(x, norm, overlap), None
    x, width, (gain, eps) = x.contiguous(), len(matrix) // parts, (norm.weight, norm.eps) if norm else (None, 0.0)
    out = x.new_empty(tokens, width) if into is None else into
    grid = (ceil_div(tokens, tile.tokens), tile.splits, ceil_div(len(matrix), tile.rows))
    options = {"KIND": activation, "PARTS": parts, "ROW_BLOCK": tile.rows, "INPUT_BLOCK": tile.inputs}
    options |= {"num_warps": tile.warps, "num_stages": tile.stages, **overlapping(overlap)}
    if tile.tokens == 1:
        multiply_one[grid[2:]](
            x, matrix, weights.scales, weights.bias, gain, out, eps, width,
            INPUTS=inputs, ADDS=into is not None, **options,
        )  # fmt: skip
        return out
    x, token_scales = round_rows(x, overlap) if tile.rounds_inputs else (x, None)
    partials = x.new_empty((*grid, tile.tokens, tile.rows) if tile.splits > 1 else 4, dtype=torch.float32)
    multiply_tiles[grid](
        x, token_scales, matrix, weights.scales, None if weights.groups is None else weights.groups.view(torch.int32),
        weights.bias, gain, out, *(_maps(x, matrix, parts, tile) if tile.bulk else (None, None)),
        partials, _arrivals(x.device), eps, tokens, inputs, width, int(into is not None), tile.ahead_bytes,
        int(tile.late), TOKEN_BLOCK=tile.tokens, EVEN=inputs % tile.inputs == 0, MOST_SPLITS=tile.most_splits,
        GROUP=weights.group, **options,
    )  # fmt: skip
    return out
