// Reading a step's inputs from the slot tables, and writing its tokens back.
#pragma once

#include "step.h"

// False while the slot is still prefilling.
INLINE bool samples(const SlotTables& tables, int64_t slot) { return tables.lengths[slot] >= tables.prefill_ends[slot]; }

// Fills in the step's token ids, positions and slot mapping.
EXPORT void advance(const SlotTables& tables, const Rows& rows, const Step& step) {
    const int64_t size = tables.page_tokens, scratch_slot = tables.lengths.rows - 1;
    for (int64_t row = 0; row < rows.slots.rows; row++) {
        int64_t slot = rows.slots[row], position = tables.lengths[slot];
        const int64_t shift = tables.position_offsets ? tables.position_offsets[slot] : 0;
        for (int64_t token = rows.query_starts[row]; token < rows.query_starts[row + 1]; token++, position++) {
            step.token_ids[token] = tables.tokens.row(slot)[position], step.positions[token] = position + shift;
            tables.indirection.slots.row(slot)[position] = slot;
            for (int64_t table = 0; table < tables.pages.rows; table++) {
                int64_t page = tables.pages.row(table)[slot * tables.pages.columns + position / size];
                step.slot_mapping.row(table)[token] = page * size + position % size;
            }
        }
        if (slot != scratch_slot) tables.lengths[slot] = position;
    }
}

EXPORT void record(const Selection& op) {
    for (int64_t row = 0; row < op.slots.rows; row++) {
        const int32_t slot = op.slots[row], *chosen = op.results.row(row);
        if (chosen[1]) op.tables.tokens.row(slot)[op.tables.lengths[slot]] = std::max(chosen[0], 0);
    }
}
