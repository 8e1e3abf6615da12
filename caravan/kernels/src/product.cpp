// Both ops come down to a list of matrices, each with the tokens that it multiplies. The threads
// quantise those tokens, and then share out the matrices' panels.

#include "product.h"

#include <algorithm>
#include <utility>

#include "team.h"
#include "weights.h"

namespace caravan {
namespace {

using ggml::Tensor;

struct Matrix {
    const uint8_t* weights;
    int first_token, tokens;
};

// One thread's view of the work buffer. The lists are short, so each thread makes its own, and
// none waits for another to.
struct Workspace {
    Workspace(const ProductKernels& kernels, const Tensor& op, Arena& arena, int threads,
              int thread)
        : queue(arena, threads, thread) {
        const Tensor& weights = *op.src[0];
        const int64_t tokens = op.rows(), blocks = weights.ne[0] / ActivationBlock::SIZE;
        activations = arena.take<ActivationBlock>(kernels.quantise ? tokens * blocks : 0);
        scratch = arena.take_own<uint8_t>(panel_scratch_bytes(kernels.panel_rows, weights.ne[0]),
                                          threads, thread);
        const int64_t most = op.op == ggml::Op::MUL_MAT ? op.ne[2] * op.ne[3] : weights.ne[2];
        matrices = arena.take_own<Matrix>(most, threads, thread);
        inputs = arena.take_own<const float*>(tokens, threads, thread);
        outputs = arena.take_own<float*>(tokens, threads, thread);
    }

