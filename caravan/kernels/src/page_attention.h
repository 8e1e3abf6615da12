// Attention of many queries to one page of the cache, which is decoded once for all of them.
//
// A score is summed in the order of its dimensions, and an output in the order of the slots. A
// slot that a query cannot see adds an exact zero. So a query's result does not depend on which
// other queries share the page.
#pragma once

#include <initializer_list>

#include "formats.h"

namespace caravan {
namespace {

constexpr int TILE_QUERIES = 6;
// Slots are decoded and scored in runs of this many.
constexpr int SLOT_RUN = 16;

INLINE Floats tanh(Floats x) {
    const Floats exponent = -max(splat(-60.0f), x * (-2 * LOG2_E));
    return 1.0f - 2.0f / (power_of_two(exponent) + 1.0f);
}

INLINE float* output_of(const SoftmaxState* state) {
    return reinterpret_cast<float*>(const_cast<SoftmaxState*>(state) + 1);
}

struct Span {
    int begin, end;
};

// The runs of slots that hold all that these queries see.
INLINE Span seen_by(const Query* queries, int count) {
    uint64_t bits = 0;
    for (int n = 0; n < count; n++) bits |= queries[n].visible;
    return {__builtin_ctzll(bits) / SLOT_RUN * SLOT_RUN,
            PAGE_SLOTS - __builtin_clzll(bits) / SLOT_RUN * SLOT_RUN};
}

INLINE const uint8_t* row_of(const CacheView& view, int head, int32_t cell) {
    return view.data + cell * view.cell_stride + head * view.head_stride;
}

INLINE void prefetch_row(const CacheView& view, int head, int32_t cell) {
    const uint8_t* row = row_of(view, head, cell);
    const int bytes =
        view.type == ggml::Type::F16 ? 2 * view.size : view.size / Q8_0::WEIGHTS * Q8_0::BYTES;
    for (int line = 0; line < bytes; line += 64) prefetch_to_l2(row + line);
}

// Decodes eight keys into `out[dimension * stride + slot]`. No more are read at once, because a
// cache's rows are often a multiple of 4 KB apart, and a set of the first-level cache holds eight.
INLINE void decode_f16_keys(const uint8_t* const* rows, int size, float* out, int stride) {
    for (int d = 0; d < size; d += 16, out += 16 * stride) {
        __m256i x[8], y[8];
        UNROLLED_FOR (int i = 0; i < 8; i++) x[i] = load<__m256i>(rows[i] + 2 * d);
        // Three perfect shuffles transpose eight rows of eight, in each half of the vectors.
        UNROLLED_FOR (int round = 0; round < 3; round++) {
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                y[2 * i] = _mm256_unpacklo_epi16(x[i], x[i + 4]);
                y[2 * i + 1] = _mm256_unpackhi_epi16(x[i], x[i + 4]);
            }
            UNROLLED_FOR (int i = 0; i < 8; i++) x[i] = y[i];
        }
        UNROLLED_FOR (int i = 0; i < 8; i++) {
            store(out + i * stride, _mm256_cvtph_ps(_mm256_castsi256_si128(x[i])));
            store(out + (i + 8) * stride, _mm256_cvtph_ps(_mm256_extracti128_si256(x[i], 1)));
        }
    }
}

// The same for LANES keys.
INLINE void decode_q8_keys(const uint8_t* const* rows, int size, float* out, int stride) {
    for (size_t d = 0, at = 0; d < size_t(size); d += Q8_0::WEIGHTS, at += Q8_0::BYTES) {
        const RowsBlock<Q8_0> block{rows, at};
        const Floats scale = from_f16(block.shorts(0));
        UNROLLED_FOR (int word = 0; word < Q8_0::WEIGHTS; word += 4) {
            const Words four = block.word(2 + word);
            UNROLLED_FOR (int i = 0; i < 4; i++, out += stride)
                store(out, scale * to_floats(Words(Ints(four << (24 - 8 * i)) >> 24)));
        }
    }
}

INLINE void decode_value(const CacheView& view, const uint8_t* row, float* out) {
    const int size = view.size;
    if (view.type == ggml::Type::F16) {
        for (int d = 0; d < size; d += HEAD_SIZE_UNIT) {
            UNROLLED_FOR (int i = 0; i < HEAD_SIZE_UNIT; i += LANES)
                store(out + d + i, load_f16(row + 2 * (d + i)));
        }
        return;
    }
    for (int d = 0; d < size; d += Q8_0::WEIGHTS, row += Q8_0::BYTES) {
        const float scale = _cvtsh_ss(load<uint16_t>(row));
        UNROLLED_FOR (int i = 0; i < Q8_0::WEIGHTS; i += LANES) {
            store(out + d + i, to_floats(Words(widen_signed_bytes(row + 2 + i))) * scale);
        }
    }
}

// out[n][c] = keep[n] * out[n][c] + the sum over i of a[n][i] * b[i][c], in order of i.
template <int N>
struct SmallProduct {
    const float* a[N];
    float* out[N];
    float keep[N];
    const float* b;
    int steps, b_stride;

