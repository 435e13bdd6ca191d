// The CPU's kernels. Each takes a struct of 8-byte fields, which Python fills in the same order.
#pragma once

#include "adapters.h"
#include "attention.h"
#include "beams.h"
#include "matmul.h"
#include "pointwise.h"
#include "sampling.h"
#include "slots.h"

struct Instruction {
    void (*kernel)(const Step&, const void*);
    const void* arguments;
};

EXPORT void run(const Instruction* plan, int64_t count, const Step& step, const float* /* arena */) {
    for (int64_t i = 0; i < count; i++) plan[i].kernel(step, plan[i].arguments);
}

EXPORT void use_threads(int64_t count) { pool.resize(count); }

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
