// Compiles only if the kernels' declarations agree with llama.cpp's own headers.

#include "ggml-backend-impl.h"
#include "llama-kv-cells.h"
#include "llama_caches.cpp"
#include "traits.h"

namespace ours = caravan::ggml;

#define SAME_PLACE(a, a_field, b, b_field) \
    static_assert(offsetof(a, a_field) == offsetof(b, b_field))
#define SAME_FIELD(a, b, field) SAME_PLACE(a, field, b, field)
#define SAME_TYPE(name) static_assert(int(ours::Type::name) == GGML_TYPE_##name)
#define SAME_OP(name) static_assert(int(ours::Op::name) == GGML_OP_##name)

SAME_TYPE(F32);
SAME_TYPE(F16);
SAME_TYPE(BF16);
SAME_TYPE(Q4_0);
SAME_TYPE(Q5_0);
SAME_TYPE(Q8_0);
SAME_TYPE(Q4_K);
SAME_TYPE(Q5_K);
SAME_TYPE(Q6_K);
SAME_TYPE(IQ4_NL);
SAME_TYPE(IQ4_XS);
SAME_TYPE(MXFP4);
SAME_OP(MUL_MAT);
SAME_OP(MUL_MAT_ID);
SAME_OP(FLASH_ATTN_EXT);
static_assert(ours::WEIGHTS_USAGE == GGML_BACKEND_BUFFER_USAGE_WEIGHTS);

static_assert(sizeof(ours::Tensor) == sizeof(ggml_tensor));
SAME_FIELD(ours::Tensor, ggml_tensor, buffer);
SAME_FIELD(ours::Tensor, ggml_tensor, ne);
SAME_FIELD(ours::Tensor, ggml_tensor, nb);
SAME_FIELD(ours::Tensor, ggml_tensor, op);
SAME_FIELD(ours::Tensor, ggml_tensor, op_params);
SAME_FIELD(ours::Tensor, ggml_tensor, src);
SAME_FIELD(ours::Tensor, ggml_tensor, view_src);
SAME_FIELD(ours::Tensor, ggml_tensor, view_offs);
SAME_FIELD(ours::Tensor, ggml_tensor, data);
SAME_FIELD(ours::Tensor, ggml_tensor, extra);

static_assert(sizeof(ours::BufferType) == sizeof(ggml_backend_buffer_type));
SAME_FIELD(ours::BufferType, ggml_backend_buffer_type_i, alloc_buffer);
SAME_FIELD(ours::BufferType, ggml_backend_buffer_type_i, get_alignment);
SAME_FIELD(ours::BufferType, ggml_backend_buffer_type_i, is_host);
SAME_FIELD(ours::BufferType, ggml_backend_buffer_type, device);
SAME_FIELD(ours::BufferType, ggml_backend_buffer_type, context);

static_assert(sizeof(ours::Buffer) == sizeof(ggml_backend_buffer));
SAME_FIELD(ours::Buffer, ggml_backend_buffer_i, set_tensor);
SAME_FIELD(ours::Buffer, ggml_backend_buffer_i, get_tensor);
SAME_FIELD(ours::Buffer, ggml_backend_buffer_i, cpy_tensor);
SAME_FIELD(ours::Buffer, ggml_backend_buffer, buft);
SAME_FIELD(ours::Buffer, ggml_backend_buffer, context);
SAME_FIELD(ours::Buffer, ggml_backend_buffer, usage);

static_assert(sizeof(ours::ComputeParams) == sizeof(ggml_compute_params));
SAME_FIELD(ours::ComputeParams, ggml_compute_params, nth);
SAME_FIELD(ours::ComputeParams, ggml_compute_params, wdata);
SAME_FIELD(ours::ComputeParams, ggml_compute_params, threadpool);

SAME_FIELD(caravan::Cells, llama_kv_cells, pos);
static_assert(std::is_same_v<caravan::CellPositions, decltype(llama_kv_cells::pos)>);
