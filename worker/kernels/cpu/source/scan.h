// The gated delta rule and Mamba2's scan, as `ScanParams` defines them.
//
// A decoding row goes token by token, so that draft tokens get exactly the results of single steps. Any other row takes
// one head's state into the cache, and goes through it a few tokens at a time, as small matmuls.
#pragma once

#include "states.h"

constexpr int CHUNK = 8, SCAN_ROWS = REGISTERS / 4, SCAN_COLUMNS = 2 * LANES, LINE_FLOATS = 16;

INLINE float dot_product(const float* x, const float* y, int64_t size) {
    Floats sums[2] = {};
    int64_t i = 0;
    for (; i + 2 * LANES <= size; i += 2 * LANES)
        sums[0] += load(x + i) * load(y + i), sums[1] += load(x + i + LANES) * load(y + i + LANES);
    for (; i < size; i += LANES) sums[0] += load(x + i, size - i) * load(y + i, size - i);
    return sum(sums[0] + sums[1]);
}

// A smaller decay leaves nothing that rounding would keep, and would make subnormal numbers, which are slow.
INLINE float flushed(float decay) { return decay < 1e-15f ? 0 : decay; }

// Where one head's inputs and outputs lie at one token.
struct HeadSpans {
    const float *q, *k, *v;
    float* y;

    HeadSpans() = default;

    HeadSpans(const Step& step, const Scan& op, int64_t token, int64_t head) {
        const ScanParams& params = op.params;
        const float* x = row_of(step, op.x, token);
        const int64_t keys = params.key_heads * params.key_dim;
        q = x + head / (params.heads / params.key_heads) * params.key_dim, k = q + keys;
        v = x + 2 * keys + head * params.value_dim, y = row_of(step, op.y, token) + head * params.value_dim;
    }
};

// What a token does to one head. Its key and query are used as they lie, with their norms in these factors: S is
// multiplied by `decay` and gains k (write * v - erase * S^T k)^T, and then y = read * S^T q + skip * v.
struct HeadToken : HeadSpans {
    float decay, write, erase = 0, read = 1, skip;

    HeadToken() = default;

    HeadToken(const Step& step, const Scan& op, int64_t token, int64_t head) : HeadSpans(step, op, token, head) {
        const ScanParams& params = op.params;
        const float* gates = row_of(step, op.gates, token);
        const float gate = gates[params.delta_rule * params.heads + head] + params.step_bias[head];
        write = std::clamp<float>(gate > 20 ? gate : std::log1p(std::exp(gate)), params.least_step, params.most_step);
        decay = flushed(std::exp(write * params.decay_rates[head])), skip = params.skip ? params.skip[head] : 0;
        if (!params.delta_rule) return;
        const float key_scale = 1 / std::sqrt(dot_product(k, k, params.key_dim) + 1e-6f);
        write = key_scale / (1 + std::exp(-gates[head])), erase = write * key_scale;
        read = 1 / std::sqrt((dot_product(q, q, params.key_dim) + 1e-6f) * params.key_dim);
    }
};

// Whether the row reads a state, and either decodes or has one token.
INLINE bool goes_by_token(const StatePlan& plan, int64_t row) {
    const int32_t count = plan.rows.query_starts[row + 1] - plan.rows.query_starts[row];
    return (row < plan.rows.decode_rows || count == 1) && plan.moves.row(row)[SOURCE] != NO_STATE;
}

// Takes one token into a head's state, and prefetches `next`. There is one copy of it, so that it always rounds alike.
__attribute__((noinline)) static void decode_token(
    const Scan& op, const HeadToken own, StateCursor source, StateCursor target, StateCursor next
) {
    const int64_t keys = op.params.key_dim, width = op.params.value_dim, vectors = ceil_div(width, LANES);
    Floats *written = scratch<0, Floats>(2 * vectors), *sums = written + vectors;
    std::fill_n(written, 2 * vectors, Floats{});
    StateCursor held = source;
    for (int64_t key = 0; key < keys && op.params.delta_rule; key++) {
        const float *from = held.take(width), k = own.k[key];
        for (int64_t i = 0; i < vectors; i++) written[i] += k * load(from + i * LANES, width - i * LANES);
    }
    for (int64_t i = 0; i < vectors; i++)
        written[i] = own.write * load(own.v + i * LANES, width - i * LANES) - own.erase * own.decay * written[i];
    // This head is now in the cache, so memory is free to bring the next.
    for (int64_t key = 0; key < keys; key++) {
        const float *from = source.take(width), *ahead = next.take(width), k = own.k[key], q = own.q[key];
        float* to = target.take(width);
        for (int64_t i = 0; i < width; i += LINE_FLOATS) __builtin_prefetch(ahead + i, 0, 2);
        for (int64_t i = 0, left = width; left > 0; i++, left -= LANES) {
            Floats value = own.decay * load(from + i * LANES, left) + k * written[i];
            store(to + i * LANES, value, left), sums[i] += q * value;
        }
    }
    for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES)
        store(own.y + i, own.read * sums[i / LANES] + own.skip * load(own.v + i, left), left);
}

