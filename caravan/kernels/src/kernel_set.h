// The kernels of one instruction set, as plain functions. kernel_set.cpp is compiled once for each
// set. Everything else is compiled for any x86-64, and only divides work and calls these.
#pragma once

#include "ggml_abi.h"

namespace caravan {

// A tile multiplies a panel by up to this many tokens.
constexpr int TILE_TOKENS = 8;

// 32 of a token's inputs, quantised to eight bits.
struct ActivationBlock {
    static constexpr int SIZE = 32;
    int8_t codes[SIZE];
    float scale;
    float sum;  // of the dequantised inputs, for formats whose weights have a minimum
    // Weights are multiplied as unsigned codes. A sum that starts from here has their offset
    // taken out. The second is for formats that sum 16 weights at a time.
    int32_t corrections[2];
};

// Up to `panel_rows` rows of a matrix, times some tokens.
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

// Room for a panel of floats, or for a part of a quantised one both packed and expanded.
static inline size_t panel_scratch_bytes(int rows, int64_t columns) {
    return rows * (columns + 16) * sizeof(float);
}

struct ProductKernels {
    int panel_rows;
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
    float max;   // of the scores, in powers of two
    float sum;   // of 2^(score - max); zero until a cell has been seen
    float keep;  // within a page: the factor for what had been summed before it
};
static inline size_t softmax_state_bytes(int value_size) {
    return sizeof(SoftmaxState) + value_size * sizeof(float);
}

struct Query {
    const float* vector;
    uint64_t visible;  // a bit for each slot
    SoftmaxState* state;
};

// The keys or the values of some heads.
struct CacheView {
    ggml::Type type;
    int size;  // of a head
    const uint8_t* data;
    size_t cell_stride, head_stride;
};

struct PageTask {
    CacheView keys, values;
    int heads;
    float scale;
    float soft_cap;             // or zero
    const int32_t* cells;       // for each slot
    const int32_t* next_cells;  // of the page that comes next, to prefetch
    const Query* queries;       // head by head
    int head_queries;           // how many each head has
    // PAGE_SLOTS floats for each query, and for each dimension of a head.
    float* scratch;
};

// Sampling reads logits in blocks of this many tokens, which are also the blocks of its noise.
constexpr int BLOCK_TOKENS = 256;

// Sums of exp((logit - top) / temperature), over the logits above some value and over the rest.
struct Mass {
    float above, rest;
};

struct KernelSet {
    // Null for a type that is left to ggml.
    const ProductKernels* (*product)(ggml::Type);
    // Adds a page to the state of each query.
    void (*attend)(const PageTask&);
    void (*merge)(SoftmaxState* into, const SoftmaxState* later, int value_size);
    // `sink` is a score with no value, or minus infinity.
    void (*finish)(const SoftmaxState*, float sink, int value_size, float* out);
    // Returns false if a logit is NaN, and may if one is huge.
    bool (*block_maxima)(const float* logits, int blocks, float* maxima);
    // Lists the places in a block that reach the floor, in order, and returns how many there are.
    int (*block_at_least)(const float* block, float floor, uint8_t* places);
    Mass (*block_mass)(const float* block, float top, float temperature, float divide);
    // For benchmarks. Each returns how many bytes it read, or multiplications it did.
    double (*read_memory)(const uint8_t* data, size_t bytes);
    double (*multiply_int8)(int64_t turns);
    double (*multiply_floats)(int64_t turns);
};

extern const KernelSet avx2_kernels, avx_vnni_kernels, avx512_vnni_kernels;

}  // namespace caravan
