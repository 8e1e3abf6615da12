"""Chooses the sizes that the settings leave open, by asking llama.cpp what each choice would take.

In order of importance: a usable context, all layers on the GPU, a long context, many sequences.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from caravan.cluster.specs import EngineSpec, Task
from caravan.cluster.status import Role
from caravan.llama.adapter_file import adapter_needs
from caravan.llama.devices import Device
from caravan.llama.errors import LoadError, OptionError
from caravan.llama.heads import locate_head
from caravan.llama.offload import Offload, offloads
from caravan.llama.options import ContextOptions, EngineModelOptions
from caravan.llama.outline import Footprint, Outline, Use
from caravan.llama.sizing import FEWEST_CELLS, SizeRules, Sizes

# What a process takes of a GPU beside llama.cpp's buffers: the driver's context, and scratch space.
DRIVER_BYTES = 512 << 20
_GPU_SHARE_TO_FILL = 0.975
# A cache on the host may take half of what the weights leave, and a tenth even if they leave less.
_HOST_CACHE_SHARE, _LEAST_HOST_CACHE_SHARE = 0.5, 0.1
# More sequences may cost a quarter of the context. The first few may cost all but so many tokens.
_CONTEXT_KEPT = 0.75
_FEW_SEQUENCES, _AMPLE_TOKENS = 4, 16_384
_SHORT_TOKENS = 32_768  # a context under this, and under a quarter of the model's, gets a warning
_DRAFT_CELLS = (1 << 30, 32_768, 16_384, 8192, 4096)  # a draft gets its target's, up to these
_NO_LAYERS = Offload({"n_gpu_layers": 0}, "no layers on the GPU")


class Card(NamedTuple):
    device: Device
    free_bytes: int
    total_bytes: int


class Room(NamedTuple):
    """The memory that a replica finds, before it loads anything."""

    host_bytes: int  # its own share
    cards: Sequence[Card] = ()


class _DraftReserve(NamedTuple):
    """What a target leaves for its drafts."""

    of_share_bytes: int = 0  # taken off its share of the card
    of_free_bytes: int = 0  # taken off the card's free memory, until they have loaded


@dataclass(frozen=True)
class Fit:
    rules: SizeRules
    sizes: Sizes
    model_options: dict[str, Any]
    gpus: list[Device]
    footprint: Footprint
    available_bytes: list[int]  # of each of `gpus`
    weight_bytes: int
    outline: Outline
    head: Path | None  # the file with the MTP head that it drafts with
    offload: str
    warnings_for: Callable[[Sizes], list[str]]
    draft_bytes: int | None = None  # what it leaves on its card for each of its drafts

    @property
    def warnings(self) -> list[str]:
        return self.warnings_for(self.sizes)


def fit(spec: EngineSpec, task: Task, role: Role, room: Room, may_use_head: bool = True) -> Fit:
    if spec.draft is None or not room.cards:
        with suppress(LoadError):  # if the fault is not the head's, it comes again below
            if may_use_head and (found := _with_head(spec, task, role, room)):
                return found
        return _Fitter(spec, task, role, room).fit()
    # Its drafts' part of the card is theirs for as long as the target has all that it wants.
    alone = _Fitter(spec, task, role, room)
    if alone.holds(alone.rules.longest_tokens) and not (found := alone.fit()).warnings:
        return found
    drafts_share = spec.draft.gpus * spec.draft_replicas
    for_targets = 1 - drafts_share - (spec.encoders.gpus if spec.encoders else 0)
    targets = max(1, int(for_targets / spec.gpus + 0.01))  # that share a card equally
    pooled = replace(spec, gpus=min(1.0, spec.gpus + drafts_share / targets))
    need = _draft_need(spec.draft, room)
    for most_cells in _DRAFT_CELLS:

        def reserve(cells: int, most_cells: int = most_cells) -> _DraftReserve:
            size = spec.draft_replicas * need(min(cells, most_cells))
            return _DraftReserve(size // targets, 0 if spec.draft_is_loaded else size)

        shared = _Fitter(pooled, task, role, room, reserve)
        if shared.holds(shared.rules.usable_tokens):
            found = shared.fit()
            return replace(found, draft_bytes=need(min(found.sizes.options["n_ctx"], most_cells)))
    return replace(_Fitter(pooled, task, role, room).fit(), draft_bytes=0)


def usable_bytes(spec: EngineSpec, card: Card) -> int:
    """What a replica may fill of a card with its weights, cache and buffers."""
    available = _available_bytes(spec, card, _DraftReserve())
    return max(0, int(_GPU_SHARE_TO_FILL * available) - DRIVER_BYTES)


def _available_bytes(spec: EngineSpec, card: Card, reserve: _DraftReserve) -> int:
    """Neither Ray nor the driver enforces a fraction of a card, so each replica limits itself."""
    _, free, total = card
    free, own = free - reserve.of_free_bytes, min(1.0, spec.gpus) * total - reserve.of_share_bytes
    if encoders := spec.encoders:
        # The replica gives up what the encoders need beyond their share, or gets a part of what
        # they leave unused.
        over = encoders.gpus * total - encoders.size_bytes
        own += over if over < 0 else over / (encoders.borrowers or math.inf)
        free -= encoders.unloaded_bytes
    return int(min(free, own, spec.gpu_bytes or math.inf))


def _with_head(spec: EngineSpec, task: Task, role: Role, room: Room) -> Fit | None:
    """A head is used unless another drafter is set, or it leaves the model short of memory."""
    is_unwanted = spec.speculation in ("off", 0) or spec.has_draft_pool or spec.drafter
    if is_unwanted or (task, role) != ("generate", "target"):
        return None
    if (head := locate_head(Path(spec.path))) is None:
        return None
    fitter = _Fitter(spec, task, role, room, head=head)
    if room.cards and not fitter.holds(fitter.rules.usable_tokens):
        return None
    return None if (found := fitter.fit()).warnings else found


def _draft_need(draft: EngineSpec, room: Room) -> Callable[[int], int]:
    """From a target's cells to the bytes with which its draft has as many, within its own share."""
    fitter = _Fitter(draft, "generate", "draft", room)
    rules, [available] = fitter.rules, fitter.available_bytes

    @cache
    def need(cells: int) -> int:
        sizes = rules.sizes(draft.kv_cells or cells, rules.most_parallel)
        [use] = fitter.measure(sizes).gpus
        return min(available, math.ceil((sum(use) + DRIVER_BYTES + 1) / _GPU_SHARE_TO_FILL))

    return need


