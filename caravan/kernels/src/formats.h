// ggml's quantised formats, as they are read from a packed panel.
//
// Packing only transposes. A field that lies at byte `at` of a row's block lies at byte
// `at * PANEL_ROWS` of the panel's block, with the rows side by side. So one load brings the same
// 32-bit word of many rows, and a panel is exactly as large as its rows.
//
// Every format comes down to `weight = scale * (code - OFFSET) - min`, with an unsigned byte for a
// code, and a scale and a minimum for each group of 16 or 32 weights.
#pragma once

#include "kernel_set.h"
#include "simd.h"

namespace caravan {
namespace {

// One block of LANES rows of a panel.
struct Block {
    const uint8_t* panel;
    int first_row;

    INLINE Words word(int at) const { return load<Words>(panel + at * PANEL_ROWS + 4 * first_row); }
    INLINE Floats f16(int at) const { return load_f16(panel + at * PANEL_ROWS + 2 * first_row); }
    INLINE Words u16(int at) const { return widen_halves(panel + at * PANEL_ROWS + 2 * first_row); }
    INLINE Words u8(int at) const { return Words(widen_bytes(panel + at * PANEL_ROWS + first_row)); }
    // The low or the high four bits of each byte of a word.
    INLINE Words nibbles(int at, int high) const { return word(at) >> 4 * high & 0x0F0F0F0F; }
};

// The defaults. A block is WORDS_AT bytes of short fields, then words, then more short fields.
struct Format {
    static constexpr int WEIGHTS = 32, GROUP = 32;
    static constexpr int WORDS_AT = 2, SHORT_BYTES = 2, TRAILING_BYTES = 0;
    static constexpr bool HAS_MIN = false;
    // Whether a group's sum fits in 16 bits when its inputs are shared between two such sums.
    static constexpr bool NARROW = true;

    // Changes a packed block to suit `codes`, or changes it back.
    static INLINE void rearrange(uint8_t*, bool /* back */) {}
    static INLINE void scales(Block block, Floats* scale, Floats*) { scale[0] = block.f16(0); }
};

struct Q4_0 : Format {
    static constexpr int BYTES = 18, OFFSET = 8;
    // The codes of weights 4j to 4j + 3 of a group.
    static INLINE Words codes(Block block, int, int j) {
        return block.nibbles(2 + j % 4 * 4, j / 4);
    }
};

struct Q5_0 : Format {
    static constexpr int BYTES = 22, OFFSET = 16;

    // The file has weight i's fifth bit at bit i. Move it to bit i / 4 of byte i % 4.
    static INLINE void rearrange(uint8_t* panel, bool back) {
        constexpr int DISTANCES[] = {1, 3, 6, 12};
        constexpr uint32_t MASKS[] = {0x22222222, 0x0A0A0A0A, 0x00CC00CC, 0x0000F0F0};
        for (int row = 0; row < PANEL_ROWS; row += LANES) {
            uint8_t* at = panel + 2 * PANEL_ROWS + 4 * row;
            Words bits = load<Words>(at);
            UNROLL for (int step = 0; step < 4; step++) {
                const int swap = back ? 3 - step : step;
                const Words moved = (bits >> DISTANCES[swap] ^ bits) & MASKS[swap];
                bits ^= moved ^ moved << DISTANCES[swap];
            }
            store(at, bits);
        }
    }
    static INLINE Words codes(Block block, int, int j) {
        const Words fifth = j < 4 ? block.word(2) << (4 - j) : block.word(2) >> (j - 4);
        return block.nibbles(6 + j % 4 * 4, j / 4) | (fifth & 0x10101010);
    }
};

struct Q8_0 : Format {
    static constexpr int BYTES = 34, OFFSET = 128;
    static constexpr bool NARROW = false;
    static INLINE Words codes(Block block, int, int j) { return block.word(2 + 4 * j) ^ 0x80808080; }
};

struct IQ4_NL : Format {
    static constexpr int BYTES = 18, OFFSET = 128;
    static constexpr bool NARROW = false;

    static INLINE Words levels(Words nibbles) {
        const __m128i table =
            _mm_setr_epi8(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113);
        return look_up(_mm_xor_si128(table, _mm_set1_epi8(-128)), nibbles);
    }
    static INLINE Words codes(Block block, int, int j) { return levels(Q4_0::codes(block, 0, j)); }
};

struct IQ4_XS : IQ4_NL {
    static constexpr int BYTES = 136, WEIGHTS = 256, WORDS_AT = 4;

