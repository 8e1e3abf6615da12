// Compiled once for each instruction set, with KERNEL_SET as the name of its table.

#include "float_product.h"
#include "logit_blocks.h"
#include "machine_limits.h"
#include "page_attention.h"
#include "quantised_product.h"

namespace caravan {
namespace {

const ProductKernels* product(ggml::Type type) {
    using ggml::Type;
    switch (type) {
        case Type::F32: return &float_kernels<F32>;
        case Type::F16: return &float_kernels<F16>;
        case Type::BF16: return &float_kernels<BF16>;
        case Type::Q4_0: return &quantised_kernels<Q4_0>;
        case Type::Q5_0: return &quantised_kernels<Q5_0>;
        case Type::Q8_0: return &quantised_kernels<Q8_0>;
        case Type::Q4_K: return &quantised_kernels<Q4_K>;
        case Type::Q5_K: return &quantised_kernels<Q5_K>;
        case Type::Q6_K: return &quantised_kernels<Q6_K>;
        case Type::IQ4_NL: return &quantised_kernels<IQ4_NL>;
        case Type::IQ4_XS: return &quantised_kernels<IQ4_XS>;
        case Type::MXFP4: return &quantised_kernels<MXFP4>;
    }
    return nullptr;
}

}  // namespace

const KernelSet KERNEL_SET = {product,       attend,         merge,      finish,
                              block_maxima,  block_at_least, block_mass, read_memory,
                              multiply_int8, multiply_floats};

}  // namespace caravan
