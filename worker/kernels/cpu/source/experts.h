// A mixture of experts. A pair is one token at one of its experts. Pairs are sorted by expert, and then the threads
// share out all the experts' matmuls as one job.
#pragma once

#include "matmul.h"
#include "pointwise.h"

// An expert whose score is NaN ranks above one outside the best groups, and both above one that is already chosen.
constexpr float NOT_A_NUMBER = -1e30f, DROPPED = -1e35f, TAKEN = -INFINITY;

// Finds the first of the largest values, and takes it out of the running.
INLINE int64_t take_largest(float* values, int64_t count) {
    float* best = std::max_element(values, values + count);
    *best = TAKEN;
    return best - values;
}

static void score_experts(const float* logits, float* scores, int64_t count, bool is_sigmoid) {
    const float most = *std::max_element(logits, logits + count);
    Floats total = {};
    for (int64_t i = 0; i < count; i += LANES) {
        Floats x = load(logits + i, count - i, -INFINITY), score = is_sigmoid ? sigmoid(x) : exponential(x - most);
        store(scores + i, score, count - i), total += score;
    }
    const float factor = is_sigmoid ? 1 : 1 / sum(total);
    for (int64_t i = 0; i < count; i++) scores[i] *= factor;
}

static void keep_best_groups(const Routing& routing, float* choice, int64_t count) {
    const int64_t members = count / routing.groups;
    float *totals = scratch<1>(routing.groups), two_best[2];
    for (int64_t group = 0; group < routing.groups; group++) {
        const float* own = choice + group * members;
        std::partial_sort_copy(own, own + members, two_best, two_best + 2, std::greater<float>());
        totals[group] = two_best[0] + (routing.groups_by_best ? 0 : two_best[1]);
    }
    for (int64_t rank = 0; rank < routing.top_groups; rank++) take_largest(totals, routing.groups);
    for (int64_t group = 0; group < routing.groups; group++)
        if (totals[group] != TAKEN) std::fill_n(choice + group * members, members, DROPPED);
}

EXPORT void route(const Step& step, const Route& op) {
    const Routing& routing = op.routing;
    const int64_t count = op.logits.width, top_k = routing.top_k;
    each_token(step, count * top_k, [&](int64_t token) {
        float *scores = scratch<0>(2 * count), *choice = scores + count, total = 0;
        float *ids = row_of(step, op.routes, token), *weights = ids + top_k;
        score_experts(row_of(step, op.logits, token), scores, count, routing.sigmoid);
        for (int64_t i = 0; i < count; i++) {
            float corrected = scores[i] + (routing.correction_bias ? routing.correction_bias[i] : 0);
            choice[i] = corrected > NOT_A_NUMBER ? corrected : NOT_A_NUMBER;
        }
        if (routing.top_groups < routing.groups) keep_best_groups(routing, choice, count);
        for (int64_t rank = 0; rank < top_k; rank++) {
            int64_t id = take_largest(choice, count);
            ids[rank] = id, total += scores[id];
            weights[rank] = scores[id] * (routing.expert_scales ? routing.expert_scales[id] : 1);
        }
        const float factor = routing.scale / (routing.renormalize ? total + routing.eps : 1);
        for (int64_t rank = 0; rank < top_k; rank++) weights[rank] *= factor;
    });
}

// Rows that lie at an address, for a `Step` that has no arena.
INLINE Span span_at(const float* first, int64_t stride, int64_t width) {
    return {0, stride, reinterpret_cast<intptr_t>(first) / 4, width};
}

