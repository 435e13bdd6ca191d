// The work between matmuls, a token at a time: embeddings, norms, activations, RoPE and the KV write.
#pragma once

#include "kv_cache.h"

// Embedding lookup. An id that belongs to another rank gives zeros.
EXPORT void embed(const Step& step, const Embed& op) {
    each_token(step, op.y.width, [&](int64_t token) {
        int64_t id = (op.by_position ? step.positions : step.token_ids)[token] - op.first_id;
        int64_t size = op.format == FLOAT32 ? 4 : 2;
        float* y = row_of(step, op.y, token);
        for (int64_t i = 0, left = op.y.width; left > 0; i += LANES, left -= LANES) {
            char stored[4 * LANES] = {};
            const char* from = op.table + (id * op.y.width + i) * size;
            if (id >= 0 && id < op.table.rows) memcpy(stored, from, std::min<int64_t>(left, LANES) * size);
            Floats x = op.format == FLOAT32   ? load(stored)
                       : op.format == FLOAT16 ? from_halves(load<Halves>(stored))
                                              : (Floats)(__builtin_convertvector(load<Halves>(stored), Words) << 16);
            store(y + i, x, left);
        }
    });
}

// A norm with no weight has a gain of 1.
static void apply_norm(const Norm& norm, const float* x, float* y, int64_t width) {
    const float *weight = norm.weight, *bias = norm.bias;
    Floats total = {}, squares = {};
    for (int64_t i = 0; bias && i < width; i += LANES) total += load(x + i, width - i);
    float mean = sum(total) / width;
    for (int64_t i = 0; i < width; i += LANES) {
        Floats centred = load(x + i, width - i, mean) - mean;
        squares += centred * centred;
    }
    float factor = 1 / std::sqrt(sum(squares) / width + float(norm.eps));
    for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES) {
        Floats scaled = (load(x + i, left) - mean) * factor * (weight ? load(weight + i, left) : splat(1));
        store(y + i, bias ? scaled + load(bias + i, left) : scaled, left);
    }
}

EXPORT void normalize(const Step& step, const Normalize& op) {
    each_token(step, op.y.width, [&](int64_t token) {
        apply_norm(op.norm, row_of(step, op.x, token), row_of(step, op.y, token), op.y.width);
    });
}

EXPORT void add_normalized(const Step& step, const AddNormalized& op) {
    const float scale = op.scale ? op.scale[0] : 1;
    each_token(step, 2 * op.y.width, [&](int64_t token) {
        float* normed = scratch<0>(op.size);
        for (int64_t first = 0; first < op.y.width; first += op.size) {
            float* y = row_of(step, op.y, token) + first;
            apply_norm(op.norm, row_of(step, op.x, token) + first, normed, op.size);
            for (int64_t i = 0, left = op.size; left > 0; i += LANES, left -= LANES)
                store(y + i, (load(y + i, left) + load(normed + i, left)) * scale, left);
        }
    });
}

EXPORT void rescale(const Step& step, const Rescale& op) {
    const float cap = op.softcap, factor = cap ? op.factor / cap : op.factor;
    each_token(step, (cap ? 4 : 1) * op.x.width, [&](int64_t token) {
        float* x = row_of(step, op.x, token);
        for (int64_t i = 0, left = op.x.width; left > 0; i += LANES, left -= LANES) {
            Floats value = load(x + i, left) * factor;
            store(x + i, cap ? hyperbolic_tangent(value) * cap : value, left);
        }
    });
}

// The normal distribution's CDF, within 2e-7. It is a minimax fit of a rational function, which needs no exponential.
INLINE Floats normal_cdf(Floats x) {
    Floats square = x * x, above = splat(2.27493224e-8f), below = splat(1.19750371e-6f);
    for (float term : {6.35213246e-6f, 1.68827173e-4f, 4.67726961e-3f, 3.38527896e-2f, 0.398942232f}) above = above * square + term;
    for (float term : {7.36480069e-5f, 1.88445335e-3f, 2.8645955e-2f, 0.251522273f, 1.0f}) below = below * square + term;
    return square < 5.5f * 5.5f ? 0.5f + x * above / below : x > 0.0f ? splat(1) : Floats{};
}

