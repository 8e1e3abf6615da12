// Quantised weights times eight-bit activations.
//
// A group's dot product is an exact integer, and the groups are added in order, in the lane of
// their row. So a result does not depend on the tile, the thread or the path that computes it.
#pragma once

#include "activations.h"
#include "formats.h"

namespace caravan {
namespace {

constexpr int ROW_VECTORS = PANEL_ROWS / LANES;
constexpr int STEP = ActivationBlock::SIZE;  // columns
// The most tokens whose sums fit in the registers.
constexpr int REGISTER_TOKENS = REGISTERS / 4;
// From this many tokens on, decoding the weights once costs less than decoding them in every tile.
// A tile of eight tokens hides the decoding of a format with short blocks almost wholly.
template <class F>
constexpr int EXPAND_FROM_TOKENS = REGISTER_TOKENS < 8  ? 3 * REGISTER_TOKENS
                                   : F::WEIGHTS == STEP ? 128
                                                        : REGISTER_TOKENS + 1;
// Several tiles go over this many columns before any goes on, so that those stay in the cache.
constexpr int RUN_COLUMNS = 16384 / PANEL_ROWS;
constexpr int PASS_TOKENS = 256;
// Weights are prefetched to the second-level cache, which can await more lines than the first.
constexpr int PREFETCH_BYTES = 8192;

struct TileTask {
    const uint8_t* panel;
    int columns;
    const ActivationBlock* inputs;
    int stride;            // from one of a token's blocks to the next
    float* totals;         // a row for each token, which is added to
    const uint8_t* ahead;  // weights that will be needed later
    int ahead_bytes;       // to prefetch for each step
};

// What a step of a whole panel takes up.
template <class F>
constexpr int STEP_BYTES = F::BYTES * PANEL_ROWS * STEP / F::WEIGHTS;

// Intel's hardware prefetcher follows each 4 KB page apart, and a core reads a quarter faster with
// several under way. So while one group of pages is read, this touches the first half of each page
// of the next group, line by line.
INLINE void start_next_pages(const uint8_t* at) {
    constexpr uintptr_t PAGE_BYTES = 4096, PAGES = 4, GROUP_BYTES = PAGES * PAGE_BYTES;
    const uintptr_t read = reinterpret_cast<uintptr_t>(at) % GROUP_BYTES;
    const uint8_t* line = at - read + GROUP_BYTES + read / (2 * PAGES);
    UNROLLED_FOR (uintptr_t page = 0; page < PAGES; page++)
        prefetch_to_l2(line + page * PAGE_BYTES);
}

template <int USUAL_BYTES>
INLINE void prefetch(const uint8_t*& ahead, int bytes) {
    if (!bytes) return;
    start_next_pages(ahead);
    if (bytes == USUAL_BYTES) {
        UNROLLED_FOR (int line = 0; line < USUAL_BYTES; line += 64) prefetch_to_l2(ahead + line);
    } else {
        ROLLED_FOR (int line = 0; line < bytes; line += 64) prefetch_to_l2(ahead + line);
    }
    ahead += bytes;
}

// The scales and minimums of V blocks of rows.
template <class F, int V>
struct Scales {
    Floats scale[V][F::WEIGHTS / F::GROUP], min[V][F::WEIGHTS / F::GROUP];
};

// Adds one step of V blocks of rows, times N tokens, to `totals`.
template <class F, int N, int V, class Block>
INLINE void add_step(const Block (&blocks)[V], const Scales<F, V>& scales, unsigned step,
                     const ActivationBlock* inputs, Floats (&totals)[N][V]) {
    constexpr int PARTS = STEP / SUM_WEIGHTS<F>, WORDS = SUM_WEIGHTS<F> / 4;
    UNROLLED_FOR (int part = 0; part < PARTS; part++) {
        const unsigned group = F::GROUP == STEP ? step : step * PARTS + part;
        Words sums[N][V];
        UNROLLED_FOR (int t = 0; t < N; t++) {
            UNROLLED_FOR (Words& sum : sums[t])
                sum = F::OFFSET ? splat_word(&inputs[t].corrections[part]) : Words{};
        }
        UNROLLED_FOR (int i = 0; i < WORDS; i++) {
            // The two halves of a byte come one after the other, so that it is loaded once.
            const int j = WORDS == 8 && F::WEIGHTS == STEP ? i / 2 + i % 2 * 4 : part * WORDS + i;
            Words codes[V];
            UNROLLED_FOR (int v = 0; v < V; v++) codes[v] = F::codes(blocks[v], step, j);
            UNROLLED_FOR (int t = 0; t < N; t++) {
                UNROLLED_FOR (int v = 0; v < V; v++)
                    sums[t][v] = add_dot(sums[t][v], codes[v], inputs[t].codes + 4 * j);
            }
        }
        UNROLLED_FOR (int t = 0; t < N; t++) {
            UNROLLED_FOR (int v = 0; v < V; v++) {
                Floats& total = totals[t][v];
                total = fma(dot_total(sums[t][v]), scales.scale[v][group] * inputs[t].scale, total);
                if (F::HAS_MIN) total = fma(-scales.min[v][group], splat(inputs[t].sum), total);
            }
        }
        if (F::WEIGHTS > STEP) Block::end_step();
    }
}

template <class F, int N, int V, class Block>
INLINE void add_blocks(const Block (&blocks)[V], TileTask& task, Floats (&totals)[N][V]) {
    // For one token, decoding is most of the work, and constant shifts make it cheaper. For more,
    // a loop keeps the code small.
    constexpr int STEPS = F::WEIGHTS / STEP, UNROLLED_STEPS = N == 1 ? STEPS : 1;
    Scales<F, V> scales;
    UNROLLED_FOR (int v = 0; v < V; v++) F::scales(blocks[v], scales.scale[v], scales.min[v]);
    ROLLED_FOR (unsigned turn = 0; turn < STEPS / UNROLLED_STEPS; turn++) {
        UNROLLED_FOR (int i = 0; i < UNROLLED_STEPS; i++, task.inputs += task.stride) {
            prefetch<STEP_BYTES<F> * V / ROW_VECTORS>(task.ahead, task.ahead_bytes);
            add_step<F>(blocks, scales, turn * UNROLLED_STEPS + i, task.inputs, totals);
        }
    }
}

template <class F, int N>
__attribute__((noinline)) void tile(TileTask task) {
    Floats totals[N][ROW_VECTORS];
    UNROLLED_FOR (int i = 0; i < N * ROW_VECTORS; i++)
        totals[i / ROW_VECTORS][i % ROW_VECTORS] = load<Floats>(task.totals + i * LANES);
    for (; task.columns > 0; task.columns -= F::WEIGHTS, task.panel += F::BYTES * PANEL_ROWS) {
        PackedBlock blocks[ROW_VECTORS];
        UNROLLED_FOR (int v = 0; v < ROW_VECTORS; v++) blocks[v] = {task.panel, v * LANES};
        add_blocks<F>(blocks, task, totals);
    }
    UNROLLED_FOR (int i = 0; i < N * ROW_VECTORS; i++)
        store(task.totals + i * LANES, totals[i / ROW_VECTORS][i % ROW_VECTORS]);
}

template <class F, int N = REGISTER_TOKENS>
INLINE void tile_of(int tokens, const TileTask& task) {
    if (tokens == N) return tile<F, N>(task);
    if constexpr (N > 1) tile_of<F, N - 1>(tokens, task);
}

// One token, times rows that are not packed.
template <class F>
void multiply_rows(const PanelTask& panel, float* out) {
    const PanelRows rows(panel.weights, panel.row_bytes, panel.rows);
    // Many short streams defeat the hardware's prefetcher, so the next rows are fetched in order.
    const uint8_t* ahead = panel.weights + LANES * panel.row_bytes;
    ROLLED_FOR (int row = 0; row < PANEL_ROWS; row += LANES) {
        TileTask task{nullptr,
                      panel.columns,
                      panel.activations,
                      1,
                      out,
                      ahead + row * panel.row_bytes,
                      STEP_BYTES<F> / ROW_VECTORS};
        Floats totals[1][1] = {};
        for (size_t begin = 0; task.columns > 0; task.columns -= F::WEIGHTS, begin += F::BYTES) {
            const RowsBlock<F> blocks[] = {{rows.starts + row, begin}};
            add_blocks<F>(blocks, task, totals);
        }
        store(out + row, totals[0][0]);
    }
}

template <class F>
void expand(const uint8_t* panel, int columns, uint8_t* __restrict out) {
    using E = ExpandedFrom<F>;
    constexpr int STEPS = F::WEIGHTS / STEP, PARTS = STEP / F::GROUP, GROUPS = STEPS * PARTS;
    for (; columns > 0;
         columns -= F::WEIGHTS, panel += F::BYTES * PANEL_ROWS, out += STEPS * STEP_BYTES<E>) {
        ROLLED_FOR (int row = 0; row < PANEL_ROWS; row += LANES) {
            const PackedBlock block{panel, row};
            Floats scale[GROUPS], min[GROUPS];
            F::scales(block, scale, min);
            UNROLLED_FOR (int step = 0; step < STEPS; step++) {
                const auto put = [&](int at, auto x) {
                    store(out + step * STEP_BYTES<E> + block.offset(at, 4, row), x);
                };
                UNROLLED_FOR (int j = 0; j < STEP / 4; j++) put(4 * j, F::codes(block, step, j));
                UNROLLED_FOR (int part = 0; part < PARTS; part++)
                    put(E::SCALES_AT + 4 * part, scale[step * PARTS + part]);
                if (F::HAS_MIN) put(E::MIN_AT, min[step]);
                block.end_step();
            }
        }
    }
}

// Adds some columns of the panel, times tokens [first, end), to `totals`.
template <class F>
INLINE void multiply_run(const PanelTask& task, const PanelRows& rows, int column, int columns,
                         int first, int end, float* totals) {
    const size_t begin = column / F::WEIGHTS * F::BYTES;
    const size_t row_bytes = columns / F::WEIGHTS * F::BYTES;
    uint8_t* const expanded = task.scratch;
    uint8_t* const packed = expanded + columns / STEP * STEP_BYTES<ExpandedFrom<F>>;
    TileTask part{task.weights + begin * PANEL_ROWS, columns, nullptr, 0, totals, nullptr, 0};
    part.ahead = part.panel + PANEL_ROWS * (task.packed ? row_bytes : task.row_bytes);
    if (!task.packed) {
        pack_blocks<F>(rows, begin, begin + row_bytes, packed);
        part.panel = packed;
    }
    const bool expands = end - first >= EXPAND_FROM_TOKENS<F>;
    if (expands) {
        expand<F>(part.panel, columns, expanded);
        part.panel = expanded;
    }

    // The tiles take turns to prefetch, so that reading goes on during all of them.
    const int tiles = (end - first + REGISTER_TOKENS - 1) / REGISTER_TOKENS;
    const int share = (STEP_BYTES<F> + 64 * tiles - 1) / (64 * tiles) * 64;
    for (int token = first, left = STEP_BYTES<F>; token < end;
         token += REGISTER_TOKENS, part.totals += REGISTER_TOKENS * PANEL_ROWS) {
        const int base = token - token % TILE_TOKENS, tokens = min(REGISTER_TOKENS, end - token);
        part.stride = min(TILE_TOKENS, task.tokens - base);
        part.inputs = task.activations + int64_t{base} * (task.columns / STEP) +
                      column / STEP * part.stride + (token - base);
        part.ahead_bytes = min(share, left);
        left -= part.ahead_bytes;
        if (expands) tile_of<ExpandedFrom<F>>(tokens, part);
        else tile_of<F>(tokens, part);
        part.ahead += columns / STEP * part.ahead_bytes;
    }
}

template <class F>
void multiply_pass(const PanelTask& task, int first, int end, float* totals) {
    if (task.tokens == 1 && !task.packed) return multiply_rows<F>(task, totals);
    std::memset(totals, 0, (end - first) * PANEL_ROWS * sizeof(float));
    if (task.packed && task.tokens <= REGISTER_TOKENS) {
        const uint8_t* ahead = task.weights + PREFETCH_BYTES;
        return tile_of<F>(task.tokens, {task.weights, task.columns, task.activations, task.tokens,
                                        totals, ahead, STEP_BYTES<F>});
    }
    // Packing does not prefetch, so with few tokens it takes short turns with the tiles, which do.
    const int run = !task.packed && task.tokens < 3 * REGISTER_TOKENS ? 256 : RUN_COLUMNS;
    const PanelRows rows(task.weights, task.row_bytes, task.rows);
    for (int column = 0; column < task.columns; column += run) {
        multiply_run<F>(task, rows, column, min(run, task.columns - column), first, end, totals);
    }
}

template <class F>
void multiply_quantised(const PanelTask& task) {
    alignas(64) float totals[PASS_TOKENS][PANEL_ROWS];
    for (int first = 0; first < task.tokens; first += PASS_TOKENS) {
        const int end = min(first + PASS_TOKENS, task.tokens);
        multiply_pass<F>(task, first, end, totals[0]);
        for (int t = first; t < end; t++) {
            float* out = task.outputs[t] + task.first_row;
            if (task.rows == PANEL_ROWS) std::memcpy(out, totals[t - first], sizeof totals[0]);
            else std::memcpy(out, totals[t - first], task.rows * sizeof(float));
        }
    }
}

template <class F>
constexpr ProductKernels quantised_kernels = {
    PANEL_ROWS, multiply_quantised<F>, quantise<SUM_WEIGHTS<F>, F::OFFSET>, pack<F>, unpack<F>};

}  // namespace
}  // namespace caravan
