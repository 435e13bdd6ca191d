// One thread's share of attention: some queries of one KV head, over some blocks of their keys.
#pragma once

#include "attention_softmax.h"

namespace attention {

// The most queries in a task, the most that read their keys in place, and how far ahead keys are prefetched.
constexpr int64_t MOST_QUERIES = 32 * TILE_ROWS, MOST_IN_PLACE = 4 * TILE_ROWS, KEYS_AHEAD = 32;
// A packed block, and a task's queries with their sums, each take about this much at most, to stay in the L2 cache.
constexpr int64_t CACHED_WORDS = 32 << 10;
// A decoder's first keys come in small blocks, so that threads can share a short sequence too.
constexpr int64_t SMALL_BLOCK = 128, SMALL_BLOCKS = 4, LEAST_BLOCK = 64;

// The sizes that all of a call's tasks share.
struct Shape {
    const Step& step;
    const Attend& op;

    const AttentionParams& params = op.params;
    // Attention that is not causal reads the encoder's keys.
    const Sequences& all = params.causal ? step.decoder : step.encoder;
    // In MLA a value is the first part of its key.
    int64_t group = params.heads / params.kv_heads, value_dim = params.latent.rank ? params.latent.rank : params.head_dim;
    int64_t key_words = row_words(op.cache, params.head_dim), value_words = row_words(op.cache, value_dim);
    int64_t per_word = 4 / op.cache.item_bytes, per_product = MULTIPLIES_PAIRS && per_word > 1 ? 2 : 1;
    // The depth of the first matmul, and the columns of the second.
    int64_t depth = key_words * per_word / per_product;
    int64_t columns = ceil_div(ceil_div(value_words, LANES) * per_word, 2) * PANEL_COLUMNS;
    // Whether rows can be read in place, which is in whole vectors.
    bool fills_vectors = key_words % 4 == 0 && columns == value_dim;
    int64_t block = std::clamp<int64_t>(CACHED_WORDS / (depth + columns / per_product) / LEAST_BLOCK * LEAST_BLOCK, LEAST_BLOCK, MOST_BLOCK);
    int64_t small_blocks = params.causal && block > SMALL_BLOCK ? SMALL_BLOCKS : 0, small_keys = small_blocks * SMALL_BLOCK;
    int64_t most_queries = std::clamp<int64_t>(CACHED_WORDS / (depth + columns), 8 * TILE_ROWS, MOST_QUERIES);

    int64_t block_of(int64_t key) const { return key < small_keys ? key / SMALL_BLOCK : small_blocks + (key - small_keys) / block; }
    int64_t start_of(int64_t number) const { return number < small_blocks ? number * SMALL_BLOCK : small_keys + (number - small_blocks) * block; }
};

// Some of a row's queries for one KV head. In sparse attention they are of one token, and its keys are numbered by their
// place in its list.
struct Queries {
    const Shape& shape;
    int64_t row, first, count, kv_head = 0;

    const AttentionParams& params = shape.params;
    const int32_t* starts = shape.all.rows.query_starts + row;
    int64_t slot = shape.all.rows.slots[row], length = shape.all.keys.lengths[slot];
    const float* selected = shape.op.selected.width ? row_of(shape.step, shape.op.selected, token(0)) : nullptr;
    int64_t listed = selected ? std::partition_point(selected, selected + shape.op.selected.width, [](float at) { return at >= 0; }) - selected : 0;
    int64_t first_key = first_seen(position(0)), end_key = end_seen(position(count - 1));
    int64_t first_block = shape.block_of(first_key), blocks = end_key > first_key ? shape.block_of(end_key - 1) + 1 - first_block : 0;

