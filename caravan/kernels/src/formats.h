// ggml's quantised formats, read from either kind of block in blocks.h.
//
// Every format comes down to `weight = scale * (code - OFFSET) - min`, with an unsigned byte for a
// code, and a scale and a minimum for each group of 16 or 32 weights. `codes(block, step, j)` gives
// those of weights 4j to 4j + 3 of the block's `step`th run of 32.
#pragma once

#include "blocks.h"

namespace caravan {
namespace {

// The low or the high four bits of each byte.
INLINE Words nibbles(Words x, int high) { return x >> 4 * high & 0x0F0F0F0F; }
INLINE Words move_bits(Words x, int from, int to) {
    if (!__builtin_constant_p(from)) return x >> from << to;
    return from < to ? x << (to - from) : x >> (from - to);
}

// The defaults. A block is WORDS_AT bytes of short fields, then words, then more short fields.
struct Format {
    static constexpr int WEIGHTS = 32, GROUP = 32;
    static constexpr int WORDS_AT = 2, SHORT_BYTES = 2, TRAILING_BYTES = 0;
    static constexpr bool HAS_MIN = false;

    // What packing makes of the word at `at`, or what that was made from.
    static INLINE Words rearrange(Words word, int /* at */, bool /* back */) { return word; }
    template <class Block>
    static INLINE void scales(Block block, Floats* scale, Floats*) {
        scale[0] = from_f16(block.shorts(0));
    }
};

struct Q4_0 : Format {
    static constexpr int BYTES = 18, OFFSET = 8;
    template <class Block>
    static INLINE Words codes(Block block, int, int j) {
        return nibbles(block.word(2 + j % 4 * 4), j / 4);
    }
};

struct Q5_0 : Format {
    static constexpr int BYTES = 22, OFFSET = 16;

    // The file has weight i's fifth bit at bit i. Move it to bit i / 4 of byte i % 4.
    static INLINE Words rearrange(Words bits, int at, bool back) {
        if (at != 2) return bits;
        constexpr int DISTANCES[] = {1, 3, 6, 12};
        constexpr uint32_t MASKS[] = {0x22222222, 0x0A0A0A0A, 0x00CC00CC, 0x0000F0F0};
        UNROLLED_FOR (int step = 0; step < 4; step++) {
            const int swap = back ? 3 - step : step;
            const Words moved = (bits >> DISTANCES[swap] ^ bits) & MASKS[swap];
            bits ^= moved ^ moved << DISTANCES[swap];
        }
        return bits;
    }
    template <class Block>
    static INLINE Words codes(Block block, int, int j) {
        const Words fifth = move_bits(block.word(2), j, 4);
        return nibbles(block.word(6 + j % 4 * 4), j / 4) | (fifth & 0x10101010);
    }
};

struct Q8_0 : Format {
    static constexpr int BYTES = 34, OFFSET = 128;
    template <class Block>
    static INLINE Words codes(Block block, int, int j) {
        return block.word(2 + 4 * j) ^ 0x80808080;
    }
};

struct IQ4_NL : Format {
    static constexpr int BYTES = 18, OFFSET = 128;

    static INLINE Words levels(Words indices) {
        const __m128i table =
            _mm_setr_epi8(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113);
        return look_up(_mm_xor_si128(table, _mm_set1_epi8(-128)), indices);
    }
    template <class Block>
    static INLINE Words codes(Block block, int, int j) {
        return levels(Q4_0::codes(block, 0, j));
    }
};

struct IQ4_XS : IQ4_NL {
    static constexpr int BYTES = 136, WEIGHTS = 256, WORDS_AT = 4;

    template <class Block>
    static INLINE void scales(Block block, Floats* scale, Floats*) {
        const Floats unit = from_f16(block.shorts(0));
        UNROLLED_FOR (int g = 0; g < 8; g++) {
            const Words low = block.word(4) >> 4 * g & 15,
                        high = widen(block.shorts(2)) >> 2 * g & 3;
            scale[g] = unit * to_floats((low | high << 4) - 32);
        }
    }
    template <class Block>
    static INLINE Words codes(Block block, unsigned step, int j) {
        return levels(nibbles(block.word(8 + 16 * step + j % 4 * 4), j / 4));
    }
};

struct MXFP4 : Format {
    static constexpr int BYTES = 17, OFFSET = 12, WORDS_AT = 1, SHORT_BYTES = 1;

