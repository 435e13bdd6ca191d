// A thread pool. A job ends when its items are done, and does not wait for every thread to arrive. So a thread that
// the operating system has descheduled holds nothing up.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "vectors.h"

class Pool {
  public:
    int64_t threads = 1;

    // Threads are never stopped. Those past `count` stay asleep.
    void resize(int64_t count) {
        for (; started < count; started++) std::thread([this, number = started] { serve(number); }).detach();
        wanted = threads = count;
    }

    template <class Work>
    void each(int64_t items, const Work& work) {
        if (items <= 1 || threads == 1) {
            for (int64_t item = 0; item < items; item++) work(item);
            return;
        }
        context = &work;
        call = [](const void* own, int64_t item) { (*static_cast<const Work*>(own))(item); };
        total = items;
        unfinished.store(items, std::memory_order_relaxed);
        unclaimed.store(items);
        if (sleepers.load()) {
            std::lock_guard lock(mutex);
            wake.notify_all();
        }
        while (take()) continue;
        for (int spins = 0; unfinished.load(std::memory_order_acquire); spins++) relax(spins);
    }

    // Gives `work` ranges of rows. `cost` is about how many floats a row touches, and a small job is not shared.
    template <class Work>
    void ranges(int64_t rows, int64_t cost, const Work& work) {
        int64_t items = std::min({rows, 2 * threads, 1 + rows * cost / 16384});
        each(items, [&](int64_t item) { work(rows * item / items, rows * (item + 1) / items); });
    }

  private:
    // How long an idle thread spins before it sleeps. It covers the Python that runs between two steps.
    static constexpr auto AWAKE = std::chrono::milliseconds(2);

    alignas(64) std::atomic<int64_t> unclaimed{0};
    const void* context = nullptr;
    void (*call)(const void*, int64_t) = nullptr;
    int64_t total = 0;
    alignas(64) std::atomic<int64_t> unfinished{0};
    alignas(64) std::atomic<int64_t> sleepers{0}, wanted{1};
    int64_t started = 1;
    std::mutex mutex;
    std::condition_variable wake;

    // The job's fields are read only after a claim, which keeps that job open.
    bool take() {
        int64_t left = unclaimed.load(std::memory_order_relaxed);
        while (left > 0) {
            if (!unclaimed.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) continue;
            call(context, total - left);
            unfinished.fetch_sub(1, std::memory_order_release);
            return true;
        }
        return false;
    }

    static void relax(int spins) {
        if (spins > 512) return std::this_thread::yield();
#ifdef __x86_64__
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("isb");  // `yield` does nothing on most cores
#endif
    }

    void serve(int64_t number) {
        for (;;) {
            auto until = std::chrono::steady_clock::time_point::max();
            for (int spins = 0; number < wanted && (spins <= 512 || std::chrono::steady_clock::now() < until); spins++) {
                if (take()) spins = 0;
                if (spins == 512) until = std::chrono::steady_clock::now() + AWAKE;
                relax(spins);
            }
            std::unique_lock lock(mutex);
            sleepers++;
            wake.wait(lock, [&] { return number < wanted && unclaimed.load() > 0; });
            sleepers--;
        }
    }
};

// Never destroyed, since its threads may still be waiting on it as the process exits.
static Pool& pool = *new Pool;

// Thread-local working memory. Buffers that are needed at the same time must differ in `USE`.
template <int USE, class Element = float>
static Element* scratch(int64_t count) {
    static thread_local std::vector<Floats> memory;
    size_t vectors = ceil_div(count * sizeof(Element), sizeof(Floats)) + 1;
    if (memory.size() < vectors) memory.resize(vectors);
    return reinterpret_cast<Element*>(memory.data());
}
