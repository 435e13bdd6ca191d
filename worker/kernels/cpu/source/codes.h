// How a panel holds quantised weights. ../panels.py writes this layout.
//
// A panel is two vectors' worth of outputs, and is read straight through. Each 256 inputs make a super-block, which
// begins with its scales and whatever goes with them. Then come its blocks of 64 inputs, in strides that have a 32-bit
// word for each output: first the strides of 8-bit codes or of the low 4 bits, and then those of any further bits. Byte
// j of a word belongs to the inputs j, j + 4, j + 8 and so on, from its low bits up. So a shift and a mask give four
// neighbours as bytes.
#pragma once

#include "step.h"

constexpr int PANEL = 2 * LANES, STRIDE_BYTES = 4 * PANEL;
constexpr int BLOCKS = SUPER_BLOCK / CODE_BLOCK, MOST_GROUPS = SUPER_BLOCK / 16;

constexpr int bits_of(int format) { return format == INT8 || format == FLOAT8 ? 8 : format == INT6 ? 6 : format == INT5 ? 5 : 4; }
constexpr int block_bytes(int format) { return bits_of(format) * CODE_BLOCK / 8 * PANEL; }

// The middle of the range of a format's bytes.
constexpr int centre_of(int format) { return format == FLOAT8 ? 0 : format == IQ4 ? 128 : format == FLOAT4 ? 16 : 1 << (bits_of(format) - 1); }

// What 4-bit codes stand for, plus their format's centre. Those of e2m1 are doubled, to make them whole.
constexpr uint8_t IQ4_LEVELS[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
constexpr uint8_t E2M1_LEVELS[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

// Replaces each byte, which is under 16, with that entry of the table.
INLINE Words look_up(const uint8_t* table, Words bytes) {
#if defined(__AVX512F__)
    return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)bytes);
#elif defined(__AVX2__)
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)bytes);
#elif NEON
    return (Words)vqtbl1q_u8(load<uint8x16_t>(table), (uint8x16_t)bytes);
#else
    uint8_t found[sizeof bytes];
    memcpy(found, &bytes, sizeof bytes);
    for (uint8_t& one : found) one = table[one];
    return load<Words>(found);
#endif
}

// The low or the high four bits of each byte. Arm can shift bytes, and then needs no mask.
INLINE Words nibbles(Words bytes, int high) {
#if NEON
    if (high) return (Words)vshrq_n_u8((uint8x16_t)bytes, 4);
#endif
    return bytes >> 4 * high & 0x0F0F0F0F;
}

// A block's codes for the inputs from `4 * word`, as four unsigned bytes for each output in that half of the panel.
template <int FORMAT>
INLINE Words code_bytes(const char* block, int word, int half) {
    auto stride = [&](int index) { return load<Words>(block + index * STRIDE_BYTES + half * 4 * LANES); };
    if (FORMAT == INT8) return stride(word);
    Words low = nibbles(stride(word / 2), word % 2);
    if (FORMAT == IQ4 || FORMAT == FLOAT4) return look_up(FORMAT == IQ4 ? IQ4_LEVELS : E2M1_LEVELS, low);
    if (FORMAT == INT4) return low;
    constexpr int EXTRA = FORMAT == INT5 ? 1 : 2;
    const int bit = word * EXTRA;
    Words high = stride(8 + bit / 8);
    return low | ((bit % 8 > 4 ? high >> (bit % 8 - 4) : high << (4 - bit % 8)) & (EXTRA == 1 ? 0x10101010 : 0x30303030));
}

// Rewrites some blocks' codes as those of INT8, though their centre stays their own.
template <int FORMAT>
static void unpack_codes(const char* codes, int64_t blocks, Words* to) {
    for (int64_t block = 0; block < blocks; block++, codes += block_bytes(FORMAT)) {
        Words* next = to + block * CODE_BLOCK / 2;
        UNROLLED for (int word = 0; word < CODE_BLOCK / 4; word += 2)
            UNROLLED for (int half = 0; half < 2; half++) {
                Words even = code_bytes<FORMAT>(codes, word, half), odd = code_bytes<FORMAT>(codes, word + 1, half);
                next[2 * word + half] = even, next[2 * word + 2 + half] = odd;
            }
    }
}

// A vector's worth of e4m3 numbers, divided by 256. Their fields are moved into float16's, which has a larger bias.
INLINE Floats from_e4m3(const char* bytes) { return from_halves(load_signed_bytes(bytes) << 7 & 0xBF80); }

