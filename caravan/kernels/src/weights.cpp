#include "weights.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <vector>

namespace caravan {
namespace {

char packed_mark;  // a packed tensor's `extra` points here

// Calls `visit(offset, rows)` for each whole panel, and for the rows left over in each matrix.
template <class Visit>
void for_each_panel(const ggml::Tensor& weights, Visit visit) {
    for (int64_t matrix = 0; matrix < weights.ne[2] * weights.ne[3]; matrix++) {
        for (int64_t row = 0; row < weights.ne[1]; row += PANEL_ROWS) {
            visit(matrix * weights.nb[2] + row * weights.nb[1],
                  std::min<int64_t>(PANEL_ROWS, weights.ne[1] - row));
        }
    }
}

}  // namespace

bool is_packed(const ggml::Tensor& weights) { return weights.extra == &packed_mark; }

void load_packed(const KernelSet& kernels, ggml::Tensor& weights, const uint8_t* rows,
                 size_t bytes) {
    const ProductKernels* product = kernels.product(weights.type);
    if (!product || !product->pack) {
        std::memcpy(weights.data, rows, bytes);
        return;
    }
    for_each_panel(weights, [&](size_t offset, int64_t count) {
        uint8_t* out = weights.row(0) + offset;
        if (count == PANEL_ROWS) product->pack(rows + offset, weights.nb[1], out);
        else std::memcpy(out, rows + offset, count * weights.nb[1]);
    });
    weights.extra = &packed_mark;
}

void unpack_in_place(ggml::Tensor& weights) {
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    if (!is_packed(weights)) return;
    std::vector<uint8_t> rows(PANEL_ROWS * weights.nb[1]);
    for_each_panel(weights, [&](size_t offset, int64_t count) {
        if (count < PANEL_ROWS) return;
        // The layout is the same for every instruction set.
        avx2_kernels.product(weights.type)
            ->unpack(weights.row(0) + offset, weights.nb[1], rows.data());
        std::memcpy(weights.row(0) + offset, rows.data(), rows.size());
    });
    weights.extra = nullptr;
}

}  // namespace caravan
