"""The tiles that are worth trying for each kernel, layer and size of step."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from octavo.protocol.config.tuning import STEP_SIZES, Shape, TileSizes
from octavo.protocol.messages.diagnosis import Attempt, Candidate
from octavo.worker.kernels.triton.adapters import AdapterTile
from octavo.worker.kernels.triton.experts import ExpertTile
from octavo.worker.kernels.triton.grids import ceil_div
from octavo.worker.kernels.triton.packed import PackedTile
from octavo.worker.kernels.triton.tiles import Tile
from octavo.worker.quantization.ggml import BLOCK_TYPES

WEIGHT_BYTES = {"floats": 2.0, "fp8": 1.0, "int8": 1.0, "int4": 0.5, "nibbles": 0.5, "nvfp4": 0.5}
WEIGHT_BYTES |= {name.lower(): block.bits / 8 for name, block in BLOCK_TYPES.items()}
_TOKEN_BLOCKS = (16, 32, 64, 128, 256)
# More programs than this fill any card, so splitting further only adds work.
_MOST_SPLIT_PROGRAMS = 900
_PREFETCH_BYTES = 12 << 20


class _Option(NamedTuple):
    # Options with the same name share a compiled kernel, or nearly.
    name: str
    tile: TileSizes | None


def list_candidates(asked: Mapping[Shape, set[int]], dtype: str, overlap: bool) -> list[Candidate]:
    attempts: dict[tuple[str, str], list[Attempt]] = defaultdict(list)
    for shape, sizes in sorted(asked.items()):
        for tokens in sorted(sizes):
            for name, tile in (_Option("default", None), *_options(shape, tokens, dtype, overlap)):
                attempts[shape.kernel, name].append(Attempt(shape, tokens, tile and tuple(map(int, tile))))
    return [Candidate(f"{kernel}, {name}", own) for (kernel, name), own in attempts.items()]


def _options(shape: Shape, tokens: int, dtype: str, overlap: bool) -> Iterator[_Option]:
    if shape.kernel == "experts":
        yield from _expert_options(shape, tokens)
    elif shape.kernel == "adapters":
        for sizes in itertools.product((1, 4, 16), (128, 256), (128, 256)):
            yield _Option("{} splits of {} inputs, {} outputs".format(*sizes), AdapterTile(*sizes))
    elif shape.kernel == "packed":
        yield _Option("unpacked for cuBLAS", ())
        yield from _packed_options(shape, tokens)
    else:
        yield _Option("torch", ())
        if tokens == 1 and shape.weights != "nibbles":
            yield from _one_token_options(shape)
        if dtype != "float32":  # tensor cores would round it
            yield from _matmul_options(shape, tokens, overlap)


def _token_blocks(tokens: int) -> list[int]:
    """The block sizes that cut the step into no more than four parts, or eight for the largest steps."""
    return [block for block in _TOKEN_BLOCKS if min(tokens, 512) <= 4 * block and block <= max(tokens, 16)]


def _splits(shape: Shape, tokens: int, token_block: int, row_block: int) -> list[int]:
    programs = ceil_div(tokens, token_block) * ceil_div(shape.rows, row_block)
    fitting = [splits for splits in (2, 4, 8) if programs * splits < _MOST_SPLIT_PROGRAMS]
    return [1, *fitting] if tokens < STEP_SIZES[-1] else [1]


def _expert_options(shape: Shape, tokens: int) -> Iterator[_Option]:
    count, per_token, group = shape.details
    reads = (128,) if group else (128, 256)
    for pairs, outputs, input_bytes, stages in itertools.product(
        _token_blocks(ceil_div(tokens * per_token, count))[:3], (64, 128), reads, (3, 4)
    ):
        tile = ExpertTile(pairs, outputs, input_bytes, 8 if pairs * outputs > 64 * 128 else 4, stages)
        yield _Option(f"{pairs} x {outputs}, {input_bytes} bytes, {stages} stages", tile)


def _packed_options(shape: Shape, tokens: int) -> Iterator[_Option]:
    for block, rows, stages in itertools.product(_token_blocks(tokens), (64, 128), (2, 4)):
        for splits in _splits(shape, tokens, block, rows):
            tile = PackedTile(block, rows, 8 if block * rows > 64 * 128 else 4, stages, splits)
            yield _Option(f"{block} x {rows}, {stages} stages", tile)


def _one_token_options(shape: Shape) -> Iterator[_Option]:
    for rows, inputs, warps in itertools.product((2, 4, 8), (1024, 2048, 4096), (4, 8)):
        fits = 256 * warps <= inputs < 2 * max(shape.inputs, 1024)
        if fits and 2048 <= rows * inputs * WEIGHT_BYTES[shape.weights] <= 4096 * warps:
            yield _Option(f"1 x {rows} x {inputs}, {warps} warps", Tile(1, rows, inputs, warps))


def _matmul_options(shape: Shape, tokens: int, overlap: bool) -> Iterator[_Option]:
    weights, is_normed = shape.weights, bool(shape.details[1])
    either = (False, True)
    sizes = itertools.product(_token_blocks(tokens), (16, 32, 64, 128), (64, 128, 256), (3, 4, 6), either, either)
    for block, rows, inputs, stages, bulk, folds in sizes:
        rounds = weights == "fp8" and block > 64
        shared_bytes = stages * inputs * (rows * WEIGHT_BYTES[weights] + block * (1 if rounds else 2))
        unfit = [
            not 44e3 < shared_bytes < (200e3 if block >= 64 else 115e3),
            rows < 64 and (block > 32 or bulk or weights != "floats"),
            folds and (not is_normed or weights != "floats" or block > 32 or bulk or stages > 4),
            weights == "nibbles" and (inputs < 256 or bulk),
            weights == "fp8" and inputs < 128,
            weights != "nibbles" and block > 128 and not bulk,
        ]
        if any(unfit):
            continue
        tile = Tile(block, rows, inputs, 8 if rows == 128 and block >= 64 else 4, stages, bulk, folds, rounds)
        name = f"{block} x {rows} x {inputs}, {stages} stages" + ", bulk copies" * bulk + ", with the norm" * folds
        for splits in [1] if folds else _splits(shape, tokens, block, rows):
            if splits <= tile.most_splits:
                ahead_bytes = _PREFETCH_BYTES // (shape.rows * splits)
                for ahead, late in [(0, False), *[(ahead_bytes, False), (ahead_bytes, True)] * overlap]:
                    yield _Option(name, tile._replace(splits=splits, ahead_bytes=ahead, late=late))
