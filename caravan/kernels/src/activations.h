// Rounds a token's inputs to eight bits, for a product with quantised weights.
#pragma once

#include "kernel_set.h"
#include "simd.h"

namespace caravan {
namespace {

// How many weights' products are summed as integers. Without VNNI each half of them must fit in
// 16 bits (see `add_dot`), and for codes that fill a byte that leaves room for 16.
template <class F>
constexpr int SUM_WEIGHTS = !HAS_VNNI && F::OFFSET == 128 ? 16 : F::GROUP;

// Magnitudes are compared as integers, so that a NaN wins and reaches the result.
INLINE __m256 magnitude(__m256 x) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x); }
INLINE __m256 larger(__m256 a, __m256 b) {
    return __m256(_mm256_max_epi32(__m256i(a), __m256i(b)));
}

// The magnitude that is given the code 127.
template <int OFFSET>
INLINE float full_scale(const __m256 (&x)[4]) {
    __m256 top = {};
    UNROLLED_FOR (int i = 0; i < 4; i++) top = larger(top, magnitude(x[i]));
    // Against codes that fill a byte, 16-bit sums need more than that each input is in range. Two
    // neighbours must add up to at most 128, and the magnitudes in one sum to at most 255. Rounding
    // adds up to a half to each.
    if (!HAS_VNNI && OFFSET == 128) {
        UNROLLED_FOR (int i = 0; i < 4; i++)
            top = larger(top, magnitude(x[i] + _mm256_permute_ps(x[i], 0xB1)));
        UNROLLED_FOR (int i = 0; i < 4; i += 2) {
            __m256 sum = magnitude(x[i]) + magnitude(x[i + 1]);
            sum += _mm256_permute_ps(sum, 0xB1);
            sum += _mm256_permute2f128_ps(sum, sum, 1);
            top = larger(top, sum * (127.0f / 251));
        }
    }
    top = larger(top, _mm256_permute2f128_ps(top, top, 1));
    top = larger(top, _mm256_permute_ps(top, 0x4E));
    return larger(top, _mm256_permute_ps(top, 0xB1))[0];
}

template <int SUMMED, int OFFSET>
void quantise(const float* inputs, int blocks, ActivationBlock* out, int stride) {
    for (; blocks--; inputs += ActivationBlock::SIZE, out += stride) {
        __m256 x[4];
        UNROLLED_FOR (int i = 0; i < 4; i++) x[i] = _mm256_loadu_ps(inputs + 8 * i);
        const float top = full_scale<OFFSET>(x), inverse = top > 1e-30f ? 127 / top : 0;
        __m256i whole[4];
        UNROLLED_FOR (int i = 0; i < 4; i++) whole[i] = _mm256_cvtps_epi32(x[i] * inverse);
        const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]),
                                                 _mm256_packs_epi32(whole[2], whole[3]));
        const __m256i codes =
            _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        store(out->codes, codes);

        // Each half of `sums` covers 16 codes, in the two 16-bit sums that `add_dot` keeps.
        __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), codes);
        sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4E));
        sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xB1));
        if (SUMMED == 32) sums = _mm256_add_epi16(sums, _mm256_permute2x128_si256(sums, sums, 1));
        const __m256i offset = _mm256_set1_epi16(-OFFSET);
        const __m256i corrections =
            HAS_VNNI ? _mm256_madd_epi16(sums, offset) : _mm256_mullo_epi16(sums, offset);
        out->corrections[0] = _mm256_extract_epi32(corrections, 0);
        out->corrections[1] = _mm256_extract_epi32(corrections, 4);
        out->scale = top * (1.0f / 127);
        out->sum =
            out->scale * _mm256_extract_epi32(_mm256_madd_epi16(sums, _mm256_set1_epi16(1)), 0);
    }
}

}  // namespace
}  // namespace caravan
