// Weights that are packed into panels as they load.
#pragma once

#include "kernel_set.h"

namespace caravan {

// Null unless it is packed. Then the rows past the last whole panel stay as they are in the file.
const KernelSet* packed_by(const ggml::Tensor& weights);

// Copies `rows`, as they lie in the file, into the tensor. It is packed if its type allows.
void load_packed(const KernelSet& kernels, ggml::Tensor& weights, const uint8_t* rows,
                 size_t bytes);

// Puts a tensor back into ggml's layout, for a model that does more with it than multiply.
void unpack_in_place(ggml::Tensor& weights);

}  // namespace caravan
