// Loops that do nothing but read or multiply, so that a benchmark can say what a core could do.
#pragma once

#include "simd.h"

namespace caravan {
namespace {

constexpr int INDEPENDENT_SUMS = 12;

double read_memory(const uint8_t* data, size_t bytes) {
    constexpr int STREAMS = 4;  // which the hardware prefetches better than we could
    const size_t stream_bytes = bytes / STREAMS / 64 * 64;
    Words sum = {};
    for (size_t at = 0; at < stream_bytes; at += 64) {
        UNROLLED_FOR (int s = 0; s < STREAMS; s++) {
            const uint8_t* line = data + s * stream_bytes + at;
            UNROLLED_FOR (int i = 0; i < 64; i += sizeof sum) sum += load<Words>(line + i);
        }
    }
    asm volatile("" : : "v"(sum));
    return 1.0 * STREAMS * stream_bytes;
}

// A multiplication and an addition for each byte: one instruction with VNNI, and else two.
double multiply_int8(int64_t turns) {
    Words sums[INDEPENDENT_SUMS] = {}, codes = {};
    int8_t inputs[4] = {};
    asm volatile("" : "+m"(inputs));
    for (int64_t turn = 0; turn < turns; turn++) {
        UNROLLED_FOR (Words& sum : sums) {
            asm volatile("" : "+v"(codes));
            sum = add_dot(sum, codes, inputs);
        }
    }
    UNROLLED_FOR (Words sum : sums) asm volatile("" : : "v"(sum));
    return 1.0 * turns * sizeof sums;
}

double multiply_floats(int64_t turns) {
    Floats sums[INDEPENDENT_SUMS] = {}, factor = {};
    for (int64_t turn = 0; turn < turns; turn++) {
        UNROLLED_FOR (Floats& sum : sums) {
            asm volatile("" : "+v"(factor));
            sum = fma(factor, factor, sum);
        }
    }
    UNROLLED_FOR (Floats sum : sums) asm volatile("" : : "v"(sum));
    return 1.0 * turns * INDEPENDENT_SUMS * LANES;
}

}  // namespace
}  // namespace caravan
