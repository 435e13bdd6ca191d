// y = x @ weights.T + bias, optionally added to y. Threads divide the work by blocks of tokens and runs of panels.
#pragma once

#include <array>

#include "tiles.h"

constexpr int MOST_ROWS = REGISTERS == 32 ? 12 : 6, MOST_DOT_ROWS = 6, MOST_QUANTISED_ROWS = 4;
// A block's inputs stay in the second-level cache while panels stream past.
constexpr int64_t BLOCK_BYTES = 320 << 10, FETCH_AHEAD_BYTES = 4096;

using TileKernel = void (*)(const Tile&, Floats (*)[2]);

// Tiles come in a few heights, which keeps the library small. The rest is padding.
INLINE int tile_rows(int64_t rows) { return rows <= 4 ? rows : rows <= 6 ? 6 : rows <= 8 ? 8 : 12; }

template <int FORMAT, int ROWS>
constexpr TileKernel kernel_of() {
#ifdef __AVX512F__
    if constexpr (FORMAT == INT8_BY_INT8 && ROWS <= MOST_DOT_ROWS) return multiply_int8_tile<ROWS>;
    if constexpr (FORMAT == BFLOAT16_BY_BFLOAT16) return multiply_bfloat16_tile<ROWS>;
#endif
    if constexpr (FORMAT < INT8_BY_INT8 && ROWS <= (has_scales(FORMAT) ? MOST_QUANTISED_ROWS : MOST_ROWS))
        return multiply_tile<FORMAT, ROWS>;
    return nullptr;
}

struct FormatKernels {
    TileKernel by_rows[13];
    void (*widen_panel)(const Tile&, float*);
};

template <int F>
constexpr FormatKernels kernels_of() {
    FormatKernels own = {{nullptr, kernel_of<F, 1>(), kernel_of<F, 2>(), kernel_of<F, 3>(), kernel_of<F, 4>(), nullptr,
                          kernel_of<F, 6>(), nullptr, kernel_of<F, 8>(), nullptr, nullptr, nullptr, kernel_of<F, 12>()}};
    if constexpr (has_scales(F)) own.widen_panel = widen_panel<F>;
    return own;
}

template <int... F>
constexpr std::array<FormatKernels, sizeof...(F)> kernels_of_all(std::integer_sequence<int, F...>) {
    return {kernels_of<F>()...};
}

constexpr auto FORMAT_KERNELS = kernels_of_all(std::make_integer_sequence<int, E8M0>());

// How one matmul is divided into tiles, blocks of tokens and runs of panels.
struct Tiling {
    int64_t cells, cell_bytes, rows, block_tiles, blocks, panels, runs;

    // `most_items` is for a matmul that shares the threads with others.
    Tiling(const Step& step, const Matmul& op, int64_t most_items = INT64_MAX) {
        bool dots = op.panels.format == INT8_BY_INT8;
        cells = ceil_div(op.x.width, dots ? DOT_GROUP : CELL);
        cell_bytes = dots ? 2 * sizeof(QuantisedCell) : CELL * (op.panels.format == BFLOAT16_BY_BFLOAT16 ? 2 : 4);
        rows = tile_rows(ceil_div(step.tokens, ceil_div(step.tokens, dots ? MOST_DOT_ROWS : MOST_ROWS)));
        int64_t tiles = ceil_div(step.tokens, rows);
        blocks = ceil_div(tiles, std::max<int64_t>(BLOCK_BYTES / tile_bytes(), 4));
        if (blocks > 1) blocks = ceil_div(blocks, 2) * 2;  // an even number shares out more evenly
        block_tiles = ceil_div(tiles, blocks), blocks = ceil_div(tiles, block_tiles);
        panels = ceil_div(op.y.width, PANEL);
        // Long runs stream best, and several for each thread let one catch up after it was descheduled.
        int64_t work_bytes = panels * op.panels.words.stride * ceil_div(step.tokens, 8);
        int64_t items = work_bytes < 32768 ? 1 : pool.threads * std::clamp<int64_t>(work_bytes / pool.threads >> 20, 1, 8);
        runs = std::min(panels, ceil_div(std::min(items, most_items), blocks));
    }

    int64_t items() const { return blocks * runs; }
    int64_t tile_bytes() const { return cells * rows * cell_bytes; }
};

// The same weights, from that panel on.
INLINE Panels panels_from(Panels panels, int64_t first) {
    panels.words.data = panels.words.row(first), panels.scales.data = panels.scales.row(first);
    panels.offsets.data = panels.offsets.row(first), panels.row_scales.data = panels.row_scales.row(first);
    return panels;
}