    WorkQueue queue;
    ActivationBlock* activations;
    uint8_t* scratch;
    Matrix* matrices;
    const float** inputs;
    float** outputs;
};

// Returns how many matrices there are. Batches that share one are multiplied together.
int list_batches(const Tensor& op, Workspace& space) {
    const Tensor &weights = *op.src[0], &inputs = *op.src[1];
    int count = 0, token = 0;
    for (int64_t i3 = 0; i3 < op.ne[3]; i3++) {
        for (int64_t i2 = 0; i2 < op.ne[2]; i2++) {
            const uint8_t* matrix =
                weights.row(0, i2 / (op.ne[2] / weights.ne[2]), i3 / (op.ne[3] / weights.ne[3]));
            if (!count || space.matrices[count - 1].weights != matrix)
                space.matrices[count++] = {matrix, token, 0};
            space.matrices[count - 1].tokens += op.ne[1];
            for (int64_t i1 = 0; i1 < op.ne[1]; i1++, token++) {
                space.inputs[token] = inputs.row<float>(i1, i2, i3);
                space.outputs[token] = op.row<float>(i1, i2, i3);
            }
        }
    }
    return count;
}

// Sorts the tokens by expert, and returns how many experts have any.
int list_experts(const Tensor& op, Workspace& space, bool clears_unrouted) {
    const Tensor &weights = *op.src[0], &inputs = *op.src[1], &ids = *op.src[2];
    Matrix* const experts = space.matrices;
    for (int64_t e = 0; e < weights.ne[2]; e++) experts[e] = {weights.row(0, e), 0, 0};
    for (int64_t token = 0; token < ids.ne[1]; token++) {
        for (int64_t choice = 0; choice < ids.ne[0]; choice++) {
            if (const int32_t id = ids.row<int32_t>(token)[choice]; id >= 0) experts[id].tokens++;
        }
    }
    for (int e = 0, total = 0; e < weights.ne[2]; e++) {
        experts[e].first_token = total;
        total += std::exchange(experts[e].tokens, 0);
    }
    for (int64_t token = 0; token < ids.ne[1]; token++) {
        for (int64_t choice = 0; choice < ids.ne[0]; choice++) {
            float* output = op.row<float>(choice, token);
            if (const int32_t id = ids.row<int32_t>(token)[choice]; id >= 0) {
                const int at = experts[id].first_token + experts[id].tokens++;
                space.inputs[at] = inputs.row<float>(choice % inputs.ne[1], token);
                space.outputs[at] = output;
            } else if (clears_unrouted) {
                std::fill_n(output, op.ne[0], 0.0f);
            }
        }
    }
    return std::remove_if(experts, experts + weights.ne[2],
                          [](const Matrix& e) { return !e.tokens; }) -
           experts;
}

// A thread takes the same columns of every token, so that no two write to one cache line.
void quantise_share(const ProductKernels& kernels, const ggml::ComputeParams& params,
                    const Workspace& space, const Matrix& matrix, int64_t blocks) {
    const int begin = blocks * params.ith / params.nth,
              end = blocks * (params.ith + 1) / params.nth;
    for (int token = 0; token < matrix.tokens; token++) {
        const int tile = token - token % TILE_TOKENS,
                  stride = std::min(TILE_TOKENS, matrix.tokens - tile);
        ActivationBlock* out =
            space.activations + (matrix.first_token + tile) * blocks + (token - tile);
        kernels.quantise(space.inputs[matrix.first_token + token] + begin * ActivationBlock::SIZE,
                         end - begin, out + begin * stride, stride);
    }
}

// Panels differ between instruction sets, so packed weights stay with the set that packed them.
const ProductKernels& kernels_for(const KernelSet& set, const Tensor& weights) {
    const KernelSet* packer = packed_by(weights);
    return *(packer ? *packer : set).product(weights.type);
}

}  // namespace

bool can_multiply(const KernelSet& kernels, const Tensor& op) {
    if (op.op != ggml::Op::MUL_MAT && op.op != ggml::Op::MUL_MAT_ID) return false;
    const Tensor &weights = *op.src[0], &inputs = *op.src[1];
    const bool has_hint = op.op == ggml::Op::MUL_MAT && op.op_params[1];  // of a quicker way
    return kernels.product(weights.type) && !has_hint && weights.nb[0] <= weights.nb[1] &&
           inputs.type == ggml::Type::F32 && inputs.nb[0] == sizeof(float) &&
           op.type == ggml::Type::F32;
}

size_t product_work_bytes(const KernelSet& kernels, const Tensor& op, int threads) {
    Arena arena;
    Workspace(kernels_for(kernels, *op.src[0]), op, arena, threads, 0);
    return arena.bytes_needed();
}

void multiply(const KernelSet& set, const ggml::ComputeParams& params, const Tensor& op) {
    const Tensor& weights = *op.src[0];
    const ProductKernels& kernels = kernels_for(set, weights);
    Arena arena(params.wdata);
    Workspace space(kernels, op, arena, params.nth, params.ith);
    const int matrices = op.op == ggml::Op::MUL_MAT ? list_batches(op, space)
                                                    : list_experts(op, space, params.ith == 0);
    const int64_t blocks = weights.ne[0] / ActivationBlock::SIZE,
                  panels = divide_up(weights.ne[1], kernels.panel_rows);
    for (int m = 0; kernels.quantise && m < matrices; m++)
        quantise_share(kernels, params, space, space.matrices[m], blocks);
    space.queue.reset();
    ggml::barrier(params.threadpool);

    const bool packed = packed_by(weights);
    space.queue.run(matrices * panels, [&](int64_t item) {
        const Matrix& matrix = space.matrices[item / panels];
        PanelTask task;
        task.first_row = item % panels * kernels.panel_rows;
        task.row_bytes = weights.nb[1];
        task.weights = matrix.weights + task.first_row * task.row_bytes;
        task.rows = std::min<int64_t>(kernels.panel_rows, weights.ne[1] - task.first_row);
        task.columns = weights.ne[0];
        task.packed = packed && task.rows == kernels.panel_rows;
        task.tokens = matrix.tokens;
        task.inputs = space.inputs + matrix.first_token;
        task.activations = space.activations + matrix.first_token * blocks;
        task.outputs = space.outputs + matrix.first_token;
        task.scratch = space.scratch;
        kernels.multiply(task);
    });
}

}  // namespace caravan
