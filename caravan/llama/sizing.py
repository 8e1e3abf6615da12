"""The context sizes that a replica's settings allow, and the options for a number of cells."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from caravan.cluster.memory_policy import MemoryPolicy
from caravan.cluster.specs import EngineSpec, Task
from caravan.cluster.status import Role
from caravan.llama.compatibility import MOST_SEPARATE_CACHES
from caravan.llama.devices import Device
from caravan.llama.errors import OptionError
from caravan.llama.host import share_of_memory_bytes
from caravan.llama.options import MAX_SEQUENCES, ContextOptions
from caravan.llama.outline import CELL_PADDING
from caravan.llama.slice_info import slice_info
from caravan.llama.weights import COMPRESSING_ARCHITECTURES, Weights

FEWEST_CELLS = 512
_USABLE_TOKENS = 4096  # layers leave a GPU before a context gets shorter than this
_BRANCHES = 2
_IDS_PER_SEAT = 4  # a finished sequence keeps its id for as long as it stays cached
# Each snapshot and each bookmark takes the memory of one more recurrent state.
_USUAL_SNAPSHOTS, _MOST_SNAPSHOTS = 3, 7
_SEATS_PER_BOOKMARK, _FEWEST_BOOKMARKS = 4, 2
_BATCH_TOKENS = 2048
_LONGEST_EMBEDDING_TOKENS = 8192  # an encoder's buffers grow with the square of this
# The most cells that a cache gets unasked, unless one sequence needs more.
_HOST_CELLS = 16_384  # llama.cpp touches the whole cache at start, so unused cells cost memory
_QUANTISED_CUDA_CELLS = 32_768  # CUDA converts all of such a cache to f16 at every step
_GPU_CELLS = 1 << 20  # each also takes the host's memory, for masks and bookkeeping
_HOST_RAM_TIER_SHARE = 0.2
_LARGEST_RAM_TIER_BYTES = 8 << 30
# These need a cache for each sequence. In a shared one MiniMax-M3 silently loses its sparse
# attention, and DeepSeek V4 allocates all of it again for every sequence id.
_UNSHARED_ARCHITECTURES = ("minimax-m3", *COMPRESSING_ARCHITECTURES)


class Sizes(NamedTuple):
    options: dict[str, Any]  # for Context
    ctx_size: int
    parallel: int
    branches: int = 0
    sequence_ids: int = 0  # the engine's; the context has more, for branches, twins and bookmarks
    memory: MemoryPolicy = MemoryPolicy()


class SizeRules:
    """The context sizes that one replica's settings and model allow, memory aside."""

    def __init__(
        self, spec: EngineSpec, model: Weights, task: Task, role: Role, has_head: bool = False
    ) -> None:
        self._spec, self._task, self._role = spec, task, role
        self._has_head = has_head
        self._slice = slice_info(model.metadata)
        self._window_tokens = model.window_tokens
        self._has_state = model.memory_kind == "recurrent"
        self._given = given = {"n_threads": spec.threads} | spec.context_options
        _check(spec, model, task, given)
        self.longest_tokens = spec.ctx_size or model.n_ctx_train or _HOST_CELLS
        self.is_stretched = self.longest_tokens > model.n_ctx_train
        if spec.most_cells and not (spec.ctx_size or spec.kv_cells):
            self.longest_tokens = min(self.longest_tokens, spec.most_cells)
        usual_parallel = 64 if spec.gpus or role == "draft" else 32
        self.most_parallel = spec.parallel or MOST_SEPARATE_CACHES.get(
            model.architecture, usual_parallel
        )
        self.usable_tokens = spec.ctx_size or min(self.longest_tokens, _USABLE_TOKENS)
        if task != "generate":
            if not (spec.ctx_size or spec.kv_cells):
                self.longest_tokens = min(self.longest_tokens, _LONGEST_EMBEDDING_TOKENS)
            self.usable_tokens = spec.ctx_size or min(self.longest_tokens, FEWEST_CELLS)
        self._unshared = task == "generate" and model.architecture in _UNSHARED_ARCHITECTURES
        # Any other memory spends a window, a state or a whole cache on every sequence id.
        self.ids_are_free = task != "generate" or (
            model.memory_kind == "attention" and not self._unshared
        )

    def cells_for(self, tokens: int, parallel: int) -> int:
        """The fewest with which one sequence can be that long."""
        caches = parallel if self._unshared else 1
        return math.ceil(tokens / CELL_PADDING) * CELL_PADDING * caches

    def wanted_cells(self, parallel: int, gpus: Sequence[Device]) -> int:
        """`gpus` are those that hold a part of the cache."""
        one = self.cells_for(self.longest_tokens, parallel)
        if self._task != "generate":
            return one
        most = _GPU_CELLS
        if not gpus or gpus[0].is_unified:
            most = _HOST_CELLS
        elif gpus[0].backend == "CUDA" and any(t.startswith("q") for t in self.cache_types):
            most = _QUANTISED_CUDA_CELLS
        most = min(most, self._spec.most_cells or most)
        return max(one, min(self.cells_for(self.longest_tokens * parallel, 1), most))

    @property
    def cache_types(self) -> tuple[Any, Any]:
        return self._given.get("type_k", "f16"), self._given.get("type_v", "f16")

    def sizes(self, cells: int, parallel: int) -> Sizes:
        if self._task != "generate":
            return self._for_pooling(cells, parallel)
        given = self._given
        batch_tokens = min(given.get("n_batch") or _BATCH_TOKENS, cells)
        most_ids = min(MAX_SEQUENCES, batch_tokens, given.get("n_outputs_max") or batch_tokens)
        if self._spec.parallel and parallel > most_ids:
            raise OptionError(
                f"parallel {parallel} is more than {most_ids}, the least of {MAX_SEQUENCES}, "
                "kv_cells, n_batch and n_outputs_max"
            )
        parallel = min(parallel, most_ids)
        if self._slice and self._window_tokens:
            parallel = self._with_room_for_twins(parallel, most_ids)
        memory = self._memory(cells, parallel, most_ids, batch_tokens)
        has_twins = bool(self._window_tokens) and memory.keeps_history
        most_own = (most_ids - 1) // 2 if has_twins else most_ids
        ids, spare_ids, branches = parallel, 0, 0
        if memory.keeps_history and not self._unshared:
            ids = min(most_own, _IDS_PER_SEAT * parallel + 16)
            if self._role == "target" and not (self._has_head or self._slice):
                branches = min(_BRANCHES, ids - parallel)
        if has_twins:
            spare_ids = ids + 1
        elif not (self._window_tokens or self._unshared):
            spare_ids = min(memory.bookmarks, most_ids - ids)
            # A sequence's tail is saved and restored through a free id, which a branch's is too.
            if memory.keeps_history and self._role == "target" and not branches:
                ids = max(parallel, min(ids, most_ids - 1))
                spare_ids = min(1, most_ids - ids)
        options = {
            "n_ctx": cells,
            "n_batch": batch_tokens,
            "n_seq_max": ids + spare_ids,
            "n_outputs_max": min(batch_tokens, max(ids + spare_ids, _IDS_PER_SEAT * parallel, 64)),
            "swa_full": False,
        }
        options |= given | {"kv_unified": not self._unshared}
        options |= {"swa_full": True} if has_twins else {}
        if self._slice:
            # Those beyond the spare ids are copies of the state, in the host's memory.
            memory = replace(memory, bookmarks=parallel if self._has_state else 0)
            options |= {} if self._slice.is_last else self._for_hidden_states(batch_tokens)
        options |= {"n_rs_seq": memory.snapshots} if memory.snapshots else {}
        ctx_size = min(self.longest_tokens, cells // parallel if self._unshared else cells)
        return Sizes(options, ctx_size, parallel, branches, ids - branches, memory)

    def _with_room_for_twins(self, parallel: int, most_ids: int) -> int:
        most = (most_ids - 1) // 2
        if most < (parallel if self._spec.parallel else 1):
            raise OptionError(
                f"parallel {parallel} is more than {most}: in stages, a model with a sliding "
                "window needs two sequence ids for each"
            )
        return min(parallel, most)

    def _for_hidden_states(self, batch_tokens: int) -> dict[str, Any]:
        """Every token is an output. As embeddings, each recurrent state would take a pass of its
        own over the weights, so those models give the rows that are meant for an MTP head."""
        return {
            "n_outputs_max": batch_tokens,
            "embeddings": not self._has_state,
            "pooling_type": "none",
        }

    def _memory(self, cells: int, parallel: int, most_ids: int, batch_tokens: int) -> MemoryPolicy:
        window, is_draft = self._window_tokens, self._role == "draft"
        # llama.cpp gives each sequence id a window, but never more cells than the whole cache has.
        micro_batch_tokens = self._given.get("n_ubatch", ContextOptions.n_ubatch)
        is_capped = window * parallel + micro_batch_tokens > cells
        # A draft takes back tokens from several decodes ago, and its cache is small.
        is_whole = is_capped or self._slice or self._given.get("swa_full", is_draft)
        if not self._has_state and (not window or (is_whole and 2 * parallel < most_ids)):
            return MemoryPolicy()
        spec, snapshots, bookmarks = self._spec, 0, parallel if is_draft else 0
        if self._has_state and not is_draft and spec.speculation not in ("off", 0):
            if isinstance(spec.speculation, int):
                snapshots = min(spec.speculation, _MOST_SNAPSHOTS)
            elif self._has_head or spec.has_draft_pool or spec.drafter:
                snapshots = _USUAL_SNAPSHOTS
            # With more, llama.cpp aborts.
            snapshots = max(0, min(snapshots, micro_batch_tokens - 2, batch_tokens - 2))
            bookmarks = min(parallel, max(_FEWEST_BOOKMARKS, parallel // _SEATS_PER_BOOKMARK))
        return MemoryPolicy(
            window_tokens=window,
            has_state=self._has_state,
            snapshots=0 if self._unshared or self._slice else snapshots,
            bookmarks=bookmarks,
            shares=self._unshared or not (window and is_capped),
        )

    def _for_pooling(self, cells: int, parallel: int) -> Sizes:
        """An input is pooled in one micro-batch, so that is what limits its length."""
        tokens = self._spec.kv_cells or min(cells, self.longest_tokens)
        options: dict[str, Any] = dict.fromkeys(("n_ctx", "n_batch", "n_ubatch"), tokens)
        options |= (
            {"embeddings": True}
            | ({"pooling_type": "rank"} if self._task == "rerank" else {})
            | self._given
        )
        limits = (options.get(name, tokens) for name in ("n_batch", "n_ubatch", "n_outputs_max"))
        longest = min(self.longest_tokens, tokens, *limits)  # every token is an output
        if longest < (ctx_size := self._spec.ctx_size or 0):
            raise OptionError(f"ctx_size {ctx_size} is above n_batch, n_ubatch or n_outputs_max")
        parallel = min(parallel, longest, MAX_SEQUENCES)
        return Sizes(options | {"n_seq_max": parallel}, longest, parallel, 0, parallel)


def ram_tier_bytes(spec: EngineSpec) -> int:
    share = share_of_memory_bytes(spec.memory_share) * _HOST_RAM_TIER_SHARE
    return min(int(share), _LARGEST_RAM_TIER_BYTES)


def _check(spec: EngineSpec, model: Weights, task: Task, given: dict[str, Any]) -> None:
    if not given.get("kv_unified", True):
        raise OptionError("kv_unified cannot be off: sequences share one cache")
    stretched = any(name.startswith(("rope_", "yarn_")) for name in given)
    if spec.ctx_size and spec.ctx_size > model.n_ctx_train > 0 and not stretched:
        raise OptionError(
            f"ctx_size {spec.ctx_size} is more than the {model.n_ctx_train} tokens that the model "
            "was trained on: lower it, or set RoPE scaling in the context options"
        )
    if spec.ctx_size and spec.kv_cells and spec.ctx_size > spec.kv_cells:
        raise OptionError(f"ctx_size {spec.ctx_size} does not fit in kv_cells {spec.kv_cells}")
    pooled = given.get("embeddings") or given.get("attention_type") == "non_causal"
    if pooled and task == "generate":
        raise OptionError("embeddings and non_causal attention need the task embed or rerank")