// Multiplies the rows of `x` from `starts[expert]` to the next start by that expert's matrix.
static void multiply_by_experts(
    const Span& x, const Span& y, const Panels& stacked, const Array<float>& bias, const std::vector<int64_t>& starts
) {
    struct Job {
        Step step;
        Matmul op;
        Tiling tiling;
        int64_t number;
    };
    static std::vector<Job> jobs;
    static std::vector<std::pair<int64_t, int64_t>> items;
    jobs.clear(), items.clear();
    const int64_t experts = starts.size() - 1, panels = stacked.words.rows / experts;
    int64_t busy = 0;
    for (int64_t expert = 0; expert < experts; expert++) busy += starts[expert + 1] > starts[expert];
    for (int64_t expert = 0; expert < experts; expert++) {
        const Step step = {starts[expert + 1] - starts[expert]};
        if (!step.tokens) continue;
        Matmul op = {x, y, false, panels_from(stacked, expert * panels), bias};
        op.x.column += starts[expert] * x.stride, op.y.column += starts[expert] * y.stride;
        if (bias) op.bias.data += expert * y.width;
        const Tiling tiling(step, op, ceil_div(4 * pool.threads, busy));
        for (int64_t item = 0; item < tiling.items(); item++) items.emplace_back(jobs.size(), item);
        jobs.push_back({step, op, tiling, ++matmuls});
    }
    pool.each(items.size(), [&](int64_t at) {
        const Job& job = jobs[items[at].first];
        multiply_item(job.step, job.op, job.tiling, job.number, items[at].second);
    });
}

// The result replaces the first half of each row.
static void clamped_swiglu(const Step& pairs, const Span& x, const ClampedSwiGLU& function) {
    const int64_t width = x.width / 2;
    const Floats limit = splat(function.limit);
    each_token(pairs, 4 * width, [&](int64_t pair) {
        float* row = row_of(pairs, x, pair);
        for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES) {
            Floats gate = load(row + i, left), up = load(row + width + i, left);
            gate = gate > limit ? limit : gate, up = up > limit ? limit : up < -limit ? -limit : up;
            store(row + i, gate * sigmoid(float(function.alpha) * gate) * (up + 1.0f), left);
        }
    });
}

// Gives each pair its place in the order of the experts, and each expert the place of its first pair.
static void sort_pairs(const Step& step, const MixExperts& op, std::vector<int64_t>& places, std::vector<int64_t>& starts) {
    const int64_t top_k = op.routes.width / 2;
    auto expert_of = [&](int64_t pair) { return int64_t(row_of(step, op.routes, pair / top_k)[pair % top_k]); };
    places.resize(step.tokens * top_k), starts.assign(op.experts + 1, 0);
    for (size_t pair = 0; pair < places.size(); pair++) places[pair] = starts[expert_of(pair) + 1]++;
    for (int64_t expert = 0; expert < op.experts; expert++) starts[expert + 1] += starts[expert];
    for (size_t pair = 0; pair < places.size(); pair++) places[pair] += starts[expert_of(pair)];
}

EXPORT void mix_experts(const Step& step, const MixExperts& op) {
    static std::vector<int64_t> places, starts;
    sort_pairs(step, op, places, starts);
    const int64_t top_k = op.routes.width / 2, width = op.x.width, ups = op.up.outputs;
    const Step pairs = {step.tokens * top_k};
    const Span outer = span_at(row_of(step, op.workspace, 0), width, width);
    const Span inner = span_at(row_of(pairs, outer, pairs.tokens), ups, ups);
    const Span activated = span_at(row_of(pairs, inner, 0), ups, op.gated ? ups / 2 : ups);
    each_token(pairs, width, [&](int64_t pair) {
        memcpy(row_of(pairs, outer, places[pair]), row_of(step, op.x, pair / top_k), 4 * width);
    });
    multiply_by_experts(outer, inner, op.up, op.up_bias, starts);
    op.clamped.limit ? clamped_swiglu(pairs, inner, op.clamped) : map(pairs, {inner, activated, op.function});
    multiply_by_experts(activated, outer, op.down, op.down_bias, starts);
    each_token(step, top_k * width, [&](int64_t token) {
        const float* weights = row_of(step, op.routes, token) + top_k;
        const Floats gate = op.shared_gate.width ? sigmoid(splat(*row_of(step, op.shared_gate, token))) : splat(1);
        for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES) {
            Floats total = op.shared.width ? gate * load(row_of(step, op.shared, token) + i, left) : Floats{};
            for (int64_t rank = 0; rank < top_k; rank++)
                total += weights[rank] * load(row_of(pairs, outer, places[token * top_k + rank]) + i, left);
            if (op.residual.width) total += load(row_of(step, op.residual, token) + i, left);
            store(row_of(step, op.y, token) + i, total, left);
        }
    });
}
