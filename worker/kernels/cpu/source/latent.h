// Writes to the caches that hold one vector for each token: MLA's latents, and an indexer's keys.
#pragma once

#include "pointwise.h"

static void transform_head(const HeadTransform& transform, const float* cos_sin, int64_t rotated, float* x) {
    if (transform.norm.weight) apply_norm(transform.norm, x, x, transform.norm.weight.columns);
    const int64_t half = rotated / 2, stride = transform.interleaved ? 2 : 1, apart = transform.interleaved ? 1 : half;
    for (int64_t pair = 0; pair < half && transform.rope_start >= 0; pair++) {
        float* own = x + transform.rope_start + pair * stride;
        float first = own[0], second = own[apart], cosine = cos_sin[pair], sine = cos_sin[rotated + half + pair];
        own[0] = first * cosine - second * sine, own[apart] = second * cosine + first * sine;
    }
}

EXPORT void store_latents(const Step& step, const StoreLatents& op) {
    each_token(step, 2 * op.queries.width, [&](int64_t token) {
        const float* cos_sin = row_of(step, op.cos_sin, token);
        float *queries = row_of(step, op.queries, token), *key = op.cache.row(step.slot_mapping.row(op.page_table)[token]);
        for (int64_t at = 0; at < op.queries.width; at += op.query_transform.dim)
            transform_head(op.query_transform, cos_sin, op.cos_sin.width / 2, queries + at);
        for (int64_t at = 0; at < op.queries.width && op.cos_sin.width % 2; at++) queries[at] *= cos_sin[op.cos_sin.width - 1];
        memcpy(key, row_of(step, op.keys, token), 4 * op.keys.width);
        transform_head(op.key_transform, cos_sin, op.cos_sin.width / 2, key);
    });
}

// A token of the step, and where its sequence's keys lie.
struct Place {
    const PageTables& keys;
    const int32_t* pages;
    int64_t slot, position;

    Place(const Step& step, int64_t page_table, int64_t token) : keys(step.decoder.keys), pages(keys.pages.row(page_table)) {
        const Rows& rows = step.decoder.rows;
        const int32_t *ends = rows.query_starts + 1, *end = std::upper_bound(ends, ends + rows.slots.rows, token);
        slot = rows.slots[end - ends], position = keys.lengths[slot] - *end + token;
    }

    int64_t cache_row(int64_t at) const { return kv_index(keys, pages, slot, at); }
};

EXPORT void pool_keys(const Step& step, const PoolKeys& op) {
    const int64_t dim = op.transform.dim;
    each_token(step, dim, [&](int64_t token) {
        const Place place(step, op.page_table, token);
        if (place.position % op.group != op.group - 1) return;
        const int64_t first = place.position + 1 - op.group;
        float* key = op.cache.row(place.cache_row(place.position));
        for (int64_t at = first; at < place.position; at++) {
            const float* other = op.cache.row(place.cache_row(at));
            for (int64_t d = 0; d < dim; d++) key[d] += other[d];
        }
        for (int64_t d = 0; d < dim; d++) key[d] /= op.group;
        transform_head(op.transform, op.rope_table.row(first), op.rope_table.columns / 2, key);
    });
}
