// The table of instructions that the kernels are written over. The compiler's flags choose a row.
//
// All of this has internal linkage: a function that the linker shared between instruction sets
// could bring AVX-512 code to a CPU without it.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

namespace caravan {
namespace {

#if defined(__AVX512VNNI__)

constexpr int LANES = 16, REGISTERS = 32;
constexpr bool HAS_VNNI = true;
using Floats = __m512;
using Raw = __m512i;
#define SIMD(name) _mm512_##name

INLINE Raw widen_bytes(const void* at) {
    return _mm512_cvtepu8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(at)));
}
INLINE Raw widen_signed_bytes(const void* at) {
    return _mm512_cvtepi8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(at)));
}
using Halves = __m256i;
INLINE Raw repeat(__m128i table) { return _mm512_broadcast_i32x4(table); }
INLINE __m256 fold_sum(Floats x) { return _mm512_castps512_ps256(x) + _mm512_extractf32x8_ps(x, 1); }
INLINE __m256 fold_max(Floats x) {
    return _mm256_max_ps(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1));
}
// `x` in the lanes whose bit is set, and `other` in the rest.
INLINE Floats select(uint64_t bits, Floats x, Floats other) {
    return _mm512_mask_blend_ps(static_cast<__mmask16>(bits), other, x);
}
INLINE Raw vnni(Raw sum, Raw a, Raw b) { return _mm512_dpbusd_epi32(sum, a, b); }

#else

constexpr int LANES = 8, REGISTERS = 16;
using Floats = __m256;
using Raw = __m256i;
#define SIMD(name) _mm256_##name

INLINE Raw widen_bytes(const void* at) {
    return _mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(at)));
}
INLINE Raw widen_signed_bytes(const void* at) {
    return _mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(at)));
}
using Halves = __m128i;
INLINE Raw repeat(__m128i table) { return _mm256_broadcastsi128_si256(table); }
INLINE __m256 fold_sum(Floats x) { return x; }
INLINE __m256 fold_max(Floats x) { return x; }
INLINE Floats select(uint64_t bits, Floats x, Floats other) {
    const Raw to_sign = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
    const Raw signs = _mm256_sllv_epi32(_mm256_set1_epi32(static_cast<int>(bits)), to_sign);
    return _mm256_blendv_ps(other, x, _mm256_castsi256_ps(signs));
}
#if defined(__AVXVNNI__)
constexpr bool HAS_VNNI = true;
INLINE Raw vnni(Raw sum, Raw a, Raw b) { return _mm256_dpbusd_avx_epi32(sum, a, b); }
#else
constexpr bool HAS_VNNI = false;
#endif

#endif

// From here on, nothing depends on the width. Arithmetic uses the compiler's vector operators.
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

template <class T>
INLINE T load(const void* at) {
    T value;
    std::memcpy(&value, at, sizeof value);
    return value;
}
template <class T>
INLINE void store(void* at, T value) {
    std::memcpy(at, &value, sizeof value);
}

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE Floats splat(float x) { return SIMD(set1_ps)(x); }
INLINE Words splat_word(const void* at) { return Words(SIMD(set1_epi32)(load<int32_t>(at))); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return SIMD(fmadd_ps)(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return SIMD(max_ps)(a, b); }
INLINE Floats to_floats(Words x) { return SIMD(cvtepi32_ps)(Raw(x)); }
INLINE Floats load_f16(const void* at) { return SIMD(cvtph_ps)(load<Halves>(at)); }
INLINE Words widen_halves(const void* at) { return Words(SIMD(cvtepu16_epi32)(load<Halves>(at))); }
// Replaces each byte, which is below 16, by that entry of the table.
INLINE Words look_up(__m128i table, Words x) {
    return Words(SIMD(shuffle_epi8)(repeat(table), Raw(x)));
}

INLINE float sum_lanes(Floats x) {
    const __m256 eight = fold_sum(x);
    __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    four += _mm_movehl_ps(four, four);
    return _mm_cvtss_f32(four + _mm_movehdup_ps(four));
}
INLINE float max_lanes(Floats x) {
    const __m256 eight = fold_max(x);
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
    four = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ps(four, _mm_movehdup_ps(four)));
}

// Keeps a running sum in one register. Left alone, GCC reorders integer additions into a tree,
// whose terms do not fit in the registers.
INLINE void pin([[maybe_unused]] Words& sum) { asm("" : "+v"(sum)); }

// Dot products of unsigned bytes with signed bytes, four to a lane.
//
// Without VNNI, bytes multiply into 16-bit sums of two. If `NARROW`, the caller knows that the
// final sums fit in 16 bits too, so they are widened once, by `total`. They may wrap on the way.
template <bool NARROW>
struct ByteDot {
    static constexpr bool IN_HALVES = NARROW && !HAS_VNNI;

    static INLINE Words add(Words sum, Words codes, Words inputs) {
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
        sum = Words(vnni(Raw(sum), Raw(codes), Raw(inputs)));
#else
        const Raw pairs = SIMD(maddubs_epi16)(Raw(codes), Raw(inputs));
        sum = IN_HALVES ? Words(SIMD(add_epi16)(Raw(sum), pairs)) : sum + widen(pairs);
#endif
        pin(sum);
        return sum;
    }
    static INLINE Floats total(Words sum) { return to_floats(IN_HALVES ? widen(Raw(sum)) : sum); }

   private:
    static INLINE Words widen(Raw pairs) {
        return Words(SIMD(madd_epi16)(pairs, SIMD(set1_epi16)(1)));
    }
};

}  // namespace
}  // namespace caravan
