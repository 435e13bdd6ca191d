// Paged attention. The query heads that share a KV head are computed together.
//
// Keys are taken in blocks that start at fixed positions. Each block has a softmax of its own, and the blocks are merged
// in order. So a query's result is the same to the last bit in a prompt, in a decoding row, and on any number of threads.
#pragma once

#include "attention_task.h"

namespace attention {

// A step's tasks. Each item is one task for each KV head.
class Plan {
  public:
    struct Item {
        int64_t row, first, count, first_block, end_block, cost;
        // Where its queries' blocks are shared among tasks, the first of their `Partial`s, and otherwise -1.
        int64_t partial;
    };
    std::vector<Item> items, merges;
    int64_t partials;

    void make(const Shape& shape) {
        items.clear(), merges.clear(), partials = 0;
        int64_t total = 0;
        each_run(shape, [&](const Queries& run) { total += cost(run) * shape.params.kv_heads; });
        const int64_t share = pool.threads == 1 ? total + 1 : total / (TASKS_PER_THREAD * pool.threads) + 1;
        each_run(shape, [&](const Queries& run) { divide(run, share); });
        // Long tasks start first, so that the threads end together.
        std::stable_sort(items.begin(), items.end(), [](const Item& a, const Item& b) { return a.cost > b.cost; });
    }

  private:
    // Reading and packing a key takes about as long as attending to it with this many queries.
    static constexpr int64_t PACKING_COST = 10, TASKS_PER_THREAD = 4, MOST_PARTIAL_FLOATS = 8 << 20;

    static int64_t cost(const Queries& queries) { return (queries.count + PACKING_COST) * (queries.end_key - queries.first_key); }

    // A run of queries shares its keys.
    template <class Use>
    static void each_run(const Shape& shape, const Use& use) {
        const Rows& rows = shape.all.rows;
        for (int64_t row = 0; row < rows.slots.rows; row++) {
            const int64_t count = (rows.query_starts[row + 1] - rows.query_starts[row]) * shape.group;
            const int64_t run = shape.op.selected.width ? shape.group : count;
            for (int64_t first = 0; first < count; first += run) use(Queries{shape, row, first, run});
        }
    }

    // Dividing the queries packs each key again. So a few queries stay together, and their blocks are divided instead,
    // as far as the memory for their partial results allows.
    void divide(const Queries& run, int64_t share) {
        const Shape& shape = run.shape;
        const int64_t heads = shape.params.kv_heads, keys = std::max<int64_t>(run.end_key - run.first_key, 1);
        const bool may_split = run.blocks > 1 && (partials + heads * run.count * run.blocks) * (LANES + shape.columns) <= MOST_PARTIAL_FLOATS;
        const int64_t most = std::clamp<int64_t>(share / keys, (may_split ? 8 : 2) * TILE_ROWS, shape.most_queries);
        const int64_t size = ceil_div(ceil_div(run.count, ceil_div(run.count, most / TILE_ROWS * TILE_ROWS)), TILE_ROWS) * TILE_ROWS;
        for (int64_t first = 0; first < run.count; first += size) {
            const Queries own{shape, run.row, run.first + first, std::min(size, run.count - first)};
            if (may_split && own.blocks > 1 && cost(own) > share) split_blocks(own, ceil_div(cost(own), share));
            else items.push_back({own.row, own.first, own.count, 0, own.blocks, cost(own), -1});
        }
    }

    // Makes at most this many items, with about as many keys each.
    void split_blocks(const Queries& own, int64_t parts) {
        const Shape& shape = own.shape;
        for (int64_t part = 1, from = 0; part <= parts; part++) {
            const int64_t key = own.first_key + (own.end_key - own.first_key) * part / parts;
            const int64_t end = part == parts ? own.blocks : shape.block_of(key) - own.first_block;
            const int64_t keys = shape.start_of(own.first_block + end) - shape.start_of(own.first_block + from);
            if (end > from) items.push_back({own.row, own.first, own.count, from, end, (own.count + PACKING_COST) * keys, partials});
            from = end;
        }
        merges.push_back(items.back()), partials += shape.params.kv_heads * own.count * own.blocks;
    }
};

template <class Code>
static void run(const Shape& shape, const Plan& plan) {
    const int64_t heads = shape.params.kv_heads;
    Partial* partials = scratch<4, Partial>(plan.partials * (1 + shape.columns / LANES));
    const auto queries_of = [&](const Plan::Item& item, int64_t head) { return Queries{shape, item.row, item.first, item.count, head}; };
    const auto partials_of = [&](const Plan::Item& item, const Queries& own) {
        return item.partial < 0 ? nullptr : partials->after(item.partial + own.kv_head * own.count * own.blocks, shape.columns);
    };
    pool.each(plan.items.size() * heads, [&](int64_t number) {
        const Plan::Item& item = plan.items[number / heads];
        const Queries own = queries_of(item, number % heads);
        Task<Code>(own).attend(item.first_block, item.end_block, partials_of(item, own));
    });
    const int64_t merges = plan.merges.size() * heads;
    if (!merges) return;
    pool.ranges(merges, plan.partials * shape.columns / merges, [&](int64_t first, int64_t end) {
        for (int64_t number = first; number < end; number++) {
            const Queries own = queries_of(plan.merges[number / heads], number % heads);
            merge_blocks<Code>(own, partials_of(plan.merges[number / heads], own));
        }
    });
}

}  // namespace attention

EXPORT void attend(const Step& step, const Attend& op) {
    static attention::Plan plan;
    const attention::Shape shape{step, op};
    plan.make(shape);
    (op.cache.item_bytes == 4 ? attention::run<float> : op.cache.item_bytes == 2 ? attention::run<int16_t> : attention::run<int8_t>)(shape, plan);
}
