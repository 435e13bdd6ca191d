// Helpers that locate a step's activations and KV.
#pragma once

#include "pool.h"
#include "structs.h"

INLINE float* row_of(const Step& step, const Span& span, int64_t token) {
    int64_t floats = span.start * step.tokens + span.stride * token + span.column;
    return reinterpret_cast<float*>(reinterpret_cast<intptr_t>(step.arena.data) + 4 * floats);
}

// `cost` is the work of one token, by which the pool decides how many threads to use.
template <class Work>
static void each_token(const Step& step, int64_t cost, const Work& work) {
    pool.ranges(step.tokens, cost, [&](int64_t first, int64_t end) {
        for (int64_t token = first; token < end; token++) work(token);
    });
}

// The row of the KV cache that holds a position of a slot. `pages` is one of the page tables.
INLINE int64_t kv_index(const PageTables& keys, const int32_t* pages, int64_t slot, uint32_t position) {
    if (keys.indirection.starts && int32_t(position) >= keys.indirection.starts[slot]) slot = keys.indirection.slots.row(slot)[position];
    return int64_t(pages[slot * keys.pages.columns + position / PAGE_TOKENS]) * PAGE_TOKENS + position % PAGE_TOKENS;
}
