"""Chooses the sizes that the settings leave open, from the model and its share of the device."""

import math
from typing import Any, NamedTuple

from caravan.cluster.specs import EngineSpec, Task
from caravan.llama.devices import list_devices
from caravan.llama.errors import OptionError
from caravan.llama.footprint import (
    GPU_BUFFER_BYTES,
    GPU_HEADROOM,
    Card,
    Footprint,
    Room,
    card_shares,
)
from caravan.llama.host import available_memory_bytes
from caravan.llama.model import Model
from caravan.llama.options import MAX_SEQUENCES
from caravan.llama.shape import read_header

_BRANCHES = 2
_IDS_PER_SEAT = 4  # a finished sequence keeps its id for as long as it stays cached
_BATCH_TOKENS = 2048
_LONGEST_EMBEDDING_TOKENS = 8192  # an encoder's buffers grow with the square of this
_FEWEST_CELLS = 512
_HOST_CELLS = 16_384  # llama.cpp touches the whole cache at start, so a host gets no more than use
_HOST_KV_SHARE = 0.5
_HOST_RAM_TIER_SHARE = 0.2
_LARGEST_RAM_TIER_BYTES = 8 << 30


class Sizes(NamedTuple):
    options: dict[str, Any]  # for Context
    ctx_size: int
    parallel: int
    branches: int = 0


def choose_sizes(spec: EngineSpec, model: Model, task: Task, drafts: bool, room: Room) -> Sizes:
    """`room` is the host's free memory before the weights load, and the cards' after."""
    given = {"n_threads": spec.threads} | spec.context_options
    if not given.get("kv_unified", True):
        raise OptionError("kv_unified cannot be off: sequences share one cache")
    parallel = spec.parallel or (64 if spec.gpus or drafts else 32)
    stretched = any(name.startswith(("rope_", "yarn_")) for name in given)
    if spec.ctx_size and spec.ctx_size > model.n_ctx_train > 0 and not stretched:
        raise OptionError(
            f"ctx_size {spec.ctx_size} is more than the {model.n_ctx_train} tokens that the model "
            "was trained on: lower it, or set RoPE scaling in the context options"
        )
    if spec.ctx_size and spec.kv_cells and spec.ctx_size > spec.kv_cells:
        raise OptionError(f"ctx_size {spec.ctx_size} does not fit in kv_cells {spec.kv_cells}")
    ctx_size = spec.ctx_size or model.n_ctx_train or _HOST_CELLS
    if task != "generate":
        return _for_encoder(spec, given, task, ctx_size, parallel)
    if given.get("embeddings") or given.get("attention_type") == "non_causal":
        raise OptionError("embeddings and non_causal attention need the task embed or rerank")

    cells = spec.kv_cells or _cells_that_fit(spec, model, ctx_size, parallel, room)
    batch_tokens = min(given.get("n_batch") or _BATCH_TOKENS, cells)
    most_ids = min(MAX_SEQUENCES, batch_tokens, given.get("n_outputs_max") or batch_tokens)
    if spec.parallel and parallel > most_ids:
        raise OptionError(
            f"parallel {parallel} is more than {most_ids}, the least of {MAX_SEQUENCES}, "
            "kv_cells, n_batch and n_outputs_max"
        )
    parallel = min(parallel, most_ids)
    # Any other memory spends a window or a state on every id.
    rewindable = model.memory_kind == "attention"
    ids = min(most_ids, _IDS_PER_SEAT * parallel + 16) if rewindable else parallel
    options = {
        "n_ctx": cells,
        "n_batch": batch_tokens,
        "n_seq_max": ids,
        "n_outputs_max": min(batch_tokens, max(ids, _IDS_PER_SEAT * parallel, 64)),
        "swa_full": False,
    }
    branches = 0 if drafts else min(_BRANCHES, ids - parallel)
    return Sizes(options | given, min(ctx_size, cells), parallel, branches)


def find_room() -> Room:
    cards = [Card(gpu.free_bytes, gpu.total_bytes) for gpu in list_devices() if gpu.is_gpu]
    return Room(available_memory_bytes(), cards)


def footprint_of(spec: EngineSpec, model: Model) -> Footprint:
    if not spec.gpus:
        return Footprint(model.size_bytes)
    offload_kqv = spec.context_options.get("offload_kqv", True)
    return Footprint.offloaded(
        read_header(model.path).tensor_bytes, spec.model_options, offload_kqv
    )


def cell_bytes(spec: EngineSpec, model: Model) -> int:
    types = (spec.context_options.get(name, "f16") for name in ("type_k", "type_v"))
    return model.kv_bytes_per_cell(*types)


def ram_tier_bytes(spec: EngineSpec) -> int:
    share = available_memory_bytes() * spec.memory_share * _HOST_RAM_TIER_SHARE
    return min(int(share), _LARGEST_RAM_TIER_BYTES)


def _for_encoder(
    spec: EngineSpec, given: dict[str, Any], task: Task, ctx_size: int, parallel: int
) -> Sizes:
    """An input is pooled in one micro-batch, so that is what limits its length."""
    tokens = spec.kv_cells or spec.ctx_size or min(ctx_size, _LONGEST_EMBEDDING_TOKENS)
    options = {"n_ctx": tokens, "n_batch": tokens, "n_ubatch": tokens, "embeddings": True} | given
    if task == "rerank":
        options.setdefault("pooling_type", "rank")
    longest = min(ctx_size, options["n_ctx"], options["n_batch"], options["n_ubatch"])
    longest = min(longest, options.get("n_outputs_max", longest))  # every token is an output
    if spec.ctx_size and longest < spec.ctx_size:
        raise OptionError(f"ctx_size {spec.ctx_size} is above n_batch, n_ubatch or n_outputs_max")
    parallel = min(parallel, longest, MAX_SEQUENCES)
    return Sizes(options | {"n_seq_max": parallel}, longest, parallel)


def _cells_that_fit(
    spec: EngineSpec, model: Model, ctx_size: int, parallel: int, room: Room
) -> int:
    """The tightest device decides, since each holds a fixed part of every cell."""
    footprint = footprint_of(spec, model) if room.cards else Footprint(model.size_bytes)
    on_gpus = footprint.gpu_cache_share
    host_bytes = room.host_bytes * spec.memory_share - footprint.host_weight_bytes
    budgets = [(host_bytes * _HOST_KV_SHARE, 1 - on_gpus)]
    for card, share in zip(room.cards, card_shares(spec.model_options, room.cards), strict=True):
        free: float = card.free_bytes
        if spec.gpus < 1:  # a fraction of a card is a promise that only we keep
            free = min(free, spec.gpus * card.total_bytes - share * footprint.gpu_weight_bytes)
        budgets.append((GPU_HEADROOM * free - GPU_BUFFER_BYTES, share * on_gpus))
    budget = min((size / part for size, part in budgets if part), default=0.0)
    budget -= parallel * model.state_bytes_per_sequence()
    fitting = math.floor(budget / max(1, cell_bytes(spec, model))) // 256 * 256
    wanted = ctx_size * parallel
    if not on_gpus:
        wanted = min(wanted, max(ctx_size, _HOST_CELLS))
    return max(min(wanted, fitting), spec.ctx_size or 0, _FEWEST_CELLS)