// The vector at that index in an array of numbers.
template <int FORMAT>
INLINE Floats load_numbers(const char* array, int64_t index) {
    if (FORMAT == FLOAT32) return load(array + 4 * LANES * index);
    if (FORMAT == FLOAT16) return from_halves(load<Halves>(array + 2 * LANES * index));
    if (FORMAT == BFLOAT16) return (Floats)(widen_halves(array + 2 * LANES * index) << 16);
    if (FORMAT == FLOAT8) return from_e4m3(array + LANES * index) * 256.0f;
    Words bytes = widen_bytes(array + LANES * index);
    return FORMAT == E8M0 ? (Floats)((bytes & 255) << 23) : to_floats(bytes);
}

// A super-block's scales in float32, with two vectors for each group. A weight is (byte - centre) * scale + offset.
struct Scales {
    Floats scales[2 * MOST_GROUPS], offsets[2 * MOST_GROUPS];
};

INLINE bool has_offsets(const Panels& panels) { return panels.mins_at || panels.zeros_at; }

template <int FORMAT, bool HAS_MINS>
static void widen_scales(const Panels& panels, const char* stored, Scales& __restrict to) {
    const int shift = __builtin_ctz(panels.group), vectors = 2 * SUPER_BLOCK >> shift;
    const int sharing = FORMAT == INT8 ? 2 * panels.super_group >> shift : vectors;
    const float unit = panels.format == FLOAT4 ? 0.5f : panels.format == FLOAT8 ? 256 : 1, centre = centre_of(panels.format);
    const char *mins = stored + panels.mins_at, *zeros = stored + panels.zeros_at;
    for (int first = 0, super = 0; first < vectors; first += sharing, super += 2) {
        Floats factors[2], min_factors[2];
        UNROLLED for (int half = 0; half < 2; half++) {
            factors[half] = FORMAT == INT8 ? load_numbers<FLOAT16>(stored + panels.super_scales_at, super + half) : splat(unit);
            min_factors[half] = FORMAT == INT8 && HAS_MINS ? load_numbers<FLOAT16>(stored + panels.super_mins_at, super + half) : splat(1);
        }
        for (int64_t i = first; i < first + sharing; i += 2)
            UNROLLED for (int half = 0; half < 2; half++) {
                const Floats scale = to.scales[i + half] = load_numbers<FORMAT>(stored, i + half) * factors[half];
                if (HAS_MINS) to.offsets[i + half] = centre * scale - load_numbers<FORMAT>(mins, i + half) * min_factors[half];
            }
    }
    if (HAS_MINS || !panels.zeros_at) return;
    for (int i = 0; i < vectors; i++) to.offsets[i] = (centre - to_floats(widen_bytes(zeros + LANES * i) & 255)) * to.scales[i];
}

using WidenScales = void (*)(const Panels&, const char*, Scales&);

static WidenScales scales_widener(const Panels& panels) {
    switch (panels.scale_format) {
        case FLOAT32: return widen_scales<FLOAT32, false>;
        case BFLOAT16: return widen_scales<BFLOAT16, false>;
        case FLOAT8: return widen_scales<FLOAT8, false>;
        case E8M0: return widen_scales<E8M0, false>;
        case FLOAT16: return panels.mins_at ? widen_scales<FLOAT16, true> : widen_scales<FLOAT16, false>;
        default: return panels.mins_at ? widen_scales<INT8, true> : widen_scales<INT8, false>;
    }
}

// It is null for codes that are stored as bytes.
static auto codes_unpacker(int64_t format) -> void (*)(const char*, int64_t, Words*) {
    switch (format) {
        case INT4: return unpack_codes<INT4>;
        case INT5: return unpack_codes<INT5>;
        case INT6: return unpack_codes<INT6>;
        case IQ4: return unpack_codes<IQ4>;
        case FLOAT4: return unpack_codes<FLOAT4>;
        default: return nullptr;
    }
}

INLINE int64_t super_block_bytes(const Panels& panels) { return panels.codes_at + BLOCKS * block_bytes(panels.format); }

// One half of a panel's factors for its outputs. They follow its last super-block.
INLINE Floats row_scales(const Panels& panels, int64_t panel, int half) {
    return panels.row_scales_at ? load_numbers<FLOAT32>(panels.words.row(panel) + panels.row_scales_at, half) : splat(1);
}
