// LoRA, a token at a time: y becomes y * (1 + change of gain) + shift + x @ A.T @ B.
#pragma once

#include "step.h"

struct Adaptation {
    // An embedding has no `x`. Its A is [ids, rank].
    Span x, y;
    const float* weights;
    int64_t slot_floats;
    const int32_t* places;
    int64_t sites, site;
};

struct Place {
    int32_t rank, a_at, b_at, vectors_at;
};

constexpr int NO_ADAPTER = -1, NO_VECTORS = -1;

INLINE float dot(const float* a, const float* b, int64_t width) {
    Floats sums[4] = {};
    int64_t i = 0;
    for (; i + 4 * LANES <= width; i += 4 * LANES)
        UNROLLED for (int part = 0; part < 4; part++) sums[part] += load(a + i + part * LANES) * load(b + i + part * LANES);
    for (; i < width; i += LANES) sums[0] += load(a + i, width - i) * load(b + i, width - i);
    return sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

EXPORT void adapt(const Step& step, const Adaptation& op) {
    const int64_t inputs = op.x.width, outputs = op.y.width;
    step.each_token(8 * (inputs + outputs), [&](int64_t token) {
        int64_t slot = step.adapter_slots[token];
        if (slot == NO_ADAPTER) return;
        const Place& place = reinterpret_cast<const Place*>(op.places)[slot * op.sites + op.site];
        const float *weights = op.weights + slot * op.slot_floats, *a = weights + place.a_at, *b = weights + place.b_at;
        float *y = step.row(op.y, token), *shrunk = scratch<0>(place.rank);
        for (int64_t r = 0; r < place.rank; r++)
            shrunk[r] = inputs ? dot(a + r * inputs, step.row(op.x, token), inputs) : a[int64_t(step.token_ids[token]) * place.rank + r];
        for (int64_t i = 0, left = outputs; place.rank && left > 0; i += LANES, left -= LANES) {
            Floats value = load(y + i, left), update = {};
            const float* vectors = weights + place.vectors_at + i;
            if (place.vectors_at != NO_VECTORS) value += value * load(vectors, left) + load(vectors + outputs, left);
            for (int64_t r = 0; r < place.rank; r++) update += shrunk[r] * load(b + r * outputs + i, left);
            store(y + i, value + update, left);
        }
    });
}
