// Quantised weights times eight-bit activations.
//
// A group's dot product is an exact integer, and the groups are added in order, in the lane of
// their row. So a result does not depend on the tile, the thread or the path that computes it.
#pragma once

#include "packing.h"

namespace caravan {
namespace {

constexpr int PREFETCH_BYTES = 3072;
// From this many tokens on, decoding the weights once costs less than decoding them in every tile.
constexpr int EXPAND_FROM_TOKENS = 3 * TILE_TOKENS;

INLINE __m256i magnitude_bits(__m256 x) {
    return _mm256_and_si256(_mm256_castps_si256(x), _mm256_set1_epi32(0x7FFFFFFF));
}

template <int GROUP, int OFFSET, bool NARROW>
void quantise(const float* inputs, int blocks, ActivationBlock* out, int stride) {
    for (; blocks--; inputs += ActivationBlock::SIZE, out += stride) {
        // Magnitudes are compared as integers, so that a NaN wins and reaches the result.
        __m256 x[4];
        __m256i largest = _mm256_setzero_si256();
        UNROLL for (int i = 0; i < 4; i++) {
            x[i] = _mm256_loadu_ps(inputs + 8 * i);
            largest = _mm256_max_epi32(largest, magnitude_bits(x[i]));
            // Without VNNI, two products with full eight-bit codes are added in 16 bits. That
            // cannot saturate if the sum of the two inputs is within the range of one.
            if (!NARROW && !HAS_VNNI) {
                largest = _mm256_max_epi32(largest, magnitude_bits(x[i] + _mm256_movehdup_ps(x[i]) * _mm256_setr_ps(1, 0, 1, 0, 1, 0, 1, 0)));
            }
        }
        largest = _mm256_max_epi32(largest, _mm256_permute2x128_si256(largest, largest, 1));
        largest = _mm256_max_epi32(largest, _mm256_shuffle_epi32(largest, 0x4E));
        largest = _mm256_max_epi32(largest, _mm256_shuffle_epi32(largest, 0xB1));
        const float top = _mm256_cvtss_f32(_mm256_castsi256_ps(largest));
        const float inverse = top > 1e-30f ? 127 / top : 0;

        __m256i whole[4];
        UNROLL for (int i = 0; i < 4; i++) whole[i] = _mm256_cvtps_epi32(x[i] * inverse);
        const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]),
                                                 _mm256_packs_epi32(whole[2], whole[3]));
        const __m256i codes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        store(out->codes, codes);

        // Each half of `sums` covers 16 codes, in the two 16-bit sums that ByteDot keeps.
        __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), codes);
        sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4E));
        sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xB1));
        if (GROUP == 32) sums = _mm256_add_epi16(sums, _mm256_permute2x128_si256(sums, sums, 1));
        const __m256i corrections = ByteDot<NARROW>::IN_HALVES
                                        ? _mm256_mullo_epi16(sums, _mm256_set1_epi16(-OFFSET))
                                        : _mm256_madd_epi16(sums, _mm256_set1_epi16(-OFFSET));
        out->corrections[0] = _mm256_extract_epi32(corrections, 0);
        out->corrections[1] = _mm256_extract_epi32(corrections, 4);
        out->scale = top / 127;
        out->sum = out->scale * _mm256_extract_epi32(_mm256_madd_epi16(sums, _mm256_set1_epi16(1)), 0);
    }
}

// Adds a group of ROW_VECTORS vectors of rows, times N tokens, to `totals`.
template <class F, int N, int ROW_VECTORS, int GROUPS>
INLINE void add_group(Block block, int group, int part, const Floats (*scale)[GROUPS],
                      const Floats (*min)[GROUPS], const ActivationBlock* inputs, float* totals) {
    using Dot = ByteDot<F::NARROW>;
    Words sums[N][ROW_VECTORS];
    UNROLL for (int t = 0; t < N; t++) {
        UNROLL for (int v = 0; v < ROW_VECTORS; v++) {
            sums[t][v] = F::OFFSET ? splat_word(&inputs[t].corrections[part]) : Words{};
        }
    }
    UNROLL for (int step = 0; step < F::GROUP / 4; step++) {
        // The two halves of a byte come one after the other, so that it is loaded once.
        const int j = F::GROUP == 32 ? step / 2 + step % 2 * 4 : step;
        Words codes[ROW_VECTORS];
        UNROLL for (int v = 0; v < ROW_VECTORS; v++) {
            codes[v] = F::codes({block.panel, block.first_row + v * LANES}, group, j);
        }
        UNROLL for (int t = 0; t < N; t++) {
            const Words four = splat_word(inputs[t].codes + part * F::GROUP + 4 * j);
            UNROLL for (int v = 0; v < ROW_VECTORS; v++) sums[t][v] = Dot::add(sums[t][v], codes[v], four);
        }
    }
    UNROLL for (int t = 0; t < N; t++) {
        UNROLL for (int v = 0; v < ROW_VECTORS; v++) {
            float* at = totals + t * PANEL_ROWS + block.first_row + v * LANES;
            Floats total = fma(Dot::total(sums[t][v]), scale[v][group] * inputs[t].scale, load<Floats>(at));
            if (F::HAS_MIN) total = fma(-min[v][group], splat(inputs[t].sum), total);
            store(at, total);
        }
    }
}

