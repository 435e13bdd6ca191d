// Paged attention that reads keys and values in place. The query heads that share a KV head are computed together.
#pragma once

#include <numeric>

#include "step.h"

// One thread's unit of work: some of a sequence's queries for one KV head, and the keys that any of them attends to.
struct Task {
    const Step& step;
    const Attend& op;
    int64_t row, kv_head, first, count;
    // With few sequences, the keys are split into parts, one for each thread.
    int64_t part = 0, parts = 1;

    const AttentionParams& params = op.params;
    // Attention that is not causal reads the encoder's keys.
    const Sequences& all = params.causal ? step.decoder : step.encoder;
    const int32_t* pages = all.keys.pages.row(params.page_table);
    int64_t group = params.heads / params.kv_heads, slot = all.rows.slots[row], length = all.keys.lengths[slot];
    int64_t earliest = params.window ? std::max<int64_t>(position(0) + farthest(0) + 1, 0) : 0;
    // In sparse attention a task has one token, and its keys are numbered by their place in this list.
    const float* selected = op.selected.width ? row_of(step, op.selected, token(0)) : nullptr;
    int64_t seen = selected ? count_selected() : std::min(position(count - 1) + ahead() + 1, length) - earliest;
    int64_t first_key = earliest + seen * part / parts, end_key = earliest + seen * (part + 1) / parts;
    // In MLA a value is the first part of its key.
    int64_t value_offset = params.latent.rank ? 0 : params.kv_heads * params.head_dim;
    int64_t value_dim = params.latent.rank ? params.latent.rank : params.head_dim, reach = params.bias.columns / 2;

    // How many later keys a query sees. Without causality, a window reaches as far ahead as behind.
    int32_t ahead() const { return params.causal ? 0 : params.window ? params.window - 1 : INT32_MAX; }
    int64_t token(int64_t query) const { return all.rows.query_starts[row] + (first + query) / group; }
    int64_t head(int64_t query) const { return kv_head * group + (first + query) % group; }
    int64_t position(int64_t query) const { return length - all.rows.query_starts[row + 1] + token(query); }
    const float* query(int64_t query) const { return row_of(step, op.queries, token(query)) + head(query) * params.head_dim; }
    float* output(int64_t query) const { return row_of(step, op.y, token(query)) + head(query) * value_dim; }
    const float* held(int64_t position) const { return op.cache.row(kv_index(all.keys, pages, slot, position)) + kv_head * params.head_dim; }
    const float* key(int64_t at) const { return held(__builtin_expect(selected != nullptr, 0) ? int64_t(selected[at]) : at); }
    int64_t count_selected() const { return std::partition_point(selected, selected + op.selected.width, [](float at) { return at >= 0; }) - selected; }
    const float* biases(int64_t query) const { return params.bias.row(head(query)) + reach; }
    float sink(int64_t query) const { return params.sinks && !part ? params.sinks[head(query)] : -1e30f; }

    Floats cap(Floats scores) const {
        return params.softcap ? hyperbolic_tangent(scores / float(params.softcap)) * float(params.softcap) : scores;
    }

    // The distance of the nearest key that lies behind a query's window.
    int32_t farthest(int64_t query) const {
        return params.chunked ? -(position(query) % params.window + 1) : params.window ? -params.window : INT32_MIN;
    }

    // `distances` are key positions minus query positions.
    Floats mask(Floats scores, Ints distances, Ints behind) const {
        return (distances <= ahead()) & (distances > behind) ? scores : splat(-INFINITY);
    }
};

constexpr int FEW = 4, MANY = 2 * LANES, KEY_BLOCK = 64, STRIP = REGISTERS == 32 ? 8 : 4, KEYS_AHEAD = 8;
constexpr int64_t FEWEST_PART_KEYS = 32;

// A query's highest score, and the sum of its exponentiated scores relative to that.
struct SoftmaxState {
    float best, total;
};

