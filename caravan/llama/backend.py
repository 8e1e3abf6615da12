"""llama.cpp as the backend of an engine."""

import logging
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from caravan.cluster.backend import (
    BatchEntry,
    BatchSampler,
    Branch,
    Bytes,
    Grammar,
    Hidden,
    Limits,
    Logits,
    Meanwhile,
)
from caravan.cluster.media import MediaPiece
from caravan.cluster.messages import AdapterSet
from caravan.cluster.specs import EngineSpec, Task
from caravan.cluster.state_parts import join_states, split_states
from caravan.cluster.status import Role
from caravan.llama.adapters import LoadedAdapters
from caravan.llama.batch import LlamaBatch
from caravan.llama.batch_sampler import choose_sampler
from caravan.llama.devices import gpus_given
from caravan.llama.engine_context import EngineContext, EngineModel
from caravan.llama.errors import LoadError, SequenceError
from caravan.llama.fitting import Card, Fit, Room, fit
from caravan.llama.grammar import GrammarCompiler
from caravan.llama.host import share_of_memory_bytes
from caravan.llama.kernels import choose_kernels, fits_packed
from caravan.llama.library import on_warning
from caravan.llama.mtp import MtpHead
from caravan.llama.positions import Positions, positions_of
from caravan.llama.row_batch import RowBatch, rows_of
from caravan.llama.sequences import Sequences, WholeWindows, WindowsAndStates
from caravan.llama.sizing import FEWEST_CELLS, Sizes
from caravan.llama.slice_info import slice_info

# About what we chose ourselves: a whole window cache, a head left out, or one that shares a cache.
# And about a picture under M-RoPE, whose positions a recurrent layer does not read.
_EXPECTED_WARNING = re.compile(
    "full-size SWA cache|has unused tensor|sharing with layer|non-consecutive token position"
)

logger = logging.getLogger(__name__)


