// Plugs the kernels into ggml's CPU backend, and gives loader.py its functions.
//
// The backend keeps a list of extra buffer types. An entry can own weights, and is offered every
// op. Ours takes part only for a thread that has entered a `Dispatcher`, so each model can choose,
// and other users of llama.cpp in the process see no change.

#include <cpuid.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "llama_caches.h"
#include "product.h"
#include "sampling.h"
#include "weights.h"

namespace caravan {

void (*ggml::barrier)(void*);

namespace {

using ggml::Tensor;

void* llama = nullptr;
ggml::BufferType packed_buffer_type, *cpu_buffer_type;

bool is_ours(const ggml::Buffer& buffer) { return buffer.buft == &packed_buffer_type; }

// llama.cpp does not mark a LoRA adapter's buffer as weights, so its matrices are told by name.
bool is_of_adapter(const Tensor& tensor) {
    const char* suffix = std::strrchr(tensor.name, '.');
    return suffix && (!std::strcmp(suffix, ".lora_a") || !std::strcmp(suffix, ".lora_b"));
}

// What one model's loading, or one context's graphs, are to use.
struct Dispatcher {
    // Only weights: other products, such as attention's without flash attention, have their
    // operands in layouts that these kernels are not tuned for.
    bool takes_product(const Tensor& op) const {
        if (!multiplies || !can_multiply(kernels, op)) return false;
        const ggml::Buffer* buffer = op.src[0]->buffer;
        if (!buffer) return false;
        if (buffer->usage != ggml::WEIGHTS_USAGE && !is_of_adapter(*op.src[0])) return false;
        return is_ours(*buffer) || (buffer->buft->is_host && buffer->buft->is_host(buffer->buft));
    }

    bool compute(ggml::ComputeParams* params, Tensor* op) {
        if (op->op == ggml::Op::FLASH_ATTN_EXT) return attention.attend(kernels, *params, *op);
        multiply(kernels, *params, *op);
        return true;
    }

    const KernelSet& kernels;
    const bool multiplies, releases_source;
    Attention attention;
};

thread_local Dispatcher* entered = nullptr;

bool may_take(const Tensor& op) {
    return op.op == ggml::Op::MUL_MAT || op.op == ggml::Op::MUL_MAT_ID ||
           op.op == ggml::Op::FLASH_ATTN_EXT;
}

// Before every graph, ggml asks for each op's work size on the calling thread. That is where an op
// is given to the entered dispatcher, in its `extra`, which ggml's other threads then read.
struct Hook final : ggml::ExtraBufferType, ggml::TensorTraits {
    bool supports_op(void*, const Tensor* op) override {
        // A weight that has loaded supports anything, since it is unpacked for what we do not take.
        for (const Tensor* source : op->src) {
            const ggml::Buffer* buffer = source ? source->buffer : nullptr;
            if (buffer && is_ours(*buffer) && buffer->usage == ggml::WEIGHTS_USAGE) return true;
        }
        // Otherwise llama.cpp is asking where to put a weight.
        return entered && entered->multiplies && can_multiply(entered->kernels, *op) &&
               entered->kernels.product(op->src[0]->type)->pack;
    }
    TensorTraits* get_tensor_traits(const Tensor*) override { return this; }

    bool work_size(int threads, const Tensor* op, size_t& size) override {
        const bool multiplies = entered && entered->takes_product(*op);
        const bool attends = entered && Attention::can_attend(*op);
        for (Tensor* source : op->src) {
            if (!source || (multiplies && source == op->src[0] && !source->view_src)) continue;
            Tensor& whole = source->view_src ? *source->view_src : *source;
            if (packed_by(whole)) unpack_in_place(whole);
        }
        if (may_take(*op))
            const_cast<Tensor*>(op)->extra = multiplies || attends ? entered : nullptr;
        if (multiplies) size = product_work_bytes(entered->kernels, *op, threads);
        if (attends) {
            entered->attention.forget_masks();
            size = Attention::work_bytes(*op, threads);
        }
        return multiplies || attends;
    }
    bool compute_forward(ggml::ComputeParams* params, Tensor* op) override {
        return may_take(*op) && op->extra &&
               static_cast<Dispatcher*>(op->extra)->compute(params, op);
    }
} hook;

void advise(const void* data, size_t bytes, int advice) {
    const uintptr_t page = sysconf(_SC_PAGESIZE), at = reinterpret_cast<uintptr_t>(data);
    const uintptr_t begin = (at + page - 1) / page * page, end = (at + bytes) / page * page;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, advice);
}

ggml::Buffer* allocate(ggml::BufferType* type, size_t bytes) {
    ggml::Buffer* buffer = cpu_buffer_type->alloc_buffer(cpu_buffer_type, bytes);
    if (!buffer) return nullptr;
    advise(buffer->context, bytes, MADV_HUGEPAGE);
    buffer->buft = type;
    // llama.cpp sets a weight once, and whole.
    buffer->set_tensor = [](ggml::Buffer*, Tensor* weights, const void* data, size_t, size_t size) {
        load_packed(entered->kernels, *weights, static_cast<const uint8_t*>(data), size);
        if (entered->releases_source) advise(data, size, MADV_DONTNEED);
    };
    buffer->get_tensor = [](ggml::Buffer*, const Tensor* weights, void* data, size_t offset,
                            size_t size) {
        unpack_in_place(const_cast<Tensor&>(*weights));
        std::memcpy(data, weights->row(0) + offset, size);
    };
    buffer->cpy_tensor = nullptr;
    return buffer;
}

template <class Function>
Function* find(void* library, const char* name) {
    return reinterpret_cast<Function*>(dlsym(library, name));
}

}  // namespace
}  // namespace caravan