    int64_t token(int64_t query) const { return starts[0] + (first + query) / shape.group; }
    int64_t head(int64_t query) const { return kv_head * shape.group + (first + query) % shape.group; }
    int64_t position(int64_t query) const { return length - starts[1] + token(query); }
    // Without causality, a window reaches as far ahead as behind.
    int64_t end_seen(int64_t position) const {
        return selected ? listed : params.causal ? causal_end(position) : params.window ? std::min(position + params.window, length) : length;
    }
    int64_t causal_end(int64_t position) const {
        const int32_t* lookaheads = params.bidirectional_images ? shape.all.rows.lookaheads.data : nullptr;
        return position + 1 + (lookaheads ? lookaheads[starts[1] - length + position] : 0);
    }
    int64_t first_seen(int64_t position) const {
        return params.window ? std::max<int64_t>(params.chunked ? position - position % params.window : position + 1 - params.window, 0) : 0;
    }

    // Finds the keys from `from` to `end`, which must be among those seen.
    void find_keys(int64_t from, int64_t end, const char** rows) const {
        const PageTables& keys = shape.all.keys;
        const int32_t* pages = keys.pages.row(params.page_table);
        // Up to here, a page's positions lie together.
        const int64_t own = selected ? 0 : keys.indirection.starts ? keys.indirection.starts[slot] : end;
        while (from < end) {
            const char* key = key_row(shape.op.cache, kv_index(keys, pages, slot, selected ? int32_t(selected[from]) : from), kv_head);
            const int64_t run_end = from < own ? std::min({end, own, from + PAGE_TOKENS - from % PAGE_TOKENS}) : from + 1;
            for (; from < run_end; from++, key += shape.op.cache.token_stride) *rows++ = key;
        }
    }

    // A sink is one more key, whose value is zero.
    void start(int64_t query, Partial& whole) const {
        whole.best = params.sinks ? params.sinks[head(query)] * LOG2_E : NO_SCORE, whole.total = params.sinks ? 1 : 0;
        std::fill_n(whole.sums(), shape.columns, 0);
    }

    // Writes the result, with its columns back in the order of their dimensions.
    template <class Code>
    void finish(int64_t query, Partial& whole) const {
        constexpr int RUN = Reader<Code>::PER_WORD * LANES;
        const int64_t dim = shape.value_dim;
        float *y = row_of(shape.step, shape.op.y, token(query)) + head(query) * dim, factor = 1 / whole.total, ordered[RUN];
        for (int64_t first = 0; first < dim; first += RUN) {
            _Pragma("GCC unroll 64") for (int column = 0; column < RUN; column++)
                ordered[Reader<Code>::dimension_of(column)] = whole.sums()[first + column];
            for (int i = 0; i < RUN; i += LANES) store(y + first + i, load(ordered + i) * factor, dim - first - i);
        }
    }
};

// Packs its queries once, and then takes their keys a block at a time.
template <class Code>
class Task {
  public:
    explicit Task(const Queries& own) : queries(own) {
        for (int64_t query = 0; query < queries.count; query++) {
            const float* x = row_of(shape.step, shape.op.queries, queries.token(query)) + queries.head(query) * params.head_dim;
            const int64_t position = queries.position(query);
            const float scale = pack_query(x, packed_queries + query * shape.depth) * float(params.scale) * LOG2_E;
            views[query] = {int32_t(position), int32_t(queries.first_seen(position)), int32_t(queries.end_seen(position)), scale};
        }
    }

    // With `partials`, which is [blocks][queries], it leaves each block's results there, for `merge_blocks`.
    void attend(int64_t first_block, int64_t end_block, Partial* partials) {
        const int64_t count = queries.count, columns = shape.columns, tile = in_place ? count : TILE_ROWS;
        Partial *wholes = scratch<3, Partial>((count + tile) * (1 + columns / LANES)), *latest = wholes->after(count, columns);
        for (int64_t query = 0; !partials && query < count; query++) queries.start(query, *wholes->after(query, columns));
        for (int64_t block = first_block; block < end_block; block++) {
            find_block(block, block == first_block, block + 1 == end_block);
            if (!in_place) pack_block();
            for (int64_t first = 0; first < count; first += tile) {
                const int64_t size = std::min(tile, count - first);
                attend_tile(first, size, partials ? partials->after(block * count + first, columns) : latest);
                for (int64_t i = 0; !partials && i < size; i++) merge(*wholes->after(first + i, columns), *latest->after(i, columns), columns);
            }
        }
        for (int64_t query = 0; !partials && query < count; query++) queries.finish<Code>(query, *wholes->after(query, columns));
    }

