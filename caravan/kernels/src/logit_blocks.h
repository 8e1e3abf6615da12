// The passes over logits that sampling.cpp is made of, in blocks of BLOCK_TOKENS.
#pragma once

#include "kernel_set.h"
#include "simd.h"

namespace caravan {
namespace {

// Reads STREAMS runs of `blocks` each, side by side. Returns a sum of all, since that keeps a NaN
// and a maximum does not.
template <int STREAMS>
INLINE Floats read_runs(const float* logits, int blocks, float* maxima) {
    constexpr int LINE_FLOATS = 16, AHEAD_BYTES = 1024;
    Floats sum = {};
    for (int block = 0; block < blocks; block++) {
        Floats largest[STREAMS], sums[STREAMS] = {};
        UNROLLED_FOR (Floats& each : largest) each = splat(MINUS_INFINITY);
        for (int at = 0; at < BLOCK_TOKENS; at += LINE_FLOATS) {
            UNROLLED_FOR (int s = 0; s < STREAMS; s++) {
                const float* line = logits + (s * blocks + block) * BLOCK_TOKENS + at;
                prefetch_to_l2(reinterpret_cast<const uint8_t*>(line) + AHEAD_BYTES);
                UNROLLED_FOR (int lane = 0; lane < LINE_FLOATS; lane += LANES) {
                    const Floats x = load<Floats>(line + lane);
                    largest[s] = max(largest[s], x);
                    sums[s] += x;
                }
            }
        }
        UNROLLED_FOR (int s = 0; s < STREAMS; s++) {
            maxima[s * blocks + block] = max_lanes(largest[s]);
            sum += sums[s];
        }
    }
    return sum;
}

bool block_maxima(const float* logits, int blocks, float* maxima) {
    constexpr int STREAMS = 4;  // which one core reads from memory a quarter faster than one
    const int most = blocks / STREAMS * STREAMS;
    const Floats sum = read_runs<STREAMS>(logits, blocks / STREAMS, maxima) +
                       read_runs<1>(logits + most * BLOCK_TOKENS, blocks - most, maxima + most);
    return !__builtin_isnan(sum_lanes(sum));
}

int block_at_least(const float* block, float floor, uint8_t* places) {
    int count = 0;
    for (int at = 0; at < BLOCK_TOKENS; at += 64) {
        uint64_t bits = 0;
        UNROLLED_FOR (int lane = 0; lane < 64; lane += LANES)
            bits |= at_least(load<Floats>(block + at + lane), splat(floor)) << lane;
        for (; bits; bits &= bits - 1) places[count++] = at + __builtin_ctzll(bits);
    }
    return count;
}

Mass block_mass(const float* block, float top, float temperature, float divide) {
    const float scale = LOG2_E / temperature;
    Floats above = {}, rest = {};
    for (int at = 0; at < BLOCK_TOKENS; at += LANES) {
        const Floats x = load<Floats>(block + at);
        const Ints weights = Ints(power_of_two((x - top) * scale)), is_above = x > divide;
        above += Floats(weights & is_above);
        rest += Floats(weights & ~is_above);
    }
    return {sum_lanes(above), sum_lanes(rest)};
}

}  // namespace
}  // namespace caravan
