// The kernels of one instruction set, as plain functions. kernel_set.cpp is compiled once for each
// set. Everything else is compiled for any x86-64, and only divides work and calls these.
#pragma once

#include "ggml_abi.h"

namespace caravan {

// Quantised weights are multiplied in panels of this many rows, with a row in each vector lane.
constexpr int PANEL_ROWS = 16;
// A tile multiplies a panel by up to this many tokens.
constexpr int TILE_TOKENS = 8;

// 32 of a token's inputs, quantised to eight bits.
struct ActivationBlock {
    static constexpr int SIZE = 32;
    int8_t codes[SIZE];
    float scale;
    float sum;  // of the dequantised inputs, for formats whose weights have a minimum
    // Weights are multiplied as unsigned codes. A sum that starts from here has their offset
    // taken out. The second is for formats with a scale for every 16 weights.
    int32_t corrections[2];
};

// Up to PANEL_ROWS rows of a matrix, times some tokens.
struct PanelTask {
    const uint8_t* weights;
    size_t row_bytes;
    int rows;
    int columns;
    bool packed;  // whether `weights` is a packed panel already, or rows as in the file
    int tokens;
    const float* const* inputs;
    // Quantised inputs: for each TILE_TOKENS tokens, block by block, and in a block token by token.
    const ActivationBlock* activations;
    float* const* outputs;
    int64_t first_row;  // where this panel's results go in each output
    uint8_t* scratch;   // of `panel_scratch_bytes`
};

// Room for a packed panel, and for a run of its columns with every weight expanded to a byte.
constexpr int EXPANDED_COLUMNS = 1024;
constexpr size_t EXPANDED_BYTES = 2 * PANEL_ROWS * EXPANDED_COLUMNS;
static inline size_t panel_scratch_bytes(size_t row_bytes) {
    return EXPANDED_BYTES + PANEL_ROWS * row_bytes;
}

struct ProductKernels {
    void (*multiply)(const PanelTask&);
    // The rest is null for floating-point weights, which are read as they lie in the file.
    // Writes every `stride`th block.
    void (*quantise)(const float* inputs, int blocks, ActivationBlock* out, int stride);
    void (*pack)(const uint8_t* rows, size_t row_bytes, uint8_t* panel);
    void (*unpack)(const uint8_t* panel, size_t row_bytes, uint8_t* rows);
};

// Attention reads the cache in pages. The cell at position p has slot p % PAGE_SLOTS.
constexpr int PAGE_SLOTS = 64;
constexpr int HEAD_SIZE_UNIT = 16;
constexpr int MAX_HEAD_SIZE = 576;

// A query's softmax over some of its cells. In memory, the weighted sum of their values follows.
struct alignas(64) SoftmaxState {
    float max;  // of the scores, in powers of two
    float sum;  // of 2^(score - max); zero until a cell has been seen
};
static inline size_t softmax_state_bytes(int value_size) {
    return sizeof(SoftmaxState) + value_size * sizeof(float);
}

struct Query {
    const float* vector;
    uint64_t visible;  // a bit for each slot
    SoftmaxState* state;
};

// Where one head's keys and values for a page lie.
struct PageRows {
    const int32_t* cells;  // for each slot
    const uint8_t *keys, *values;  // of cell 0
};

struct PageTask {
    ggml::Type key_type, value_type;
    int key_size, value_size;
    float scale;
    float soft_cap;  // or zero
    size_t key_stride, value_stride;  // from cell to cell
    PageRows rows;
    PageRows next_rows;  // to prefetch
    const Query* queries;
    int n_queries;
    float* scratch;  // PAGE_SLOTS * (key_size + value_size)
};

struct KernelSet {
    // Null for a type that is left to ggml.
    const ProductKernels* (*product)(ggml::Type);
    // Adds a page to the state of each query.
    void (*attend)(const PageTask&);
    void (*merge)(SoftmaxState* into, const SoftmaxState* later, int value_size);
    // `sink` is a score with no value, or minus infinity.
    void (*finish)(const SoftmaxState*, float sink, int value_size, float* out);
    // For benchmarks. Each returns how many bytes it read, or multiplications it did.
    double (*read_memory)(const uint8_t* data, size_t bytes);
    double (*multiply_int8)(int64_t turns);
    double (*multiply_floats)(int64_t turns);
};

extern const KernelSet avx2_kernels, avx_vnni_kernels, avx512_vnni_kernels;

}  // namespace caravan
