// From rows as they lie in a file to a packed panel, which formats.h describes, and back.
#pragma once

#include "formats.h"

namespace caravan {
namespace {

// 16 bytes from each of two places.
INLINE __m256i load_pair(const uint8_t* low, const uint8_t* high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(low)), load<__m128i>(high), 1);
}

// Transposes the four words at `at` in each of a panel's rows. `row(r)` is where row r begins.
template <class Rows>
INLINE void transpose_words(Rows row, int at, uint8_t* panel) {
    UNROLL for (int r = 0; r < PANEL_ROWS; r += 8) {
        __m256i x[4];
        UNROLL for (int i = 0; i < 4; i++) x[i] = load_pair(row(r + i) + at, row(r + i + 4) + at);
        const __m256i a = _mm256_unpacklo_epi32(x[0], x[1]), b = _mm256_unpacklo_epi32(x[2], x[3]);
        const __m256i c = _mm256_unpackhi_epi32(x[0], x[1]), d = _mm256_unpackhi_epi32(x[2], x[3]);
        uint8_t* out = panel + at * PANEL_ROWS + 4 * r;
        store(out, _mm256_unpacklo_epi64(a, b));
        store(out + 4 * PANEL_ROWS, _mm256_unpackhi_epi64(a, b));
        store(out + 8 * PANEL_ROWS, _mm256_unpacklo_epi64(c, d));
        store(out + 12 * PANEL_ROWS, _mm256_unpackhi_epi64(c, d));
    }
}

template <class F, class Rows>
INLINE void pack_block(Rows row, uint8_t* panel) {
    constexpr int WORDS_END = F::BYTES - F::TRAILING_BYTES;
    const auto gather_short = [&](int at) {
        UNROLL for (int r = 0; r < PANEL_ROWS; r++) {
            std::memcpy(panel + at * PANEL_ROWS + r * F::SHORT_BYTES, row(r) + at, F::SHORT_BYTES);
        }
    };
    NO_UNROLL for (int at = 0; at < F::WORDS_AT; at += F::SHORT_BYTES) gather_short(at);
    // Where the words are no multiple of four, the last four overlap those before them.
    NO_UNROLL for (int at = F::WORDS_AT; at < WORDS_END; at += 16) {
        transpose_words(row, min(at, WORDS_END - 16), panel);
    }
    if (F::TRAILING_BYTES) gather_short(WORDS_END);
    F::rearrange(panel, false);
}

// Packs the blocks in bytes [begin, end) of each row. Past `rows`, the last row is repeated.
template <class F>
void pack_blocks(const uint8_t* data, size_t row_bytes, int rows, size_t begin, size_t end,
                 uint8_t* panel) {
    const uint8_t* starts[PANEL_ROWS];
    for (int r = 0; r < PANEL_ROWS; r++) starts[r] = data + min(r, rows - 1) * row_bytes;
    for (size_t at = begin; at < end; at += F::BYTES, panel += F::BYTES * PANEL_ROWS) {
        // Sixteen short streams defeat the hardware's prefetcher, so fetch the next panel in order.
        const uint8_t* ahead = data + (row_bytes + at) * PANEL_ROWS;
        for (int line = 0; line < F::BYTES * PANEL_ROWS; line += 64) __builtin_prefetch(ahead + line, 0, 2);
        pack_block<F>([&](int r) { return starts[r] + at; }, panel);
    }
}

template <class F>
void pack(const uint8_t* rows, size_t row_bytes, uint8_t* panel) {
    pack_blocks<F>(rows, row_bytes, PANEL_ROWS, 0, row_bytes, panel);
}

template <class F>
__attribute__((cold)) void unpack(const uint8_t* panel, size_t row_bytes, uint8_t* rows) {
    for (size_t begin = 0; begin < row_bytes; begin += F::BYTES) {
        uint8_t block[F::BYTES * PANEL_ROWS];
        std::memcpy(block, panel + begin * PANEL_ROWS, sizeof block);
        F::rearrange(block, true);
        for (int at = 0, width; at < F::BYTES; at += width) {
            width = at < F::WORDS_AT || at >= F::BYTES - F::TRAILING_BYTES ? F::SHORT_BYTES : 4;
            for (int r = 0; r < PANEL_ROWS; r++) {
                std::memcpy(rows + r * row_bytes + begin + at, block + at * PANEL_ROWS + r * width, width);
            }
        }
    }
}

}  // namespace
}  // namespace caravan