INLINE Floats activated(Floats x, int64_t function) {
    switch (function) {
        case SILU: return x * sigmoid(x);
        case GELU: return x * normal_cdf(x);
        case GELU_TANH: return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x));
        case RELU: return x < 0.0f ? Floats{} : x;
        case RELU2: return x < 0.0f ? Floats{} : x * x;
        case SIGMOID: return sigmoid(x);
        default: return x;
    }
}

EXPORT void map(const Step& step, const Map& op) {
    const int64_t width = op.y.width;
    each_token(step, 4 * width, [&](int64_t token) {
        const float* x = row_of(step, op.x, token);
        float* y = row_of(step, op.y, token);
        // In a small encoder GELU is a large share of the work, so its whole vectors get a loop without branches.
        const int64_t whole = op.function == GELU && op.x.width == width ? width - width % LANES : 0;
        for (int64_t i = 0; i < whole; i += LANES) store(y + i, activated(load(x + i), GELU));
        for (int64_t i = whole, left = width - whole; left > 0; i += LANES, left -= LANES) {
            Floats value = load(x + i, left);
            value = op.function == ADD ? value + load(y + i, left) : activated(value, op.function);
            store(y + i, op.x.width > width ? value * load(x + width + i, left) : value, left);
        }
    });
}

EXPORT void gate(const Step& step, const Gate& op) {
    const int64_t group = op.norm.weight ? op.norm.group : op.y.width, function = op.function;
    const bool before_gate = op.norm.before_gate;
    each_token(step, 4 * op.y.width, [&](int64_t token) {
        const float *x = row_of(step, op.x, token), *gates = row_of(step, op.gates, token), *weight = op.norm.weight;
        float* y = row_of(step, op.y, token);
        for (int64_t first = 0; first < op.y.width; first += group) {
            Floats squares = {};
            for (int64_t i = first, left = group; left > 0; i += LANES, left -= LANES) {
                Floats value = load(x + i, left), gated = value * activated(load(gates + i, left), function);
                squares += before_gate ? value * value : gated * gated;
                store(y + i, gated, left);
            }
            float factor = 1 / std::sqrt(sum(squares) / group + float(op.norm.eps));
            for (int64_t i = first, left = group; weight && left > 0; i += LANES, left -= LANES)
                store(y + i, load(y + i, left) * factor * load(weight + i, left), left);
        }
    });
}

EXPORT void gather(const Step& step, const Gather& op) {
    each_token(step, 4 * op.y.width, [&](int64_t token) {
        float *x = row_of(step, op.x, token), *y = row_of(step, op.y, token);
        for (int64_t i = 0; i < op.y.width; i++) y[i] = x[op.order[i]];
    });
}

EXPORT void rotate_and_store(const Step& step, const RotateAndStore& op) {
    const int64_t rotated = op.cos_sin.width / 2, half = rotated / 2;
    each_token(step, 2 * op.qkv.width, [&](int64_t token) {
        float* row = row_of(step, op.qkv, token);
        const float* cosines = row_of(step, op.cos_sin, token);
        for (int64_t head = 0; head < op.params.heads + op.params.kv_heads; head++) {
            float* x = row + head * op.params.head_dim;
            if (op.key_norm.weight) apply_norm(head < op.params.heads ? op.query_norm : op.key_norm, x, x, op.params.head_dim);
            for (int64_t i = 0, left = half; left > 0; i += LANES, left -= LANES) {
                Floats first = load(x + i, left), second = load(x + half + i, left);
                Floats cosine = load(cosines + i, left), sine = load(cosines + rotated + half + i, left);
                store(x + i, first * cosine - second * sine, left);
                store(x + half + i, second * cosine + first * sine, left);
            }
        }
        for (int64_t i = 0; op.cos_sin.width % 2 && i < op.params.heads * op.params.head_dim; i++) row[i] *= cosines[2 * rotated];
        for (int64_t head = 0; op.params.norms_values && head < op.params.kv_heads; head++) {
            float* x = row + (op.params.heads + op.params.kv_heads + head) * op.params.head_dim;
            apply_norm({{}, {}, op.key_norm.eps}, x, x, op.params.head_dim);
        }
        const float* kv = row + op.params.heads * op.params.head_dim;
        store_kv(op.cache, step.slot_mapping.row(op.params.page_table)[token], kv, op.params.kv_heads, op.params.head_dim);
    });
}
