// A few tokens times one panel of weights, with the sums held in registers.
//
// A panel is two vectors' worth of outputs. It is stored input by input, in 32-bit words that each hold one output's
// weights for as many inputs as fit. So it is read straight through, and widened only in registers.
// Float16 and FP8 are not gathered into words, since the processor converts them from a run of outputs.
//
// A new format needs a name in ../../columns.py, and a case in `inputs_per_word`, `has_scales` and `widen`.
#pragma once

#include "step.h"

constexpr int PANEL = 2 * LANES, STRIDE_BYTES = 4 * PANEL;
// Tokens' inputs are interleaved in cells of this many, so that a tile finds them all from one pointer.
constexpr int CELL = 16;
constexpr int DOT_GROUP = 64;

struct Tile {
    const void* inputs;
    const char* weights;
    // For each group of inputs, a panel's worth of each. A weight is its code times the first, plus the second.
    const char* scales;
    const float* offsets;
    int64_t scale_format, cells, group_cells;
    // The address to prefetch next, and how far it moves each time.
    const char* ahead;
    int64_t ahead_bytes;
};

constexpr int inputs_per_word(int format) {
    return format == FLOAT32 ? 1 : format == INT4 || format == FLOAT4 ? 8 : format == BFLOAT16 || format == FLOAT16 ? 2 : 4;
}

constexpr bool has_scales(int format) { return format == INT8 || format == INT4 || format == FLOAT8 || format == FLOAT4; }

// A vector's worth of e4m3 numbers, divided by 256. Their fields are moved into float16's, which has a larger bias.
INLINE Floats from_e4m3(const char* bytes) { return from_halves(load_signed_bytes(bytes) << 7 & 0xBF80); }

#if defined(__AVX2__) && !defined(__AVX512F__)
constexpr float E2M1_UNIT = 0x1p-25f;
#else
constexpr float E2M1_UNIT = 1;
#endif

// One of the eight e2m1 numbers in each word, divided by `E2M1_UNIT`.
INLINE Floats from_e2m1(Words word, int input) {
#if defined(__AVX512F__)
    static const float numbers[16] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
    return _mm512_permutexvar_ps((__m512i)(word >> 4 * input), load(numbers));
#elif defined(__AVX2__)
    // One lookup serves four inputs. Then this input's byte becomes the top of its word, with zeros below.
    static const int8_t doubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    __m256i codes = (__m256i)(word >> 4 * (input % 2) & 0x0F0F0F0F);
    __m256i bytes = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(doubled)), codes);
    Words to_top = (lane_numbers() % 4 * 4 + input / 2) << 24 | 0x808080;
    return to_floats((Words)_mm256_shuffle_epi8(bytes, (__m256i)to_top));
#else
    Words size = (word >> 4 * input & 7) << 22, sign = word >> 4 * input >> 3 << 31;
    Floats normal = (Floats)(size + (126 << 23)), tiny = to_floats(size) * 0x1p-23f;
    return (Floats)((Words)(size < 2 << 22 ? tiny : normal) | sign);
#endif
}

// Scales stay as narrow as the checkpoint has them, since small groups make them a large part of the weights.
INLINE Floats load_scales(const Tile& tile, int64_t at) {
    switch (tile.scale_format) {
        case FLOAT32: return load(tile.scales + 4 * at);
        case FLOAT16: return from_halves(load<Halves>(tile.scales + 2 * at));
        case BFLOAT16: return (Floats)(__builtin_convertvector(load<Halves>(tile.scales + 2 * at), Words) << 16);
        case E8M0: return (Floats)(__builtin_convertvector(load_signed_bytes(tile.scales + at) & 255, Words) << 23);
        default: return from_e4m3(tile.scales + at) * 256.0f;
    }
}

template <int FORMAT>
INLINE Floats widen(const char* stride, int half, int input) {
    if (FORMAT == FLOAT16) return from_halves(load<Halves>(stride + (2 * input + half) * 2 * LANES));
    if (FORMAT == FLOAT8) return from_e4m3(stride + (2 * input + half) * LANES);
    Words word = load<Words>(stride + half * 4 * LANES);
    if (FORMAT == FLOAT32) return (Floats)word;
    if (FORMAT == BFLOAT16) return (Floats)(input ? word & 0xFFFF0000 : word << 16);
    if (FORMAT == INT4) return to_floats(word >> 4 * input & 15);
    if (FORMAT == INT8) return to_floats(word >> 8 * input & 255);
    return from_e2m1(word, input);
}

INLINE void fetch_ahead(const char*& ahead, int64_t ahead_bytes) {
    __builtin_prefetch(ahead, 0, 2);
    if (STRIDE_BYTES > 64) __builtin_prefetch(ahead + 64, 0, 2);
    ahead += ahead_bytes;
}