    // W vectors of columns at a time: as many as there is room for in the registers.
    static constexpr int WIDEST = LANES == 16 ? 4 : N == 1 ? 8 : N <= 3 ? 4 : 2;
    template <bool KEEPS, int W = WIDEST>
    INLINE void run(int begin, int end) const {
        for (; begin + W * LANES <= end; begin += W * LANES) {
            Floats sums[N][W];
            UNROLLED_FOR (int n = 0; n < N; n++) {
                UNROLLED_FOR (int w = 0; w < W; w++) {
                    sums[n][w] =
                        KEEPS ? load<Floats>(out[n] + begin + w * LANES) * keep[n] : Floats{};
                }
            }
            const float* row = b + begin;
            for (int64_t i = 0; i < steps; i += 2) {
                UNROLLED_FOR (int j = 0; j < 2; j++, row += b_stride) {
                    UNROLLED_FOR (int n = 0; n < N; n++) {
                        const Floats factor = splat(a[n][i + j]);
                        UNROLLED_FOR (int w = 0; w < W; w++)
                            sums[n][w] = fma(factor, load<Floats>(row + w * LANES), sums[n][w]);
                    }
                }
            }
            UNROLLED_FOR (int n = 0; n < N; n++) {
                UNROLLED_FOR (int w = 0; w < W; w++) store(out[n] + begin + w * LANES, sums[n][w]);
            }
        }
        if constexpr (W * LANES > SLOT_RUN) run<KEEPS, W / 2>(begin, end);
    }
};

// Some of a head's queries, their rows of scores, and some of its slots, decoded.
struct Tile {
    const Query* queries;
    int count;
    float* scores;
    const float* decoded;
    Span slots;
    int head_size;

