// The CPU's kernels. setup.py writes their structs, in structs.h, from ../structs.py.
#pragma once

#include "adapters.h"
#include "attention.h"
#include "beams.h"
#include "experts.h"
#include "indexer.h"
#include "latent.h"
#include "matmul.h"
#include "pointwise.h"
#include "sampling.h"
#include "scan.h"
#include "slots.h"

// Runs recorded kernels in order, until an instruction with a null kernel.
EXPORT void run(const Instruction* next, const Step& step) {
    using Kernel = void (*)(const Step&, const void*);
    for (; next->kernel; next++) reinterpret_cast<Kernel>(next->kernel)(step, reinterpret_cast<void*>(next->arguments));
}

EXPORT void use_threads(int count) { pool.resize(count); }

EXPORT int64_t panel_outputs() { return PANEL; }

// A bit for each of AVX2, AVX-512, its VNNI and its BF16.
EXPORT int64_t processor_features() {
#ifdef __x86_64__
#define HAS(name) (__builtin_cpu_supports(name) != 0)
    int avx2 = HAS("avx2") && HAS("fma");
    int avx512 = avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
    return avx2 | avx512 << 1 | (avx512 && HAS("avx512vnni")) << 2 | (avx512 && HAS("avx512bf16")) << 3;
#else
    return 0;
#endif
}
