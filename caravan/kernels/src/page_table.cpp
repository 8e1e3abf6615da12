#include "page_table.h"

#include <algorithm>
#include <cstring>
#include <map>

namespace caravan {
namespace {

using ggml::Tensor;

constexpr uint16_t HIDDEN = 0xFC00;  // minus infinity in F16
constexpr int32_t MAX_POSITION = 1 << 22;

enum class Outcome { DONE, UNSUPPORTED_MASK, UNUSABLE_POSITIONS };

class Builder {
  public:
    // Notes that the current token sees a cell. Fails if its position is taken, as in an image.
    bool see(int32_t cell, int32_t position) {
        const size_t index = position / PAGE_SLOTS;
        if (index >= seen_pages_.size()) seen_pages_.resize(index + 1);
        Page& seen = seen_pages_[index];
        const uint64_t bit = uint64_t{1} << position % PAGE_SLOTS;
        if (seen.used & bit) return false;
        if (!seen.used) touched_.push_back(index);
        seen.used |= bit;
        seen.cells[position % PAGE_SLOTS] = cell;
        return true;
    }

    void end_token(int token, int stream) {
        for (size_t index : touched_) {
            Page& seen = seen_pages_[index];
            seen.stream = stream;
            std::vector<Page>& pages = pages_[index];
            const auto found = std::find_if(pages.rbegin(), pages.rend(),
                                            [&](const Page& p) { return fits(seen, p); });
            Page& page = found == pages.rend() ? pages.emplace_back(seen) : *found;
            for (uint64_t added = seen.used & ~page.used; added; added &= added - 1) {
                page.cells[__builtin_ctzll(added)] = seen.cells[__builtin_ctzll(added)];
            }
            page.used |= seen.used;
            page.viewers.push_back({token, seen.used});
            seen.used = 0;
        }
        touched_.clear();
    }

    std::vector<Segment> finish() {
        std::vector<Segment> segments;
        size_t last = SIZE_MAX;
        for (auto& [index, pages] : pages_) {
            if (index / SEGMENT_PAGES != last) segments.emplace_back();
            last = index / SEGMENT_PAGES;
            for (Page& page : pages) {
                // Empty slots are read too, with a weight of zero, so they need a real cell.
                for (int slot = 0; slot < PAGE_SLOTS; slot++) {
                    if (!(page.used >> slot & 1))
                        page.cells[slot] = page.cells[__builtin_ctzll(page.used)];
                }
                segments.back().push_back(std::move(page));
            }
        }
        return segments;
    }

  private:
    // They must have a cell in common. Otherwise unrelated sequences could share a page, and an
    // infinite value of one, times a weight of zero, would reach the other.
    static bool fits(const Page& seen, const Page& page) {
        uint64_t common = seen.used & page.used;
        if (!common || seen.stream != page.stream) return false;
        if (!~common) return !std::memcmp(seen.cells, page.cells, sizeof page.cells);
        for (; common; common &= common - 1) {
            if (seen.cells[__builtin_ctzll(common)] != page.cells[__builtin_ctzll(common)])
                return false;
        }
        return true;
    }

    std::vector<Page> seen_pages_;  // what the current token sees, by position / PAGE_SLOTS
    std::vector<size_t> touched_;
    std::map<size_t, std::vector<Page>> pages_;
};

// An encoder has no cache: its columns are the batch's own tokens, input after input, and padding.
// A token's input begins where that of the first token that it sees does.
CellPositions positions_in_inputs(const Tensor& mask) {
    CellPositions positions(mask.ne[0]);
    for (int32_t token = 0; token < mask.ne[1]; token++) {
        const uint16_t* row = mask.row<uint16_t>(token);
        const int32_t first =
            std::find_if(row, row + token, [](uint16_t m) { return m != HIDDEN; }) - row;
        positions[token] = positions[first] + token - first;
    }
    return positions;
}

// Without `streams`, a cell's index stands in for its position.
Outcome build(const Tensor& op, const CellPositions* const* streams,
              std::vector<Segment>& segments) {
    const Tensor &queries = *op.src[0], &keys = *op.src[1], &mask = *op.src[3],
                 *cell_lists = op.src[5];
    Builder builder;
    for (int slice = 0; slice < queries.ne[3]; slice++) {
        const int stream = slice / (queries.ne[3] / keys.ne[3]);
        const int32_t* cells = cell_lists ? cell_lists->row<int32_t>(slice) : nullptr;
        const int32_t* positions = streams ? streams[stream]->data() : nullptr;
        for (int token = 0; token < queries.ne[1]; token++) {
            const uint16_t* row = mask.row<uint16_t>(token, 0, slice % mask.ne[3]);
            for (int32_t column = 0, columns = mask.ne[0]; column < columns; column++) {
                if (row[column] == HIDDEN) continue;
                if (row[column] & 0x7FFF) return Outcome::UNSUPPORTED_MASK;
                const int32_t cell = cells ? cells[column] : column;
                if (cell < 0) continue;
                const int32_t position = positions ? positions[cell] : cell;
                if (positions && (position < 0 || position > MAX_POSITION))
                    return Outcome::UNUSABLE_POSITIONS;
                if (!builder.see(cell, position)) return Outcome::UNUSABLE_POSITIONS;
            }
            builder.end_token(slice * queries.ne[1] + token, stream);
        }
    }
    segments = builder.finish();
    return Outcome::DONE;
}

}  // namespace

bool list_segments(const Tensor& op, const CellPositions* const* streams,
                   std::vector<Segment>& segments) {
    const Tensor &queries = *op.src[0], &mask = *op.src[3];
    CellPositions derived;
    const CellPositions* one_stream = &derived;
    if (!streams && !op.src[5] && queries.ne[3] == 1 &&
        mask.ne[0] == (mask.ne[1] + 255) / 256 * 256) {
        derived = positions_in_inputs(mask);
        streams = &one_stream;
    }
    Outcome outcome = build(op, streams, segments);
    if (outcome == Outcome::UNUSABLE_POSITIONS) outcome = build(op, nullptr, segments);
    return outcome == Outcome::DONE;
}

}  // namespace caravan
