// What the kernels know of ggml's binary interface.
//
// llama-cpp-python does not install ggml's internal headers, and is not present while Caravan is
// built. So the layouts are declared here, and functions are looked up when the library is loaded.
// tests/kernels/test_build.py compares these declarations with the pinned source.
#pragma once

#include <cstddef>
#include <cstdint>

namespace caravan::ggml {

enum class Type : int32_t {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q5_0 = 6,
    Q8_0 = 8,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ4_NL = 20,
    IQ4_XS = 23,
    BF16 = 30,
    MXFP4 = 39,
};

enum class Op : int32_t { NONE = 0, MUL_MAT = 28, MUL_MAT_ID = 29, FLASH_ATTN_EXT = 71 };

constexpr int32_t WEIGHTS_USAGE = 1;

struct Buffer;
struct BufferType;

struct Tensor {
    Type type;
    Buffer* buffer;
    int64_t ne[4];  // elements in each dimension
    size_t nb[4];   // strides in bytes
    Op op;
    int32_t op_params[16];
    int32_t flags;
    Tensor* src[10];
    Tensor* view_src;
    size_t view_offs;
    void* data;
    char name[64];
    void* extra;  // for the backend that holds the tensor
    char padding[8];

    template <class T = uint8_t>
    T* row(int64_t i1, int64_t i2 = 0, int64_t i3 = 0) const {
        return reinterpret_cast<T*>(static_cast<char*>(data) + i1 * nb[1] + i2 * nb[2] +
                                    i3 * nb[3]);
    }
    int64_t rows() const { return ne[1] * ne[2] * ne[3]; }
};

struct BufferType {
    const char* (*get_name)(BufferType*);
    Buffer* (*alloc_buffer)(BufferType*, size_t);
    void* alloc_buffer_n;
    size_t (*get_alignment)(BufferType*);
    void* size_functions[3];
    bool (*is_host)(BufferType*);
    void* device;
    void* context;
};

struct Buffer {
    void* lifetime_functions[4];
    void (*set_tensor)(Buffer*, Tensor*, const void* data, size_t offset, size_t size);
    void (*get_tensor)(Buffer*, const Tensor*, void* data, size_t offset, size_t size);
    void* strided_copy_functions[2];
    void* cpy_tensor;
    void* other_functions[5];
    BufferType* buft;
    void* context;
    size_t size;
    int32_t usage;
};

// What each of ggml's threads is given for an op.
struct ComputeParams {
    int ith, nth;  // this thread's index, and how many there are
    size_t wsize;
    void* wdata;
    void* threadpool;
    bool use_ref;
};

// An op's implementation. Returning false leaves the op to the next in line, and then to ggml.
struct TensorTraits {
    virtual ~TensorTraits() = default;
    virtual bool work_size(int threads, const Tensor* op, size_t& size) = 0;
    virtual bool compute_forward(ComputeParams* params, Tensor* op) = 0;
};

// The `context` of an entry in the CPU backend's list of extra buffer types.
struct ExtraBufferType {
    virtual ~ExtraBufferType() = default;
    virtual bool supports_op(void* device, const Tensor* op) = 0;
    virtual TensorTraits* get_tensor_traits(const Tensor* op) = 0;
};

// Returns once all the threads of an op have called it.
extern void (*barrier)(void* threadpool);

}  // namespace caravan::ggml
