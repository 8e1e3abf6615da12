// Samples a batch of rows of logits, as cluster/sampling does one at a time.
#pragma once

#include "kernel_set.h"

namespace caravan {

// The answer where rounding could make numpy choose another token, or the logits are not finite.
constexpr int32_t UNDECIDED = -1;

// One row and its settings. sampling.py packs these.
struct Draw {
    const float* logits;
    uint64_t seed, position;
    double temperature, top_p, min_p;
    int32_t top_k;  // 0 is off, and 1 is greedy
    int32_t n_tokens;
};

// OpenMP's `GOMP_parallel`, which runs a function on each thread of the calling thread's team.
using RunOnTeam = void(void (*function)(void*), void* data, unsigned threads, unsigned flags);

// `run_on_team` may be null.
void sample(const KernelSet&, const Draw* draws, int count, int32_t* tokens, RunOnTeam* run_on_team,
            int threads);

}  // namespace caravan