// Turns one query's scores into unnormalised softmax weights, in place.
static SoftmaxState softmax(const Task& task, int query, float* scores, int64_t keys) {
    const AttentionParams& params = task.params;
    const int32_t first_distance = task.first_key - task.position(query);
    const Ints behind = Ints{} + task.farthest(query);
    const float* biases = params.bias ? task.biases(query) : nullptr;
    for (int64_t i = 0; i < keys; i += LANES) store(scores + i, task.cap(load(scores + i) * float(params.scale)));
    for (int64_t i = 0; biases && i < keys; i++) scores[i] += biases[std::clamp(first_distance + i, -task.reach, task.reach)];
    Floats most = splat(task.sink(query)), total = {};
    for (int32_t i = 0; i < keys; i += LANES) {
        Ints places = (Ints)lane_numbers() + i;
        Floats seen = places < int32_t(keys) ? task.mask(load(scores + i), places + first_distance, behind) : splat(-INFINITY);
        store(scores + i, seen), most = larger(most, seen);
    }
    float best = largest(most);
    for (int64_t i = 0; i < keys; i += LANES) store(scores + i, exponential(load(scores + i) - best)), total += load(scores + i);
    return {best, sum(total) + (params.sinks && !task.part ? std::exp(task.sink(query) - best) : 0)};
}

// For decoding: vectors run along a head's dimensions. A part leaves its sums in `partials`, for `merge_parts`.
template <int COUNT>
static void attend_few(const Task& task, SoftmaxState* states, float* partials) {
    constexpr int WIDE = REGISTERS == 32 ? 4 : 2;
    const int64_t dim = task.params.head_dim, keys = task.end_key - task.first_key, stride = ceil_div(keys, LANES) * LANES;
    float* scores = scratch<0>(COUNT * stride);
    const float **rows = scratch<1, const float*>(keys + KEYS_AHEAD), *queries[COUNT];
    for (int64_t i = 0; i < keys + KEYS_AHEAD; i++) rows[i] = task.key(task.first_key + std::min(i, keys - 1));
    for (int query = 0; query < COUNT; query++) queries[query] = task.query(query);
    for (int64_t i = 0; i < keys; i++) {
        Floats dots[COUNT] = {};
        for (int64_t d = 0; d < dim; d += LANES) {
            __builtin_prefetch(rows[i + KEYS_AHEAD] + d), __builtin_prefetch(rows[i] + task.value_offset + d, 0, 2);
            Floats key = load(rows[i] + d, dim - d);
            UNROLLED for (int query = 0; query < COUNT; query++) dots[query] += key * load(queries[query] + d, dim - d);
        }
        UNROLLED for (int query = 0; query < COUNT; query++) scores[query * stride + i] = sum(dots[query]);
    }
    for (int query = 0; query < COUNT; query++) states[query] = softmax(task, query, scores + query * stride, keys);
    for (int64_t d = 0, width = task.value_dim; d < width; d += WIDE * LANES) {
        Floats acc[COUNT][WIDE] = {};
        for (int64_t i = 0; i < keys; i++) {
            UNROLLED for (int part = 0; part < WIDE; part++) {
                Floats value = load(rows[i] + task.value_offset + d + part * LANES, width - d - part * LANES);
                UNROLLED for (int query = 0; query < COUNT; query++) acc[query][part] += value * scores[query * stride + i];
            }
        }
        UNROLLED for (int query = 0; query < COUNT; query++) {
            float* y = task.parts > 1 ? partials + query * width : task.output(query);
            float factor = task.parts > 1 ? 1 : 1 / states[query].total;
            UNROLLED for (int part = 0; part < WIDE; part++)
                store(y + d + part * LANES, acc[query][part] * factor, width - d - part * LANES);
        }
    }
}