using namespace caravan;

#pragma GCC visibility push(default)
extern "C" {

const char* caravan_source_digest() { return SOURCE_DIGEST; }

// Null if this CPU cannot run the set.
const KernelSet* caravan_kernel_set(const char* name) {
    unsigned eax = 0, ebx, ecx, edx;
    const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
    const bool avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 4;
    const bool avx512 = __builtin_cpu_supports("avx512vnni") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
    if (!avx2) return nullptr;
    if (!std::strcmp(name, "AVX-512 VNNI")) return avx512 ? &avx512_vnni_kernels : nullptr;
    if (!std::strcmp(name, "AVX-VNNI")) return avx_vnni ? &avx_vnni_kernels : nullptr;
    return std::strcmp(name, "AVX2") ? nullptr : &avx2_kernels;
}

// Call it once, before any model loads. `in_cpu_backend` is any address in the CPU backend's
// library, of which a build may have several. Returns whether all that it needs was there.
bool caravan_install(void* libllama, void* in_cpu_backend, void* cpu_device) {
    Dl_info info;
    void* backend =
        dladdr(in_cpu_backend, &info) ? dlopen(info.dli_fname, RTLD_NOW | RTLD_NOLOAD) : nullptr;
    if (!backend) return false;
    const auto list = find<std::vector<ggml::BufferType*>&()>(
        backend, "_Z39ggml_backend_cpu_get_extra_buffer_typesv");
    const auto plain_type = find<ggml::BufferType*()>(backend, "ggml_backend_cpu_buffer_type");
    ggml::barrier = find<void(void*)>(backend, "ggml_barrier");
    if (!list || !plain_type || !ggml::barrier) return false;
    llama = libllama;
    cpu_buffer_type = plain_type();
    packed_buffer_type.get_name = [](ggml::BufferType*) { return "CPU_CARAVAN"; };
    packed_buffer_type.alloc_buffer = allocate;
    packed_buffer_type.get_alignment = [](ggml::BufferType*) { return size_t{64}; };
    packed_buffer_type.device = cpu_device;
    packed_buffer_type.context = static_cast<ggml::ExtraBufferType*>(&hook);
    list().insert(list().begin(), &packed_buffer_type);
    return true;
}

void* caravan_packed_buffer_type() { return &packed_buffer_type; }

// `releases_source` says that weights come from a mapped file, whose pages can go once packed.
Dispatcher* caravan_open(const KernelSet* kernels, bool multiplies, bool releases_source) {
    return new Dispatcher{*kernels, multiplies, releases_source, {}};
}
void caravan_close(Dispatcher* dispatcher) { delete dispatcher; }
void caravan_enter(Dispatcher* dispatcher) { entered = dispatcher; }
void caravan_add_memory(Dispatcher* dispatcher, const void* memory) {
    add_caches(llama, memory, dispatcher->attention);
}

void caravan_sample(const KernelSet* kernels, const Draw* draws, int count, int32_t* tokens,
                    RunOnTeam* run_on_team, int threads) {
    sample(*kernels, draws, count, tokens, run_on_team, threads);
}

double caravan_read_memory(const KernelSet* kernels, const uint8_t* data, size_t bytes) {
    return kernels->read_memory(data, bytes);
}
double caravan_multiply_int8(const KernelSet* kernels, int64_t turns) {
    return kernels->multiply_int8(turns);
}
double caravan_multiply_floats(const KernelSet* kernels, int64_t turns) {
    return kernels->multiply_floats(turns);
}
}
#pragma GCC visibility pop
