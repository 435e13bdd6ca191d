// The gated delta rule and Mamba2's scan, as `ScanParams` defines them.
//
// A state's columns are independent of each other. So a prompt goes through a few columns at a time, token by token,
// while they stay in the first-level cache. A decoding row instead streams its state from memory, and back in place.
#pragma once

#include "states.h"

constexpr int SCAN_VECTORS = LANES > 8 ? 2 : 4, SCAN_COLUMNS = SCAN_VECTORS * LANES, LINE_FLOATS = 16;

// What a token does to one head. Its keys and queries are used as they lie, and their norms are folded in here:
// S = decay * S + k (write * v - erase * S^T k)^T, and then y = read * S^T q + skip * v.
struct Factors {
    float decay, write, erase, read;
};

INLINE float inverse_length(const float* x, int64_t size) {
    Floats squares = {};
    for (int64_t i = 0; i < size; i += LANES) squares += load(x + i, size - i) * load(x + i, size - i);
    return 1 / std::sqrt(sum(squares) + 1e-6f);
}

// One head's inputs and outputs at one token.
struct HeadToken {
    const float *q, *k, *v;
    float* y;

    HeadToken(const Step& step, const Scan& op, int64_t token, int64_t head) {
        const ScanParams& params = op.params;
        const float* x = row_of(step, op.x, token);
        const int64_t keys = params.key_heads * params.key_dim;
        q = x + head / (params.heads / params.key_heads) * params.key_dim, k = q + keys;
        v = x + 2 * keys + head * params.value_dim, y = row_of(step, op.y, token) + head * params.value_dim;
    }
};

static Factors factors_of(const Step& step, const Scan& op, int64_t token, int64_t head) {
    const ScanParams& params = op.params;
    const float* gates = row_of(step, op.gates, token);
    const float gate = gates[params.delta_rule * params.heads + head] + params.step_bias[head];
    const float size = std::clamp<float>(gate > 20 ? gate : std::log1p(std::exp(gate)), params.least_step, params.most_step);
    // A smaller decay leaves nothing that rounding would keep, and would make subnormal numbers, which are slow.
    const float exponent = size * params.decay_rates[head], decay = exponent < -40 ? 0 : std::exp(exponent);
    if (!params.delta_rule) return {decay, size, 0, 1};
    const HeadToken own(step, op, token, head);
    const float key_scale = inverse_length(own.k, params.key_dim), write = key_scale / (1 + std::exp(-gates[head]));
    return {decay, write, write * decay * key_scale, inverse_length(own.q, params.key_dim) / std::sqrt(float(params.key_dim))};
}

// Whether the row is one token that goes from one state to one other, or to the same.
INLINE bool only_decodes(const StatePlan& plan, int64_t row) {
    const int32_t *move = plan.moves.row(row), count = plan.rows.query_starts[row + 1] - plan.rows.query_starts[row];
    return count == 1 && move[SOURCE] != NO_STATE && move[KEPT] && !move[SAVED];
}

static void decode_head(const Step& step, const Scan& op, const Factors* all_factors, int64_t row, int64_t head) {
    const int64_t keys = op.params.key_dim, width = op.params.value_dim, first = head * keys * width;
    const int64_t token = step.states.rows.query_starts[row], vectors = ceil_div(width, LANES);
    const int32_t* move = step.states.moves.row(row);
    const HeadToken own(step, op, token, head);
    const Factors factors = all_factors[head * step.tokens + token];
    Floats *written = scratch<0, Floats>(2 * vectors), *sums = written + vectors;
    std::fill_n(written, 2 * vectors, Floats{});
    StateCursor held(step, op.memory, move[SOURCE], first), source = held, target(step, op.memory, move[LIVE_STATE], first);
    for (int64_t key = 0; key < keys && op.params.delta_rule; key++) {
        const float *from = held.take(width), k = own.k[key];
        for (int64_t i = 0; i < vectors; i++) written[i] += k * load(from + i * LANES, width - i * LANES);
    }
    for (int64_t i = 0; i < vectors; i++)
        written[i] = factors.write * load(own.v + i * LANES, width - i * LANES) - factors.erase * written[i];
    // This head is now in the cache, so memory is free to bring the next.
    StateCursor next(step, op.memory, move[SOURCE], head + 1 < op.params.heads ? first + keys * width : first);
    for (int64_t key = 0; key < keys; key++) {
        const float *from = source.take(width), *ahead = next.take(width), k = own.k[key], q = own.q[key];
        float* to = target.take(width);
        for (int64_t i = 0; i < width; i += LINE_FLOATS) __builtin_prefetch(ahead + i, 0, 2);
        for (int64_t i = 0, left = width; left > 0; i++, left -= LANES) {
            Floats value = factors.decay * load(from + i * LANES, left) + k * written[i];
            store(to + i * LANES, value, left), sums[i] += q * value;
        }
    }
    const float skip = op.params.skip ? op.params.skip[head] : 0;
    for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES)
        store(own.y + i, factors.read * sums[i / LANES] + skip * load(own.v + i, left), left);
}

// A few columns of one head's state, with a row for each of the key's values.
using Columns = Floats (*)[SCAN_VECTORS];

