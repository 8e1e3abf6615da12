#include "weights.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <vector>

namespace caravan {
namespace {

// Calls `visit(offset, rows)` for each whole panel, and for the rows left over in each matrix.
template <class Visit>
void for_each_panel(const ggml::Tensor& weights, int panel_rows, Visit visit) {
    for (int64_t matrix = 0; matrix < weights.ne[2] * weights.ne[3]; matrix++) {
        for (int64_t row = 0; row < weights.ne[1]; row += panel_rows) {
            visit(matrix * weights.nb[2] + row * weights.nb[1],
                  std::min<int64_t>(panel_rows, weights.ne[1] - row));
        }
    }
}

}  // namespace

const KernelSet* packed_by(const ggml::Tensor& weights) {
    for (const KernelSet* set : {&avx512_vnni_kernels, &avx_vnni_kernels, &avx2_kernels})
        if (weights.extra == set) return set;
    return nullptr;
}

void load_packed(const KernelSet& kernels, ggml::Tensor& weights, const uint8_t* rows,
                 size_t bytes) {
    const ProductKernels* product = kernels.product(weights.type);
    if (!product || !product->pack) {
        std::memcpy(weights.data, rows, bytes);
        return;
    }
    for_each_panel(weights, product->panel_rows, [&](size_t offset, int64_t count) {
        uint8_t* out = weights.row(0) + offset;
        if (count == product->panel_rows) product->pack(rows + offset, weights.nb[1], out);
        else std::memcpy(out, rows + offset, count * weights.nb[1]);
    });
    weights.extra = const_cast<KernelSet*>(&kernels);
}

void unpack_in_place(ggml::Tensor& weights) {
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    const KernelSet* packer = packed_by(weights);
    if (!packer) return;
    const ProductKernels& product = *packer->product(weights.type);
    std::vector<uint8_t> rows(product.panel_rows * weights.nb[1]);
    for_each_panel(weights, product.panel_rows, [&](size_t offset, int64_t count) {
        if (count < product.panel_rows) return;
        product.unpack(weights.row(0) + offset, weights.nb[1], rows.data());
        std::memcpy(weights.row(0) + offset, rows.data(), rows.size());
    });
    weights.extra = nullptr;
}

}  // namespace caravan
