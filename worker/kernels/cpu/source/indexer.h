// Sparse attention's indexer: scores a token's groups of keys, and lists the positions of the best.
#pragma once

#include "latent.h"

constexpr int SCORED_TOGETHER = 8;
constexpr int64_t FEWEST_SCORED = 256;

// An integer that sorts as the score does. Unlike floats, these have an order even if the model has overflowed.
INLINE int32_t ordered(float score) {
    int32_t bits = load<int32_t>(&score);
    return bits < 0 ? -(bits & INT32_MAX) : bits;
}

// Vectors run along the heads, so only the final sum over them crosses lanes.
static void score_groups(const Step& step, const SelectKeys& op, int64_t token, int64_t first, int64_t end, int32_t* scores) {
    const Place place(step, op.params.page_table, token);
    const int64_t heads = op.params.heads, dim = op.params.head_dim, vectors = ceil_div(heads, LANES);
    Floats *queries = scratch<0, Floats>(vectors * (dim + 1)), *weights = queries + vectors * dim;
    memset(queries, 0, vectors * (dim + 1) * sizeof(Floats));
    for (int64_t head = 0; head < heads; head++) {
        const float* x = row_of(step, op.queries, token) + head * dim;
        for (int64_t d = 0; d < dim; d++) queries[head / LANES * dim + d][head % LANES] = x[d];
        weights[head / LANES][head % LANES] = op.weights.width ? row_of(step, op.weights, token)[head] : 1;
    }
    for (; first < end; first += SCORED_TOGETHER) {
        const float* keys[SCORED_TOGETHER];
        Floats totals[SCORED_TOGETHER] = {};
        for (int i = 0; i < SCORED_TOGETHER; i++) keys[i] = op.cache.row(place.cache_row(std::min(first + i + 1, end) * op.budget.group - 1));
        for (int64_t vector = 0; vector < vectors; vector++) {
            Floats dots[SCORED_TOGETHER] = {};
            for (int64_t d = 0; d < dim; d++)
                UNROLLED for (int i = 0; i < SCORED_TOGETHER; i++) dots[i] += queries[vector * dim + d] * keys[i][d];
            UNROLLED for (int i = 0; i < SCORED_TOGETHER; i++) totals[i] += larger(dots[i], Floats{}) * weights[vector];
        }
        for (int i = 0; i < SCORED_TOGETHER && first + i < end; i++) scores[first + i] = ordered(sum(totals[i]));
    }
}

// `scores` is read only if there are more groups than the budget allows.
static void list_best(const KeyBudget& budget, int64_t keys, const int32_t* scores, float* y, int64_t width) {
    const int64_t groups = keys / budget.group, wanted = budget.tokens / budget.group;
    int64_t listed = 0, rest = 0;
    if (groups > wanted) {
        int32_t* sorted = scratch<1, int32_t>(groups);
        std::copy(scores, scores + groups, sorted);
        std::nth_element(sorted, sorted + wanted - 1, sorted + groups, std::greater<>());
        const int32_t least = sorted[wanted - 1];
        for (int64_t group = 0, ties = std::count(sorted, sorted + wanted, least); group < groups; group++)
            if (scores[group] > least || (scores[group] == least && ties-- > 0))
                for (int64_t i = 0; i < budget.group; i++) y[listed++] = group * budget.group + i;
        rest = groups * budget.group;
    }
    while (rest < keys) y[listed++] = rest++;
    std::fill(y + listed, y + width, -1);
}

// It takes as many tokens at a time as there are threads, which bounds the memory for scores.
EXPORT void select_keys(const Step& step, const SelectKeys& op) {
    const auto keys_of = [&](int64_t token) { return Place(step, op.params.page_table, token).position + 1; };
    for (int64_t first = 0; first < step.tokens; first += pool.threads) {
        const int64_t tokens = std::min(pool.threads, step.tokens - first);
        int64_t most = 0;
        for (int64_t token = first; token < first + tokens; token++) most = std::max(most, keys_of(token) / op.budget.group);
        int32_t* scores = scratch<3, int32_t>(tokens * most);
        const int64_t parts = std::clamp<int64_t>(most / FEWEST_SCORED, 1, pool.threads);
        pool.each(tokens * parts, [&](int64_t item) {
            const int64_t own = item / parts, part = item % parts, groups = keys_of(first + own) / op.budget.group;
            if (groups > op.budget.tokens / op.budget.group)
                score_groups(step, op, first + own, groups * part / parts, groups * (part + 1) / parts, scores + own * most);
        });
        pool.each(tokens, [&](int64_t own) {
            list_best(op.budget, keys_of(first + own), scores + own * most, row_of(step, op.y, first + own), op.y.width);
        });
    }
}