static void pack_inputs(const Step& step, const Matmul& op, const Tiling& tiling, int64_t token, char* tile, int row) {
    const float* x = row_of(step, op.x, std::min(token, step.tokens - 1));
#ifdef __AVX512F__
    if (op.panels.format == INT8_BY_INT8) return quantise_row(x, op.x.width, reinterpret_cast<QuantisedCell*>(tile), tiling.rows, row);
#endif
    for (int64_t cell = 0; cell < tiling.cells; cell++) {
        char* to = tile + (cell * tiling.rows + row) * tiling.cell_bytes;
        int64_t first = cell * CELL;
#ifdef __AVX512F__
        if (op.panels.format == BFLOAT16_BY_BFLOAT16) {
            *reinterpret_cast<Halves*>(to) = to_bfloat16(load(x + first, op.x.width - first));
            continue;
        }
#endif
        for (int i = 0; i < CELL; i += LANES)
            store(reinterpret_cast<float*>(to) + i, load(x + first + i, op.x.width - first - i));
    }
}

static void write_tile(const Step& step, const Matmul& op, int64_t token, int64_t rows, int64_t panel, Floats (*sums)[2]) {
    for (int half = 0; half < 2; half++) {
        int64_t column = panel * PANEL + half * LANES, left = op.y.width - column;
        Floats bias = op.bias ? load(op.bias + column, left) : Floats{};
        Floats scales = op.panels.row_scales ? load(op.panels.row_scales + column) : splat(1);
        float* y = row_of(step, op.y, token) + column;
        for (int64_t row = 0; row < rows; row++, y += op.y.stride)
            store(y, sums[row][half] * scales + bias + (op.accumulates ? load(y, left) : Floats{}), left);
    }
}

static void multiply_panel(
    const Step& step, const Matmul& op, const Tiling& tiling, const char* inputs, int64_t first_token, int64_t tiles,
    int64_t panel, bool is_last
) {
    const char* weights = op.panels.words.row(panel);
    int64_t format = op.panels.format;
    Tile tile = {inputs, weights, op.panels.scales.row(panel), op.panels.offsets.row(panel), op.panels.scale_format,
                 tiling.cells, op.panels.group / CELL, weights + FETCH_AHEAD_BYTES, STRIDE_BYTES};
    if (has_scales(format) && tiling.rows > MOST_QUANTISED_ROWS) {
        float* wide = scratch<1>(tiling.cells * CELL * PANEL);
        FORMAT_KERNELS[format].widen_panel(tile, wide);
        tile.weights = tile.ahead = reinterpret_cast<char*>(wide), tile.ahead_bytes = 0, format = FLOAT32;
    }
    Floats sums[MOST_ROWS][2];
    for (int64_t place = 0; place < tiles; place++) {
        // All the tiles share in fetching the next panel, so that memory is busy while they compute.
        if (tiles > 1 && format == op.panels.format && !is_last) {
            tile.ahead = weights + op.panels.words.stride + op.panels.words.stride * place / tiles;
            tile.ahead_bytes = ceil_div(STRIDE_BYTES, tiles);
        }
        tile.inputs = inputs + place * tiling.tile_bytes();
        FORMAT_KERNELS[format].by_rows[tiling.rows](tile, sums);
        int64_t token = first_token + place * tiling.rows;
        write_tile(step, op, token, std::min(tiling.rows, step.tokens - token), panel, sums);
    }
}

// Numbers the matmuls, so that a thread knows whose inputs it has packed.
static int64_t matmuls = 0;

static void multiply_item(const Step& step, const Matmul& op, const Tiling& tiling, int64_t number, int64_t item) {
    // Each thread packs its block's inputs for itself, so that it need not wait for the others.
    static thread_local std::pair<int64_t, int64_t> packed;
    int64_t block = item / tiling.runs, run = item % tiling.runs, first_token = block * tiling.block_tiles * tiling.rows;
    int64_t tiles = std::min(tiling.block_tiles, ceil_div(step.tokens - first_token, tiling.rows));
    char* inputs = scratch<0, char>(tiling.block_tiles * tiling.tile_bytes());
    for (int64_t i = 0; i < tiles * tiling.rows && packed != std::pair(number, block); i++)
        pack_inputs(step, op, tiling, first_token + i, inputs + i / tiling.rows * tiling.tile_bytes(), i % tiling.rows);
    packed = {number, block};
    int64_t end = tiling.panels * (run + 1) / tiling.runs;
    for (int64_t panel = tiling.panels * run / tiling.runs; panel < end; panel++)
        multiply_panel(step, op, tiling, inputs, first_token, tiles, panel, panel + 1 == end);
}

EXPORT void matmul(const Step& step, const Matmul& op) {
    const Tiling tiling(step, op);
    const int64_t number = ++matmuls;
    pool.each(tiling.items(), [&](int64_t item) { multiply_item(step, op, tiling, number, item); });
}
