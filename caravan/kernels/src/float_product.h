// F16, BF16 and F32 weights, read where they lie, times activations at full precision.
//
// Column c is always added in lane c % LANES, in order, and the lanes are always summed the same
// way. So a result does not depend on the tile that computes it.
#pragma once

#include "kernel_set.h"
#include "simd.h"

namespace caravan {
namespace {

struct F32 {
    static constexpr int BYTES = 4;
    static INLINE Floats read(const void* at) { return load<Floats>(at); }
};
struct F16 {
    static constexpr int BYTES = 2;
    static INLINE Floats read(const void* at) { return load_f16(at); }
};
struct BF16 {
    static constexpr int BYTES = 2;
    static INLINE Floats read(const void* at) { return Floats(widen_halves(at) << 16); }
};

constexpr int FLOAT_TILE_ROWS = 4, FLOAT_TILE_TOKENS = REGISTERS == 32 ? 6 : 3;

// Fewer than LANES elements, followed by zeros.
template <class F>
__attribute__((noinline)) Floats read_tail(const void* at, int count) {
    uint8_t padded[LANES * F::BYTES] = {};
    std::memcpy(padded, at, count * F::BYTES);
    return F::read(padded);
}

template <class F, int N>
void float_tile(const PanelTask& task, int first_row, int first_token) {
    const uint8_t* rows[FLOAT_TILE_ROWS];
    UNROLL for (int r = 0; r < FLOAT_TILE_ROWS; r++) {
        rows[r] = task.weights + min(first_row + r, task.rows - 1) * task.row_bytes;
    }
    const float* inputs[N];
    UNROLL for (int t = 0; t < N; t++) inputs[t] = task.inputs[first_token + t];
    const uint8_t* ahead = rows[0] + FLOAT_TILE_ROWS * task.row_bytes;

    Floats sums[N][FLOAT_TILE_ROWS] = {};
    const int64_t tail = task.columns % LANES, whole = task.columns - tail;
    for (int64_t c = 0; c < whole; c += LANES) {
        UNROLL for (int line = 0; line < FLOAT_TILE_ROWS * LANES * F::BYTES; line += 64) {
            __builtin_prefetch(ahead + c * FLOAT_TILE_ROWS * F::BYTES + line, 0, 2);
        }
        Floats x[N];
        UNROLL for (int t = 0; t < N; t++) x[t] = load<Floats>(inputs[t] + c);
        UNROLL for (int r = 0; r < FLOAT_TILE_ROWS; r++) {
            const Floats weights = F::read(rows[r] + c * F::BYTES);
            UNROLL for (int t = 0; t < N; t++) sums[t][r] = fma(weights, x[t], sums[t][r]);
        }
    }
    float results[N][FLOAT_TILE_ROWS];
    UNROLL for (int t = 0; t < N; t++) {
        UNROLL for (int r = 0; r < FLOAT_TILE_ROWS; r++) results[t][r] = sum_lanes(sums[t][r]);
    }
    const int n_rows = min(FLOAT_TILE_ROWS, task.rows - first_row);
    NO_UNROLL for (int t = 0; t < N; t++) {
        NO_UNROLL for (int r = 0; r < n_rows; r++) {
            if (tail) {
                results[t][r] += sum_lanes(read_tail<F>(rows[r] + whole * F::BYTES, tail) *
                                           read_tail<F32>(inputs[t] + whole, tail));
            }
            task.outputs[first_token + t][task.first_row + first_row + r] = results[t][r];
        }
    }
}

template <class F, int N = FLOAT_TILE_TOKENS>
void multiply_floats_from(const PanelTask& task, int token) {
    for (; token + N <= task.tokens; token += N) {
        for (int row = 0; row < task.rows; row += FLOAT_TILE_ROWS) float_tile<F, N>(task, row, token);
    }
    if constexpr (N > 1) multiply_floats_from<F, N - 1>(task, token);
}

template <class F>
constexpr ProductKernels float_kernels = {
    [](const PanelTask& task) { multiply_floats_from<F>(task, 0); }, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace caravan
