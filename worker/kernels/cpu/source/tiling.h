// How a matmul is divided: threads take blocks of tokens and runs of panels, and a kernel takes a tile of a few tokens.
#pragma once

#include <array>
#include <utility>

#include "integer_tiles.h"

// Arm has as many registers as AVX-512, but spends one on each row's inputs.
constexpr int MOST_ROWS = LANES == 16 ? 12 : REGISTERS == 32 ? 8 : 6, MOST_INT8_ROWS = LANES == 16 ? 6 : 4;
// A block's inputs stay in the second-level cache while panels stream past.
constexpr int64_t BLOCK_BYTES = 320 << 10, FETCH_AHEAD_BYTES = 8192;
// A step of a few tokens reads this many panels side by side. Cores with only AVX2 read several streams faster than one,
// and floats fastest when the prefetching is left to them. Cores with AVX-512 read one stream up to twice as fast as four.
constexpr int STREAMS = LANES == 16 ? 1 : 4;
constexpr bool PREFETCHES_STREAMS = LANES != 8;

// Tiles come in a few heights, which keeps the library small. The rest is padding.
constexpr int tile_rows(int64_t rows) { return rows <= 4 ? rows : rows <= 6 ? 6 : rows <= 8 ? 8 : 12; }

// A table of `kernel(rows)` for each height of tile up to `ROWS`.
template <class Kernel, int ROWS, class Make>
constexpr std::array<Kernel, MOST_ROWS + 1> by_rows(Make kernel) {
    std::array<Kernel, MOST_ROWS + 1> table = {};
    if constexpr (ROWS > 1) table = by_rows<Kernel, ROWS - 1>(kernel);
    if constexpr (tile_rows(ROWS) == ROWS) table[ROWS] = kernel(std::integral_constant<int, ROWS>());
    return table;
}

struct Tiling {
    int64_t cells, cell_bytes, rows, block_tiles, blocks, panels, runs;

    // `most_items` is for a matmul that shares the threads with others.
    Tiling(const Step& step, const Matmul& op, int64_t most_items = INT64_MAX) {
        const bool int8 = op.panels.int8_inputs;
        cells = ceil_div(op.x.width, int8 ? CODE_BLOCK : CELL);
        cell_bytes = int8 ? sizeof(Int8Cell) : CELL * (op.panels.format == BFLOAT16_BY_BFLOAT16 ? 2 : 4);
        rows = tile_rows(ceil_div(step.tokens, ceil_div(step.tokens, int8 ? MOST_INT8_ROWS : MOST_ROWS)));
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

// One thread's share of a matmul: a block of tokens times a run of panels.
struct MatmulItem {
    const Step& step;
    const Matmul& op;
    const Tiling& tiling;
    int64_t first_token, tiles, first_panel, end_panel;

    // The inputs of a row of the block. Rows past the last token repeat it.
    const float* inputs(int64_t row) const { return row_of(step, op.x, std::min(first_token + row, step.tokens - 1)); }

    // Writes that many of the block's rows, from `first_row`.
    void write(int64_t panel, int64_t first_row, int64_t rows, const Sums* sums) const {
        const int64_t token = first_token + first_row, stride = op.y.stride, live = std::min(rows, step.tokens - token);
        Floats bias[2], scales[2];
        for (int half = 0; half < 2; half++) {
            const int64_t column = panel * PANEL + half * LANES;
            bias[half] = op.bias ? load(op.bias + column, op.y.width - column) : Floats{};
            scales[half] = row_scales(op.panels, panel, half);
        }
        const int64_t width = op.y.width - panel * PANEL;
        const bool accumulates = op.accumulates;
        float* y = row_of(step, op.y, token) + panel * PANEL;
        for (int64_t row = 0; row < live; row++, y += stride)
            UNROLLED for (int half = 0; half < 2; half++) {
                const int64_t at = half * LANES, left = width - at;
                store(y + at, sums[row][half] * scales[half] + bias[half] + (accumulates ? load(y + at, left) : Floats{}), left);
            }
    }
};