// Takes in one token. The same sweep finds `sums`, which is S^T q, and `held`, which is S^T k for the next token's key.
template <bool DELTA_RULE>
INLINE void sweep(
    Columns state, int64_t keys, float decay, const HeadToken& own, const float* next_k, const Floats* written, Floats* sums, Floats* held
) {
    UNROLLED for (int i = 0; i < SCAN_VECTORS; i++) sums[i] = held[i] = Floats{};
    for (int64_t key = 0; key < keys; key++) {
        const float k = own.k[key], q = own.q[key], next = next_k[key];
        UNROLLED for (int i = 0; i < SCAN_VECTORS; i++) {
            Floats value = state[key][i] = decay * state[key][i] + k * written[i];
            sums[i] += q * value;
            if (DELTA_RULE) held[i] += next * value;
        }
    }
}

template <bool DELTA_RULE>
static void scan_columns(const Step& step, const Scan& op, const Factors* all_factors, int64_t row, int64_t head, int64_t column) {
    const int64_t keys = op.params.key_dim, width = op.params.value_dim, first = head * keys * width, left = width - column;
    const int64_t start = step.states.rows.query_starts[row], end = step.states.rows.query_starts[row + 1];
    const int32_t* move = step.states.moves.row(row);
    const float skip = op.params.skip ? op.params.skip[head] : 0;
    const auto state = reinterpret_cast<Columns>(scratch<0>(keys * SCAN_COLUMNS));
    HeadToken own(step, op, start, head);
    Floats held[SCAN_VECTORS] = {}, written[SCAN_VECTORS], sums[SCAN_VECTORS];
    if (move[SOURCE] == NO_STATE) {
        memset(state, 0, keys * sizeof *state);
    } else {
        StateCursor source(step, op.memory, move[SOURCE], first);
        for (int64_t key = 0; key < keys; key++) {
            const float* from = source.take(width) + column;
            UNROLLED for (int i = 0; i < SCAN_VECTORS; i++) held[i] += own.k[key] * (state[key][i] = load(from + i * LANES, left - i * LANES));
        }
    }
    for (int64_t token = start; token < end; token++) {
        const Factors factors = all_factors[head * step.tokens + token];
        // Tokens lie too far apart for the processor to foresee.
        const float *next_k = own.k + (token + 1 < end) * op.x.stride, *later_v = own.v + 2 * op.x.stride + column;
        for (int64_t i = 0; i < keys; i += LINE_FLOATS) __builtin_prefetch(own.q + op.x.stride + i), __builtin_prefetch(next_k + op.x.stride + i);
        for (int64_t i = 0; i < SCAN_COLUMNS; i += LINE_FLOATS) __builtin_prefetch(later_v + i), __builtin_prefetch(own.y + column + i, 1);
        UNROLLED for (int i = 0; i < SCAN_VECTORS; i++) {
            written[i] = factors.write * load(own.v + column + i * LANES, left - i * LANES);
            if (DELTA_RULE) written[i] -= factors.erase * held[i];
        }
        sweep<DELTA_RULE>(state, keys, factors.decay, own, next_k, written, sums, held);
        UNROLLED for (int i = 0; i < SCAN_VECTORS; i++) {
            const int64_t at = column + i * LANES;
            store(own.y + at, factors.read * sums[i] + skip * load(own.v + at, width - at), width - at);
        }
        each_store(move, [&](int32_t number, int64_t tokens) {
            if (start + tokens != token + 1) return;
            StateCursor target(step, op.memory, number, first);
            for (int64_t key = 0; key < keys; key++) {
                float* to = target.take(width) + column;
                UNROLLED for (int i = 0; i < SCAN_VECTORS; i++) store(to + i * LANES, state[key][i], left - i * LANES);
            }
        });
        own.q += op.x.stride, own.k += op.x.stride, own.v += op.x.stride, own.y += op.y.stride;
    }
}

EXPORT void scan(const Step& step, const Scan& op) {
    const int64_t heads = op.params.heads, blocks = ceil_div(op.params.value_dim, SCAN_COLUMNS);
    Factors* factors = scratch<1, Factors>(heads * step.tokens);
    each_token(step, 4 * heads * op.params.key_dim, [&](int64_t token) {
        for (int64_t head = 0; head < heads; head++) factors[head * step.tokens + token] = factors_of(step, op, token, head);
    });
    std::vector<int64_t> decoding, others;
    for (int64_t row = 0; row < step.states.moves.rows; row++) (only_decodes(step.states, row) ? decoding : others).push_back(row);
    pool.ranges(decoding.size() * heads, op.params.key_dim * op.params.value_dim, [&](int64_t first, int64_t end) {
        for (int64_t item = first; item < end; item++) decode_head(step, op, factors, decoding[item / heads], item % heads);
    });
    const auto scan_some = op.params.delta_rule ? scan_columns<true> : scan_columns<false>;
    pool.each(others.size() * heads * blocks, [&](int64_t item) {
        scan_some(step, op, factors, others[item / blocks / heads], item / blocks % heads, item % blocks * SCAN_COLUMNS);
    });
}