class _Fitter:
    def __init__(
        self,
        spec: EngineSpec,
        task: Task,
        role: Role,
        room: Room,
        reserve_for: Callable[[int], _DraftReserve] = lambda cells: _DraftReserve(),
        head: Path | None = None,
    ) -> None:
        self._spec, self._role, self._room, self._head = spec, role, room, head
        self._reserve_for = reserve_for
        self._adapters = adapter_needs([Path(adapter.path) for adapter in spec.adapters])
        self._lay_out(_NO_LAYERS if spec.gpu_bytes == 0 else Offload({}), room.cards)
        self.rules = SizeRules(spec, self._outline, task, role, has_head=bool(head))
        self._fewest_parallel = self.rules.most_parallel
        if not (spec.parallel or self.rules.ids_are_free):
            self._fewest_parallel = 1

    def fit(self) -> Fit:
        chosen = {"n_gpu_layers", "n_cpu_moe"} & self._spec.model_options.keys()
        if self._cards and not (chosen or self.holds(self.rules.usable_tokens)):
            self._move_layers_to_the_host()
        parallel = self._choose_parallel()
        sizes = self._sizes(self._most_cells(parallel) or self._fewest(parallel), parallel)
        if sizes.ctx_size < (asked := self._spec.ctx_size or 0):
            raise OptionError(
                f"{self._outline.architecture} gives each sequence a cache of its own, so "
                f"ctx_size {asked} needs kv_cells of {asked} times parallel"
            )
        return Fit(
            self.rules,
            sizes,
            self._model_options,
            [card.device for card in self._cards],
            self.measure(sizes),
            self.available_bytes,
            self._outline.size_bytes + self._adapters.weight_bytes,
            self._outline,
            self._head,
            self._offload.description,
            self._warnings,
        )

    @property
    def available_bytes(self) -> list[int]:
        return self._available(_DraftReserve())

    def measure(self, sizes: Sizes) -> Footprint:
        key = repr(sizes.options)
        if key not in self._measured:
            self._measured[key] = self._outline.measure(sizes.options, self._head_outline)
        found = self._measured[key]
        found = self._shared_out(found) if self._splits_tensors else found
        return self._with_adapters(found, sizes) if self._spec.adapters else found

    def _with_adapters(self, found: Footprint, sizes: Sizes) -> Footprint:
        """llama.cpp measures no adapters. Their matrices lie beside the model's own, so GPUs divide
        them as they divide the weights. With layers on both, the GPUs and the host each count all.
        """
        needs, options = self._adapters, sizes.options
        buffer_bytes = max(
            needs.token_bytes * options.get("n_ubatch", ContextOptions.n_ubatch),
            needs.output_bytes * options.get("n_outputs_max", 0),
        )

        def plus(use: Use, share: float) -> Use:
            weight_bytes = use.weight_bytes + math.ceil(share * needs.weight_bytes)
            return Use(weight_bytes, use.cache_bytes, use.buffer_bytes + buffer_bytes)

        on_gpus = sum(use.weight_bytes for use in found.gpus)
        layers = self._model_options.get("n_gpu_layers", -1)
        is_divided = 0 <= layers <= self._outline.layers or self._model_options.get("n_cpu_moe")
        host = plus(found.host, 1) if is_divided or not on_gpus else found.host
        return Footprint(host, [plus(u, u.weight_bytes / max(1, on_gpus)) for u in found.gpus])

    def holds(self, tokens: int) -> bool:
        """Whether the GPUs hold such a context, with as few sequences as it may have."""
        parallel = self._fewest_parallel
        cells = self._spec.kv_cells or max(
            self._fewest(parallel), self.rules.cells_for(tokens, parallel)
        )
        return min(self._spare_bytes(cells, parallel)[1:]) >= 0

    @property
    def _splits_tensors(self) -> bool:
        mode = self._spec.model_options.get("split_mode")
        return mode in ("row", "tensor") and len(self._cards) > 1

    def _shared_out(self, by_layers: Footprint) -> Footprint:
        """llama.cpp measures only a split by layers. Here each GPU has its share of every one."""
        weights, caches, buffers = zip(*by_layers.gpus, strict=True)
        split = [*self._model_options["tensor_split"], *[0] * len(weights)][: len(weights)]
        shares = [part / sum(split) for part in split]
        uses = [Use(int(s * sum(weights)), int(s * sum(caches)), max(buffers)) for s in shares]
        return by_layers._replace(gpus=uses)

    def _lay_out(self, offload: Offload, cards: Sequence[Card]) -> None:
        given = self._spec.model_options
        self._offload = offload
        self._cards = cards[: 1 if given.get("split_mode") == "none" else None]
        # Left to itself, llama.cpp would go by the memory that is free at another moment.
        split = {"tensor_split": [max(1, size) for size in self.available_bytes]}
        options = (split if len(self._cards) > 1 else {}) | offload.options
        options |= split if self._splits_tensors else {}
        options = {name: value for name, value in options.items() if value is not None} | given
        self._model_options: dict[str, Any] = (
            options if cards else options | {"split_mode": "layer"}
        )
        gpus = [card.device for card in self._cards]
        path, head = Path(self._spec.path), self._head
        chosen = EngineModelOptions(**self._model_options, load_mtp=bool(head))
        self._outline = Outline(path, replace(chosen, load_mtp=head == path), gpus)
        self._head_outline = self._outline if head else None
        if head and head != path:
            self._head_outline = Outline(head, chosen, gpus)
        self._measured: dict[str, Footprint] = {}

    def _sizes(self, cells: int, parallel: int) -> Sizes:
        """llama.cpp tries flash attention with a token for each sequence id. With that many, a GPU
        borrows the layers of the host, which llama.cpp mistakes for a lack of support."""
        sizes = self.rules.sizes(cells, parallel)
        layers = self._model_options.get("n_gpu_layers", -1)
        if self._cards and 0 <= layers <= self._outline.layers:
            return sizes._replace(options={"flash_attn": "enabled"} | sizes.options)
        return sizes

    def _move_layers_to_the_host(self) -> None:
        cards = self._cards
        ways = offloads(self._outline, [max(1, size) for size in self.available_bytes])

        def holds(offload: Offload) -> bool:
            self._lay_out(offload, cards)
            return self.holds(self.rules.usable_tokens)

        if (first := bisect_left(ways, True, key=holds)) < len(ways):
            self._lay_out(ways[first], cards)
        else:
            self._lay_out(_NO_LAYERS, ())

    def _choose_parallel(self) -> int:
        rules, fewest = self.rules, self._fewest_parallel
        if fewest == rules.most_parallel:
            return fewest
        cells_alone = self._most_cells(1)
        goal = min(rules.longest_tokens, max(_CONTEXT_KEPT * cells_alone, rules.usable_tokens))
        if self._spec.kv_cells:
            goal = min(goal, cells_alone)
        parallel = rules.most_parallel
        while parallel > 1:
            tokens = min(goal, _AMPLE_TOKENS) if parallel <= _FEW_SEQUENCES else goal
            tokens = self._spec.ctx_size or math.ceil(tokens)
            cells = self._spec.kv_cells or rules.cells_for(tokens, parallel)
            if rules.sizes(cells, parallel).ctx_size >= tokens and self._fits(cells, parallel):
                break
            parallel //= 2
        return parallel

    def _fewest(self, parallel: int) -> int:
        return self.rules.cells_for(max(FEWEST_CELLS, self._spec.ctx_size or 0), parallel)

    def _most_cells(self, parallel: int) -> int:
        """Zero if not even the fewest fit. Memory is nearly linear in cells: this interpolates."""
        if self._spec.kv_cells:
            return self._spec.kv_cells
        low = self._fewest(parallel)
        offloaded = self._spec.context_options.get("offload_kqv", True)
        gpus = [card.device for card in self._cards if offloaded]
        high = max(low, self.rules.wanted_cells(parallel, gpus))
        if self._fits(high, parallel):
            return high
        if not self._fits(low, parallel):
            return 0
        unit, older, newer = self.rules.cells_for(1, parallel), low, high
        while high - low > (step := max(unit, low // 200 // unit * unit)):
            spare = zip(*(self._spare_bytes(n, parallel) for n in (older, newer)), strict=True)
            zeros = (newer + b * (newer - older) / (a - b) for a, b in spare if a != b)
            guess = min(max(int(min(zeros, default=0)) // unit * unit, low + step), high - unit)
            low, high = (guess, high) if self._fits(guess, parallel) else (low, guess)
            older, newer = newer, guess
        return low

    def _fits(self, cells: int, parallel: int) -> bool:
        return min(self._spare_bytes(cells, parallel)) >= 0

    def _spare_bytes(self, cells: int, parallel: int) -> list[float]:
        """What these sizes leave on the host, and then on each GPU. Negative if short."""
        host, gpus = self.measure(self._sizes(cells, parallel))
        uses = list(zip(self._cards, gpus, strict=True))
        on_host = [host, *(use for card, use in uses if card.device.is_unified)]
        whole = self._room.host_bytes
        left = _HOST_CACHE_SHARE * (whole - sum(use.weight_bytes for use in on_host))
        spare = [max(left, _LEAST_HOST_CACHE_SHARE * whole) - sum(u.cache_bytes for u in on_host)]
        for available, use in zip(self._available(self._reserve_for(cells)), gpus, strict=True):
            spare.append(_GPU_SHARE_TO_FILL * available - DRIVER_BYTES - sum(use))
        return spare

    def _available(self, reserve: _DraftReserve) -> list[int]:
        return [_available_bytes(self._spec, card, reserve) for card in self._cards]

    def _warnings(self, sizes: Sizes) -> list[str]:
        spec, trained, found = self._spec, self.rules.longest_tokens, []
        if spec.gpu_bytes == 0:
            found.append("runs on the CPU, because its target needs all of the GPU")
        elif self._offload.description:
            found.append(
                f"does not fit on its GPU, so it runs more slowly, with {self._offload.description}"
                ": choose a smaller quantisation, or give it more GPUs"
            )
        if spec.context_options.get("swa_full") and sizes.memory.name == "window":
            found.append(
                "gains nothing from swa_full, which needs two sequence ids for each of `parallel`: "
                "keep that under half of 256, n_batch and n_outputs_max"
            )
        # A draft with a short context only stops guessing early.
        is_short = sizes.ctx_size < min(_SHORT_TOKENS, trained / 4) and self._role == "target"
        if is_short and not spec.kv_cells:
            more = "GPUs. A `--ctx-size` moves layers to the CPU" if self._cards else "memory"
            found.append(
                f"has room for a context of only {sizes.ctx_size:,} tokens, of the {trained:,} "
                "that it was trained on: choose a smaller quantisation, or `-ctk q8_0 -ctv q8_0`, "
                f"or give it more {more}"
            )
        return found
