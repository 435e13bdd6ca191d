// What a plan is run on. A plan itself holds nothing that depends on the batch.
#pragma once

#include "pool.h"

// Columns of an activation. Its matrix starts at `start` floats for each token into the arena.
struct Span {
    int64_t start, stride, column, width;
};

// A step's sequences, and where attention finds their keys.
struct Sequences {
    int64_t rows;
    const int32_t *slots, *query_starts, *lengths, *pages;
    int64_t most_pages, page_tokens;
    // Both are null where no sequence can be a beam.
    const int32_t *ancestry_starts, *ancestry_pages;
    int64_t most_tokens;

    int64_t cell(int64_t slot, int64_t position) const {
        bool inherited = ancestry_starts && position >= ancestry_starts[slot];
        int32_t place = position, size = page_tokens;
        int64_t page = inherited ? ancestry_pages[slot * most_tokens + place] : pages[slot * most_pages + place / size];
        return page * size + place % size;
    }
};

struct Step {
    // 0 outside a plan, where a span's column is an address.
    int64_t arena_bytes, tokens;
    const int32_t *token_ids, *positions;
    const int64_t* cells;
    const int32_t* adapter_slots;
    // For each set of RoPE frequencies, [tokens, 2, rotated]: the cosines, then the sines with their first half negated.
    const float* turns[2];
    // For self-attention, and for cross-attention.
    Sequences sequences[2];

    float* row(const Span& span, int64_t token) const {
        return reinterpret_cast<float*>(arena_bytes + 4 * (span.start * tokens + span.stride * token + span.column));
    }

    template <class Work>
    void each_token(int64_t cost, const Work& work) const {
        pool.ranges(tokens, cost, [&](int64_t first, int64_t end) {
            for (int64_t token = first; token < end; token++) work(token);
        });
    }
};

enum Format { FLOAT32, BFLOAT16, FLOAT16, INT8, INT4, FLOAT8, INT8_BY_INT8, BFLOAT16_BY_BFLOAT16 };
