// FLASH_ATTN_EXT.
#pragma once

#include <list>
#include <unordered_map>

#include "page_table.h"

namespace caravan {

// The attention of one context, which computes one graph at a time.
class Attention {
  public:
    static bool can_attend(const ggml::Tensor& op);
    static size_t work_bytes(const ggml::Tensor& op, int threads);

    // Says where to find the positions of the cells in `keys`, for each of its streams.
    void add_cache(const ggml::Tensor* keys, std::vector<const CellPositions*> streams);
    // Call it before each graph, whose masks will be new.
    void forget_masks() { tables_.clear(); }
    // Returns false, on every thread, if the op's mask turns out to be one for ggml.
    bool attend(const KernelSet& kernels, const ggml::ComputeParams& params,
                const ggml::Tensor& op);

  private:
    // Layers that have the same mask share a table.
    struct Table {
        const ggml::Tensor *mask, *cell_lists;
        const CellPositions* positions;
        bool supported;
        std::vector<Segment> segments;
    };
    const Table& table_for(const ggml::Tensor& op);

    std::unordered_map<const ggml::Tensor*, std::vector<const CellPositions*>> caches_;
    std::list<Table> tables_;
    const Table* current_ = nullptr;
};

}  // namespace caravan