class LlamaBackend:
    """Its callers count cells. All that it calls in turn counts positions."""

    model: EngineModel
    context: EngineContext
    head: MtpHead | None
    _takes_slice = False

    def __init__(self, spec: EngineSpec, task: Task = "generate", role: Role = "target") -> None:
        who = f"a {role} of {spec.model}"
        room = find_room(spec)
        found = fit(spec, task, role, room, may_use_head=not self._takes_slice)
        if (part := slice_info(found.outline.metadata)) and not self._takes_slice:
            raise LoadError(f"{spec.path} has only {part.label} of a model, for one of its stages")
        holder = f"the stage with {part.label}" if part else f"a {role}"
        sizes = None
        if found.head and found.head != Path(spec.path):
            try:
                sizes = self._load(spec, found, room, who)
            except LoadError as error:
                logger.warning("Warning: %s goes without its MTP head: %s", who, error)
                found = fit(spec, task, role, room, may_use_head=False)
        sizes = sizes or self._load(spec, found, room, who)
        context = self.context
        self.limits = replace(_limits_of(context, found, sizes), adapters=self._adapters.names)
        for warning in found.warnings_for(sizes):
            logger.warning("Warning: %s %s", who, warning)
        logger.info(
            "%s: %s has a context of %s tokens, with parallel %d in %s cells",
            *(spec.model, holder, f"{sizes.ctx_size:,}"),
            *(self.limits.parallel, f"{context.n_ctx:,}"),
        )
        memory = self.limits.memory
        self._sequences = Sequences(context)
        if not memory.keeps_history:
            spare_ids = range(sizes.sequence_ids, context.n_seq_max)
            self._sequences = WindowsAndStates(context, memory, spare_ids)
        elif self.model.window_tokens and task == "generate":
            self._sequences = WholeWindows(context)
        self._batch = LlamaBatch(context.n_batch, 1 + sizes.branches)
        self._rows = RowBatch(context.n_batch, context.embedding_width)
        self._positions = Positions()
        self._branch_ids: list[int] = []
        self._bookmarks: dict[int, int] = {}
        self.embed = context.embed

    @cached_property
    def sampler(self) -> BatchSampler | None:
        """Loaded and checked on first use, since drafts and a line's earlier stages need none."""
        return choose_sampler(self.model.options.kernels, self.context.options.n_threads_batch)

    def _load(self, spec: EngineSpec, found: Fit, room: Room, who: str) -> Sizes:
        on_warning(partial(_pass_on_warning, who, found))
        path, chosen = Path(spec.path), _model_options(spec, found, room)
        sidecar = None
        if found.head and found.head != path:
            sidecar = EngineModel(found.head, **chosen, load_mtp=True)
        model = EngineModel(path, **chosen, load_mtp=found.head == path)
        self._adapters = LoadedAdapters(model, spec.adapters)

        def open_contexts(sizes: Sizes) -> None:
            context = EngineContext(model, **sizes.options)
            self.head = MtpHead(sidecar or model, context, sizes.options) if found.head else None
            self.model, self.context = model, context

        return _shrinking(open_contexts, spec, found, who)

    def decode(self, entries: list[BatchEntry], meanwhile: Meanwhile = None) -> Logits:
        if piece := entries[0].media:
            logits = self._decode_media(entries[0], piece, rows_of(piece, entries[0].n_tokens))
            if meanwhile:  # one entry's work is not worth hiding
                meanwhile()
            return logits
        if self._positions:
            entries = list(map(self._in_positions, entries))
        self._batch.clear()
        for entry in entries:
            if entry.branches:
                self._add_tree(entry)
            else:
                tokens, rows = entry.input_tokens, entry.output_rows
                self._batch.extend(tokens, entry.cached_len, entry.seq_id, rows)
        logits = self.context.decode_beside(self._batch, meanwhile)
        self._sequences.decoded(entries)
        if self.head:
            self.head.follow(entries)
        return logits

    def _in_positions(self, entry: BatchEntry) -> BatchEntry:
        lag = entry.cached_len - self._positions.of(entry.seq_id, entry.cached_len)
        branches = tuple(Branch(position - lag, token) for position, token in entry.branches)
        return replace(entry, cached_len=entry.cached_len - lag, branches=branches)

    def _decode_media(self, entry: BatchEntry, piece: MediaPiece, rows: Hidden) -> Logits:
        (chunk, _, offset), seq_id, size = piece, entry.seq_id, entry.n_tokens
        start = self._positions.of(seq_id, entry.cached_len - offset)
        if not offset:
            self._positions.begin(seq_id, entry.cached_len, chunk)
        positions = positions_of(piece, size, start)
        self._rows.set_media(entry, rows, positions, causal=chunk.causal)
        logits = self._decode_rows()
        # What follows the model takes the chunk's last cells for tokens, one for each position.
        first, end = (max(0, n - chunk.cells + chunk.positions) for n in (offset, offset + size))
        as_text = BatchEntry(seq_id, entry.kind, [0] * (end - first), start + first)
        self._sequences.decoded([as_text])
        if self.head:
            self.head.follow([as_text], skipped_rows=size - as_text.n_tokens)
        return logits

    def _decode_rows(self) -> Logits:
        return self.context.decode_rows(self._rows)

    def use_adapters(self, adapters: AdapterSet) -> None:
        """An MTP head goes without. It reads the adapted hidden states, and only guesses."""
        self._adapters.activate(self.context, adapters)

    def share(self, source: int, destination: int, n_tokens: int) -> None:
        self._positions.share(source, destination, n_tokens)
        self._share(source, destination, self._positions.of(source, n_tokens))

    def _share(self, source: int, destination: int, length: int) -> None:
        self._sequences.share(source, destination, length)
        if self.head:
            self.head.share(source, destination, length)

    def truncate(self, seq_id: int, n_tokens: int) -> None:
        length = self._forget_after(seq_id, n_tokens)
        self._sequences.truncate(seq_id, length)
        if self.head:
            self.head.truncate(seq_id, length)

    def _forget_after(self, seq_id: int, n_tokens: int) -> int:
        """Returns how many positions are left."""
        self._positions.truncate(seq_id, n_tokens)
        return self._positions.of(seq_id, n_tokens)

    def save(self, seq_id: int) -> Bytes:
        state = self._sequences.save(seq_id)
        state = join_states([state, *self.head.save(seq_id)]) if self.head else state
        return self._positions.pack(seq_id, state)

    def restore(self, seq_id: int, state: Bytes) -> None:
        with self._emptied_on_failure(seq_id):
            state = self._positions.unpack(seq_id, state)
            own, *of_head = split_states(state) if self.head else [state]
            self._sequences.restore(seq_id, own)
            if self.head:
                last_row, cells = of_head
                length = max(self.context.length(seq_id), self._positions.least_length(seq_id))
                self.head.restore(seq_id, length, last_row, cells)

    def save_tail(self, seq_id: int, start: int) -> Bytes:
        state = self._sequences.save_tail(seq_id, start)
        return join_states([state, *self.head.save_tail(seq_id, start)]) if self.head else state

    def restore_tail(self, seq_id: int, start: int, state: Bytes) -> None:
        with self._emptied_on_failure(seq_id):
            if (length := self.context.length(seq_id)) != start:
                raise SequenceError(f"sequence {seq_id} has {length} tokens, not {start}")
            own, *of_head = split_states(state) if self.head else [state]
            self._sequences.restore_tail(seq_id, own)
            if self.head:
                last_row, cells = of_head
                self.head.restore_tail(seq_id, self.context.length(seq_id), last_row, cells)

    def checkpoint(self, seq_id: int) -> Bytes:
        state = self.context.save_partial(seq_id)
        return join_states([state, self.head.last_row(seq_id)]) if self.head else state

    def resume(self, seq_id: int, n_tokens: int, checkpoint: Bytes) -> None:
        with self._emptied_on_failure(seq_id):
            parts = split_states(checkpoint) if self.head else [checkpoint]
            length = self._forget_after(seq_id, n_tokens)
            self._sequences.resume(seq_id, length, parts[0])
            if self.head:
                self.head.resume(seq_id, length, parts[-1])

    def bookmark(self, seq_id: int) -> None:
        self._bookmarks[seq_id] = self.context.length(seq_id)
        self._sequences.bookmark(seq_id)

    def end_bookmark(self, seq_id: int, *, go_back: bool) -> None:
        n_tokens = self._bookmarks.pop(seq_id)
        self._sequences.end_bookmark(seq_id, n_tokens if go_back else None)
        if self.head and go_back:
            self.head.truncate(seq_id, n_tokens)

    @contextmanager
    def _emptied_on_failure(self, seq_id: int) -> Iterator[None]:
        try:
            yield
        except ValueError:
            self.truncate(seq_id, 0)
            raise

    def _add_tree(self, entry: BatchEntry) -> None:
        """Each branch is a sequence of its own, which shares every token before it."""
        first_id = self.limits.sequence_ids
        self._branch_ids = list(range(first_id, first_id + len(entry.branches)))
        branches = list(zip(self._branch_ids, entry.branches, strict=True))
        for branch_id in self._branch_ids:
            self.context.tag(entry.seq_id, branch_id, 0, entry.cached_len)
        first_output = entry.cached_len + len(entry.input_tokens) - entry.output_rows
        for position, token in enumerate(entry.input_tokens, entry.cached_len):
            sharing = [branch_id for branch_id, branch in branches if position < branch.position]
            self._batch.add(token, position, [entry.seq_id, *sharing], position >= first_output)
        for branch_id, branch in branches:
            self._batch.add(branch.token, branch.position, [branch_id], True)

    def graft(self, seq_id: int, branch: int | None) -> None:
        if branch is not None:
            source = self._branch_ids[branch]
            self._share(source, seq_id, self.context.length(source))
        for branch_id in self._branch_ids:
            self.context.cut(branch_id, 0)

    def compile_grammar(self, source: str) -> Grammar:
        return self._grammars.compile(source)

    @cached_property
    def _grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.model.vocabulary)


