// MUL_MAT and MUL_MAT_ID.
#pragma once

#include "kernel_set.h"

namespace caravan {

bool can_multiply(const KernelSet& kernels, const ggml::Tensor& op);
size_t product_work_bytes(const KernelSet& kernels, const ggml::Tensor& op, int threads);
void multiply(const KernelSet& kernels, const ggml::ComputeParams& params, const ggml::Tensor& op);

}  // namespace caravan