    static INLINE void scales(Block block, Floats* scale, Floats*) {
        const Floats unit = block.f16(0);
        UNROLL for (int g = 0; g < 8; g++) {
            const Words low = block.word(4) >> 4 * g & 15, high = block.u16(2) >> 2 * g & 3;
            scale[g] = unit * to_floats((low | high << 4) - 32);
        }
    }
    static INLINE Words codes(Block block, int group, int j) {
        return levels(block.nibbles(8 + 16 * group + j % 4 * 4, j / 4));
    }
};

struct MXFP4 : Format {
    static constexpr int BYTES = 17, OFFSET = 12, WORDS_AT = 1, SHORT_BYTES = 1;

    // The levels are doubled to make them whole, so the scale is 2^(exponent - 128).
    static INLINE void scales(Block block, Floats* scale, Floats*) {
        scale[0] = Floats(block.u8(0) << 23) * 0.5f;
    }
    static INLINE Words codes(Block block, int, int j) {
        const __m128i table =
            _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
        const Words nibbles = block.nibbles(1 + j % 4 * 4, j / 4);
        return look_up(_mm_add_epi8(table, _mm_set1_epi8(OFFSET)), nibbles);
    }
};

struct Q4_K : Format {
    static constexpr int BYTES = 144, WEIGHTS = 256, WORDS_AT = 4, OFFSET = 0;
    static constexpr bool HAS_MIN = true;

    // Twelve bytes hold eight scales and eight minimums, of six bits each.
    static INLINE void scales(Block block, Floats* scale, Floats* min) {
        UNROLL for (int kind = 0; kind < 2; kind++) {
            const Floats unit = block.f16(2 * kind);
            const Words first = block.word(4 + 4 * kind);
            const Words last = block.nibbles(12, kind) | (first >> 2 & 0x30303030);
            UNROLL for (int g = 0; g < 8; g++) {
                const Words level = (g < 4 ? first : last) >> g % 4 * 8 & 63;
                (kind ? min : scale)[g] = unit * to_floats(level);
            }
        }
    }
    static INLINE Words codes(Block block, int group, int j) {
        return block.nibbles(16 + group / 2 * 32 + 4 * j, group % 2);
    }
};

struct Q5_K : Q4_K {
    // Centred codes keep the sums narrow, and the minimum makes up for it.
    static constexpr int BYTES = 176, OFFSET = 16;

    static INLINE void scales(Block block, Floats* scale, Floats* min) {
        Q4_K::scales(block, scale, min);
        UNROLL for (int g = 0; g < 8; g++) min[g] = fma(scale[g], splat(-OFFSET), min[g]);
    }
    static INLINE Words codes(Block block, int group, int j) {
        const Words fifth = block.word(16 + 4 * j) >> group << 4 & 0x10101010;
        return block.nibbles(48 + group / 2 * 32 + 4 * j, group % 2) | fifth;
    }
};

struct Q6_K : Format {
    static constexpr int BYTES = 210, WEIGHTS = 256, GROUP = 16, OFFSET = 32;
    static constexpr int WORDS_AT = 0, TRAILING_BYTES = 2;

    static INLINE void scales(Block block, Floats* scale, Floats*) {
        const Floats unit = block.f16(208);
        UNROLL for (int g = 0; g < 16; g++) {
            const Ints level = Ints(block.word(192 + g / 4 * 4) << (24 - g % 4 * 8)) >> 24;
            scale[g] = unit * to_floats(Words(level));
        }
    }
    // Each half of a block has 64 bytes of low bits and 32 bytes of high bits.
    static INLINE Words codes(Block block, int group, int j) {
        const int half = group / 8, quarter = group / 2 % 4, at = group % 2 * 16 + 4 * j;
        const Words high = block.word(128 + 32 * half + at) >> 2 * quarter << 4 & 0x30303030;
        return block.nibbles(64 * half + quarter % 2 * 32 + at, quarter / 2) | high;
    }
};

// Not a format of ggml's: 32 weights of another format, decoded for a long run of tokens.
template <int GROUP_, bool HAS_MIN_, bool HAS_OFFSET, bool NARROW_>
struct Expanded : Format {
    static constexpr int GROUP = GROUP_, OFFSET = HAS_OFFSET;
    static constexpr bool HAS_MIN = HAS_MIN_, NARROW = NARROW_;
    static constexpr int SCALES_AT = 32, MIN_AT = 36, BYTES = HAS_MIN || GROUP == 16 ? 40 : 36;

    static INLINE void scales(Block block, Floats* scale, Floats* min) {
        UNROLL for (int g = 0; g < 32 / GROUP; g++) {
            scale[g] = Floats(block.word(SCALES_AT + 4 * g));
        }
        if (HAS_MIN) min[0] = Floats(block.word(MIN_AT));
    }
    static INLINE Words codes(Block block, int group, int j) {
        return block.word(group * GROUP + 4 * j);
    }
};

template <class F>
using ExpandedFrom = Expanded<F::GROUP, F::HAS_MIN, F::OFFSET != 0, F::NARROW>;

}  // namespace
}  // namespace caravan
