// Divides attention into items of some tokens, some heads, and one segment or all of them.

#include "attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "team.h"

namespace caravan {
namespace {

using ggml::Tensor;

constexpr int ITEM_QUERIES = 256;  // their states stay in the second-level cache
constexpr int ITEMS_PER_THREAD = 4;
constexpr size_t MAX_SEGMENT_STATE_BYTES = 64 << 20;

float float_param(const Tensor& op, int index) {
    float value;
    std::memcpy(&value, op.op_params + index, sizeof value);
    return value;
}

struct Range {
    int begin, end;
};

// The states of a rectangle of tokens and query heads.
struct States {
    uint8_t* memory;
    size_t state_bytes;
    Range tokens, heads;

    SoftmaxState* at(int token, int head) const {
        const size_t index =
            size_t(token - tokens.begin) * (heads.end - heads.begin) + (head - heads.begin);
        return reinterpret_cast<SoftmaxState*>(memory + index * state_bytes);
    }
};

template <class Visit>
void for_each_query(Range tokens, Range heads, Visit visit) {
    for (int token = tokens.begin; token < tokens.end; token++) {
        for (int head = heads.begin; head < heads.end; head++) visit(token, head);
    }
}

// One thread's part in one op.
class Worker {
  public:
    Worker(const Tensor& op, Arena& arena, int threads, int thread)
        : queue(arena, threads, thread),
          op_(op),
          queries_(*op.src[0]),
          keys_(*op.src[1]),
          values_(*op.src[2]),
          threads_(threads),
          thread_(thread),
          tokens_(queries_.ne[1] * queries_.ne[3]),
          heads_(queries_.ne[2]),
          group_(heads_ / keys_.ne[2]),
          state_bytes_(softmax_state_bytes(values_.ne[0])) {
        const size_t item_queries = std::max(ITEM_QUERIES, group_);
        scratch_ = arena.take_own<float>(
            PAGE_SLOTS * (item_queries + std::max(keys_.ne[0], values_.ne[0])), threads, thread);
        page_queries_ = arena.take_own<Query>(item_queries, threads, thread);
        totals_ = arena.take_own<uint8_t>(item_queries * state_bytes_, threads, thread);
        partials_ = arena.take_own<uint8_t>(item_queries * state_bytes_, threads, thread);
        // A window can straddle one more segment than it would fill.
        const size_t segments = divide_up(op.src[3]->ne[0], SEGMENT_PAGES * PAGE_SLOTS) + 1;
        const bool has_items_enough =
            op.rows() >= int64_t{ITEM_QUERIES} * ITEMS_PER_THREAD * threads;
        segment_states_bytes_ = has_items_enough ? 0
                                                 : std::min(segments * op.rows() * state_bytes_,
                                                            MAX_SEGMENT_STATE_BYTES);
        segment_states_ = arena.take<uint8_t>(segment_states_bytes_);
    }

    void run(const KernelSet& kernels, const std::vector<Segment>& segments, void* threadpool) {
        kernels_ = &kernels;
        const int n_segments = segments.size(), kv_heads = keys_.ne[2];
        const bool splits =
            n_segments > 1 && n_segments * op_.rows() * state_bytes_ <= segment_states_bytes_;
        // An item has as many tokens as it can, since they share the decoding of a page. It has
        // as many heads as it can, since a cell's heads lie together in memory.
        int item_tokens = std::clamp(ITEM_QUERIES / group_, 1, tokens_);
        int item_heads = std::clamp(ITEM_QUERIES / (item_tokens * group_), 1, kv_heads);
        const auto items = [&] {
            return divide_up(tokens_, item_tokens) * divide_up(kv_heads, item_heads) *
                   (splits ? n_segments : 1);
        };
        while (item_heads > 1 && items() < ITEMS_PER_THREAD * threads_)
            item_heads = divide_up(item_heads, 2);
        while (item_tokens > 1 && items() < threads_) item_tokens = divide_up(item_tokens, 2);

        const int token_ranges = divide_up(tokens_, item_tokens),
                  head_ranges = divide_up(kv_heads, item_heads);
        queue.run(items(), [&](int64_t item) {
            const int token = item % token_ranges * item_tokens;
            const int kv_head = item / token_ranges % head_ranges * item_heads;
            const Range tokens{token, std::min(token + item_tokens, tokens_)};
            const Range heads{kv_head * group_, std::min((kv_head + item_heads) * group_, heads_)};
            if (splits) {
                const int segment = item / token_ranges / head_ranges;
                attend_segment(segments[segment], tokens, heads, segment_states(segment));
            } else {
                attend_all(segments, tokens, heads);
            }
        });
        if (!splits) return;
        ggml::barrier(threadpool);
        merge_segments(n_segments);
    }

