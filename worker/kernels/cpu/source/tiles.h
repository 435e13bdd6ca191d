// A few tokens times one panel of weights, in floats, with the sums held in registers.
//
// A panel of floats is stored input by input, in 32-bit words that each hold one output's weights for as many inputs as
// fit. So it is read straight through, and widened only in registers. Float16 and FP8 are not gathered into words, since
// the processor converts them from a run of outputs.
//
// Each sum adds its products in the order of the inputs, so a token's result never depends on the rest of its batch.
#pragma once

#include "codes.h"

// Tokens' inputs are interleaved in cells of this many, so that a tile finds them all from one pointer.
constexpr int CELL = 16;

struct Tile {
    const void* inputs;
    const char* weights;
    int64_t cells;
    // The address to prefetch first, and how many bytes to prefetch with each cell.
    const char* ahead;
    int64_t ahead_bytes;
    // From one panel to the next, in a tile that spans several.
    int64_t panel_bytes;
    // For codes: their matrix, and the scales of each super-block, whose codes begin `gap_bytes` after the last one's end.
    const Panels* panels;
    const Scales* scales;
    int64_t gap_bytes;
};

using Sums = Floats[2];

// Arm can multiply by any one lane of a vector, so a single load serves that many inputs.
#if NEON
constexpr int INPUTS_PER_LOAD = LANES;

INLINE Floats splat_input(const float* inputs, int index) {
    Floats four = load(inputs);
    asm("" : "+w"(four));  // or GCC loads each lane by itself
    return splat(four[index]);
}
#else
constexpr int INPUTS_PER_LOAD = 1;

INLINE Floats splat_input(const float* inputs, int index) { return splat(inputs[index]); }
#endif

constexpr int inputs_per_word(int format) { return format == FLOAT32 ? 1 : format == BFLOAT16 || format == FLOAT16 ? 2 : 4; }
constexpr bool has_scales(int format) { return format == INT8 || format == FLOAT8; }

template <int FORMAT>
INLINE Floats widen(const char* stride, int half, int input) {
    if (FORMAT == FLOAT16) return from_halves(load<Halves>(stride + (2 * input + half) * 2 * LANES));
    if (FORMAT == FLOAT8) return from_e4m3(stride + (2 * input + half) * LANES);
    Words word = load<Words>(stride + half * 4 * LANES);
    if (FORMAT == FLOAT32) return (Floats)word;
    if (FORMAT == BFLOAT16) return (Floats)(input ? word & 0xFFFF0000 : word << 16);
    return to_floats(word >> 8 * input & 255);
}

INLINE void prefetch(const char* from, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(from + at);
}

INLINE void fetch_ahead(const Tile& tile, int64_t cell, int panel = 0) {
    prefetch(tile.ahead + cell * tile.ahead_bytes + panel * tile.panel_bytes, tile.ahead_bytes);
}

