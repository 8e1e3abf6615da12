// ggml's threads at work on one op: their scratch memory, and how they share out its items.
#pragma once

#include <atomic>

#include "ggml_abi.h"

namespace caravan {

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Carves aligned arrays out of ggml's work buffer. Without a buffer, it only adds up their sizes.
class Arena {
  public:
    explicit Arena(void* memory = nullptr) : next_(reinterpret_cast<uintptr_t>(memory)) {}

    template <class T>
    T* take(size_t count) {
        const uintptr_t start = (next_ + LINE - 1) / LINE * LINE;
        next_ = start + count * sizeof(T);
        return reinterpret_cast<T*>(start);
    }
    // One array for each thread. Returns that of `thread`.
    template <class T>
    T* take_own(size_t count, int threads, int thread) {
        T* own = nullptr;
        for (int i = 0; i < threads; i++) {
            T* array = take<T>(count);
            if (i == thread) own = array;
        }
        return own;
    }
    size_t bytes_needed() const { return next_ + LINE; }

  private:
    static constexpr size_t LINE = 64;
    uintptr_t next_;
};

// Each thread has a run of consecutive items, which keeps its reads in one stream. When it is
// done it helps the others, so a thread that loses its core holds up only the item in its hands.
class WorkQueue {
  public:
    WorkQueue(Arena& arena, int threads, int thread)
        : taken_(arena.take<Counter>(threads)), threads_(threads), thread_(thread) {}

    // Every thread calls this, and then meets the others at a barrier.
    void reset() { taken_[thread_].count.store(0, std::memory_order_relaxed); }

    template <class Work>
    void run(int64_t items, Work work) {
        for (int turn = 0; turn < threads_; turn++) {
            const int owner = (thread_ + turn) % threads_;
            const int64_t begin = items * owner / threads_, end = items * (owner + 1) / threads_;
            std::atomic<int64_t>& count = taken_[owner].count;
            while (begin + count.load(std::memory_order_relaxed) < end) {
                const int64_t item = begin + count.fetch_add(1, std::memory_order_relaxed);
                if (item < end) work(item);
            }
        }
    }

  private:
    struct alignas(64) Counter {
        std::atomic<int64_t> count;
    };
    Counter* taken_;
    int threads_, thread_;
};

}  // namespace caravan
