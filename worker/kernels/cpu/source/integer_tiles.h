// A few tokens times one panel of integer codes, with the inputs rounded to 8 bits.
//
// Integer sums are exact, and floats are added in a fixed order, so a token's result never depends on its batch.
#pragma once

#include "dots.h"
#include "tiles.h"

// One token's block of inputs in 8 bits.
struct Int8Cell {
    int8_t codes[CODE_BLOCK];
    // For each group of weights: where its dot products start, and the sum of its inputs' codes.
    int32_t starts[CODE_BLOCK / 16];
    float sums[CODE_BLOCK / 16];
    float scale;
    // In a tile's first row: a bit for each row that has an outlier here, and so has a second cell with 8 more bits.
    uint32_t remainders;
};

// Some tiles' cells, in the order in which they are read: by block, tile and row. All their second cells follow.
struct Int8Inputs {
    Int8Cell* cells;
    int64_t tiles, rows, count;

    Int8Cell* find(int64_t block, int64_t tile) const { return cells + (block * tiles + tile) * rows; }
};

// One super-block's products: either several tiles times one panel, or one tile times several panels.
struct Int8Job {
    const Int8Cell* cells;
    const char* codes;
    const Scales* scales;
    int64_t blocks, tiles, panels, panel_bytes, second_cells;
    // `group_shift` is the logarithm of the size of a group.
    int group_shift, has_offsets;
    // The address to prefetch first, and how many bytes to prefetch with each product of a tile and a block.
    const char* ahead;
    int64_t ahead_bytes;
};

#ifdef HAS_DOTS
// An input this many times its token's mean magnitude is an outlier: it would cost its block most of their precision.
constexpr float OUTLIER = 12;

template <class Vector, class Combine>
INLINE auto fold(Vector x, const Combine& combine) {
    typedef std::remove_reference_t<decltype(x[0])> Four __attribute__((vector_size(16)));
    Four parts[LANES / 4];
    memcpy(parts, &x, sizeof x);
    UNROLLED for (int i = 1; i < LANES / 4; i++) parts[0] = combine(parts[0], parts[i]);
    Four pairs = combine(parts[0], Four{parts[0][2], parts[0][3], parts[0][0], parts[0][1]});
    return combine(pairs, Four{pairs[1], pairs[0], pairs[3], pairs[2]})[0];
}

// Quantises one block of inputs, and leaves the rounding error in `parts`.
template <int GROUP>
INLINE void round_cell(Floats* parts, int32_t centre, Int8Cell& cell) {
    const bool wide = is_wide(centre, GROUP);
    Floats most = {};
    Ints codes[CODE_BLOCK / LANES];
    UNROLLED for (int i = 0; i < CODE_BLOCK / LANES; i++) most = larger(most, input_sizes(parts[i], centre > 64));
    const float size = fold(most, [](auto a, auto b) { return a > b ? a : b; });
    const float factor = size > 1e-30f ? 127 / size : 0, scale = cell.scale = size * (1 / 127.0f);
    UNROLLED for (int i = 0; i < CODE_BLOCK / LANES; i++)
        codes[i] = nearest(parts[i] * factor), parts[i] -= to_floats((Words)codes[i]) * scale;
    UNROLLED for (int i = 0; i < CODE_BLOCK; i += 32) store_bytes(cell.codes + i, codes + i / LANES);
    UNROLLED for (int group = 0; group < CODE_BLOCK / GROUP; group++) {
        Words total = {};
        UNROLLED for (int i = 0; i < GROUP / LANES; i++) total += (Words)codes[group * GROUP / LANES + i];
        // Both sums are found at once, in the two halves of a word.
        uint32_t both = fold(total << (lane_numbers() & 2) * 8, [](auto a, auto b) { return a + b; });
        int32_t first = int16_t(both), second = int32_t(both - first) >> 16;
        cell.starts[group] = dots_start(centre, first, second, wide), cell.sums[group] = first + second;
    }
}

// Fills one token's cells. Call it for a tile's rows in order.
template <int GROUP>
static void quantise_row(const float* x, int64_t width, int32_t centre, const Int8Inputs& to, int64_t tile, int row) {
    Floats sizes[4] = {};
    for (int64_t i = 0; i < width; i += 4 * LANES)
        UNROLLED for (int j = 0; j < 4; j++) sizes[j] += absolute(load(x + i + j * LANES, width - i - j * LANES));
    const float usual = sum(sizes[0] + sizes[1] + sizes[2] + sizes[3]) / width;
    for (int64_t first = 0; first < width; first += CODE_BLOCK) {
        Int8Cell* cells = to.find(first / CODE_BLOCK, tile);
        Floats parts[CODE_BLOCK / LANES];
        UNROLLED for (int i = 0; i < CODE_BLOCK / LANES; i++) parts[i] = load(x + first + i * LANES, width - first - i * LANES);
        round_cell<GROUP>(parts, centre, cells[row]);
        const bool has_outlier = 127 * cells[row].scale > OUTLIER * usual;
        if (has_outlier) round_cell<GROUP>(parts, centre, cells[to.count + row]);
        cells->remainders = (row ? cells->remainders : 0) | has_outlier << row;
        cells[row].scale += 0 * usual;  // so that a NaN is not rounded away
    }
}