  private:
    using Read = Reader<Code>;
    static constexpr bool PAIRS = Read::PAIRS;

    // A query's position, the keys that it sees, and the factor of its scores.
    struct View {
        int32_t position, first, end;
        float scale;
    };

    const Queries& queries;
    const Shape& shape = queries.shape;
    const AttentionParams& params = shape.params;
    const bool in_place = queries.count <= MOST_IN_PLACE && shape.fills_vectors;
    // The vectors in a packed panel of keys, and in one of values.
    const int64_t key_panel = 2 * shape.depth, value_panel = 2 * shape.block / Read::PER_PRODUCT;
    float* packed_queries = scratch<0>(queries.count * shape.depth);
    Words* keys = scratch<1, Words>(shape.block / PANEL_COLUMNS * key_panel);
    Words* values = scratch<2, Words>(shape.columns / PANEL_COLUMNS * value_panel);
    // The block's first position and size, the part of it that is read, and how far `rows` goes on into the next.
    int64_t block_start, block_size, block_from, block_end, found_end;
    const char* rows[MOST_BLOCK + KEYS_AHEAD];
    View views[MOST_QUERIES];
    alignas(Floats) float key_scales[MOST_BLOCK], value_scales[MOST_BLOCK], scores[MOST_IN_PLACE][MOST_BLOCK];

    // Returns the query's scale.
    float pack_query(const float* x, float* packed) const {
        const int64_t filled = params.head_dim / Read::PER_PRODUCT;
        if (filled < shape.depth) memset(packed + filled, 0, 4 * (shape.depth - filled));
        if (!PAIRS) return std::copy_n(x, params.head_dim, packed), 1;
        int16_t* codes = reinterpret_cast<int16_t*>(packed);
        const float scale = round_to_codes(x, params.head_dim, MOST_CODE, codes);
        for (int64_t d = 0; sizeof(Code) == 1 && d < params.head_dim; d += 4) std::swap(codes[d + 1], codes[d + 2]);
        return scale;
    }

    // A panel is filled up with copies of a key that is seen, since any other may be NaN or in a page that was freed.
    void find_block(int64_t block, bool is_first, bool is_last) {
        block_start = shape.start_of(queries.first_block + block), block_size = shape.start_of(queries.first_block + block + 1) - block_start;
        const int64_t first = std::max<int64_t>(queries.first_key - block_start, 0);
        const int64_t end = std::min(queries.end_key - block_start, block_size + (is_last ? 0 : KEYS_AHEAD));
        block_from = first / PANEL_COLUMNS * PANEL_COLUMNS, found_end = ceil_div(end, PANEL_COLUMNS) * PANEL_COLUMNS;
        block_end = std::min(found_end, block_size);
        queries.find_keys(block_start + first, block_start + end, rows + first);
        std::fill(rows + block_from, rows + first, rows[first]), std::fill(rows + end, rows + found_end, rows[first]);
        for (int64_t at = block_from; is_first && at < std::min(block_from + KEYS_AHEAD, found_end); at += PANEL_COLUMNS)
            prefetch(stored_keys(at));
    }

    Stored stored_keys(int64_t at) const { return {rows + at, 0, shape.key_words, key_scales + at}; }
    Stored stored_values(int64_t at) const { return {rows + at, shape.op.cache.value_offset, shape.value_words, value_scales + at}; }

    INLINE void prefetch(const Stored& panel) {
        for (int key = 0; key < PANEL_COLUMNS; key++)
            for (int64_t at = 0; at < 4 * panel.words; at += 64) __builtin_prefetch(panel.rows[key] + panel.offset + at);
    }