static void merge_parts(const Task& task, const SoftmaxState* states, const float* partials) {
    const int64_t dim = task.value_dim;
    for (int64_t query = 0; query < task.count; query++) {
        float best = -INFINITY, total = 0, *y = task.output(query);
        for (int64_t at = query; at < task.parts * FEW; at += FEW) best = std::max(best, states[at].best);
        std::fill(y, y + dim, 0);
        for (int64_t at = query; at < task.parts * FEW; at += FEW) {
            float factor = std::exp(states[at].best - best);
            total += states[at].total * factor;
            for (int64_t d = 0; d < dim; d++) y[d] += partials[at * dim + d] * factor;
        }
        for (int64_t d = 0; d < dim; d++) y[d] /= total;
    }
}

// For prefill: vectors run along the queries, so nothing is summed across lanes and no key is transposed.
struct ManyQueries {
    using Pair = Floats[2];
    const Task& task;
    const int64_t dim = task.params.head_dim;
    Pair *queries = scratch<0, Pair>(dim), *acc = scratch<1, Pair>(dim);
    Pair scores[KEY_BLOCK], most, total, kept;
    Ints positions[2], behind[2];
    const float *rows[KEY_BLOCK], *biases[MANY];

    explicit ManyQueries(const Task& own) : task(own) {
        for (int lane = 0; lane < MANY; lane++) {
            int64_t query = std::min<int64_t>(lane, task.count - 1), half = lane / LANES;
            const float* x = task.query(query);
            for (int64_t d = 0; d < dim; d++) reinterpret_cast<float*>(queries[d])[lane] = x[d] * float(task.params.scale);
            positions[half][lane % LANES] = task.position(query), most[half][lane % LANES] = task.sink(query);
            behind[half][lane % LANES] = task.farthest(query);
            biases[lane] = task.params.bias ? task.biases(query) : nullptr;
        }
        memset(acc, 0, dim * sizeof(Pair));
        total[0] = total[1] = splat(task.params.sinks ? 1 : 0);
    }

    void attend() {
        for (int64_t first = task.first_key; first < task.end_key; first += KEY_BLOCK) {
            int keys = std::min<int64_t>(KEY_BLOCK, task.end_key - first);
            for (int i = 0; i < ceil_div(keys, STRIP) * STRIP; i++) rows[i] = task.key(first + std::min(i, keys - 1));
            for (int i = 0; i < keys; i += STRIP) score(i);
            softmax(first, keys);
            int64_t d = 0;
            for (; d + STRIP <= task.value_dim; d += STRIP) mix<STRIP>(d, keys);
            for (; d < task.value_dim; d++) mix<1>(d, keys);
        }
        for (int64_t d = 0; d < task.value_dim; d++) acc[d][0] /= total[0], acc[d][1] /= total[1];
        for (int lane = 0; lane < task.count; lane++) {
            float* y = task.output(lane);
            for (int64_t d = 0; d < task.value_dim; d++) y[d] = reinterpret_cast<float*>(acc[d])[lane];
        }
    }

    void score(int first) {
        Pair sums[STRIP] = {};
        for (int64_t d = 0; d < dim; d++)
            UNROLLED for (int i = 0; i < STRIP; i++)
                UNROLLED for (int half = 0; half < 2; half++) sums[i][half] += queries[d][half] * rows[first + i][d];
        UNROLLED for (int i = 0; i < STRIP; i++) scores[first + i][0] = sums[i][0], scores[first + i][1] = sums[i][1];
    }

    void softmax(int32_t first_key, int keys) {
        const int32_t reach = task.reach;
        for (int half = 0; half < 2; half++) {
            Floats best = most[half], added = {};
            for (int i = 0; i < keys; i++) {
                Ints distances = first_key + i - positions[half];
                Floats score = task.cap(scores[i][half]);
                if (task.params.bias) score += bias_of(half, distances < -reach ? -reach : distances > reach ? reach : distances);
                best = larger(best, scores[i][half] = task.mask(score, distances, behind[half]));
            }
            for (int i = 0; i < keys; i++) added += scores[i][half] = exponential(scores[i][half] - best);
            kept[half] = exponential(most[half] - best), most[half] = best, total[half] = total[half] * kept[half] + added;
        }
    }