// Adds the products of one block of codes. `scales` and `offsets` begin at its first group.
template <int FORMAT, bool WIDE, int GROUP, int ROWS>
INLINE void add_block(const char* block, const Floats* scales, const Floats* offsets, const Int8Cell* cells, Sums* sums) {
    Sums products[ROWS];
    UNROLLED for (int group = 0; group < CODE_BLOCK / GROUP; group++) {
        Ints dots[ROWS][2];
        UNROLLED for (int row = 0; row < ROWS; row++) dots[row][0] = dots[row][1] = cells[row].starts[group] - Ints{};
        UNROLLED for (int word = group * GROUP / 4; word < (group + 1) * GROUP / 4; word++) {
            Words pair[2] = {code_bytes<FORMAT>(block, word, 0), code_bytes<FORMAT>(block, word, 1)};
            UNROLLED for (int row = 0; row < ROWS; row++)
                UNROLLED for (int half = 0; half < 2; half++) add_dots<WIDE>(dots[row][half], pair[half], cells[row].codes, word);
        }
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int half = 0; half < 2; half++) {
                Floats dot = to_floats((Words)finish_dots<WIDE>(dots[row][half])), scale = scales[2 * group + half];
                products[row][half] = group ? multiply_add(dot, scale, products[row][half]) : dot * scale;
            }
    }
    if (offsets)
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int i = 0; i < 2 * CODE_BLOCK / GROUP; i++)
                products[row][i % 2] = multiply_add(offsets[i], splat(cells[row].sums[i / 2]), products[row][i % 2]);
    UNROLLED for (int row = 0; row < ROWS; row++)
        UNROLLED for (int half = 0; half < 2; half++)
            sums[row][half] = multiply_add(products[row][half], splat(cells[row].scale), sums[row][half]);
}

template <int FORMAT, bool WIDE, int GROUP>
__attribute__((noinline)) static void add_remainders(
    const char* block, const Floats* scales, const Floats* offsets, const Int8Cell* cells, Sums* sums, uint32_t rows
) {
    for (; rows; rows &= rows - 1)
        add_block<FORMAT, WIDE, GROUP, 1>(block, scales, offsets, cells + __builtin_ctz(rows), sums + __builtin_ctz(rows));
}

// Adds to the sums of each tile or panel in turn. A `GROUP` of a whole block also serves larger ones.
template <int FORMAT, bool WIDE, int GROUP, int ROWS>
static void multiply_int8_tiles(const Int8Job& job, Sums* __restrict all_sums) {
    const int64_t products = job.tiles * job.panels, ahead_bytes = job.ahead_bytes, code_step = job.panel_bytes;
    const int64_t cell_step = job.tiles > 1 ? ROWS : 0, scale_step = job.panels > 1 ? sizeof(Scales) / sizeof(Floats) : 0;
    const bool has_offsets = job.has_offsets;
    for (int64_t block = 0; block < job.blocks; block++) {
        const Int8Cell* cells = job.cells + block * job.tiles * ROWS;
        const Floats* scales = job.scales->scales + 2 * (block * CODE_BLOCK >> job.group_shift);
        const char *codes = job.codes + block * block_bytes(FORMAT), *ahead = job.ahead + block * job.tiles * ahead_bytes;
#pragma GCC unroll 1
        for (Sums* sums = all_sums; sums < all_sums + products * ROWS; sums += ROWS) {
            const Floats* offsets = has_offsets ? scales + 2 * MOST_GROUPS : nullptr;
            prefetch(ahead, ahead_bytes);
            add_block<FORMAT, WIDE, GROUP, ROWS>(codes, scales, offsets, cells, sums);
            if (cells->remainders)
                add_remainders<FORMAT, WIDE, GROUP>(codes, scales, offsets, cells + job.second_cells, sums, cells->remainders);
            cells += cell_step, codes += code_step, scales += scale_step, ahead += code_step ? code_step : ahead_bytes;
        }
    }
}
#endif
