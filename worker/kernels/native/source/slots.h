// Reading a step's inputs from the slot tables, and writing its tokens back.
#pragma once

#include "pool.h"

struct SlotTables {
    int32_t *tokens, *lengths, *prefill_ends, *pages, *ancestry_starts, *ancestry_pages;
    int64_t scratch_slot, most_tokens, most_pages, page_tokens;

    int32_t* tokens_of(int64_t slot) const { return tokens + slot * most_tokens; }
    bool samples(int64_t slot) const { return lengths[slot] >= prefill_ends[slot]; }
};

EXPORT void advance(
    const SlotTables& tables, int64_t rows, const int32_t* slots, const int32_t* query_starts, int32_t* token_ids,
    int32_t* positions, int64_t* cells
) {
    for (int64_t row = 0; row < rows; row++) {
        int64_t slot = slots[row], position = tables.lengths[slot];
        for (int64_t token = query_starts[row]; token < query_starts[row + 1]; token++, position++) {
            int64_t page = tables.pages[slot * tables.most_pages + position / tables.page_tokens];
            tables.ancestry_pages[slot * tables.most_tokens + position] = page;
            token_ids[token] = tables.tokens_of(slot)[position], positions[token] = position;
            cells[token] = page * tables.page_tokens + position % tables.page_tokens;
        }
        if (slot != tables.scratch_slot) tables.lengths[slot] = position;
    }
}

EXPORT void record(const SlotTables& tables, int64_t rows, const int32_t* slots, const int32_t (*chosen)[2]) {
    for (int64_t row = 0; row < rows; row++)
        if (chosen[row][1]) tables.tokens_of(slots[row])[tables.lengths[slots[row]]] = std::max(chosen[row][0], 0);
}
