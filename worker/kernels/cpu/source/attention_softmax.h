// The softmax of one block of keys, and the merging of blocks. Scores are in units of log 2.
#pragma once

#include "attention_tiles.h"

namespace attention {

constexpr float LOG2_E = 1.44269504f, NO_SCORE = -1e30f;

// 2 to the x, for x <= 0, within two ulps. It is exactly 1 at 0, and 0 from -127 down. NaN stays NaN.
INLINE Floats power_of_two(Floats x) {
    x = larger(splat(-127), x);
    const Floats shifted = x + (ROUNDER + 127), rest = x - (shifted - (ROUNDER + 127));
    Floats series = splat(1.3264727e-3f);
    for (float term : {9.6715129e-3f, 5.5507337e-2f, 0.24022242f, 0.69314698f, 1.0f}) series = series * rest + term;
    return series * (Floats)((Words)shifted << 23);
}

// One query's attention over some keys. It takes one vector, and the weighted sums of their values follow it.
struct alignas(sizeof(Floats)) Partial {
    // The highest score, the sum of the weights relative to that, and the scale of the sums.
    float best, total, scale;

    float* sums() { return reinterpret_cast<float*>(this + 1); }
    // The one that lies `count` further on, where each has this many sums.
    Partial* after(int64_t count, int64_t columns) { return this + count * (1 + columns / LANES); }
};

// It is never inlined, so that all callers get the same rounding.
__attribute__((noinline)) static void merge(Partial& whole, Partial& block, int64_t columns) {
    const float best = std::max(whole.best, block.best);
    const Floats factors = power_of_two(Floats{whole.best - best, block.best - best});
    const float kept = factors[0], added = factors[1] * block.scale;
    whole.best = best, whole.total = whole.total * kept + block.total * factors[1];
    for (int64_t i = 0; i < columns; i += LANES) store(whole.sums() + i, load(whole.sums() + i) * kept + load(block.sums() + i) * added);
}

// Turns scores into weights relative to `block.best`, in place. As pairs, they take in the values' scales.
template <bool PAIRS>
static void exponentiate(float* scores, int64_t keys, const float* value_scales, Partial& block) {
    const float best = block.best;
    Floats total = {}, squares = splat(LEAST_SQUARE);
    _Pragma("GCC unroll 2") for (int64_t i = 0; i < keys; i += LANES) {
        Floats weights = power_of_two(load(scores + i) - best);
        total += weights;
        // A masked key's scale may be NaN, which must not reach the earlier tokens that others share.
        if (PAIRS) weights = weights == 0 ? weights : weights * load(value_scales + i), squares += weights * weights;
        store(scores + i, weights);
    }
    block.total = sum(total), block.scale = PAIRS ? std::sqrt(sum(squares)) * (1 / MOST_CODE) : 1;
}

// Rounds weights to pairs of integers, in place, in the order of `Reader::value_columns`.
static void round_weights(float* weights, int64_t keys, float scale) {
    const float factor = 1 / scale;
    for (int64_t i = 0; i < keys; i += PANEL_COLUMNS) {
        const Floats low = load(weights + i) * factor + ROUNDER, high = load(weights + i + LANES) * factor + ROUNDER;
        store(weights + i / 2, (Floats)(((Words)low & 0xFFFF) | (Words)high << 16));
    }
}

}  // namespace attention
