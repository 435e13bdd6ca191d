// Vectors of the processor's own width, so that one source serves every instruction set.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#ifdef __AVX2__
#include <immintrin.h>
#elif NEON
#include <arm_neon.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#elif NEON
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

template <class Vector = Floats>
INLINE Vector load(const void* from) {
    Vector value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(float* to, Floats value) {
#if NEON
    // With `memcpy`, GCC would move the value through integer registers.
    typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
    *reinterpret_cast<Unaligned*>(to) = value;
#else
    memcpy(to, &value, sizeof value);
#endif
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats absolute(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }
INLINE Floats to_floats(Words x) { return __builtin_convertvector((Ints)x, Floats); }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// These two touch only the first `left` floats, if that is less than a vector.
INLINE Floats load(const float* from, int64_t left, float padding = 0) {
    if (__builtin_expect(left >= LANES, 1)) return load(from);
    float part[LANES];
    for (int lane = 0; lane < LANES; lane++) part[lane] = lane < left ? from[lane] : padding;
    return load(part);
}

INLINE void store(float* to, Floats value, int64_t left) {
    if (__builtin_expect(left >= LANES, 1)) return store(to, value);
    float part[LANES];
    store(part, value);
    for (int lane = 0; lane < left; lane++) to[lane] = part[lane];
}

INLINE Words lane_numbers() {
    static const uint32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load<Words>(numbers);
}

// A byte for each lane, with its sign extended.
INLINE Halves load_signed_bytes(const char* from) {
#if defined(__AVX512F__)
    return (Halves)_mm256_cvtepi8_epi16(load<__m128i>(from));
#elif defined(__AVX2__)
    return (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from)));
#elif NEON
    return (Halves)vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(load<int32_t>(from))));
#else
    typedef int8_t Bytes __attribute__((vector_size(LANES)));
    return __builtin_convertvector(load<Bytes>(from), Halves);
#endif
}

// The same, to 32 bits.
INLINE Words widen_bytes(const char* from) {
#if defined(__AVX512F__)
    return (Words)_mm512_cvtepi8_epi32(load<__m128i>(from));
#elif defined(__AVX2__)
    return (Words)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#elif NEON
    return (Words)vmovl_s16((int16x4_t)load_signed_bytes(from));
#else
    typedef int8_t Bytes __attribute__((vector_size(LANES)));
    return (Words)__builtin_convertvector(load<Bytes>(from), Ints);
#endif
}

// 16 bits for each lane, with zeros above. GCC's own conversion takes several instructions.
INLINE Words widen_halves(const char* from) {
#if defined(__AVX512F__)
    return (Words)_mm512_cvtepu16_epi32(load<__m256i>(from));
#elif defined(__AVX2__)
    return (Words)_mm256_cvtepu16_epi32(load<__m128i>(from));
#elif NEON
    return (Words)vmovl_u16(load<uint16x4_t>(from));
#else
    return __builtin_convertvector(load<Halves>(from), Words);
#endif
}

INLINE float sum(Floats x) {
    typedef float Four __attribute__((vector_size(16)));
    Four parts[LANES / 4];
    memcpy(parts, &x, sizeof x);
    for (int width = LANES / 8; width; width /= 2)
        for (int i = 0; i < width; i++) parts[i] += parts[i + width];
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

INLINE float largest(Floats x) {
    float most = x[0];
    for (int lane = 1; lane < LANES; lane++) most = std::max(most, x[lane]);
    return most;
}

INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
    return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__)
    return _mm256_movemask_ps((__m256)mask);
#elif NEON
    return vmaxvq_u32((uint32x4_t)mask);
#else
    return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

INLINE Floats from_halves(Halves halves) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps((__m256i)halves);
#elif defined(__AVX2__)
    return _mm256_cvtph_ps((__m128i)halves);
#elif NEON
    return (Floats)vcvt_f32_f16((float16x4_t)halves);
#else
    Words bits = __builtin_convertvector(halves, Words), size = (bits & 0x7FFF) << 13;
    Words finite = (Words)((Floats)size * 0x1p112f);
    return (Floats)((size >= 0x7C00u << 13 ? size | 0x7F800000 : finite) | (bits & 0x8000) << 16);
#endif
}

// e to the x, within about an ulp. It is 0 below -87, and NaN stays NaN.
INLINE Floats exponential(Floats x) {
    Floats bounded = x > 88.0f ? splat(88.0f) : x;
    Floats shifted = bounded * 1.44269504f + 0x1.8p23f, whole = shifted - 0x1.8p23f;
    Floats r = bounded - whole * 0.693359375f + whole * 2.12194440e-4f, series = splat(1 / 5040.0f);
    for (float term : {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1.0f, 1.0f}) series = series * r + term;
    return x < -87.0f ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-x)); }

INLINE Floats hyperbolic_tangent(Floats x) {
    Floats square = x * x, series = x + x * square * (-1 / 3.0f + square * (2 / 15.0f + square * (-17 / 315.0f)));
    return square < 0.03f ? series : 2.0f * sigmoid(2.0f * x) - 1.0f;  // the second would cancel near 0
}
