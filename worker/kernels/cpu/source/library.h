// The CPU's kernels. setup.py writes their structs, in structs.h, from ../structs.py.
#pragma once

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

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

// A bit for each of AVX2, AVX-512, NEON and its dot products.
EXPORT int64_t processor_features() {
#if defined(__x86_64__)
#define HAS(name) (__builtin_cpu_supports(name) != 0)
    const int avx2 = HAS("avx2") && HAS("fma");
    return avx2 | (avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl")) << 1;
#elif defined(__aarch64__) && defined(__APPLE__)
    return 4 | 8;  // every Arm Mac has both
#elif defined(__aarch64__) && defined(__linux__)
    return 4 | (getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? 8 : 0);
#else
    return 0;
#endif
}

// Whether this build, on this processor, can multiply inputs of these types without widening them.
EXPORT int64_t has_int8_dots() {
#if defined(__AVX512F__)
    return HAS("avx512vnni");
#elif defined(HAS_DOTS)
    return true;
#else
    return false;
#endif
}

EXPORT int64_t has_bfloat16_dots() {
#ifdef __AVX512F__
    return HAS("avx512bf16");
#else
    return false;
#endif
}