    // The block's keys are read, then its values, and then the next block's keys. This prefetches in that order.
    Stored look_ahead(int64_t at, bool is_value) const {
        Stored own = is_value ? stored_values(at) : stored_keys(at), later = own;
        const int64_t ahead = at + KEYS_AHEAD, past = ahead - block_end;
        if (past < 0) later.rows += KEYS_AHEAD;
        else if (!is_value && block_from + past < block_end) later = stored_values(block_from + past);
        else if (is_value && ahead < found_end) later = stored_keys(ahead);
        for (int half = 0; half < 2; half++) own.ahead[half] = later.rows[half * LANES] + later.offset;
        const int64_t span = (LANES - 1) * shape.op.cache.token_stride;
        const auto is_together = [&](int first) { return later.rows[first + LANES - 1] - later.rows[first] == span; };
        // Scattered rows, and those that will be packed, are prefetched at once. The matmul then has nothing to fetch.
        if (!in_place || !is_together(0) || !is_together(LANES)) {
            prefetch(later);
            own.ahead[0] = own.ahead[1] = reinterpret_cast<const char*>(scores);
        }
        return own;
    }

    // It also gathers the scales of these keys and of their values.
    Stored read_keys(int64_t at) {
        for (int64_t first = at; std::is_integral_v<Code> && first < at + PANEL_COLUMNS; first += LANES) {
            Words both;
            UNROLLED for (int key = 0; key < LANES; key++) both[key] = load<uint32_t>(rows[first + key] + 4 * shape.key_words);
            store(key_scales + first, (Floats)(both & 0xFFFF0000)), store(value_scales + first, (Floats)(both << 16));
        }
        return look_ahead(at, false);
    }

    Stored read_values(int64_t at) const { return look_ahead(at, true); }

    void pack_block() {
        for (int64_t at = block_from; at < block_end; at += PANEL_COLUMNS) pack_keys<Code>(read_keys(at), keys + at / PANEL_COLUMNS * key_panel);
        for (int64_t at = block_from; at < block_end; at += PANEL_COLUMNS)
            pack_values<Code>(read_values(at), values + 2 * at / Read::PER_PRODUCT, value_panel);
    }

    // Attends to the panels of the block that any of these queries sees.
    void attend_tile(int64_t first, int64_t size, Partial* results) {
        const int64_t columns = shape.columns;
        const int64_t from = std::clamp<int64_t>(views[first].first - block_start, 0, block_size) / PANEL_COLUMNS * PANEL_COLUMNS;
        const int64_t end = std::clamp<int64_t>(views[first + size - 1].end - block_start, from, block_size);
        const int64_t count = ceil_div(end - from, PANEL_COLUMNS) * PANEL_COLUMNS;
        score(packed_queries + first * shape.depth, size, from, count);
        for (int64_t i = 0; i < size; i++) results->after(i, columns)->best = finish_scores(first + i, scores[i], from, count);
        for (int64_t i = 0; i < size; i++) exponentiate<PAIRS>(scores[i], count, value_scales + from, *results->after(i, columns));
        for (int64_t i = 0; PAIRS && i < size; i++) round_weights(scores[i], count, results->after(i, columns)->scale);
        mix(results, size, from, count);
    }

    // Multiplies these queries by `count` keys of the block, into `scores`.
    void score(const float* own, int64_t size, int64_t from, int64_t count) {
        Tile all{own, shape.depth, scores[0], MOST_BLOCK};
        if (!in_place) {
            const Words* packed = keys + from / PANEL_COLUMNS * key_panel;
            return multiply<typename Read::Vector>(all, size, packed, key_panel, shape.depth, count / PANEL_COLUMNS);
        }
        for (int64_t at = 0; at < count; at += PANEL_COLUMNS, all.out += PANEL_COLUMNS) {
            const Stored panel = read_keys(from + at);
            each_tile(all, size, [&](auto height, const Tile& tile) { score_in_place<Code, height>(tile, panel); });
        }
    }