// Adds `columns` columns of a panel, times N tokens, to `totals`, which has a row for each token.
// A token's activation blocks are `stride` apart.
template <class F, int N>
void tile(const uint8_t* panel, int columns, const ActivationBlock* inputs, int stride, float* totals) {
    constexpr int GROUPS = F::WEIGHTS / F::GROUP, PARTS = ActivationBlock::SIZE / F::GROUP;
    constexpr int ROW_VECTORS = PANEL_ROWS / LANES, BLOCK_BYTES = F::BYTES * PANEL_ROWS;
    constexpr int STEPS = GROUPS / PARTS, STEP_BYTES = BLOCK_BYTES / STEPS;
    for (; columns > 0; columns -= F::WEIGHTS, panel += BLOCK_BYTES) {
        Floats scale[ROW_VECTORS][GROUPS], min[ROW_VECTORS][GROUPS];
        UNROLL for (int v = 0; v < ROW_VECTORS; v++) F::scales({panel, v * LANES}, scale[v], min[v]);
        NO_UNROLL for (unsigned step = 0; step < STEPS; step++, inputs += stride) {
            UNROLL for (int line = 0; line < STEP_BYTES; line += 64) {
                __builtin_prefetch(panel + PREFETCH_BYTES + step * STEP_BYTES + line);
            }
            UNROLL for (int part = 0; part < PARTS; part++) {
                add_group<F, N, ROW_VECTORS>({panel, 0}, step * PARTS + part, part, scale, min, inputs, totals);
            }
        }
    }
}

// The most tokens whose sums fit in the registers.
constexpr int REGISTER_TOKENS = REGISTERS / 4;

template <class F, int N = REGISTER_TOKENS>
INLINE void tile_of(int tokens, const uint8_t* panel, int columns, const ActivationBlock* inputs, int stride, float* totals) {
    if (tokens == N) return tile<F, N>(panel, columns, inputs, stride, totals);
    if constexpr (N > 1) tile_of<F, N - 1>(tokens, panel, columns, inputs, stride, totals);
}

template <class F>
void expand(const uint8_t* panel, int columns, uint8_t* out) {
    using E = ExpandedFrom<F>;
    constexpr int GROUPS = F::WEIGHTS / F::GROUP, PARTS = E::WEIGHTS / F::GROUP;
    for (; columns > 0; columns -= F::WEIGHTS, panel += F::BYTES * PANEL_ROWS) {
        NO_UNROLL for (int row = 0; row < PANEL_ROWS; row += LANES) {
            Floats scale[GROUPS], min[GROUPS];
            F::scales({panel, row}, scale, min);
            NO_UNROLL for (unsigned group = 0; group < GROUPS; group++) {
                const int part = group % PARTS;
                uint8_t* block = out + group / PARTS * E::BYTES * PANEL_ROWS + 4 * row;
                UNROLL for (int j = 0; j < F::GROUP / 4; j++) {
                    store(block + (part * F::GROUP + 4 * j) * PANEL_ROWS, F::codes({panel, row}, group, j));
                }
                store(block + (E::SCALES_AT + 4 * part) * PANEL_ROWS, scale[group]);
                if (F::HAS_MIN) store(block + E::MIN_AT * PANEL_ROWS, min[group]);
            }
        }
        out += F::WEIGHTS / E::WEIGHTS * E::BYTES * PANEL_ROWS;
    }
}

template <class F>
void multiply_quantised(const PanelTask& task) {
    const int blocks = task.columns / ActivationBlock::SIZE;
    const bool expands = task.tokens >= EXPAND_FROM_TOKENS;
    uint8_t *expanded = task.scratch, *packed = task.scratch + EXPANDED_BYTES;
    constexpr int PASS_TOKENS = 128;
    alignas(64) float totals[PASS_TOKENS][PANEL_ROWS];
    for (int first = 0; first < task.tokens; first += PASS_TOKENS) {
        const int end = min(first + PASS_TOKENS, task.tokens);
        std::memset(totals, 0, (end - first) * sizeof totals[0]);
        const int run = task.packed && task.tokens <= REGISTER_TOKENS ? task.columns : expands ? EXPANDED_COLUMNS : 256;
        for (int column = 0; column < task.columns; column += run) {
            const int columns = min(run, task.columns - column);
            const size_t begin = column / F::WEIGHTS * F::BYTES;
            const uint8_t* panel = task.packed ? task.weights + begin * PANEL_ROWS : packed;
            if (!task.packed) {
                pack_blocks<F>(task.weights, task.row_bytes, task.rows, begin, begin + columns / F::WEIGHTS * F::BYTES, packed);
            }
            if (expands) expand<F>(panel, columns, expanded);
            for (int t = first; t < end; t += REGISTER_TOKENS) {
                const int base = t - t % TILE_TOKENS, stride = min(TILE_TOKENS, task.tokens - base);
                const ActivationBlock* inputs = task.activations + int64_t{base} * blocks + column / ActivationBlock::SIZE * stride + (t - base);
                const int tokens = min(REGISTER_TOKENS, end - t);
                if (expands && tokens == REGISTER_TOKENS) {
                    tile<ExpandedFrom<F>, REGISTER_TOKENS>(expanded, columns, inputs, stride, totals[t - first]);
                } else {
                    tile_of<F>(tokens, panel, columns, inputs, stride, totals[t - first]);
                }
            }
        }
        for (int t = first; t < end; t++) {
            float* out = task.outputs[t] + task.first_row;
            if (task.rows == PANEL_ROWS) std::memcpy(out, totals[t - first], sizeof totals[0]);
            else std::memcpy(out, totals[t - first], task.rows * sizeof(float));
        }
    }
}

template <class F>
constexpr ProductKernels quantised_kernels = {
    multiply_quantised<F>, quantise<F::GROUP, F::OFFSET, F::NARROW>, pack<F>, unpack<F>};

}  // namespace
}  // namespace caravan
