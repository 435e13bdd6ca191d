// Each processor's dot products of bytes. A lane multiplies four unsigned codes by four signed inputs.
//
// A sum begins at `dots_start`, which takes the codes' centre away. `WIDE` codes need all 8 bits. The others are so
// narrow that a group's sum fits in two 16-bit halves, which saves AVX2 half of its multiplications.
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
#endif

#ifdef HAS_DOTS
constexpr bool is_wide(int64_t centre, int64_t group) { return !SUMS_IN_HALVES || centre * group > 512; }

// `first` is the sum of the first two inputs of every four, and `second` is that of the others.
INLINE int32_t dots_start(int32_t centre, int32_t first, int32_t second, bool wide) {
    return wide ? -centre * (first + second) : uint16_t(-centre * first) | uint32_t(-centre * second) << 16;
}
#endif
