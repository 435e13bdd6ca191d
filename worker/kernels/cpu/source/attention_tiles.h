// Attention's two matmuls. Many queries share a packed copy of a block's keys and values, and a few read them in place.
//
// Both ways add the same products in the same order. They multiply 32-bit words, and a word is a float, or a pair of
// 16-bit integers where the processor multiplies those at twice the rate.
#pragma once

#include <type_traits>
#include <utility>

#include "kv_cache.h"

namespace attention {

// A panel is two vectors wide. Packed, it is [depth][2] vectors.
constexpr int TILE_ROWS = 6, PANEL_COLUMNS = 2 * LANES;

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

INLINE Floats multiply_add(Floats a, Floats b, Floats sums) { return a * b + sums; }

#ifdef __AVX2__
constexpr bool MULTIPLIES_PAIRS = true;

INLINE Words multiply_add(Words a, Words b, Words sums) {
#ifdef __AVX512F__
    sums += (Words)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#else
    sums += (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#endif
    asm("" : "+v"(sums));  // or GCC would make all the products first, and run out of registers
    return sums;
}
#else
constexpr bool MULTIPLIES_PAIRS = false;
#endif

// A vector of the word at `from`.
template <class Vector>
INLINE Vector repeat(const float* from) {
    return load<std::conditional_t<std::is_same_v<Vector, Words>, uint32_t, float>>(from) - Vector{};
}

INLINE Floats as_floats(Floats sums) { return sums; }
INLINE Floats as_floats(Words sums) { return to_floats(sums); }

// Four words from each of rows 0, 4, 8 and 12, as far as a vector goes.
INLINE Words load_fours(const char* const* rows, int64_t at) {
#if defined(__AVX512F__)
    const auto half = [&](int row) { return _mm256_set_m128i(load<__m128i>(rows[row + 4] + at), load<__m128i>(rows[row] + at)); };
    return (Words)_mm512_inserti64x4(_mm512_castsi256_si512(half(0)), half(8), 1);
#elif defined(__AVX2__)
    return (Words)_mm256_set_m128i(load<__m128i>(rows[4] + at), load<__m128i>(rows[0] + at));
#else
    return load<Words>(rows[0] + at);
#endif
}

template <int HALF, class Vector, size_t... I>
INLINE Vector zip(Vector a, Vector b, std::index_sequence<I...>) {
    constexpr int RUN = 16 / sizeof a[0];
#ifdef __clang__
    return __builtin_shufflevector(a, b, (I / RUN * RUN + HALF * RUN / 2 + I % RUN / 2 + I % 2 * sizeof...(I))...);
#else
    return __builtin_shuffle(a, b, Vector{(I / RUN * RUN + HALF * RUN / 2 + I % RUN / 2 + I % 2 * sizeof...(I))...});
#endif
}

// Interleaves the first or the second halves of each 16 bytes of two vectors.
template <int HALF, class Vector>
INLINE Vector zip(Vector a, Vector b) {
    return zip<HALF>(a, b, std::make_index_sequence<sizeof a / sizeof a[0]>());
}

// Reads a cache of `Code`s as the matmuls' right operands. Pairs leave their scales to the softmax.
template <class Code>
struct Reader {
    static constexpr bool PAIRS = MULTIPLIES_PAIRS && std::is_integral_v<Code>;
    // The values in a stored word and in a multiplied one, and how many of the second the first becomes.
    static constexpr int PER_WORD = 4 / sizeof(Code), PER_PRODUCT = PAIRS ? 2 : 1, PARTS = PER_WORD / PER_PRODUCT;
    using Vector = std::conditional_t<PAIRS, Words, Floats>;

    // As pairs, four bytes become the first and third, and then the second and fourth.
    INLINE Vector widen(Words stored, int part, Floats scales) {
        constexpr int BITS = 8 * sizeof(Code);
        if constexpr (PARTS == 1) return (Vector)stored;
        else if constexpr (PAIRS) return (Words)((Shorts)(part ? stored : stored << 8) >> 8);
        else return to_floats((Words)((Ints)(stored << (32 - BITS * (part + 1))) >> (32 - BITS))) * scales;
    }

    // Transposes four words of `LANES` keys, from `word` on, and calls `use(depth, vector)` with a lane for each key.
    template <class Use>
    INLINE void four_key_words(const char* const* rows, int64_t word, Floats scales, const Use& use) {
        Words in[4];
        UNROLLED for (int i = 0; i < 4; i++) in[i] = load_fours(rows + i, 4 * word);
        const Words a = zip<0>(in[0], in[2]), b = zip<0>(in[1], in[3]), c = zip<1>(in[0], in[2]), d = zip<1>(in[1], in[3]);
        const Words out[4] = {zip<0>(a, b), zip<1>(a, b), zip<0>(c, d), zip<1>(c, d)};
        UNROLLED for (int i = 0; i < 4 * PARTS; i++) use(word * PARTS + i, widen(out[i / PARTS], i % PARTS, scales));
    }

    // A vector of stored values becomes `PER_WORD` vectors of columns. In a pair, `other` is from the key `LANES` later.
    INLINE Vector value_columns(Words own, Words other, int vector, float scale) {
        if constexpr (PAIRS) own = (Words)(vector < PARTS ? zip<0>((Shorts)own, (Shorts)other) : zip<1>((Shorts)own, (Shorts)other));
        return widen(own, vector % PARTS, splat(scale));
    }

    // Which of that stored vector's values one of those columns holds.
    static constexpr int dimension_of(int column) {
        const int vector = column / LANES, lane = column % LANES;
        return (PAIRS ? lane / 4 * 8 + vector / PARTS * 4 + lane % 4 : lane) * PARTS + vector % PARTS;
    }
};

// The keys or the values of one panel of a block, where they lie in the cache.
struct Stored {
    const char* const* rows;
    int64_t offset, words;
    const float* scales;
    // Where the two halves of a later panel start. They are prefetched a line at a time, since a burst would stall.
    const char* ahead[2];
};

template <int BYTES>
INLINE void prefetch_next(const char*& ahead) {
    UNROLLED for (int at = 0; at < BYTES; at += 64) __builtin_prefetch(ahead + at);
    ahead += BYTES;
}

template <class Code>
static void pack_keys(const Stored keys, Words* panel) {
    using Read = Reader<Code>;
    for (int half = 0; half < 2; half++) {
        const char* const* rows = keys.rows + half * LANES;
        const Floats scales = load(keys.scales + half * LANES);
        const auto put = [&](int64_t depth, auto vector) { panel[2 * depth + half] = (Words)vector; };
        int64_t word = 0;
        for (; word + 4 <= keys.words; word += 4) Read::four_key_words(rows, word, scales, put);
        for (; word < keys.words; word++) {
            uint32_t stored[LANES];
            for (int key = 0; key < LANES; key++) stored[key] = load<uint32_t>(rows[key] + 4 * word);
            for (int part = 0; part < Read::PARTS; part++) put(word * Read::PARTS + part, Read::widen(load<Words>(stored), part, scales));
        }
    }
}

// The packed panels lie `apart` vectors from each other.
template <class Code>
static void pack_values(const Stored values, Words* packed, int64_t apart) {
    using Read = Reader<Code>;
    for (int64_t word = 0, first = 0; word < values.words || first % 2; word += LANES, first += Read::PER_WORD) {
        const auto read = [&](int key) {
            return (Words)load(reinterpret_cast<const float*>(values.rows[key] + values.offset) + word, values.words - word);
        };
        for (int key = 0; key < PANEL_COLUMNS / Read::PER_PRODUCT; key++) {
            const Words own = read(key), other = Read::PAIRS ? read(key + LANES) : own;
            UNROLLED for (int i = 0; i < Read::PER_WORD; i++)
                packed[(first + i) / 2 * apart + 2 * key + (first + i) % 2] = (Words)Read::value_columns(own, other, i, values.scales[key]);
        }
    }
}

// The left operand and the result of a matmul. The strides count words.
struct Tile {
    const float* left;
    int64_t left_stride;
    float* out;
    int64_t out_stride;
};

// Calls `work(rows, tile)` for each tile of these rows, with its number of rows as a type.
template <class Work>
INLINE void each_tile(Tile tile, int64_t rows, const Work& work) {
    for (; rows >= TILE_ROWS; rows -= TILE_ROWS, tile.left += TILE_ROWS * tile.left_stride, tile.out += TILE_ROWS * tile.out_stride)
        work(std::integral_constant<int, TILE_ROWS>(), tile);
    switch (rows) {
        case 1: return work(std::integral_constant<int, 1>(), tile);
        case 2: return work(std::integral_constant<int, 2>(), tile);
        case 3: return work(std::integral_constant<int, 3>(), tile);
        case 4: return work(std::integral_constant<int, 4>(), tile);
        case 5: return work(std::integral_constant<int, 5>(), tile);
    }
}

// Multiplies by `PANELS` packed panels at a time, while there are as many.
template <class Vector, int ROWS, int PANELS = REGISTERS / 16>
__attribute__((noinline)) static void multiply_packed(Tile tile, const Words* packed, int64_t apart, int64_t depth, int64_t panels) {
    constexpr int WIDTH = 2 * PANELS;
    for (; panels >= PANELS; panels -= PANELS, packed += PANELS * apart, tile.out += WIDTH * LANES) {
        Vector sums[ROWS * WIDTH];
        UNROLLED for (int row = 0; row < ROWS; row++) UNROLLED for (int i = 0; i < WIDTH; i++) sums[row * WIDTH + i] = Vector{};
        const Words* right = packed;
        for (const float *left = tile.left, *end = left + depth; left < end; left++, right += 2) {
            UNROLLED for (int row = 0; row < ROWS; row++) {
                const Vector word = repeat<Vector>(left + row * tile.left_stride);
                UNROLLED for (int i = 0; i < WIDTH; i++)
                    sums[row * WIDTH + i] = multiply_add(word, load<Vector>(right + i / 2 * apart + i % 2), sums[row * WIDTH + i]);
            }
        }
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int i = 0; i < WIDTH; i++) store(tile.out + row * tile.out_stride + i * LANES, as_floats(sums[row * WIDTH + i]));
    }
    if (PANELS > 1 && panels) multiply_packed<Vector, ROWS, 1>(tile, packed, apart, depth, panels);
}

template <class Vector>
static void multiply(const Tile& all, int64_t rows, const Words* packed, int64_t apart, int64_t depth, int64_t panels) {
    each_tile(all, rows, [&](auto height, const Tile& tile) { multiply_packed<Vector, height>(tile, packed, apart, depth, panels); });
}

// Multiplies queries by a panel's keys, whose words come in whole fours.
template <class Code, int ROWS>
__attribute__((noinline)) static void score_in_place(const Tile& tile, const Stored& keys) {
    using Vector = typename Reader<Code>::Vector;
    for (int first = 0; first < PANEL_COLUMNS; first += LANES) {
        Vector sums[ROWS];
        UNROLLED for (int row = 0; row < ROWS; row++) sums[row] = Vector{};
        const auto add = [&](int64_t depth, Vector right) __attribute__((always_inline)) {
            UNROLLED for (int row = 0; row < ROWS; row++)
                sums[row] = multiply_add(repeat<Vector>(tile.left + row * tile.left_stride + depth), right, sums[row]);
        };
        const char* ahead = keys.ahead[first / LANES];
        for (int64_t word = 0; word < keys.words; word += 4) {
            prefetch_next<16 * LANES>(ahead);
            Reader<Code>::four_key_words(keys.rows + first, word, load(keys.scales + first), add);
        }
        prefetch_next<1>(ahead);
        UNROLLED for (int row = 0; row < ROWS; row++) store(tile.out + row * tile.out_stride + first, as_floats(sums[row]));
    }
}

// Adds the product of weights and a panel's values, which fill whole panels of columns. Integer sums stay integers.
template <class Code, int ROWS>
__attribute__((noinline)) static void mix_in_place(Tile tile, Stored values) {
    using Read = Reader<Code>;
    using Vector = typename Read::Vector;
    constexpr int VECTORS = std::max(2, Read::PER_WORD);
    for (int64_t at = values.offset; at < values.offset + 4 * values.words; at += VECTORS * LANES * sizeof(Code)) {
        UNROLLED for (int first = 0; first < VECTORS; first += 2, tile.out += PANEL_COLUMNS) {
            Vector sums[2 * ROWS];
            UNROLLED for (int i = 0; i < 2 * ROWS; i++) sums[i] = load<Vector>(tile.out + i / 2 * tile.out_stride + i % 2 * LANES);
            UNROLLED for (int key = 0; key < PANEL_COLUMNS / Read::PER_PRODUCT; key++) {
                prefetch_next<PANEL_COLUMNS * Read::PER_PRODUCT * sizeof(Code)>(values.ahead[key % 2]);
                const auto columns = [&](int vector) __attribute__((always_inline)) {
                    const auto read = [&](int row) { return load<Words>(values.rows[row] + at + vector / Read::PER_WORD * sizeof(Words)); };
                    return Read::value_columns(read(key), read(key + Read::PAIRS * LANES), vector % Read::PER_WORD, values.scales[key]);
                };
                const Vector right[2] = {columns(first), columns(first + 1)};
                UNROLLED for (int i = 0; i < 2 * ROWS; i++)
                    sums[i] = multiply_add(repeat<Vector>(tile.left + i / 2 * tile.left_stride + key), right[i % 2], sums[i]);
            }
            UNROLLED for (int i = 0; i < 2 * ROWS; i++) store(tile.out + i / 2 * tile.out_stride + i % 2 * LANES, (Floats)sums[i]);
        }
    }
    for (const char* ahead : values.ahead) prefetch_next<1>(ahead);
}

}  // namespace attention