    // The levels are doubled to make them whole, so the scale is 2^(exponent - 128).
    template <class Block>
    static INLINE void scales(Block block, Floats* scale, Floats*) {
        scale[0] = Floats(block.bytes(0) << 23) * 0.5f;
    }
    template <class Block>
    static INLINE Words codes(Block block, int, int j) {
        const __m128i table =
            _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
        const Words indices = nibbles(block.word(1 + j % 4 * 4), j / 4);
        return look_up(_mm_add_epi8(table, _mm_set1_epi8(OFFSET)), indices);
    }
};

struct Q4_K : Format {
    static constexpr int BYTES = 144, WEIGHTS = 256, WORDS_AT = 4, OFFSET = 0;
    static constexpr bool HAS_MIN = true;

    // Twelve bytes hold eight scales and eight minimums, of six bits each.
    template <class Block>
    static INLINE void scales(Block block, Floats* scale, Floats* min) {
        UNROLLED_FOR (int kind = 0; kind < 2; kind++) {
            const Floats unit = from_f16(block.shorts(2 * kind));
            const Words first = block.word(4 + 4 * kind);
            const Words last = nibbles(block.word(12), kind) | (first >> 2 & 0x30303030);
            UNROLLED_FOR (int g = 0; g < 8; g++) {
                const Words level = (g < 4 ? first : last) >> g % 4 * 8 & 63;
                (kind ? min : scale)[g] = unit * to_floats(level);
            }
        }
    }
    template <class Block>
    static INLINE Words codes(Block block, unsigned step, int j) {
        return nibbles(block.word(16 + step / 2 * 32 + 4 * j), step % 2);
    }
};

struct Q5_K : Q4_K {
    // Centred codes keep the sums narrow, and the minimum makes up for it.
    static constexpr int BYTES = 176, OFFSET = 16;

    template <class Block>
    static INLINE void scales(Block block, Floats* scale, Floats* min) {
        Q4_K::scales(block, scale, min);
        UNROLLED_FOR (int g = 0; g < 8; g++) min[g] = fma(scale[g], splat(-OFFSET), min[g]);
    }
    template <class Block>
    static INLINE Words codes(Block block, unsigned step, int j) {
        const Words fifth = move_bits(block.word(16 + 4 * j), step, 4) & 0x10101010;
        return nibbles(block.word(48 + step / 2 * 32 + 4 * j), step % 2) | fifth;
    }
};

struct Q6_K : Format {
    static constexpr int BYTES = 210, WEIGHTS = 256, GROUP = 16, OFFSET = 32;
    static constexpr int WORDS_AT = 0, TRAILING_BYTES = 2;

    template <class Block>
    static INLINE void scales(Block block, Floats* scale, Floats*) {
        const Floats unit = from_f16(block.shorts(208));
        UNROLLED_FOR (int g = 0; g < 16; g++) {
            const Ints level = Ints(block.word(192 + g / 4 * 4) << (24 - g % 4 * 8)) >> 24;
            scale[g] = unit * to_floats(Words(level));
        }
    }
    // Each half of a block has 64 bytes of low bits and 32 bytes of high bits.
    template <class Block>
    static INLINE Words codes(Block block, unsigned step, int j) {
        const unsigned half = step / 4, quarter = step % 4;
        const Words high =
            move_bits(block.word(128 + 32 * half + 4 * j), 2 * quarter, 4) & 0x30303030;
        return nibbles(block.word(64 * half + quarter % 2 * 32 + 4 * j), quarter / 2) | high;
    }
};

// Not a format of ggml's: 32 weights of another format, decoded for a long run of tokens.
template <int GROUP_, bool HAS_MIN_, int OFFSET_>
struct Expanded : Format {
    static constexpr int GROUP = GROUP_, OFFSET = OFFSET_;
    static constexpr bool HAS_MIN = HAS_MIN_;
    static constexpr int SCALES_AT = 32, MIN_AT = 36, BYTES = HAS_MIN || GROUP == 16 ? 40 : 36;

    template <class Block>
    static INLINE void scales(Block block, Floats* scale, Floats* min) {
        UNROLLED_FOR (int g = 0; g < 32 / GROUP; g++) {
            scale[g] = Floats(block.word(SCALES_AT + 4 * g));
        }
        if (HAS_MIN) min[0] = Floats(block.word(MIN_AT));
    }
    template <class Block>
    static INLINE Words codes(Block block, int, int j) {
        return block.word(4 * j);
    }
};

// A tile only needs to know whether there is an offset, and whether the codes fill a byte.
template <class F>
using ExpandedFrom = Expanded<F::GROUP, F::HAS_MIN, F::OFFSET == 128 ? 128 : F::OFFSET != 0>;

}  // namespace
}  // namespace caravan
