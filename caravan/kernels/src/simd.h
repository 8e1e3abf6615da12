// The table of instructions that the kernels are written over. The compiler's flags choose a row.
//
// All of this has internal linkage: a function that the linker shared between instruction sets
// could bring AVX-512 code to a CPU without it.
#pragma once

// GCC 12 warns about the vectors that its own AVX-512 header leaves undefined on purpose.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>
#include <cstring>
#include <initializer_list>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 16") for
#define ROLLED_FOR _Pragma("GCC unroll 1") for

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
// 16 bytes from each of rows 0, 4, 8 and so on.
INLINE Raw load_quarters(const uint8_t* const* rows, size_t at) {
    const auto quarter = [&](int row) {
        return _mm_loadu_si128(reinterpret_cast<const __m128i*>(rows[row] + at));
    };
    const Raw half = _mm512_inserti32x4(_mm512_zextsi128_si512(quarter(0)), quarter(4), 1);
    return _mm512_inserti32x4(_mm512_inserti32x4(half, quarter(8), 2), quarter(12), 3);
}
INLINE Raw repeat(__m128i table) { return _mm512_broadcast_i32x4(table); }
INLINE __m256 fold_sum(Floats x) {
    return _mm512_castps512_ps256(x) + _mm512_extractf32x8_ps(x, 1);
}
INLINE __m256 fold_max(Floats x) {
    return _mm256_max_ps(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1));
}
// `x` in the lanes whose bit is set, and `other` in the rest.
INLINE Floats select(uint64_t bits, Floats x, Floats other) {
    return _mm512_mask_blend_ps(static_cast<__mmask16>(bits), other, x);
}
// A bit for each lane.
INLINE uint64_t at_least(Floats x, Floats floor) {
    return _mm512_cmp_ps_mask(x, floor, _CMP_GE_OQ);
}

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
INLINE Raw load_quarters(const uint8_t* const* rows, size_t at) {
    return _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(rows[4] + at),
                               reinterpret_cast<const __m128i*>(rows[0] + at));
}
INLINE Raw repeat(__m128i table) { return _mm256_broadcastsi128_si256(table); }
INLINE __m256 fold_sum(Floats x) { return x; }
INLINE __m256 fold_max(Floats x) { return x; }
INLINE Floats select(uint64_t bits, Floats x, Floats other) {
    const Raw to_sign = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
    const Raw signs = _mm256_sllv_epi32(_mm256_set1_epi32(static_cast<int>(bits)), to_sign);
    return _mm256_blendv_ps(other, x, _mm256_castsi256_ps(signs));
}
INLINE uint64_t at_least(Floats x, Floats floor) {
    return _mm256_movemask_ps(_mm256_cmp_ps(x, floor, _CMP_GE_OQ));
}
#if defined(__AVXVNNI__)
constexpr bool HAS_VNNI = true;
#else
constexpr bool HAS_VNNI = false;
#endif

#endif

// From here on, nothing depends on the width. Arithmetic uses the compiler's vector operators.
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));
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

// In assembly, because GCC deletes calls to a function that has nothing but the builtin in it.
INLINE void prefetch_to_l2(const uint8_t* at) { asm volatile("prefetcht1 %0" : : "m"(*at)); }

constexpr int min(int a, int b) { return a < b ? a : b; }
INLINE Floats splat(float x) { return SIMD(set1_ps)(x); }
// As a float, because AMD's cores spend an arithmetic slot on broadcasting an integer.
INLINE Words splat_word(const void* at) { return Words(splat(load<float>(at))); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return SIMD(fmadd_ps)(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return SIMD(max_ps)(a, b); }
INLINE Floats to_floats(Words x) { return SIMD(cvtepi32_ps)(Raw(x)); }
INLINE Floats from_f16(Shorts x) { return SIMD(cvtph_ps)(Halves(x)); }
INLINE Floats load_f16(const void* at) { return from_f16(load<Shorts>(at)); }
INLINE Words widen(Shorts x) { return Words(SIMD(cvtepu16_epi32)(Halves(x))); }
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

constexpr float LOG2_E = 1.44269504f, MINUS_INFINITY = -__builtin_inff();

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

// In each lane, adds the dot product of four unsigned bytes with the four signed bytes at `inputs`.
//
// Without VNNI, a lane holds two 16-bit sums, which `dot_total` adds. They may wrap on the way, but
// must end within 16 bits. So must each pair of products, which saturates.
INLINE Words add_dot(Words sum, Words codes, const int8_t* inputs) {
#if defined(__AVX512VNNI__)
    sum = Words(_mm512_dpbusd_epi32(Raw(sum), Raw(codes), Raw(splat_word(inputs))));
#elif defined(__AVXVNNI__)
    sum = Words(_mm256_dpbusd_avx_epi32(Raw(sum), Raw(codes), Raw(splat_word(inputs))));
#else
    sum = Words(
        _mm256_add_epi16(Raw(sum), _mm256_maddubs_epi16(Raw(codes), Raw(splat_word(inputs)))));
    asm("" : "+v"(sum));  // or GCC reorders the additions into a tree that needs more registers
#endif
    return sum;
}
INLINE Floats dot_total(Words sum) {
    return to_floats(HAS_VNNI ? sum : Words(SIMD(madd_epi16)(Raw(sum), SIMD(set1_epi16)(1))));
}

}  // namespace
}  // namespace caravan