// An ordinary row streams its state from memory, and back in place. Any other works on a copy, and stores from that.
static void decode_head(const Step& step, const Scan& op, int64_t row, int64_t head) {
    const int64_t size = op.params.key_dim * op.params.value_dim, first = head * size;
    const int64_t start = step.states.rows.query_starts[row], count = step.states.rows.query_starts[row + 1] - start;
    const int32_t* move = step.states.moves.row(row);
    const bool in_place = count == 1 && move[KEPT] && !move[SAVED];
    float* values = in_place ? nullptr : scratch<1>(size);
    const StateCursor source(step, op.memory, move[SOURCE], first);
    const StateCursor next(step, op.memory, move[SOURCE], head + 1 < op.params.heads ? first + size : first);
    const StateCursor target = in_place ? StateCursor(step, op.memory, move[LIVE_STATE], first) : StateCursor(values, size);
    for (int64_t token = 0; token < count; token++) {
        decode_token(op, HeadToken(step, op, start + token, head), token ? target : source, target, next);
        each_store(move, [&](int32_t number, int64_t tokens) {
            if (in_place || tokens != token + 1) return;
            StateCursor(step, op.memory, number, first)
                .each_run(size, [&](float* to, auto done, auto run) { std::copy_n(values + done, run, to); });
        });
    }
}

// Two vectors' worth of the columns of a state, or of some tokens' values.
using Pair = Floats[2];

// sums[row] += a[row * row_stride + i * stride] * b[i], for each i below `count`.
INLINE void add_products(Pair* sums, const float* a, int64_t row_stride, int64_t stride, const Pair* b, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        UNROLLED for (int row = 0; row < SCAN_ROWS; row++) {
            Floats x = splat(a[row * row_stride + i * stride]);
            sums[row][0] += x * b[i][0], sums[row][1] += x * b[i][1];
        }
    }
}

// A few tokens of one head, and how they act on each other.
class Chunk {
  public:
    Chunk(const Step& step, const Scan& op, int64_t first, int count, int64_t head)
        : count(count), keys(op.params.key_dim), width(op.params.value_dim), delta_rule(op.params.delta_rule),
          stride(ceil_div(keys, LINE_FLOATS) * LINE_FLOATS), k(scratch<1>(2 * CHUNK * stride)), q(k + CHUNK * stride) {
        for (int t = 0; t < count; t++) {
            // Where they lie, tokens are so far apart that they would compete for the same lines of the cache.
            const HeadToken& own = tokens[t] = HeadToken(step, op, first + t, head);
            std::copy_n(own.k, keys, k + t * stride), std::copy_n(own.q, keys, q + t * stride);
            since_start[t] = flushed((t ? since_start[t - 1] : 1) * own.decay);
            for (int s = 0; s <= t; s++) {
                to_end[s] = s == t ? 1 : flushed(to_end[s] * own.decay);
                scores[t][s] = to_end[s] * dot_product(q + t * stride, k + s * stride, keys);
                if (delta_rule && s < t) overlaps[t][s] = to_end[s] * dot_product(k + t * stride, k + s * stride, keys);
            }
        }
    }

    // Writes the tokens' outputs for these columns of the state, and brings those columns to the chunk's end.
    void apply(Pair* state, int64_t column) const {
        Pair held[CHUNK], sums[CHUNK], written[CHUNK];
        if (delta_rule) multiply(k, state, held);
        multiply(q, state, sums);
        for (int half = 0; half < 2; half++) {
            const int64_t at = column + half * LANES;
            for (int t = 0; t < count; t++) {
                const HeadToken& own = tokens[t];
                Floats v = load(own.v + at, width - at), known = delta_rule ? since_start[t] * held[t][half] : Floats{};
                for (int s = 0; delta_rule && s < t; s++) known += overlaps[t][s] * written[s][half];
                written[t][half] = own.write * v - own.erase * known;
                Floats y = since_start[t] * sums[t][half];
                for (int s = 0; s <= t; s++) y += scores[t][s] * written[s][half];
                store(own.y + at, own.read * y + own.skip * v, width - at);
            }
            for (int t = 0; t < count; t++) written[t][half] *= to_end[t];
        }
        const float decay = since_start[count - 1];
        for (int64_t key = 0; key < keys; key += SCAN_ROWS) {
            Pair tile[SCAN_ROWS];
            UNROLLED for (int i = 0; i < 2 * SCAN_ROWS; i++) tile[i / 2][i % 2] = decay * state[key + i / 2][i % 2];
            add_products(tile, k + key, 1, stride, written, count);
            UNROLLED for (int i = 0; i < 2 * SCAN_ROWS; i++) state[key + i / 2][i % 2] = tile[i / 2][i % 2];
        }
    }

