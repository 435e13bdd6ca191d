// Recurrent states: which ones a step reads and writes, and where their values lie. Also the short convolution.
#pragma once

#include "pointwise.h"

EXPORT void plan_states(const PlanStates& op) {
    const int64_t roles = op.states.positions.columns, scratch_slot = op.tables.lengths.rows - 1;
    for (int64_t row = 0; row < op.rows.slots.rows; row++) {
        const int32_t slot = op.rows.slots[row], start = op.tables.lengths[slot];
        const int32_t *positions = op.states.positions.row(slot), *parents = op.tables.indirection.slots.row(slot);
        const int32_t count = op.rows.query_starts[row + 1] - op.rows.query_starts[row];
        const bool has_drafts = row < op.rows.decode_rows && count > 1, is_beam = positions[SECOND_LIVE] >= 0;
        const int32_t kept = slot == scratch_slot ? 0 : op.kept ? op.kept[row] : has_drafts ? 0 : count;
        const int32_t saved = positions[CHECKPOINT] - start;
        int32_t* move = op.moves.row(row);
        move[SOURCE] = start == 0                    ? NO_STATE
                       : start == positions[INITIAL] ? slot * roles + INITIAL
                       : is_beam                     ? parents[start - 1] * roles + start % 2
                                                     : slot * roles;
        move[LIVE_STATE] = slot * roles + is_beam * (start + kept) % 2, move[KEPT] = kept;
        move[SAVED_STATE] = slot * roles + CHECKPOINT, move[SAVED] = saved > 0 && saved <= kept ? saved : 0;
    }
}

EXPORT void keep_draft_inputs(const Step& step, const KeepDraftInputs& op) {
    for (int64_t token = 0; token < std::min(step.states.draft_tokens, op.buffer.rows); token++)
        memcpy(op.buffer.row(token), row_of(step, op.x, token), 4 * op.x.width);
}

// Walks along one layer's part of a state, from page to page.
class StateCursor {
  public:
    StateCursor(const Step& step, const StateMemory& memory, int32_t state, int64_t first)
        : pages(memory.pages),
          page(step.states.pages.row(state) + memory.first_page + first / pages.columns),
          offset(first % pages.columns) {}

    // Walks along `size` values that lie together, outside the pages.
    StateCursor(float* values, int64_t size) : pages{values, 1, size, size}, page(&FIRST_PAGE), offset(0) {}

    // The next `count` values, which must lie in one page.
    float* take(int64_t count) {
        float* values = pages.row(*page) + offset;
        if ((offset += count) == pages.columns) page++, offset = 0;
        return values;
    }

    // Calls `use(values, done, size)` for each page's share of the next `count` values.
    template <class Use>
    void each_run(int64_t count, const Use& use) {
        for (int64_t done = 0, size; done < count; done += size) {
            size = std::min(count - done, pages.columns - offset);
            use(take(size), done, size);
        }
    }

  private:
    static constexpr int32_t FIRST_PAGE = 0;
    const Array<float> pages;
    const int32_t* page;
    int64_t offset;
};

// Calls `use(state, tokens)` for each state that the row stores, with how many of its tokens that one has seen.
template <class Use>
INLINE void each_store(const int32_t* move, const Use& use) {
    if (move[KEPT]) use(move[LIVE_STATE], move[KEPT]);
    if (move[SAVED]) use(move[SAVED_STATE], move[SAVED]);
}

// One row's convolution, for the `width` channels from `first` on.
static void convolve_row(const Step& step, const Convolve& op, int64_t row, int64_t first, int64_t width) {
    const int64_t taps = op.weight.rows, past = taps - 1, channels = op.y.width, function = op.function;
    const int64_t start = step.states.rows.query_starts[row], count = step.states.rows.query_starts[row + 1] - start;
    const int32_t* move = step.states.moves.row(row);
    float* history = scratch<0>(past * width);
    if (move[SOURCE] == NO_STATE) std::fill_n(history, past * width, 0);
    for (int64_t age = 0; age < past && move[SOURCE] != NO_STATE; age++)
        StateCursor(step, op.memory, move[SOURCE], age * channels + first)
            .each_run(width, [&](float* from, auto done, auto size) { std::copy_n(from, size, history + age * width + done); });
    // The history, and then the row's own inputs.
    const float** inputs = scratch<1, const float*>(past + count);
    for (int64_t i = 0; i < past + count; i++)
        inputs[i] = i < past ? history + i * width : row_of(step, op.x, start + i - past) + first;
    const float *weight = op.weight + first, *bias = op.bias ? op.bias + first : nullptr;
    for (int64_t token = 0; token < count; token++) {
        float* y = row_of(step, op.y, start + token) + first;
        for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES) {
            Floats total = bias ? load(bias + i, left) : Floats{};
            for (int64_t tap = 0; tap < taps; tap++)
                total += load(inputs[token + tap] + i, left) * load(weight + tap * channels + i, left);
            store(y + i, activated(total, function), left);
        }
    }
    each_store(move, [&](int32_t state, int64_t tokens) {
        for (int64_t age = 0; age < past; age++)
            StateCursor(step, op.memory, state, age * channels + first)
                .each_run(width, [&](float* to, auto done, auto size) { std::copy_n(inputs[tokens + age] + done, size, to); });
    });
}

// Threads divide the channels, so each value of a state is read and then written by the same thread.
EXPORT void convolve(const Step& step, const Convolve& op) {
    constexpr int64_t BLOCK = 64;
    pool.ranges(ceil_div(op.y.width, BLOCK), 8 * BLOCK * step.tokens, [&](int64_t first, int64_t end) {
        for (int64_t row = 0; row < step.states.moves.rows; row++)
            convolve_row(step, op, row, first * BLOCK, std::min(end * BLOCK, op.y.width) - first * BLOCK);
    });
}