    WorkQueue queue;

  private:
    States segment_states(int segment) const {
        return {segment_states_ + segment * op_.rows() * state_bytes_,
                state_bytes_,
                {0, tokens_},
                {0, heads_}};
    }

    void clear(SoftmaxState* state) const {
        std::memset(static_cast<void*>(state), 0, state_bytes_);
        state->max = -INFINITY;
    }

    void attend_all(const std::vector<Segment>& segments, Range tokens, Range heads) {
        const States totals{totals_, state_bytes_, tokens, heads},
            partials{partials_, state_bytes_, tokens, heads};
        for_each_query(tokens, heads, [&](int t, int h) { clear(totals.at(t, h)); });
        for (const Segment& segment : segments) {
            attend_segment(segment, tokens, heads, partials);
            for_each_query(tokens, heads, [&](int t, int h) {
                kernels_->merge(totals.at(t, h), partials.at(t, h), op_.ne[0]);
            });
        }
        for_each_query(tokens, heads, [&](int t, int h) { finish(totals.at(t, h), t, h); });
    }

    void merge_segments(int n_segments) {
        auto* total = reinterpret_cast<SoftmaxState*>(totals_);
        for (int64_t query = op_.rows() * thread_ / threads_;
             query < op_.rows() * (thread_ + 1) / threads_; query++) {
            const int token = query / heads_, head = query % heads_;
            clear(total);
            for (int s = 0; s < n_segments; s++)
                kernels_->merge(total, segment_states(s).at(token, head), op_.ne[0]);
            finish(total, token, head);
        }
    }

    void finish(const SoftmaxState* state, int token, int head) const {
        const float sink = op_.src[4] ? op_.src[4]->row<float>(0)[head] : -INFINITY;
        kernels_->finish(state, sink, op_.ne[0],
                         op_.row<float>(head, token % op_.ne[2], token / op_.ne[2]));
    }

    CacheView view_of(const Tensor& cache, int head, int stream) const {
        return {cache.type, int(cache.ne[0]), cache.row(0, head / group_, stream), cache.nb[1],
                cache.nb[2]};
    }

    void attend_segment(const Segment& pages, Range tokens, Range heads, const States& states) {
        for_each_query(tokens, heads, [&](int t, int h) { states.at(t, h)->sum = 0; });
        for (const Page& page : pages) {
            const auto before = [](const Page::Viewer& viewer, int token) {
                return viewer.token < token;
            };
            const auto first =
                std::lower_bound(page.viewers.begin(), page.viewers.end(), tokens.begin, before);
            const auto last = std::lower_bound(first, page.viewers.end(), tokens.end, before);
            if (first == last) continue;
            const int head_queries = (last - first) * group_;
            for (auto viewer = first; viewer != last; ++viewer) {
                const int slice = viewer->token / queries_.ne[1],
                          token = viewer->token % queries_.ne[1];
                Query* out = page_queries_ + (viewer - first) * group_;
                for (int head = heads.begin; head < heads.end;
                     head += group_, out += head_queries) {
                    for (int i = 0; i < group_; i++) {
                        SoftmaxState* state = states.at(viewer->token, head + i);
                        if (state->sum == 0) clear(state);
                        out[i] = {queries_.row<float>(token, head + i, slice), viewer->visible,
                                  state};
                    }
                }
            }
            PageTask task;
            task.keys = view_of(keys_, heads.begin, page.stream);
            task.values = view_of(values_, heads.begin, page.stream);
            task.heads = (heads.end - heads.begin) / group_;
            task.scale = float_param(op_, 0);
            task.soft_cap = float_param(op_, 2);
            task.cells = page.cells;
            task.next_cells = &page == &pages.back() ? page.cells : (&page)[1].cells;
            task.queries = page_queries_;
            task.head_queries = head_queries;
            task.scratch = scratch_;
            kernels_->attend(task);
        }
    }

