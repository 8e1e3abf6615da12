// Finds the positions of a context's cells, which llama.cpp's C API does not give.
#pragma once

#include "attention.h"

namespace caravan {

// `llama` is libllama's handle, and `memory` a llama_memory_t. Kinds of memory that this does not
// know are skipped. Positions only decide the order of a sum, so attention is right without them,
// but no longer the same to the last bit wherever the cells lie.
void add_caches(void* llama, const void* memory, Attention& attention);

}  // namespace caravan
