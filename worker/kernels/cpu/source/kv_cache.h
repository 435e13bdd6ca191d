// Addressing and writing the KV cache. A head's key or value is a row of floats, or of integers that share a scale.
// The word after an integer key holds two bfloat16s: its own scale in the high half, and its value's in the low.
#pragma once

#include <limits>

#include "step.h"

// These bounds keep attention's integer dot products within 32 bits, by the Cauchy-Schwarz inequality. A query and a key
// each have an L2 norm of at most `MOST_NORM`. A block's weights have one of at most `MOST_CODE`, and meet `MOST_BLOCK`
// values of at most `MOST_VALUE`.
constexpr int MOST_BLOCK = 256;
constexpr float MOST_NORM = 46000, MOST_CODE = 32767, MOST_VALUE = 4090;
// Adding this to a small float leaves the nearest integer in the low bits.
constexpr float ROUNDER = 0x1.8p23f;
// A sum of squares starts from this, so that no scale is zero.
constexpr float LEAST_SQUARE = 1e-37f;

// A head's key. `index` is a row of the cache, as `kv_index` and the slot mapping give it.
INLINE char* key_row(const KVPages& cache, uint64_t index, int64_t head) {
    return cache.data + index / PAGE_TOKENS * cache.page_stride + index % PAGE_TOKENS * cache.token_stride + head * cache.head_stride;
}

// How many 32-bit words a row takes, without its scale.
INLINE int64_t row_words(const KVPages& cache, int64_t dim) { return ceil_div(dim * cache.item_bytes, 4); }

// Returns the codes' scale. It is rounded up to a bfloat16, and is not finite if any input is not.
template <class Code>
static float round_to_codes(const float* x, int64_t dim, float most_code, Code* codes) {
    Floats most = {}, squares = splat(LEAST_SQUARE);
    for (int64_t d = 0; d < dim; d += LANES) {
        Floats value = load(x + d, dim - d);
        most = larger(most, absolute(value)), squares += value * value;
    }
    const float ample = std::max(std::sqrt(sum(squares)) / MOST_NORM, largest(most) / most_code) * (1 + 0x1p-7f);
    const uint32_t bits = load<uint32_t>(&ample) & 0xFFFF0000;
    const float scale = load<float>(&bits), factor = 1 / scale;
    for (int64_t d = 0; d < dim; d++) {
        float rounded = x[d] * factor + ROUNDER;
        codes[d] = Code(load<int32_t>(&rounded));
    }
    return scale;
}

template <class Code>
static void store_codes(const KVPages& cache, char* row, const float* key, const float* value, int64_t dim) {
    constexpr float MOST = std::numeric_limits<Code>::max();
    const float key_scale = round_to_codes(key, dim, MOST, reinterpret_cast<Code*>(row));
    const float value_scale = round_to_codes(value, dim, std::min(MOST, MOST_VALUE), reinterpret_cast<Code*>(row + cache.value_offset));
    const uint32_t scales = load<uint32_t>(&key_scale) | load<uint32_t>(&value_scale) >> 16;
    memcpy(row + 4 * row_words(cache, dim), &scales, sizeof scales);
}

// Stores a token's keys and values, which lie side by side in `kv`.
static void store_kv(const KVPages& cache, int64_t index, const float* kv, int64_t heads, int64_t dim) {
    char* row = key_row(cache, index, 0);
    for (int64_t head = 0; head < heads; head++, row += cache.head_stride) {
        const float *key = kv + head * dim, *value = key + heads * dim;
        if (cache.item_bytes == 1) store_codes<int8_t>(cache, row, key, value, dim);
        else if (cache.item_bytes == 2) store_codes<int16_t>(cache, row, key, value, dim);
        else memcpy(row, key, 4 * dim), memcpy(row + cache.value_offset, value, 4 * dim);
    }
}
