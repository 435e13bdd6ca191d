// y = x @ weights.T + bias, optionally added to y.
#pragma once

#include "float_matmul.h"
#include "integer_matmul.h"

// The same weights, from that panel on.
INLINE Panels panels_from(Panels panels, int64_t first) {
    panels.words.data = panels.words.row(first);
    return panels;
}

// Numbers the matmuls, so that a thread knows whose inputs it has packed.
static int64_t matmuls = 0;

static void multiply_item(const Step& step, const Matmul& op, const Tiling& tiling, int64_t number, int64_t place) {
    // Each thread packs its block's inputs for itself, so that it need not wait for the others.
    static thread_local std::pair<int64_t, int64_t> packed;
    const int64_t block = place / tiling.runs, run = place % tiling.runs, first_token = block * tiling.block_tiles * tiling.rows;
    const int64_t tiles = std::min(tiling.block_tiles, ceil_div(step.tokens - first_token, tiling.rows));
    const MatmulItem item = {step, op, tiling, first_token, tiles, tiling.panels * run / tiling.runs, tiling.panels * (run + 1) / tiling.runs};
    const bool is_packed = std::exchange(packed, {number, block}) == std::pair(number, block);
#ifdef HAS_DOTS
    if (op.panels.int8_inputs) return multiply_integers(item, is_packed);
#endif
    multiply_floats(item, is_packed);
}

EXPORT void matmul(const Step& step, const Matmul& op) {
    const Tiling tiling(step, op);
    const int64_t number = ++matmuls;
    pool.each(tiling.items(), [&](int64_t item) { multiply_item(step, op, tiling, number, item); });
}

// Embedding lookup in a matrix's rows, so that a tied or quantised table needs no copy of its own. An id that belongs to
// another rank gives zeros.
EXPORT void embed_from_panels(const Step& step, const EmbedFromPanels& op) {
    each_token(step, PANEL * op.y.width, [&](int64_t token) {
        const int64_t id = step.token_ids[token] - op.first_id, column = id % PANEL;
        float* y = row_of(step, op.y, token);
        if (id < 0 || id >= op.panels.outputs) return void(std::fill_n(y, op.y.width, 0));
        const float* wide = widen_panel(open_panel(op.panels, id / PANEL, ceil_div(op.y.width, CELL)));
        const float factor = row_scales(op.panels, id / PANEL, column / LANES)[column % LANES];
        for (int64_t i = 0; i < op.y.width; i++) y[i] = wide[i * PANEL + column] * factor;
    });
}