    const Tensor &op_, &queries_, &keys_, &values_;
    const int threads_, thread_, tokens_, heads_, group_;
    const size_t state_bytes_;
    const KernelSet* kernels_ = nullptr;
    float* scratch_;
    Query* page_queries_;
    uint8_t *totals_, *partials_, *segment_states_;
    size_t segment_states_bytes_;
};

bool is_supported_cache(const Tensor& cache) {
    return (cache.type == ggml::Type::F16 || cache.type == ggml::Type::Q8_0) &&
           cache.ne[0] % HEAD_SIZE_UNIT == 0 && cache.ne[0] <= MAX_HEAD_SIZE &&
           cache.nb[0] <= cache.nb[1];
}

}  // namespace

bool Attention::can_attend(const Tensor& op) {
    if (op.op != ggml::Op::FLASH_ATTN_EXT || !op.rows()) return false;
    const Tensor &queries = *op.src[0], &keys = *op.src[1], &values = *op.src[2], *mask = op.src[3];
    const bool has_alibi = float_param(op, 1) != 0;
    return queries.type == ggml::Type::F32 && op.type == ggml::Type::F32 &&
           is_supported_cache(keys) && is_supported_cache(values) && keys.ne[2] == values.ne[2] &&
           keys.ne[3] == values.ne[3] && mask && mask->type == ggml::Type::F16 &&
           mask->ne[2] == 1 && !has_alibi;
}

size_t Attention::work_bytes(const Tensor& op, int threads) {
    Arena arena;
    Worker(op, arena, threads, 0);
    // More than ggml's own kernel takes, in case the mask is one for it.
    const size_t head_floats = op.src[1]->ne[0] + op.ne[0] + 64, heads = op.ne[1];
    return std::max(arena.bytes_needed(), threads * (heads + 256) * head_floats * sizeof(float));
}

void Attention::add_cache(const Tensor* keys, std::vector<const CellPositions*> streams) {
    caches_[keys] = std::move(streams);
}

const Attention::Table& Attention::table_for(const Tensor& op) {
    const Tensor& keys = *op.src[1];
    const Tensor* storage = keys.view_src ? keys.view_src : &keys;
    const CellPositions* const* streams = nullptr;
    if (const auto found = caches_.find(storage);
        found != caches_.end() && keys.nb[1] == storage->nb[1]) {
        streams = found->second.data() + keys.view_offs / storage->nb[2];
    }
    const CellPositions* positions = streams ? streams[0] : nullptr;
    for (const Table& table : tables_) {
        if (table.mask == op.src[3] && table.cell_lists == op.src[5] &&
            table.positions == positions)
            return table;
    }
    Table& table = tables_.emplace_back(Table{op.src[3], op.src[5], positions, false, {}});
    table.supported = list_segments(op, streams, table.segments);
    return table;
}

bool Attention::attend(const KernelSet& kernels, const ggml::ComputeParams& params,
                       const Tensor& op) {
    Arena arena(params.wdata);
    Worker worker(op, arena, params.nth, params.ith);
    worker.queue.reset();
    if (params.ith == 0) current_ = &table_for(op);
    ggml::barrier(params.threadpool);
    if (current_->supported) worker.run(kernels, current_->segments, params.threadpool);
    return current_->supported;
}

}  // namespace caravan