// Calls `use(cell, input, unrolled, pair)` with each input's two vectors of a panel's weights, in order.
template <int FORMAT, class Use>
INLINE void each_weight(const Tile& tile, const Use& use) {
    constexpr int PER_WORD = inputs_per_word(FORMAT), UNROLL = PER_WORD > 1 ? PER_WORD : 2;
    const char *weights = tile.weights, *ahead = tile.ahead;
    Floats scales[2] = {}, offsets[2] = {};
    for (int64_t cell = 0, group = 0, cells_left = 0; cell < tile.cells; cell++) {
        if (has_scales(FORMAT) && !cells_left--) {
            for (int half = 0; half < 2; half++) {
                scales[half] = load_scales(tile, group * PANEL + half * LANES);
                if (FORMAT == FLOAT8 || FORMAT == FLOAT4) scales[half] *= FORMAT == FLOAT8 ? 256.0f : E2M1_UNIT;
                Floats usual = scales[half] * (FORMAT == INT8 ? -128.0f : -8.0f);
                offsets[half] = tile.offsets ? load(tile.offsets + group * PANEL + half * LANES) : usual;
            }
            group++, cells_left = tile.group_cells - 1;
        }
#pragma GCC unroll 1
        for (int first = 0; first < CELL; first += UNROLL) {
            UNROLLED for (int unrolled = 0; unrolled < UNROLL; unrolled++) {
                Floats pair[2];
                UNROLLED for (int half = 0; half < 2; half++) {
                    pair[half] = widen<FORMAT>(weights, half, unrolled % PER_WORD);
                    if (FORMAT == INT8 || FORMAT == INT4) pair[half] = pair[half] * scales[half] + offsets[half];
                    else if (has_scales(FORMAT)) pair[half] *= scales[half];
                }
                use(cell, first + unrolled, unrolled, pair);
                if ((unrolled + 1) % PER_WORD == 0) weights += STRIDE_BYTES, fetch_ahead(ahead, tile.ahead_bytes);
            }
        }
    }
}

template <int FORMAT, int ROWS>
static void multiply_tile(const Tile& tile, Floats (*sums)[2]) {
    // With few rows, one chain of additions each would leave the multipliers waiting.
    constexpr int CHAINS = ROWS <= 2 ? 2 : 1;
    Floats own[CHAINS][ROWS][2] = {};
    const float* inputs = static_cast<const float*>(tile.inputs);
    each_weight<FORMAT>(tile, [&](int64_t cell, int input, int unrolled, const Floats* pair) __attribute__((always_inline)) {
        UNROLLED for (int row = 0; row < ROWS; row++) {
            Floats x = splat(inputs[(cell * ROWS + row) * CELL + input]);
            UNROLLED for (int half = 0; half < 2; half++) own[unrolled % CHAINS][row][half] += x * pair[half];
        }
    });
    UNROLLED for (int row = 0; row < ROWS; row++)
        UNROLLED for (int half = 0; half < 2; half++)
            sums[row][half] = CHAINS == 1 ? own[0][row][half] : own[0][row][half] + own[CHAINS - 1][row][half];
}

// For many tokens it is cheaper to widen a quantised panel once, into the cache.
template <int FORMAT>
static void widen_panel(const Tile& tile, float* to) {
    each_weight<FORMAT>(tile, [&](int64_t, int, int, const Floats* pair) __attribute__((always_inline)) {
        store(to, pair[0]), store(to + LANES, pair[1]), to += PANEL;
    });
}

// One token's group of inputs in 8 bits. `start` cancels the 128 that is added to every weight's code.
struct QuantisedCell {
    int8_t codes[DOT_GROUP];
    float scale;
    int32_t start;
    // In a tile's first row: some row has an outlier here, so the next cells hold 8 more bits.
    bool has_remainders;
};

// An input this many times its token's mean magnitude is an outlier: it would cost its group most of their precision.
constexpr float OUTLIER = 12;

#ifdef __AVX512F__
// VNNI and BF16 are written as assembly, so that the rest of this library runs on processors without them.