    void skip(int n) {
        queries += n;
        count -= n;
        scores += n * PAGE_SLOTS;
    }
};

template <int N = TILE_QUERIES>
void score(Tile tile) {
    for (; tile.count >= N; tile.skip(N)) {
        SmallProduct<N> product;
        UNROLLED_FOR (int n = 0; n < N; n++) {
            product.a[n] = tile.queries[n].vector;
            product.out[n] = tile.scores + n * PAGE_SLOTS + tile.slots.begin;
        }
        product.b = tile.decoded;
        product.steps = tile.head_size;
        product.b_stride = tile.slots.end - tile.slots.begin;
        product.template run<false>(0, product.b_stride);
    }
    if constexpr (N > 1) score<N - 1>(tile);
}

template <int N = TILE_QUERIES>
void add_values(Tile tile) {
    for (; tile.count >= N; tile.skip(N)) {
        SmallProduct<N> product;
        UNROLLED_FOR (int n = 0; n < N; n++) {
            SoftmaxState* state = tile.queries[n].state;
            product.a[n] = tile.scores + n * PAGE_SLOTS + tile.slots.begin;
            product.out[n] = output_of(state);
            product.keep[n] = state->keep;
            state->keep = 1;
        }
        product.b = tile.decoded;
        product.b_stride = tile.head_size;
        product.steps = tile.slots.end - tile.slots.begin;
        product.template run<true>(0, tile.head_size);
    }
    if constexpr (N > 1) add_values<N - 1>(tile);
}

// Turns a query's dot products into weights.
INLINE void softmax(const PageTask& task, const Query& query, Span slots, float* scores) {
    SoftmaxState& state = *query.state;
    const float scale = task.scale, cap = task.soft_cap;
    const uint64_t visible = query.visible;
    Floats largest = splat(state.max);
    for (int slot = slots.begin; slot < slots.end; slot += LANES) {
        Floats x = load<Floats>(scores + slot);
        x = cap ? tanh(x * (scale / cap)) * (cap * LOG2_E) : x * (scale * LOG2_E);
        if (~visible) x = select(visible >> slot, x, splat(MINUS_INFINITY));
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
    state.keep = top == state.max ? 1 : power_of_two(state.max - top);
    state.max = top;
    state.sum = state.sum * state.keep + sum_lanes(sum);
}

void attend(const PageTask& task) {
    const int n_queries = task.heads * task.head_queries;
    float *const scores = task.scratch, *const decoded = scores + n_queries * PAGE_SLOTS;
    const Span seen = seen_by(task.queries, task.head_queries);
    // With few queries, memory is the limit: so read a few cells at a time, across all their heads.
    const int stretch = task.head_queries > 2 * TILE_QUERIES ? PAGE_SLOTS : SLOT_RUN;

    // Calls `visit(tile, head, ahead)`. `ahead(slot)` prefetches what is read a stretch later.
    const auto sweep = [&](const CacheView& view, const CacheView& next_view,
                           const int32_t* next_cells, auto visit) {
        for (int begin = seen.begin; begin < seen.end; begin += stretch) {
            const Span slots{begin, min(begin + stretch, seen.end)};
            const bool is_last = slots.end == seen.end;
            const CacheView ahead_view = is_last ? next_view : view;
            const int32_t* ahead_cells = (is_last ? next_cells : task.cells + slots.end) - begin;
            for (int head = 0; head < task.heads; head++) {
                const int first = head * task.head_queries;
                visit(Tile{task.queries + first, task.head_queries, scores + first * PAGE_SLOTS,
                           decoded, slots, view.size},
                      head, [&](int slot) { prefetch_row(ahead_view, head, ahead_cells[slot]); });
            }
        }
    };

    sweep(task.keys, task.values, task.cells + seen.begin,
          [&](const Tile& tile, int head, auto ahead) {
              const int stride = tile.slots.end - tile.slots.begin;
              const bool is_f16 = task.keys.type == ggml::Type::F16;
              const int count = is_f16 ? 8 : LANES;
              for (int slot = tile.slots.begin; slot < tile.slots.end; slot += count) {
                  const uint8_t* rows[LANES];
                  for (int i = 0; i < count; i++) {
                      rows[i] = row_of(task.keys, head, task.cells[slot + i]);
                      ahead(slot + i);
                  }
                  float* out = decoded + (slot - tile.slots.begin);
                  if (is_f16) decode_f16_keys(rows, tile.head_size, out, stride);
                  else decode_q8_keys(rows, tile.head_size, out, stride);
              }
              score(tile);
          });
    for (int n = 0; n < n_queries; n++)
        softmax(task, task.queries[n], seen, scores + n * PAGE_SLOTS);
    sweep(task.values, task.keys, task.next_cells, [&](const Tile& tile, int head, auto ahead) {
        float* out = decoded;
        for (int slot = tile.slots.begin; slot < tile.slots.end; slot++, out += tile.head_size) {
            ahead(slot);
            decode_value(task.values, row_of(task.values, head, task.cells[slot]), out);
        }
        add_values(tile);
    });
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
    const float factor =
        state->sum == 0 ? 0 : keep / (state->sum * keep + power_of_two(sink - top));
    for (int d = 0; d < size; d += LANES)
        store(out + d, load<Floats>(output_of(state) + d) * factor);
}

}  // namespace
}  // namespace caravan