  private:
    const int count;
    const int64_t keys, width, delta_rule, stride;
    float *const k, *const q;
    HeadToken tokens[CHUNK];
    // The decay from the chunk's start to each token, and from each token to the chunk's end.
    float since_start[CHUNK], to_end[CHUNK];
    // A token's query and key, times an earlier token's key and the decay between the two.
    float scores[CHUNK][CHUNK], overlaps[CHUNK][CHUNK];

    void multiply(const float* vectors, const Pair* state, Pair* products) const {
        for (int first = 0; first < count; first += SCAN_ROWS) {
            Pair tile[SCAN_ROWS] = {};
            add_products(tile, vectors + first * stride, stride, 1, state, keys);
            UNROLLED for (int i = 0; i < 2 * SCAN_ROWS; i++) products[first + i / 2][i % 2] = tile[i / 2][i % 2];
        }
    }
};

// Tokens lie too far apart for the processor to foresee.
INLINE void fetch_token(const Step& step, const Scan& op, int64_t token, int64_t head) {
    const HeadSpans own(step, op, token, head);
    __builtin_prefetch(row_of(step, op.gates, token) + op.params.delta_rule * op.params.heads + head, 0, 2);
    for (int64_t i = 0; i < op.params.key_dim; i += LINE_FLOATS)
        __builtin_prefetch(own.q + i, 0, 2), __builtin_prefetch(own.k + i, 0, 2);
    for (int64_t i = 0; i < op.params.value_dim; i += LINE_FLOATS)
        __builtin_prefetch(own.v + i, 0, 2), __builtin_prefetch(own.y + i, 0, 2);
}

// One row and head, for that many blocks of columns from `first_block` on.
static void scan_head(const Step& step, const Scan& op, int64_t row, int64_t head, int64_t first_block, int64_t blocks) {
    const int64_t keys = op.params.key_dim, width = op.params.value_dim;
    const int64_t start = step.states.rows.query_starts[row], count = step.states.rows.query_starts[row + 1] - start;
    const int64_t block_rows = ceil_div(keys, SCAN_ROWS) * SCAN_ROWS, first_column = first_block * SCAN_COLUMNS;
    const int32_t* move = step.states.moves.row(row);
    const auto state = reinterpret_cast<Pair*>(scratch<0>(blocks * block_rows * SCAN_COLUMNS));
    // Calls `use(own, stored, left)` for each vector of `state`, with its place in that stored state.
    auto each_vector = [&](int32_t number, auto use) {
        StateCursor cursor(step, op.memory, number, head * keys * width);
        for (int64_t key = 0; key < keys; key++) {
            float* stored = cursor.take(width);
            for (int64_t i = 0, at = first_column; i < 2 * blocks; i++, at += LANES)
                use(state[i / 2 * block_rows + key][i % 2], stored + at, width - at);
        }
    };
    if (move[SOURCE] == NO_STATE) memset(state, 0, blocks * block_rows * sizeof(Pair));
    else each_vector(move[SOURCE], [](Floats& own, float* stored, int64_t left) { own = load(stored, left); });
    for (int64_t done = 0, end; done < count; done = end) {
        // A chunk ends early where a state is stored.
        end = std::min(done + CHUNK, count);
        each_store(move, [&](int32_t, int64_t tokens) { end = tokens > done ? std::min(end, tokens) : end; });
        const Chunk chunk(step, op, start + done, end - done, head);
        for (int64_t block = 0; block < blocks; block++) {
            // The blocks share in fetching the next chunk.
            for (int64_t token = end + block; token < std::min(end + CHUNK, count); token += blocks)
                fetch_token(step, op, start + token, head);
            chunk.apply(state + block * block_rows, first_column + block * SCAN_COLUMNS);
        }
        each_store(move, [&](int32_t number, int64_t tokens) {
            if (tokens != end) return;
            each_vector(number, [](Floats& own, float* stored, int64_t left) { store(stored, own, left); });
        });
    }
}

EXPORT void scan(const Step& step, const Scan& op) {
    const int64_t heads = op.params.heads, blocks = ceil_div(op.params.value_dim, SCAN_COLUMNS);
    std::vector<int64_t> decoding, others;
    for (int64_t row = 0; row < step.states.moves.rows; row++)
        (goes_by_token(step.states, row) ? decoding : others).push_back(row);
    pool.ranges(decoding.size() * heads, op.params.key_dim * op.params.value_dim, [&](int64_t first, int64_t end) {
        for (int64_t item = first; item < end; item++) decode_head(step, op, decoding[item / heads], item % heads);
    });
    // A state's columns are independent of each other, so threads share a head if there are more of them than heads.
    const int64_t parts = std::min(blocks, ceil_div(pool.threads, heads));
    pool.each(others.size() * heads * parts, [&](int64_t item) {
        const int64_t part = item % parts, first = blocks * part / parts, end = blocks * (part + 1) / parts;
        scan_head(step, op, others[item / parts / heads], item / parts % heads, first, end - first);
    });
}