template <int ROWS>
static void multiply_int8_tile(const Tile& tile, Floats (*sums)[2]) {
    Floats own[ROWS][2] = {};
    const char *weights = tile.weights, *ahead = tile.ahead;
    auto inputs = static_cast<const QuantisedCell*>(tile.inputs);
    auto add_group = [&](const QuantisedCell* cells, int64_t group, bool fetches) __attribute__((always_inline)) {
        Ints dots[ROWS][2];
        UNROLLED for (int row = 0; row < ROWS; row++) dots[row][0] = dots[row][1] = cells[row].start - Ints{};
#pragma GCC unroll 4
        for (int word = 0; word < DOT_GROUP / 4; word++) {
            const char* stride = weights + word * STRIDE_BYTES;
            Words pair[2] = {load<Words>(stride), load<Words>(stride + 4 * LANES)};
            UNROLLED for (int row = 0; row < ROWS; row++) {
                Ints x = load<int32_t>(cells[row].codes + 4 * word) - Ints{};
                UNROLLED for (int half = 0; half < 2; half++)
                    asm("vpdpbusd %2, %1, %0" : "+v"(dots[row][half]) : "v"(pair[half]), "v"(x));
            }
            if (fetches) fetch_ahead(ahead, tile.ahead_bytes);
        }
        UNROLLED for (int half = 0; half < 2; half++) {
            Floats scales = load(tile.scales + 4 * (group * PANEL + half * LANES));
            __builtin_prefetch(tile.scales + 4 * ((group + 8) * PANEL + half * LANES));
            UNROLLED for (int row = 0; row < ROWS; row++)
                own[row][half] += to_floats((Words)dots[row][half]) * (scales * cells[row].scale);
        }
    };
    for (int64_t group = 0; group < tile.cells; group++, inputs += 2 * ROWS, weights += DOT_GROUP * PANEL) {
        add_group(inputs, group, true);
        if (inputs->has_remainders) add_group(inputs + ROWS, group, false);
    }
    UNROLLED for (int row = 0; row < ROWS; row++) sums[row][0] = own[row][0], sums[row][1] = own[row][1];
}

template <int ROWS>
static void multiply_bfloat16_tile(const Tile& tile, Floats (*sums)[2]) {
    Floats own[ROWS][2] = {};
    const char *weights = tile.weights, *ahead = tile.ahead;
    auto inputs = static_cast<const Halves*>(tile.inputs);
    for (int64_t cell = 0; cell < tile.cells; cell++, inputs += ROWS) {
#pragma GCC unroll 2
        for (int word = 0; word < CELL / 2; word++, weights += STRIDE_BYTES) {
            Words pair[2] = {load<Words>(weights), load<Words>(weights + 4 * LANES)};
            UNROLLED for (int row = 0; row < ROWS; row++) {
                Ints x = load<int32_t>(reinterpret_cast<const char*>(inputs + row) + 4 * word) - Ints{};
                UNROLLED for (int half = 0; half < 2; half++)
                    asm("vdpbf16ps %2, %1, %0" : "+v"(own[row][half]) : "v"(pair[half]), "v"(x));
            }
            fetch_ahead(ahead, tile.ahead_bytes);
        }
    }
    UNROLLED for (int row = 0; row < ROWS; row++) sums[row][0] = own[row][0], sums[row][1] = own[row][1];
}

// Quantises one group of inputs, and leaves the rounding error in `parts`.
INLINE void round_cell(Floats* parts, float absmax, QuantisedCell& cell) {
    float factor = absmax > 1e-30f ? 127 / absmax : 0;
    __m512i codes_sum = _mm512_setzero_si512();
    cell.scale = absmax / 127;
    for (int i = 0; i < DOT_GROUP / LANES; i++) {
        __m512i codes = _mm512_cvtps_epi32(parts[i] * factor);
        _mm_storeu_si128(reinterpret_cast<__m128i*>(cell.codes + i * LANES), _mm512_cvtsepi32_epi8(codes));
        codes_sum = _mm512_add_epi32(codes_sum, codes), parts[i] -= to_floats((Words)codes) * cell.scale;
    }
    cell.start = -128 * _mm512_reduce_add_epi32(codes_sum);
}

// Fills one token's cells of a tile. Call it for the rows in order.
static void quantise_row(const float* x, int64_t width, QuantisedCell* cells, int rows, int row) {
    Floats sizes = {};
    for (int64_t i = 0; i < width; i += LANES) sizes += absolute(load(x + i, width - i));
    const float usual = sum(sizes) / width;
    for (int64_t first = 0; first < width; first += DOT_GROUP, cells += 2 * rows) {
        Floats parts[DOT_GROUP / LANES], most = {};
        for (int i = 0; i < DOT_GROUP / LANES; i++) {
            parts[i] = load(x + first + i * LANES, width - first - i * LANES);
            most = larger(most, absolute(parts[i]));
        }
        float absmax = _mm512_reduce_max_ps(most) + 0 * usual;  // so that a NaN is not rounded away
        bool has_outlier = absmax > OUTLIER * usual;
        round_cell(parts, absmax, cells[row]);
        has_outlier ? round_cell(parts, absmax / 250, cells[rows + row]) : void(cells[rows + row].scale = 0);
        cells->has_remainders = has_outlier || (row && cells->has_remainders);
    }
}

INLINE Halves to_bfloat16(Floats x) {
    Halves narrow;
    asm("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(x));
    return narrow;
}
#endif
