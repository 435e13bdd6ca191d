// A matmul whose inputs stay floats, whatever its weights are.
#pragma once

#include "tiling.h"

// Up to this height a tile widens its own codes. For more tokens it is cheaper to widen the panel once, into the cache.
constexpr int MOST_WIDENING_ROWS = 4, MOST_STREAMING_ROWS = 2;

// The panels whose sums fit in the registers together.
constexpr int streams_of(int64_t rows) { return std::min<int>(STREAMS, REGISTERS / 4 / rows); }

using TileKernel = void (*)(const Tile&, Sums*);

template <int FORMAT, int ROWS, bool STREAMING = false>
constexpr auto FLOAT_TILES =
    by_rows<TileKernel, ROWS>([](auto rows) { return &multiply_tile<FORMAT, rows(), STREAMING ? streams_of(rows()) : 1>; });

template <int ROWS, bool STREAMING>
static TileKernel unscaled_tile(int64_t format, int64_t rows) {
    return (format == FLOAT32    ? FLOAT_TILES<FLOAT32, ROWS, STREAMING>
            : format == BFLOAT16 ? FLOAT_TILES<BFLOAT16, ROWS, STREAMING>
                                 : FLOAT_TILES<FLOAT16, ROWS, STREAMING>)[rows];
}

static TileKernel float_tile(int64_t format, int64_t rows) {
#ifdef __AVX512F__
    static constexpr auto BFLOAT16_TILES = by_rows<TileKernel, MOST_ROWS>([](auto rows) { return &multiply_bfloat16_tile<rows()>; });
    if (format == BFLOAT16_BY_BFLOAT16) return BFLOAT16_TILES[rows];
#endif
    if (format <= FLOAT16) return unscaled_tile<MOST_ROWS, false>(format, rows);
    return (format == FLOAT8 ? FLOAT_TILES<FLOAT8, MOST_WIDENING_ROWS> : FLOAT_TILES<INT8, MOST_WIDENING_ROWS>)[rows];
}

// A panel with its scales widened and its codes at a byte each. What had to be converted is in the thread's memory.
static Tile open_panel(const Panels& panels, int64_t panel, int64_t cells) {
    const char* stored = panels.words.row(panel);
    Tile tile = {nullptr, stored + panels.codes_at, cells, stored + FETCH_AHEAD_BYTES, ceil_div(panels.words.stride, cells), 0, &panels};
    if (!panels.group) return tile;
    const int64_t blocks = ceil_div(cells * CELL, CODE_BLOCK), super_blocks = ceil_div(blocks, BLOCKS);
    const auto unpack = codes_unpacker(panels.format);
    Scales* scales = scratch<5, Scales>(super_blocks);
    Words* bytes = scratch<6, Words>(unpack ? blocks * CODE_BLOCK / 2 : 0);
    for (int64_t at = 0; at < super_blocks; at++, stored += super_block_bytes(panels)) {
        scales_widener(panels)(panels, stored, scales[at]);
        if (unpack) unpack(stored + panels.codes_at, std::min<int64_t>(BLOCKS, blocks - at * BLOCKS), bytes + at * SUPER_BLOCK / 2);
    }
    tile.scales = scales, tile.gap_bytes = unpack ? 0 : panels.codes_at;
    if (unpack) tile.weights = reinterpret_cast<const char*>(bytes);
    return tile;
}

// An open panel as one of FLOAT32, in the thread's memory.
static const float* widen_panel(const Tile& tile) {
    float* wide = scratch<1>(tile.cells * CELL * PANEL);
    switch (tile.panels->format) {
        case FLOAT32: widen_panel<FLOAT32>(tile, wide); break;
        case FLOAT16: widen_panel<FLOAT16>(tile, wide); break;
        case BFLOAT16: case BFLOAT16_BY_BFLOAT16: widen_panel<BFLOAT16>(tile, wide); break;
        case FLOAT8: widen_panel<FLOAT8>(tile, wide); break;
        default: widen_panel<INT8>(tile, wide);
    }
    return wide;
}

static void pack_floats(const MatmulItem& item, char* inputs) {
    const Tiling& tiling = item.tiling;
    const int64_t width = item.op.x.width;
    for (int64_t row = 0; row < item.tiles * tiling.rows; row++) {
        const float* x = item.inputs(row);
        char* to = inputs + row / tiling.rows * tiling.tile_bytes() + row % tiling.rows * tiling.cell_bytes;
        for (int64_t first = 0; first < width; first += CELL, to += tiling.rows * tiling.cell_bytes) {
#ifdef __AVX512F__
            if (item.op.panels.format == BFLOAT16_BY_BFLOAT16) {
                *reinterpret_cast<Halves*>(to) = to_bfloat16(load(x + first, width - first));
                continue;
            }
#endif
            for (int i = 0; i < CELL; i += LANES) store(reinterpret_cast<float*>(to) + i, load(x + first + i, width - first - i));
        }
    }
}

static void multiply_panel(const MatmulItem& item, const char* inputs, int64_t panel) {
    const Panels& panels = item.op.panels;
    const int64_t rows = item.tiling.rows;
    const bool widens = panels.group && rows > MOST_WIDENING_ROWS;
    const TileKernel kernel = float_tile(widens ? FLOAT32 : panels.format, rows);
    Tile tile = open_panel(panels, panel, item.tiling.cells);
    if (widens) tile.weights = reinterpret_cast<const char*>(widen_panel(tile));
    Sums sums[MOST_ROWS];
    for (int64_t place = 0; place < item.tiles; place++) {
        // All the tiles share in fetching the next panel, so that memory is busy while they compute.
        if (item.tiles > 1 || panels.group) {
            tile.ahead = panels.words.row(panel + 1) + panels.words.stride * place / item.tiles;
            tile.ahead_bytes = ceil_div(panels.words.stride, item.tiles * tile.cells);
        }
        tile.inputs = inputs + place * item.tiling.tile_bytes();
        kernel(tile, sums);
        item.write(panel, place * rows, rows, sums);
    }
}

// `is_packed` says that the thread's memory still holds this block's inputs.
static void multiply_floats(const MatmulItem& item, bool is_packed) {
    const Panels& panels = item.op.panels;
    const int64_t tokens = item.step.tokens;
    char* inputs = scratch<0, char>(item.tiling.block_tiles * item.tiling.tile_bytes());
    if (!is_packed) pack_floats(item, inputs);
    const int streams = tokens <= MOST_STREAMING_ROWS && panels.format <= FLOAT16 ? streams_of(tokens) : 0;
    const int64_t spacing = streams ? (item.end_panel - item.first_panel) / streams : 0;
    for (int64_t panel = item.first_panel; panel < item.first_panel + spacing; panel++) {
        Sums sums[STREAMS * MOST_STREAMING_ROWS];
        Tile tile = open_panel(panels, panel, item.tiling.cells);
        tile.inputs = inputs, tile.panel_bytes = spacing * panels.words.stride, tile.ahead_bytes *= PREFETCHES_STREAMS;
        unscaled_tile<MOST_STREAMING_ROWS, true>(panels.format, tokens)(tile, sums);
        for (int i = 0; i < streams; i++) item.write(panel + i * spacing, 0, tokens, sums + i * tokens);
    }
    for (int64_t panel = item.first_panel + spacing * streams; panel < item.end_panel; panel++) multiply_panel(item, inputs, panel);
}
