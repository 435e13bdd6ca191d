// One row's sampling parameters, and the logits processors and penalties that they apply to its scores.
#pragma once

#include "timestamps.h"

struct Row {
    const Selection& op;
    int64_t index;

    const SlotTables& tables = op.tables;
    const SamplingTables& sampling = op.sampling;
    int64_t slot = op.slots[index];
    float* scores = op.scores.row(index);
    const float* floats = sampling.floats.row(slot);
    const int32_t* ints = sampling.ints.row(slot);
    const int32_t* tokens = tables.tokens.row(slot);
    int32_t* seen = sampling.seen.row(slot);
    int64_t vocab = sampling.seen.columns, length = tables.lengths[slot];

    // Visits each listed token sequence that one more token would complete, looking back at most `reach` tokens.
    template <class Visit>
    void each_completion(int first, int end, int64_t reach, Visit visit) const {
        const int32_t* ids = sampling.token_seqs.row(slot);
        const int32_t* starts = sampling.token_seq_starts.row(slot);
        for (int seq = first; seq < end; seq++) {
            const int32_t *start = ids + starts[seq], *last = ids + starts[seq + 1] - 1;
            if (last - start <= reach && std::equal(start, last, tokens + length - (last - start))) visit(seq, *last);
        }
    }

    void ban_completions(int first, int end, int64_t reach) const {
        each_completion(first, end, reach, [&](int, int32_t token) { scores[token] = -INFINITY; });
    }

    // Bans each token that would complete an n-gram of `text`.
    void ban_ngrams(int64_t size, const int32_t* text, int64_t text_length) const {
        if (!size || length < size - 1) return;
        for (int64_t at = 0; at + size <= text_length; at++)
            if (std::equal(text + at, text + at + size - 1, tokens + length - size + 1)) scores[text[at + size - 1]] = -INFINITY;
    }

    void ban_stops() const { ban_completions(ints[BANS], ints[STOPS_END], length - ints[FIRST_AT]); }

    void process_logits() const {
        for (int64_t i = slot * sampling.bias_ids.stride, end = i + ints[BIASES]; i < end; i++)
            scores[sampling.bias_ids[i]] += sampling.bias_values[i];
        const int first_biased = ints[STOPS_END] + ints[BEGIN_BANS];
        each_completion(first_biased, first_biased + ints[BIASED_SEQS], length, [&](int seq, int32_t token) {
            scores[token] += sampling.token_seq_biases.row(slot)[seq - first_biased];
        });
        ban_completions(0, ints[BANS], length);
        if (length == ints[BEGIN_AT]) ban_completions(ints[STOPS_END], first_biased, length);
        if (length < ints[MAY_END_AT]) ban_stops();
        ban_ngrams(ints[NGRAM], tokens, length);
        ban_ngrams(ints[ENCODER_NGRAM], sampling.encoder_tokens.row(slot), ints[ENCODER_LENGTH]);
        if (ints[FIRST_TIMESTAMP]) apply_timestamp_rules(scores, vocab, ints, tokens + ints[FIRST_AT], length - ints[FIRST_AT]);
        for (auto [forced, at] : {std::pair(ints[FORCED_FIRST], ints[FIRST_AT]), {ints[FORCED_LAST], ints[LAST_AT]}})
            if (forced && length == at) std::fill(scores, scores + vocab, -INFINITY), scores[forced - 1] = 0;
    }

    void penalise() const {
        for (int64_t first = 0; first < vocab; first += LANES) {
            if (first + LANES <= vocab && !any(load<Ints>(seen + first) > 0)) continue;
            for (int64_t token = first; token < std::min(first + LANES, vocab); token++) {
                if (!seen[token]) continue;
                float score = scores[token], generated = seen[token] >> 1;
                score = score > 0 ? score / floats[REPETITION] : score * floats[REPETITION];
                scores[token] = score - floats[FREQUENCY] * generated - floats[PRESENCE] * (generated > 0);
            }
        }
    }

    // The highest score, or NaN if any score is NaN.
    float best() const {
        Floats most = splat(-INFINITY);
        Ints broken = {};
        for (int64_t i = 0; i < vocab; i += LANES) {
            Floats own = load(scores + i, vocab - i, -INFINITY);
            most = larger(most, own), broken |= own != own;
        }
        return any(broken) ? NAN : largest(most);
    }
};
