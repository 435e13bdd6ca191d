// Whisper's rules for timestamps. `reference/timestamps.py` states them.
#pragma once

#include "slots.h"

static float highest_of(const float* scores, int64_t count) {
    Floats most = splat(-INFINITY);
    for (int64_t i = 0; i < count; i += LANES) most = larger(most, load(scores + i, count - i, -INFINITY));
    return largest(most);
}

static void apply_timestamp_rules(float* scores, int64_t vocab, const int32_t* ints, const int32_t* output, int64_t count) {
    const int32_t first = ints[FIRST_TIMESTAMP];
    const auto ban = [&](int64_t from, int64_t end) { std::fill(scores + std::min(from, vocab), scores + std::min(end, vocab), -INFINITY); };
    if (!count) return ban(0, first), ban(first + ints[INITIAL_TIMESTAMPS], vocab);
    const bool follows_timestamp = output[count - 1] >= first;
    const bool ends_segment = follows_timestamp && count > 1 && output[count - 2] < first;
    if (follows_timestamp) ends_segment ? ban(0, ints[TEXT_END]) : ban(first, vocab);
    const int32_t latest = *std::max_element(output, output + count);
    if (latest >= first) ban(first, latest + !ends_segment);
    const float best = highest_of(scores + first, vocab - first);
    if (best == -INFINITY) return;
    Floats total = {};
    for (int64_t i = first; i < vocab; i += LANES) total += exponential(load(scores + i, vocab - i, -INFINITY) - best);
    if (best + std::log(sum(total)) > highest_of(scores, first)) ban(0, first);
}