def _limits_of(context: EngineContext, found: Fit, sizes: Sizes) -> Limits:
    model, memory, types = context.model, sizes.memory, found.rules.cache_types
    if not memory.keeps_history:
        memory = replace(
            memory,
            snapshots=context.snapshots,
            checkpoint_bytes=found.outline.checkpoint_bytes(*types),
            control_tokens=frozenset(model.vocabulary.special_tokens.values()),
        )
    # A later micro-batch could recycle a window's cell, or move a state, that a rollback needs.
    is_whole = model.memory_kind in ("attention", "none")
    batch_tokens = context.n_batch if is_whole else context.n_ubatch
    return Limits(
        cells=context.n_ctx,
        sequence_ids=sizes.sequence_ids,
        ctx_size=sizes.ctx_size,
        parallel=min(sizes.parallel, batch_tokens),
        batch_tokens=batch_tokens,
        output_rows=min(context.options.n_outputs_max, batch_tokens),
        vocabulary_size=model.vocabulary.size,
        end_tokens=model.vocabulary.end_tokens,
        memory=memory,
        branches=sizes.branches,
        bytes_per_cell=found.outline.cell_bytes(*types, swa_full=not memory.window_tokens),
        micro_batch_tokens=context.n_ubatch if found.gpus else 0,
        embedding_width=0 if context.options.embeddings else context.embedding_width,
        noncausal_tokens=min(context.n_ubatch, batch_tokens),
        fingerprint=f"{context.fingerprint} {memory.name}{' mtp' if found.head else ''}",
        weights=model.fingerprint,
        vocabulary=model.vocabulary.fingerprint,
        has_head=bool(found.head),
        offload=found.offload,
        draft_bytes=found.draft_bytes,
        kernels=model.kernels.name,
        kernels_reason=model.kernels.reason,
    )