    Floats bias_of(int half, Ints distances) const {
        Floats bias;
        UNROLLED for (int lane = 0; lane < LANES; lane++) bias[lane] = biases[half * LANES + lane][distances[lane]];
        return bias;
    }

    template <int DIMS>
    void mix(int64_t first, int keys) {
        Pair sums[DIMS];
        UNROLLED for (int d = 0; d < DIMS; d++) sums[d][0] = acc[first + d][0] * kept[0], sums[d][1] = acc[first + d][1] * kept[1];
        for (int i = 0; i < keys; i++) {
            const float* values = rows[i] + task.value_offset + first;
            UNROLLED for (int d = 0; d < DIMS; d++)
                UNROLLED for (int half = 0; half < 2; half++) sums[d][half] += scores[i][half] * values[d];
        }
        UNROLLED for (int d = 0; d < DIMS; d++) acc[first + d][0] = sums[d][0], acc[first + d][1] = sums[d][1];
    }
};

EXPORT void attend(const Step& step, const Attend& op) {
    struct Item {
        int64_t row, first, count;
    };
    static std::vector<Item> items;
    const AttentionParams& params = op.params;
    const Sequences& all = params.causal ? step.decoder : step.encoder;
    items.clear();
    const int64_t group = params.heads / params.kv_heads, value_dim = op.y.width / params.heads;
    // MLA has one KV head, so large items of a small step would leave threads idle.
    const bool wants_few = params.latent.rank && step.tokens * group < pool.threads * MANY;
    for (int64_t row = 0; row < all.rows.slots.rows; row++) {
        int64_t queries = (all.rows.query_starts[row + 1] - all.rows.query_starts[row]) * group;
        // A run of queries shares its keys.
        int64_t run = op.selected.width ? group : queries, size = wants_few || run <= std::max(FEW, LANES / 2) ? FEW : MANY;
        // The last queries see the most keys, and long items should start first.
        for (int64_t end = queries; end > 0; end -= items.back().count) {
            int64_t count = std::min((end - 1) % run + 1, size);
            items.push_back({row, end - count, count});
        }
    }
    auto task = [&](int64_t number, int64_t part, int64_t parts) {
        const Item& item = items[number / params.kv_heads];
        return Task{step, op, item.row, number % params.kv_heads, item.first, item.count, part, parts};
    };
    const int64_t tasks = items.size() * params.kv_heads;
    int64_t parts = tasks < 2 * pool.threads ? pool.threads / std::gcd(tasks, pool.threads) : 1;
    for (int64_t number = 0; number < tasks && parts > 1; number += params.kv_heads) {
        const Task whole = task(number, 0, 1);
        parts = whole.count > FEW ? 1 : std::clamp<int64_t>(whole.seen / FEWEST_PART_KEYS, 1, parts);
    }
    SoftmaxState* states = scratch<3, SoftmaxState>(tasks * parts * FEW);
    float* partials = scratch<4>(parts > 1 ? tasks * parts * FEW * value_dim : 0);
    pool.each(tasks * parts, [&](int64_t number) {
        constexpr decltype(&attend_few<1>) FOR_FEW[] = {attend_few<1>, attend_few<2>, attend_few<3>, attend_few<4>};
        const Task own = task(number / parts, number % parts, parts);
        if (own.count > FEW) return ManyQueries(own).attend();
        FOR_FEW[own.count - 1](own, states + number * FEW, parts > 1 ? partials + number * FEW * value_dim : nullptr);
    });
    for (int64_t number = 0, size = parts * FEW; number < tasks && parts > 1; number++)
        merge_parts(task(number, 0, parts), states + number * size, partials + number * size * value_dim);
}