    // Multiplies the weights in `scores` by those keys' values, into the results' sums.
    void mix(Partial* results, int64_t size, int64_t from, int64_t count) {
        const int64_t columns = shape.columns;
        Tile all{scores[0], MOST_BLOCK, results->sums(), LANES + columns};
        if (!in_place) {
            const Words* packed = values + 2 * from / Read::PER_PRODUCT;
            return multiply<typename Read::Vector>(all, size, packed, value_panel, count / Read::PER_PRODUCT, columns / PANEL_COLUMNS);
        }
        for (int64_t i = 0; i < size; i++) std::fill_n(results->after(i, columns)->sums(), columns, 0);
        for (int64_t at = 0; at < count; at += PANEL_COLUMNS, all.left += PANEL_COLUMNS / Read::PER_PRODUCT) {
            const Stored panel = read_values(from + at);
            each_tile(all, size, [&](auto height, const Tile& tile) { mix_in_place<Code, height>(tile, panel); });
        }
        for (int64_t i = 0; PAIRS && i < size; i++) {
            float* sums = results->after(i, columns)->sums();
            for (int64_t at = 0; at < columns; at += LANES) store(sums + at, to_floats(load<Words>(sums + at)));
        }
    }

    // Scales, caps, biases and masks one query's scores, which start at key `from` of the block. Returns the highest.
    float finish_scores(int64_t query, float* own, int64_t from, int64_t count) const {
        const View view = views[query];
        const int32_t first_key = block_start + from;
        const float cap = params.softcap * LOG2_E, *biases = params.bias ? params.bias.row(queries.head(query)) : nullptr;
        const auto scaled = [&](int64_t i) { return (PAIRS ? load(own + i) * load(key_scales + from + i) : load(own + i)) * view.scale; };
        // Most scores need only their scale.
        const int64_t plain = cap || biases || view.first > first_key ? 0 : std::min<int64_t>(view.end - first_key, count);
        Floats most = splat(NO_SCORE);
        int32_t i = 0;
        for (; i + PANEL_COLUMNS <= plain; i += PANEL_COLUMNS) {
            const Floats low = scaled(i), high = scaled(i + LANES);
            store(own + i, low), store(own + i + LANES, high), most = larger(larger(low, high), most);
        }
        for (; i < count; i += LANES) {
            const Ints places = (Ints)lane_numbers() + first_key + i;
            Floats score = cap ? hyperbolic_tangent(scaled(i) / cap) * cap : scaled(i);
            if (biases) score += bias_of(biases, first_key + i - view.position) * LOG2_E;
            score = ((places >= view.first) & (places < view.end)) ? score : splat(-INFINITY);
            store(own + i, score), most = larger(score, most);
        }
        return largest(most);
    }

    // The biases of a vector of keys, the first of which lies `distance` after the query.
    Floats bias_of(const float* biases, int64_t distance) const {
        const int64_t last = params.bias.columns - 1, first = distance + last / 2;
        if (first >= 0 && first + LANES - 1 <= last) return load(biases + first);
        if (first + LANES <= 0 || first >= last) return splat(biases[first < 0 ? 0 : last]);
        float each[LANES];
        for (int lane = 0; lane < LANES; lane++) each[lane] = biases[std::clamp<int64_t>(first + lane, 0, last)];
        return load(each);
    }
};

template <class Code>
static void merge_blocks(const Queries& queries, Partial* partials) {
    const int64_t columns = queries.shape.columns;
    Partial& whole = *scratch<3, Partial>(1 + columns / LANES);
    for (int64_t query = 0; query < queries.count; query++) {
        queries.start(query, whole);
        for (int64_t block = 0; block < queries.blocks; block++) merge(whole, *partials->after(block * queries.count + query, columns), columns);
        queries.finish<Code>(query, whole);
    }
}

}  // namespace attention
