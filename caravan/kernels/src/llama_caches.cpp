#include "llama_caches.h"

#include <dlfcn.h>

#include <set>
#include <string_view>
#include <typeinfo>

namespace caravan {
namespace {

// How `llama_memory_i` and `llama_kv_cells` begin.
struct Memory {
    virtual ~Memory() = default;
};
struct Cells {
    bool has_shift;
    std::set<uint32_t> used;
    CellPositions pos;
};

// The kinds of memory that hold other memory, and the methods that give it.
constexpr struct {
    std::string_view type;
    const char* getter;
} PARTS[] = {
    {"19llama_kv_cache_iswa", "_ZNK19llama_kv_cache_iswa8get_baseEv"},
    {"19llama_kv_cache_iswa", "_ZNK19llama_kv_cache_iswa7get_swaEv"},
    {"19llama_memory_hybrid", "_ZNK19llama_memory_hybrid12get_mem_attnEv"},
    {"24llama_memory_hybrid_iswa", "_ZNK24llama_memory_hybrid_iswa12get_mem_attnEv"},
};

template <class Result, class... Arguments>
auto method(void* llama, const char* name) {
    return reinterpret_cast<Result (*)(const void*, Arguments...)>(dlsym(llama, name));
}

void add_cache(void* llama, const void* cache, Attention& attention) {
    const auto layers =
        method<std::vector<uint32_t>>(llama, "_ZNK14llama_kv_cache13get_layer_idsEv");
    const auto keys_of =
        method<ggml::Tensor*, int32_t>(llama, "_ZNK14llama_kv_cache13get_k_storageEi");
    const auto cells_of = method<const Cells*, int32_t>(llama, "_ZNK14llama_kv_cache9get_cellsEi");
    if (!layers || !keys_of || !cells_of) return;
    for (uint32_t layer : layers(cache)) {
        const ggml::Tensor* keys = keys_of(cache, layer);
        if (!keys) continue;
        std::vector<const CellPositions*> streams;
        for (int32_t stream = 0; stream < keys->ne[2]; stream++) {
            streams.push_back(&cells_of(cache, stream)->pos);
            if (streams.back()->size() != size_t(keys->ne[1])) return;
        }
        attention.add_cache(keys, std::move(streams));
    }
}

}  // namespace

void add_caches(void* llama, const void* memory, Attention& attention) {
    if (!memory) return;
    const std::string_view type = typeid(*static_cast<const Memory*>(memory)).name();
    if (type == "14llama_kv_cache") return add_cache(llama, memory, attention);
    for (const auto& part : PARTS) {
        if (part.type != type) continue;
        if (const auto getter = method<const void*>(llama, part.getter))
            add_caches(llama, getter(memory), attention);
    }
}

}  // namespace caravan
