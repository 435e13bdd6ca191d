// A matmul of integer codes and 8-bit inputs. Each super-block of a panel is converted once, and stays in the first-level
// cache while all the tiles pass.
#pragma once

#include "tiling.h"

#ifdef HAS_DOTS
// A single tile of up to this height unpacks its own codes, in registers.
constexpr int MOST_UNPACKING_ROWS = 4;

using Int8Kernel = void (*)(const Int8Job&, Sums*);

template <int FORMAT, bool WIDE, int GROUP, int ROWS>
constexpr auto INT8_TILES = by_rows<Int8Kernel, ROWS>([](auto rows) { return &multiply_int8_tiles<FORMAT, WIDE, GROUP, rows()>; });

template <int GROUP>
static Int8Kernel byte_kernel(int64_t format, int64_t rows) {
    const bool wide = is_wide(centre_of(format), GROUP);
    return (wide ? INT8_TILES<INT8, true, GROUP, MOST_INT8_ROWS> : INT8_TILES<INT8, is_wide(0, GROUP), GROUP, MOST_INT8_ROWS>)[rows];
}

// The kernel for codes at a byte each.
static Int8Kernel byte_kernel(const Panels& panels, int64_t rows) {
    return (panels.group == 16 ? byte_kernel<16> : panels.group == 32 ? byte_kernel<32> : byte_kernel<CODE_BLOCK>)(panels.format, rows);
}

template <int FORMAT, int GROUP>
static Int8Kernel unpacking_kernel(const Panels& panels, int64_t rows) {
    if (std::min<int64_t>(panels.group, CODE_BLOCK) != GROUP) return nullptr;
    return INT8_TILES<FORMAT, is_wide(centre_of(FORMAT), GROUP), GROUP, MOST_UNPACKING_ROWS>[rows];
}

// The kernel for codes as they are stored. Of the narrower ones, only the usual sizes of groups have one.
static Int8Kernel unpacking_kernel(const Panels& panels, int64_t rows) {
    switch (panels.format) {
        case INT8: return byte_kernel(panels, rows);
        case INT4: return (panels.group == 32 ? unpacking_kernel<INT4, 32> : unpacking_kernel<INT4, CODE_BLOCK>)(panels, rows);
        case INT5: return unpacking_kernel<INT5, 32>(panels, rows);
        case INT6: return unpacking_kernel<INT6, 16>(panels, rows);
        case IQ4: return unpacking_kernel<IQ4, 32>(panels, rows);
        case FLOAT4: return unpacking_kernel<FLOAT4, 32>(panels, rows);
        default: return nullptr;
    }
}

// Multiplies all of an item's tiles by `count` panels, which are `spacing` apart.
static void multiply_int8_panels(
    const MatmulItem& item, const Int8Inputs& inputs, Int8Kernel own_kernel, int64_t first, int64_t count, int64_t spacing
) {
    const Panels& panels = item.op.panels;
    const int64_t rows = inputs.tiles * inputs.rows, blocks = item.tiling.cells, size_bytes = super_block_bytes(panels);
    const Int8Kernel kernel = own_kernel ? own_kernel : byte_kernel(panels, inputs.rows);
    const auto unpack = own_kernel ? nullptr : codes_unpacker(panels.format);
    const WidenScales widen = scales_widener(panels);
    // Several tiles take long enough to fetch the next super-block but one.
    const int64_t distance = own_kernel ? FETCH_AHEAD_BYTES / STREAMS : 2 * size_bytes;
    Sums* sums = scratch<1, Sums>(count * rows);
    Scales scales[STREAMS];
    Words bytes[SUPER_BLOCK / 2];
    Int8Job job = {nullptr, nullptr, scales, 0, inputs.tiles, count, count > 1 ? spacing * panels.words.stride : 0, inputs.count,
                   __builtin_ctz(panels.group), has_offsets(panels), nullptr, ceil_div(size_bytes, BLOCKS * inputs.tiles)};
    memset(sums, 0, count * rows * sizeof(Sums));
    const char* stored = panels.words.row(first);
    for (int64_t block = 0; block < blocks; block += BLOCKS, stored += size_bytes) {
        for (int64_t i = 0; i < count; i++) widen(panels, stored + i * job.panel_bytes, scales[i]);
        job.cells = inputs.find(block, 0), job.blocks = std::min<int64_t>(BLOCKS, blocks - block);
        job.codes = stored + panels.codes_at, job.ahead = stored + distance;
        if (unpack) unpack(job.codes, job.blocks, bytes), job.codes = reinterpret_cast<const char*>(bytes);
        kernel(job, sums);
    }
    for (int64_t i = 0; i < count; i++) item.write(first + i * spacing, 0, rows, sums + i * rows);
}

// `is_packed` says that the thread's memory still holds this block's inputs.
static void multiply_integers(const MatmulItem& item, bool is_packed) {
    const Panels& panels = item.op.panels;
    const int64_t rows = item.tiling.rows, cells = item.tiling.cells * item.tiles * rows;
    const Int8Inputs inputs = {scratch<0, Int8Cell>(2 * cells), item.tiles, rows, cells};
    const auto quantise = panels.group == 16 ? quantise_row<16> : panels.group == 32 ? quantise_row<32> : quantise_row<CODE_BLOCK>;
    for (int64_t row = 0; row < item.tiles * rows && !is_packed; row++)
        quantise(item.inputs(row), item.op.x.width, centre_of(panels.format), inputs, row / rows, row % rows);
    const Int8Kernel own_kernel = item.tiles == 1 && rows <= MOST_UNPACKING_ROWS ? unpacking_kernel(panels, rows) : nullptr;
    const int64_t spacing = ceil_div(item.end_panel - item.first_panel, own_kernel ? STREAMS : 1);
    for (int64_t panel = item.first_panel; panel < item.first_panel + spacing; panel++)
        multiply_int8_panels(item, inputs, own_kernel, panel, ceil_div(item.end_panel - panel, spacing), spacing);
}
#endif
