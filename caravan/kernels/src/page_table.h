// Which cells each token of a batch attends to, arranged in pages by position.
//
// llama.cpp puts a token in any free cell, so the order of cells depends on other traffic. The
// order of positions does not. Summing in that order is what makes attention exact.
#pragma once

#include <vector>

#include "kernel_set.h"

namespace caravan {

// The position of each cell of a cache.
using CellPositions = std::vector<int32_t>;

// Cells at PAGE_SLOTS consecutive positions. Tokens that have the same cells there share a page.
struct Page {
    struct Viewer {
        int token;
        uint64_t visible;  // a bit for each slot
    };
    int32_t cells[PAGE_SLOTS];
    uint64_t used;
    int stream;                   // of a cache that is not unified
    std::vector<Viewer> viewers;  // in the batch's order
};

// A query's sum over a segment starts afresh, and the segments are then merged in order. That
// lets threads take different segments of one sequence, and get the same result as one would.
constexpr int SEGMENT_PAGES = 4;
using Segment = std::vector<Page>;  // in order of position

// The segments that any token sees, in order. `streams` has the positions for each stream of the
// op's keys, or is null. Returns false for a mask that does more than hide cells.
bool list_segments(const ggml::Tensor& op, const CellPositions* const* streams,
                   std::vector<Segment>& segments);

}  // namespace caravan