// Calls `use(cell, first, unrolled, panel, pair)` with each input's two vectors of each panel's weights, in order. The
// input's place in its cell is `first + unrolled`.
template <int FORMAT, int PANELS, class Use>
INLINE void each_weight(const Tile& tile, const Use& use) {
    static_assert(PANELS == 1 || !has_scales(FORMAT));
    constexpr int PER_WORD = inputs_per_word(FORMAT), UNROLL = std::max({PER_WORD, INPUTS_PER_LOAD, 2});
    const char* weights = tile.weights;
    Floats scales[2] = {}, offsets[2] = {};
    for (int64_t cell = 0; cell < tile.cells; cell++) {
        if (const int input = cell * CELL % SUPER_BLOCK; has_scales(FORMAT) && !(input & (tile.panels->group - 1))) {
            const Scales& own = tile.scales[cell * CELL / SUPER_BLOCK];
            const int vector = 2 * input >> __builtin_ctz(tile.panels->group);
            for (int half = 0; half < 2; half++) {
                scales[half] = own.scales[vector + half];
                offsets[half] = has_offsets(*tile.panels) ? own.offsets[vector + half] : Floats{};
                offsets[half] -= scales[half] * float(centre_of(tile.panels->format));
            }
            if (cell && !input) weights += tile.gap_bytes;
        }
        UNROLLED for (int panel = 0; panel < PANELS; panel++) fetch_ahead(tile, cell, panel);
#pragma GCC unroll 1
        for (int first = 0; first < CELL; first += UNROLL) {
            UNROLLED for (int unrolled = 0; unrolled < UNROLL; unrolled++) {
                UNROLLED for (int panel = 0; panel < PANELS; panel++) {
                    Floats pair[2];
                    UNROLLED for (int half = 0; half < 2; half++) {
                        pair[half] = widen<FORMAT>(weights + panel * tile.panel_bytes, half, unrolled % PER_WORD);
                        if (FORMAT == INT8) pair[half] = pair[half] * scales[half] + offsets[half];
                        if (FORMAT == FLOAT8) pair[half] *= scales[half];
                    }
                    use(cell, first, unrolled, panel, pair);
                }
                if ((unrolled + 1) % PER_WORD == 0) weights += STRIDE_BYTES;
            }
        }
    }
}

// `sums` has each panel's rows in turn.
template <int FORMAT, int ROWS, int PANELS = 1>
static void multiply_tile(const Tile& tile, Sums* sums) {
    Sums own[PANELS * ROWS] = {};
    const float* inputs = static_cast<const float*>(tile.inputs);
    each_weight<FORMAT, PANELS>(tile, [&](int64_t cell, int first, int unrolled, int panel, const Floats* pair) __attribute__((always_inline)) {
        UNROLLED for (int row = 0; row < ROWS; row++) {
            Floats x = splat_input(inputs + (cell * ROWS + row) * CELL + first, unrolled);
            UNROLLED for (int half = 0; half < 2; half++) own[panel * ROWS + row][half] += x * pair[half];
        }
    });
    UNROLLED for (int row = 0; row < PANELS * ROWS; row++) sums[row][0] = own[row][0], sums[row][1] = own[row][1];
}

// Writes a panel out as one of FLOAT32.
template <int FORMAT>
static void widen_panel(const Tile& tile, float* to) {
    each_weight<FORMAT, 1>(tile, [&](int64_t, int, int, int, const Floats* pair) __attribute__((always_inline)) {
        store(to, pair[0]), store(to + LANES, pair[1]), to += PANEL;
    });
}

#ifdef __AVX512F__
// These are written as assembly, so that the rest of this library runs on processors without AVX-512's BF16.

template <int ROWS>
static void multiply_bfloat16_tile(const Tile& tile, Sums* sums) {
    Sums own[ROWS] = {};
    const char* weights = tile.weights;
    auto inputs = static_cast<const Halves*>(tile.inputs);
    for (int64_t cell = 0; cell < tile.cells; cell++, inputs += ROWS) {
        fetch_ahead(tile, cell);
#pragma GCC unroll 2
        for (int word = 0; word < CELL / 2; word++, weights += STRIDE_BYTES) {
            Words pair[2] = {load<Words>(weights), load<Words>(weights + 4 * LANES)};
            UNROLLED for (int row = 0; row < ROWS; row++) {
                Ints x = load<int32_t>(reinterpret_cast<const char*>(inputs + row) + 4 * word) - Ints{};
                UNROLLED for (int half = 0; half < 2; half++)
                    asm("vdpbf16ps %2, %1, %0" : "+v"(own[row][half]) : "v"(pair[half]), "v"(x));
            }
        }
    }
    UNROLLED for (int row = 0; row < ROWS; row++) sums[row][0] = own[row][0], sums[row][1] = own[row][1];
}

INLINE Halves to_bfloat16(Floats x) {
    Halves narrow;
    asm("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(x));
    return narrow;
}
#endif
