// Attention of many queries to one page of the cache, which is decoded once for all of them.
//
// A score is summed in the order of its dimensions, and an output in the order of the slots. A
// slot that a query cannot see adds an exact zero. So a query's result does not depend on which
// other queries share the page.
#pragma once

#include <initializer_list>

#include "packing.h"

namespace caravan {
namespace {

constexpr float LOG2_E = 1.44269504f, MINUS_INFINITY = -__builtin_inff();
constexpr int TILE_QUERIES = 6;
// Slots are decoded and scored in runs of this many.
constexpr int SLOT_RUN = 16;

// 2^x, to within 2e-7, for x below 127. Below 2^-64 it is zero, which keeps denormals out.
INLINE Floats power_of_two(Floats x) {
    constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    const Floats rounded = x + ROUNDER, fraction = x - (rounded - ROUNDER);
    Floats power = splat(1.3400432e-3f);
    for (float term : {9.6760365e-3f, 5.5503272e-2f, 2.4022107e-1f, 6.9314719e-1f, 1.0f}) {
        power = fma(power, fraction, splat(term));
    }
    power *= Floats((Words(rounded) + 127) << 23);
    return Floats(Ints(power) & ~(x < -64.0f));
}
INLINE float power_of_two(float x) { return power_of_two(splat(x))[0]; }

INLINE Floats tanh(Floats x) {
    const Floats exponent = -max(splat(-60.0f), x * (-2 * LOG2_E));
    return 1.0f - 2.0f / (power_of_two(exponent) + 1.0f);
}

INLINE float* output_of(const SoftmaxState* state) {
    return reinterpret_cast<float*>(const_cast<SoftmaxState*>(state) + 1);
}

// The runs of slots that hold the set bits.
struct Slots {
    int begin, end;
    explicit Slots(uint64_t bits)
        : begin(__builtin_ctzll(bits) / SLOT_RUN * SLOT_RUN),
          end(PAGE_SLOTS - __builtin_clzll(bits) / SLOT_RUN * SLOT_RUN) {}
};

INLINE uint64_t visible_to_any(const Query* queries, int count) {
    uint64_t bits = 0;
    for (int n = 0; n < count; n++) bits |= queries[n].visible;
    return bits;
}

INLINE int row_bytes(ggml::Type type, int size) {
    return type == ggml::Type::F16 ? 2 * size : size / Q8_0::WEIGHTS * Q8_0::BYTES;
}

INLINE void prefetch_row(const uint8_t* row, int bytes) {
    for (int line = 0; line < bytes; line += 64) __builtin_prefetch(row + line, 0, 2);
}

// Decodes a run of keys into `out[dimension][slot]`.
INLINE void decode_f16_keys(const uint8_t* const* rows, int size, float* out) {
    for (int d = 0; d < size; d += 8) {
        __m256i x[8], y[8];
        UNROLL for (int i = 0; i < 8; i++) x[i] = load_pair(rows[i] + 2 * d, rows[i + 8] + 2 * d);
        // Three perfect shuffles transpose eight rows of eight.
        UNROLL for (int round = 0; round < 3; round++) {
            UNROLL for (int i = 0; i < 4; i++) {
                y[2 * i] = _mm256_unpacklo_epi16(x[i], x[i + 4]);
                y[2 * i + 1] = _mm256_unpackhi_epi16(x[i], x[i + 4]);
            }
            UNROLL for (int i = 0; i < 8; i++) x[i] = y[i];
        }
        UNROLL for (int i = 0; i < 8; i++) {
            UNROLL for (int slot = 0; slot < SLOT_RUN; slot += LANES) {
                store(out + (d + i) * PAGE_SLOTS + slot, load_f16(reinterpret_cast<uint16_t*>(&x[i]) + slot));
            }
        }
    }
}

INLINE void decode_q8_keys(const uint8_t* const* rows, int size, float* out) {
    static_assert(SLOT_RUN == PANEL_ROWS);
    for (int d = 0, at = 0; d < size; d += Q8_0::WEIGHTS, at += Q8_0::BYTES) {
        alignas(64) uint8_t panel[Q8_0::BYTES * PANEL_ROWS];
        pack_block<Q8_0>([&](int r) { return rows[r] + at; }, panel);
        for (int slot = 0; slot < SLOT_RUN; slot += LANES) {
            const Block block{panel, slot};
            const Floats scale = block.f16(0);
            for (int word = 0; word < Q8_0::WEIGHTS; word += 4) {
                UNROLL for (int i = 0; i < 4; i++) {
                    const Ints codes = Ints(block.word(2 + word) << (24 - 8 * i)) >> 24;
                    store(out + (d + word + i) * PAGE_SLOTS + slot, scale * to_floats(Words(codes)));
                }
            }
        }
    }
}

INLINE void decode_value(ggml::Type type, const uint8_t* row, int size, float* out) {
    if (type == ggml::Type::F16) {
        for (int d = 0; d < size; d += HEAD_SIZE_UNIT) {
            UNROLL for (int i = d; i < d + HEAD_SIZE_UNIT; i += LANES) store(out + i, load_f16(row + 2 * i));
        }
        return;
    }
    for (int d = 0; d < size; d += Q8_0::WEIGHTS, row += Q8_0::BYTES) {
        const float scale = _cvtsh_ss(load<uint16_t>(row));
        UNROLL for (int i = 0; i < Q8_0::WEIGHTS; i += LANES) {
            store(out + d + i, to_floats(Words(widen_signed_bytes(row + 2 + i))) * scale);
        }
    }
}

// For columns [begin, end): out[n] = keep[n] * out[n] + the sum over `steps` of a[n][i] * b[i].
// Without `keep`, the sums start from zero. W vectors of columns are done at a time.
template <int N, int W>
INLINE void multiply(const float* const* a, Slots steps, const float* b, int b_stride, int begin,
                     int end, const float* keep, float* const* out) {
    for (; begin + W * LANES <= end; begin += W * LANES) {
        Floats sums[N][W];
        UNROLL for (int n = 0; n < N; n++) {
            UNROLL for (int w = 0; w < W; w++) {
                sums[n][w] = keep ? load<Floats>(out[n] + begin + w * LANES) * keep[n] : Floats{};
            }
        }
        const float* row = b + steps.begin * b_stride + begin;
        _Pragma("GCC unroll 2") for (int64_t i = steps.begin; i < steps.end; i++, row += b_stride) {
            UNROLL for (int n = 0; n < N; n++) {
                const Floats factor = splat(a[n][i]);
                UNROLL for (int w = 0; w < W; w++) sums[n][w] = fma(factor, load<Floats>(row + w * LANES), sums[n][w]);
            }
        }
        UNROLL for (int n = 0; n < N; n++) {
            UNROLL for (int w = 0; w < W; w++) store(out[n] + begin + w * LANES, sums[n][w]);
        }
    }
    if constexpr (W * LANES > SLOT_RUN) multiply<N, W / 2>(a, steps, b, b_stride, begin, end, keep, out);
}

// Turns a query's dot products into weights. Returns the factor for what it had summed before.
INLINE float softmax(const PageTask& task, const Query& query, Slots slots, float* scores) {
    Floats largest = splat(query.state->max);
    for (int slot = slots.begin; slot < slots.end; slot += LANES) {
        Floats x = load<Floats>(scores + slot);
        x = task.soft_cap ? tanh(x * (task.scale / task.soft_cap)) * (task.soft_cap * LOG2_E)
                          : x * (task.scale * LOG2_E);
        if (~query.visible) x = select(query.visible >> slot, x, splat(MINUS_INFINITY));
        largest = max(largest, x);
        store(scores + slot, x);
    }
    const float top = max_lanes(largest);
    Floats sum = {};
    for (int slot = slots.begin; slot < slots.end; slot += LANES) {
        const Floats weights = power_of_two(load<Floats>(scores + slot) - top);
        sum += weights;
        store(scores + slot, weights);
    }
    const float keep = power_of_two(query.state->max - top);
    query.state->max = top;
    query.state->sum = query.state->sum * keep + sum_lanes(sum);
    return keep;
}

template <int N>
void attend_tile(const PageTask& task, const Query* queries) {
    // As many vectors as there is room for in the registers, and at most a page's.
    constexpr int W = LANES == 16 ? 4 : N == 1 ? 8 : N <= 3 ? 4 : 2;
    const float *keys = task.scratch, *values = keys + PAGE_SLOTS * task.key_size;
    alignas(64) float scores[N][PAGE_SLOTS];
    const float* vectors[N];
    float *weights[N], *outputs[N], keep[N];
    UNROLL for (int n = 0; n < N; n++) {
        vectors[n] = queries[n].vector, weights[n] = scores[n], outputs[n] = output_of(queries[n].state);
    }
    const Slots slots(visible_to_any(queries, N));
    Slots dimensions = slots;
    dimensions.begin = 0, dimensions.end = task.key_size;
    multiply<N, W>(vectors, dimensions, keys, PAGE_SLOTS, slots.begin, slots.end, nullptr, weights);
    NO_UNROLL for (int n = 0; n < N; n++) keep[n] = softmax(task, queries[n], slots, scores[n]);
    multiply<N, W>(weights, slots, values, task.value_size, 0, task.value_size, keep, outputs);
}

template <int N = TILE_QUERIES>
INLINE void attend_tiles(const PageTask& task, int first) {
    for (; first + N <= task.n_queries; first += N) attend_tile<N>(task, task.queries + first);
    if constexpr (N > 1) attend_tiles<N - 1>(task, first);
}

void attend(const PageTask& task) {
    float *keys = task.scratch, *values = keys + PAGE_SLOTS * task.key_size;
    const Slots slots(visible_to_any(task.queries, task.n_queries));
    const int key_bytes = row_bytes(task.key_type, task.key_size);
    const int value_bytes = row_bytes(task.value_type, task.value_size);
    for (int run = slots.begin; run < slots.end; run += SLOT_RUN) {
        const uint8_t* rows[SLOT_RUN];
        for (int i = 0; i < SLOT_RUN; i++) rows[i] = task.rows.keys + task.rows.cells[run + i] * task.key_stride;
        if (task.key_type == ggml::Type::F16) decode_f16_keys(rows, task.key_size, keys + run);
        else decode_q8_keys(rows, task.key_size, keys + run);
        for (int slot = run; slot < run + SLOT_RUN; slot++) {
            const PageRows& next = task.next_rows;
            prefetch_row(next.keys + next.cells[slot] * task.key_stride, key_bytes);
            prefetch_row(next.values + next.cells[slot] * task.value_stride, value_bytes);
            decode_value(task.value_type, task.rows.values + task.rows.cells[slot] * task.value_stride, task.value_size, values + slot * task.value_size);
        }
    }
    attend_tiles(task, 0);
}

void merge(SoftmaxState* into, const SoftmaxState* later, int size) {
    if (later->sum == 0) return;
    const float top = into->max > later->max ? into->max : later->max;
    const float keep = power_of_two(into->max - top), add = power_of_two(later->max - top);
    into->max = top;
    into->sum = into->sum * keep + later->sum * add;
    for (int d = 0; d < size; d += LANES) {
        float* at = output_of(into) + d;
        store(at, fma(load<Floats>(output_of(later) + d), splat(add), load<Floats>(at) * keep));
    }
}

void finish(const SoftmaxState* state, float sink, int size, float* out) {
    sink *= LOG2_E;
    const float top = state->max > sink ? state->max : sink, keep = power_of_two(state->max - top);
    const float factor = state->sum == 0 ? 0 : keep / (state->sum * keep + power_of_two(sink - top));
    for (int d = 0; d < size; d += LANES) store(out + d, load<Floats>(output_of(state) + d) * factor);
}

}  // namespace
}  // namespace caravan
