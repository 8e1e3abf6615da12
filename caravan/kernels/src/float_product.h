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
    static INLINE Floats read(const void* at) { return Floats(widen(load<Shorts>(at)) << 16); }
};

// A tile has four rows, or two if it has more tokens than the registers would then hold. A few
// tokens go in the widest tiles, which convert each weight the fewest times. For many, the panel is
// converted beforehand.
constexpr int FLOAT_TILE_TOKENS = REGISTERS == 32 ? 6 : 3, MOST_FLOAT_TILE_TOKENS = 6;
constexpr int CONVERT_FROM_TOKENS = 4 * FLOAT_TILE_TOKENS;
constexpr int FLOAT_PANEL_ROWS = 16;

// Fewer than LANES elements, followed by zeros.
template <class F>
__attribute__((noinline)) Floats read_tail(const void* at, int count) {
    uint8_t padded[LANES * F::BYTES] = {};
    std::memcpy(padded, at, count * F::BYTES);
    return F::read(padded);
}

template <class F, int N, int ROWS>
void float_tile(const PanelTask& task, int first_row, int first_token) {
    const uint8_t* rows[ROWS];
    UNROLLED_FOR (int r = 0; r < ROWS; r++) {
        rows[r] = task.weights + min(first_row + r, task.rows - 1) * task.row_bytes;
    }
    const float* inputs[N];
    UNROLLED_FOR (int t = 0; t < N; t++) inputs[t] = task.inputs[first_token + t];
    // The first tokens fetch the next rows, which later ones find in the cache.
    const uint8_t* ahead =
        first_token || task.weights == task.scratch ? rows[0] : rows[0] + ROWS * task.row_bytes;

    Floats sums[N][ROWS] = {};
    const int64_t tail = task.columns % LANES, whole = task.columns - tail;
    for (int64_t c = 0; c < whole; c += LANES) {
        UNROLLED_FOR (int line = 0; line < ROWS * LANES * F::BYTES; line += 64) {
            prefetch_to_l2(ahead + c * ROWS * F::BYTES + line);
        }
        Floats x[N];
        UNROLLED_FOR (int t = 0; t < N; t++) x[t] = load<Floats>(inputs[t] + c);
        UNROLLED_FOR (int r = 0; r < ROWS; r++) {
            const Floats weights = F::read(rows[r] + c * F::BYTES);
            UNROLLED_FOR (int t = 0; t < N; t++) sums[t][r] = fma(weights, x[t], sums[t][r]);
        }
    }
    float results[N][ROWS];
    UNROLLED_FOR (int t = 0; t < N; t++) {
        UNROLLED_FOR (int r = 0; r < ROWS; r++) results[t][r] = sum_lanes(sums[t][r]);
    }
    const int n_rows = min(ROWS, task.rows - first_row);
    ROLLED_FOR (int t = 0; t < N; t++) {
        ROLLED_FOR (int r = 0; r < n_rows; r++) {
            if (tail) {
                results[t][r] += sum_lanes(read_tail<F>(rows[r] + whole * F::BYTES, tail) *
                                           read_tail<F32>(inputs[t] + whole, tail));
            }
            task.outputs[first_token + t][task.first_row + first_row + r] = results[t][r];
        }
    }
}

template <class F, int N = MOST_FLOAT_TILE_TOKENS>
INLINE void float_tiles(const PanelTask& task, int first_token, int tokens) {
    constexpr int ROWS = N > FLOAT_TILE_TOKENS ? 2 : 4;
    if (tokens == N) {
        for (int row = 0; row < task.rows; row += ROWS)
            float_tile<F, N, ROWS>(task, row, first_token);
    } else if constexpr (N > 1) {
        float_tiles<F, N - 1>(task, first_token, tokens);
    }
}

template <class F>
void multiply_in_tiles(const PanelTask& task) {
    const int most = task.tokens < CONVERT_FROM_TOKENS ? MOST_FLOAT_TILE_TOKENS : FLOAT_TILE_TOKENS;
    for (int tiles = (task.tokens + most - 1) / most, token = 0; tiles; tiles--) {
        const int tokens = (task.tokens - token) / tiles;
        float_tiles<F>(task, token, tokens);
        token += tokens;
    }
}

template <class F>
void multiply_float_panel(const PanelTask& task) {
    if (F::BYTES == 4 || task.tokens < CONVERT_FROM_TOKENS) return multiply_in_tiles<F>(task);
    PanelTask converted = task;
    converted.weights = task.scratch;
    converted.row_bytes = (task.columns / LANES + 1) * sizeof(Floats);
    const int tail = task.columns % LANES, whole = task.columns - tail;
    for (int r = 0; r < task.rows; r++) {
        const uint8_t* row = task.weights + r * task.row_bytes;
        float* out = reinterpret_cast<float*>(task.scratch + r * converted.row_bytes);
        for (int c = 0; c < whole; c += LANES) store(out + c, F::read(row + c * F::BYTES));
        if (tail) store(out + whole, read_tail<F>(row + whole * F::BYTES, tail));
    }
    multiply_in_tiles<F32>(converted);
}

template <class F>
constexpr ProductKernels float_kernels = {FLOAT_PANEL_ROWS, multiply_float_panel<F>, nullptr,
                                          nullptr, nullptr};

}  // namespace
}  // namespace caravan
