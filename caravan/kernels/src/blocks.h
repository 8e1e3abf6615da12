// Two ways to read one block of each of LANES rows, with a row in each lane.
#pragma once

#include <utility>

#include "kernel_set.h"
#include "simd.h"

namespace caravan {
namespace {

// Quantised weights are multiplied in panels of this many rows, with a row in each vector lane. Two
// vectors share each load of an input: with one, Intel's cores wait for those loads.
constexpr int PANEL_ROWS = 2 * LANES;

// From a packed panel. Packing only transposes: a field that lies at byte `at` of a row's block
// lies at byte `at * PANEL_ROWS` of the panel's block, with the rows side by side. So one load
// brings the same word of many rows, and a panel is exactly as large as its rows.
struct PackedBlock {
    const uint8_t* panel;
    int first_row;

    static constexpr int offset(int at, int width, int row) {
        return at * PANEL_ROWS + width * row;
    }
    // Loading a word again is cheaper than the spill that keeping it from step to step would cost.
    static INLINE void end_step() { asm("" ::: "memory"); }
    INLINE Words word(int at) const { return load<Words>(panel + offset(at, 4, first_row)); }
    INLINE Shorts shorts(int at) const { return load<Shorts>(panel + offset(at, 2, first_row)); }
    INLINE Words bytes(int at) const {
        return Words(widen_bytes(panel + offset(at, 1, first_row)));
    }
};

// From rows as they lie in a file. Words are transposed four at a time, and the compiler keeps the
// other three for when they are asked for.
template <class F>
struct RowsBlock {
    const uint8_t* const* rows;
    size_t begin;

    static INLINE void end_step() {}
    INLINE Words word(int at) const {
        constexpr int END = F::BYTES - F::TRAILING_BYTES;
        const int first = END - min((END - at + 15) / 16 * 16, END - F::WORDS_AT),
                  index = (at - first) / 4;
        Raw x[4];
        UNROLLED_FOR (int i = 0; i < 4; i++) x[i] = load_quarters(rows + i, begin + first);
        const Raw a =
            index < 2 ? SIMD(unpacklo_epi32)(x[0], x[1]) : SIMD(unpackhi_epi32)(x[0], x[1]);
        const Raw b =
            index < 2 ? SIMD(unpacklo_epi32)(x[2], x[3]) : SIMD(unpackhi_epi32)(x[2], x[3]);
        return F::rearrange(
            Words(index % 2 ? SIMD(unpackhi_epi64)(a, b) : SIMD(unpacklo_epi64)(a, b)), at, false);
    }
    INLINE Shorts shorts(int at) const {
        return gather<uint16_t>(at, std::make_index_sequence<LANES>());
    }
    INLINE Words bytes(int at) const {
        return widen(gather<uint8_t>(at, std::make_index_sequence<LANES>()));
    }

    template <class T, size_t... ROW>
    INLINE Shorts gather(int at, std::index_sequence<ROW...>) const {
        return Shorts{load<T>(rows[ROW] + begin + at)...};
    }
};

// Where each row of a panel begins. Past `count`, the last is repeated.
struct PanelRows {
    const uint8_t* starts[PANEL_ROWS];

    INLINE PanelRows(const uint8_t* data, size_t row_bytes, int count) {
        for (int r = 0; r < PANEL_ROWS; r++, data += r < count ? row_bytes : 0) starts[r] = data;
    }
};

// Packs the blocks in bytes [begin, end) of each row.
template <class F>
void pack_blocks(const PanelRows& rows, size_t begin, size_t end, uint8_t* __restrict panel) {
    constexpr int WORDS_END = F::BYTES - F::TRAILING_BYTES;
    for (; begin < end; begin += F::BYTES, panel += F::BYTES * PANEL_ROWS) {
        ROLLED_FOR (int row = 0; row < PANEL_ROWS; row += LANES) {
            const RowsBlock<F> block{rows.starts + row, begin};
            const auto pack_short = [&](int at) {
                ROLLED_FOR (int r = row; r < row + LANES; r += 4) {
                    UNROLLED_FOR (int i = r; i < r + 4; i++) {
                        std::memcpy(panel + PackedBlock::offset(at, F::SHORT_BYTES, i),
                                    rows.starts[i] + begin + at, F::SHORT_BYTES);
                    }
                }
            };
            for (int at = 0; at < F::WORDS_AT; at += F::SHORT_BYTES) pack_short(at);
            _Pragma("GCC unroll 64") for (int at = F::WORDS_AT; at < WORDS_END; at += 4) {
                store(panel + PackedBlock::offset(at, 4, row), block.word(at));
            }
            if (F::TRAILING_BYTES) pack_short(WORDS_END);
        }
    }
}

template <class F>
void pack(const uint8_t* rows, size_t row_bytes, uint8_t* panel) {
    pack_blocks<F>({rows, row_bytes, PANEL_ROWS}, 0, row_bytes, panel);
}

template <class F>
__attribute__((cold)) void unpack(const uint8_t* panel, size_t row_bytes, uint8_t* rows) {
    for (size_t begin = 0; begin < row_bytes; begin += F::BYTES, panel += F::BYTES * PANEL_ROWS) {
        for (int at = 0, width; at < F::BYTES; at += width) {
            width = at < F::WORDS_AT || at >= F::BYTES - F::TRAILING_BYTES ? F::SHORT_BYTES : 4;
            for (int r = 0; r < PANEL_ROWS; r++) {
                uint32_t field = 0;
                std::memcpy(&field, panel + PackedBlock::offset(at, width, r), width);
                field = F::rearrange(Words{field}, at, true)[0];
                std::memcpy(rows + r * row_bytes + begin + at, &field, width);
            }
        }
    }
}

}  // namespace
}  // namespace caravan