def find_room(spec: EngineSpec) -> Room:
    """Only the replica's own GPUs are asked, since asking opens them."""
    ids: Sequence[int | str] = spec.gpu_ids or range(math.ceil(spec.gpus))
    gpus = [] if spec.gpu_bytes == 0 else gpus_given(ids)
    return Room(share_of_memory_bytes(spec.memory_share), [Card(g, *g.memory()) for g in gpus])


def _pass_on_warning(who: str, found: Fit, warning: str) -> None:
    # llama.cpp takes a cache that many sequences share for one sequence's context.
    is_wrong = "training context overflow" in warning and not found.rules.is_stretched
    if not (is_wrong or _EXPECTED_WARNING.search(warning)):
        logger.warning("Warning from llama.cpp, for %s: %s", who, warning)


def _model_options(spec: EngineSpec, found: Fit, room: Room) -> dict[str, Any]:
    """Replicas that cannot each have a packed copy of the weights share the mapped file."""
    options: dict[str, Any] = found.model_options | {"devices": [gpu.name for gpu in found.gpus]}
    packs = choose_kernels(options.get("kernels", "auto")).multiplies and not found.gpus
    if packs and not fits_packed(Path(spec.path), room.host_bytes):
        return {"load_mode": "mmap"} | options
    return options


def _shrinking(make: Callable[[Sizes], None], spec: EngineSpec, found: Fit, who: str) -> Sizes:
    """Another program may have taken memory since it was measured, so this tries smaller ones."""
    rules, sizes = found.rules, found.sizes
    while True:
        try:
            make(sizes)
            return sizes
        except LoadError as error:
            parallel = sizes.parallel
            if not (spec.parallel or rules.ids_are_free):
                parallel = max(1, parallel // 2)
            cells = sizes.options["n_ctx"]
            fewest = rules.cells_for(max(FEWEST_CELLS, spec.ctx_size or 0), parallel)
            cells = spec.kv_cells or min(cells, max(fewest, cells * 2 // 3))
            smaller = rules.sizes(cells, parallel)
            if (cells, smaller.parallel) == (sizes.options["n_ctx"], sizes.parallel):
                raise
            logger.warning("Warning: %s tries a smaller cache, since it %s", who, error)
            sizes = smaller._replace(options=sizes.options | smaller.options)
