// Each processor's dot products of bytes. A lane multiplies four unsigned codes by four signed inputs.
//
// A sum begins at `dots_start`, which takes the codes' centre away. `WIDE` codes need all 8 bits. The others are so
// narrow that a group's sum fits in two 16-bit halves, which saves AVX2 and NEON some instructions. Arm multiplies only
// signed bytes, so it subtracts `WIDE_BIAS` from wide codes first.
#pragma once

#include "vectors.h"

#if defined(__AVX512F__)
#define HAS_DOTS
constexpr bool SUMS_IN_HALVES = false;

// This is assembly, so that the rest of this library runs on processors without VNNI.
template <bool WIDE>
INLINE void add_dots(Ints& sums, Words codes, Ints inputs) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
}

template <bool WIDE>
INLINE Ints finish_dots(Ints sums) { return sums; }

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Ints nearest(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }

// Stores 32 numbers as bytes.
INLINE void store_bytes(int8_t* to, const Ints* from) {
    for (int i = 0; i < 2; i++) _mm_storeu_si128(reinterpret_cast<__m128i*>(to) + i, _mm512_cvtsepi32_epi8((__m512i)from[i]));
}

INLINE Floats input_sizes(Floats x, bool) { return absolute(x); }

#elif defined(__AVX2__)
#define HAS_DOTS
constexpr bool SUMS_IN_HALVES = true;

template <bool WIDE>
INLINE Ints finish_dots(Ints sums) { return WIDE ? sums : (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

template <bool WIDE>
INLINE void add_dots(Ints& sums, Words codes, Ints inputs) {
    __m256i pairs = _mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
    sums = WIDE ? sums + finish_dots<false>((Ints)pairs) : (Ints)_mm256_add_epi16((__m256i)sums, pairs);
    asm("" : "+x"(sums));  // or the compiler reorders the additions, and runs out of registers
}

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Ints nearest(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }

INLINE void store_bytes(int8_t* to, const Ints* from) {
    auto four = reinterpret_cast<const __m256i*>(from);
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(four[0], four[1]), _mm256_packs_epi32(four[2], four[3]));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

// The sizes that must fit in a byte. Two neighbours' products with wide codes are summed in 16 bits, so they would
// saturate unless the sum of the two inputs fitted too.
INLINE Floats input_sizes(Floats x, bool wide) {
    return wide ? larger(absolute(x), absolute(x + _mm256_permute_ps(x, 0xB1))) : absolute(x);
}

#elif NEON
#define HAS_DOTS
constexpr int WIDE_BIAS = 128;

template <bool WIDE>
INLINE int8x16_t signed_codes(Words codes) { return (int8x16_t)(WIDE ? codes ^ 0x80808080 : codes); }

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Ints nearest(Floats x) { return vcvtnq_s32_f32(x); }

INLINE void store_bytes(int8_t* to, const Ints* from) {
    const auto eight = [&](int i) { return (int8x16_t)vuzp1q_s16((int16x8_t)from[i], (int16x8_t)from[i + 1]); };
    for (int i = 0; i < 8; i += 4) vst1q_s8(to + 4 * i, vuzp1q_s8(eight(i), eight(i + 2)));
}

INLINE Floats input_sizes(Floats x, bool) { return absolute(x); }

#if DOTPROD
constexpr bool SUMS_IN_HALVES = false;

template <bool WIDE>
INLINE Ints finish_dots(Ints sums) { return sums; }

// One load serves four words of inputs. A lane's number must be a constant even before loops are unrolled.
template <bool WIDE>
INLINE void add_dots(Ints& sums, Words codes, const int8_t* inputs, int word) {
    const int8x16_t bytes = signed_codes<WIDE>(codes), x = vld1q_s8(inputs + word / 4 * 16);
    sums = word % 4 == 0   ? vdotq_laneq_s32(sums, bytes, x, 0)
           : word % 4 == 1 ? vdotq_laneq_s32(sums, bytes, x, 1)
           : word % 4 == 2 ? vdotq_laneq_s32(sums, bytes, x, 2)
                           : vdotq_laneq_s32(sums, bytes, x, 3);
}
#else
constexpr bool SUMS_IN_HALVES = true;

template <bool WIDE>
INLINE Ints finish_dots(Ints sums) { return WIDE ? sums : (Ints)vpaddlq_s16((int16x8_t)sums); }

// The even bytes go to a vector's low half and the odd ones to its high half, so that neighbours' products meet in 16
// bits. Two of them always fit, since no input is -128.
template <bool WIDE>
INLINE void add_dots(Ints& sums, Words codes, const int8_t* inputs, int word) {
    const uint8x16_t order = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
    const int8x16_t bytes = vqtbl1q_s8(signed_codes<WIDE>(codes), order);
    const int8x16_t x = vqtbl1q_s8(vld1q_s8(inputs + word / 4 * 16), order % 4 + uint8_t(word % 4 * 4));
    const int8x8_t even = vget_low_s8(bytes), even_x = vget_low_s8(x);
    const int16x8_t pairs = vmlal_high_s8(WIDE ? vmull_s8(even, even_x) : vmlal_s8((int16x8_t)sums, even, even_x), bytes, x);
    sums = WIDE ? (Ints)vpadalq_s16(sums, pairs) : (Ints)pairs;
}
#endif
#endif

#ifdef __AVX2__
constexpr int WIDE_BIAS = 0;

// Adds the products with the four inputs from `4 * word`.
template <bool WIDE>
INLINE void add_dots(Ints& sums, Words codes, const int8_t* inputs, int word) {
    add_dots<WIDE>(sums, codes, load<int32_t>(inputs + 4 * word) - Ints{});
}
#endif

#ifdef HAS_DOTS
constexpr bool is_wide(int64_t centre, int64_t group) { return SUMS_IN_HALVES ? centre * group > 512 : centre >= WIDE_BIAS; }

// `first` is the sum of the first two inputs of every four, and `second` is that of the others.
INLINE int32_t dots_start(int32_t centre, int32_t first, int32_t second, bool wide) {
    if (wide || !SUMS_IN_HALVES) return (wide * WIDE_BIAS - centre) * (first + second);
    return uint16_t(-centre * first) | uint32_t(-centre * second) << 16;
}
#endif
