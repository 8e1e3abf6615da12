"""llama.cpp as the backend of an engine."""

import logging
import math
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from caravan.cluster.backend import BatchEntry, Grammar, Limits, Logits
from caravan.cluster.specs import EngineSpec, Task
from caravan.cluster.status import Role
from caravan.llama.batch import LlamaBatch
from caravan.llama.context import Context
from caravan.llama.devices import gpus_given
from caravan.llama.errors import LoadError
from caravan.llama.fitting import Card, Fit, Room, fit
from caravan.llama.grammar import GrammarCompiler
from caravan.llama.host import share_of_memory_bytes
from caravan.llama.kernels import choose_kernels, fits_packed
from caravan.llama.library import on_warning
from caravan.llama.model import Model
from caravan.llama.sizing import FEWEST_CELLS, Sizes

logger = logging.getLogger(__name__)


class LlamaBackend:
    def __init__(self, spec: EngineSpec, task: Task = "generate", role: Role = "target") -> None:
        room = find_room(spec)
        found = fit(spec, task, role, room)
        who = f"a {role} of {spec.model}"
        on_warning(partial(_pass_on_warning, who, found))
        self.model = Model(spec.path, **_model_options(spec, found, room))
        context, sizes = _open_context(self.model, spec, found, who)
        self.context = context
        for warning in found.warnings_for(sizes):
            logger.warning("Warning: %s %s", who, warning)
        logger.info(
            "%s: a %s has a context of %s tokens, with parallel %d in %s cells",
            *(spec.model, role, f"{sizes.ctx_size:,}", sizes.parallel, f"{context.n_ctx:,}"),
        )
        options = context.options
        self.limits = Limits(
            cells=context.n_ctx,
            sequence_ids=context.n_seq_max - sizes.branches,
            ctx_size=sizes.ctx_size,
            parallel=sizes.parallel,
            batch_tokens=context.n_batch,
            output_rows=min(options.n_outputs_max, context.n_batch),
            vocabulary_size=self.model.vocabulary.size,
            end_tokens=self.model.vocabulary.end_tokens,
            rewindable=self.model.memory_kind == "attention",
            branches=sizes.branches,
            bytes_per_cell=found.cell_bytes,
            micro_batch_tokens=context.n_ubatch if found.gpus else 0,
            fingerprint=context.fingerprint,
            weights=self.model.fingerprint,
            vocabulary=self.model.vocabulary.fingerprint,
            offload=found.offload,
            draft_bytes=found.draft_bytes,
            kernels=self.model.kernels.name,
            kernels_reason=self.model.kernels.reason,
        )
        self._batch = LlamaBatch(context.n_batch, 1 + sizes.branches)
        self._branch_ids: list[int] = []
        self.share, self.truncate = context.share, context.truncate
        self.save, self.restore, self.embed = context.save, context.restore, context.embed

    def decode(self, entries: list[BatchEntry]) -> Logits:
        self._batch.clear()
        for entry in entries:
            if entry.branches:
                self._add_tree(entry)
            else:
                tokens, rows = entry.input_tokens, entry.output_rows
                self._batch.extend(tokens, entry.cached_len, entry.seq_id, rows)
        return self.context.decode_batch(self._batch)

    def _add_tree(self, entry: BatchEntry) -> None:
        """Each branch is a sequence of its own, which shares every token before it."""
        first_id = self.limits.sequence_ids
        self._branch_ids = list(range(first_id, first_id + len(entry.branches)))
        branches = list(zip(self._branch_ids, entry.branches, strict=True))
        for branch_id in self._branch_ids:
            self.context.share(entry.seq_id, branch_id, entry.cached_len)
        first_output = entry.cached_len + len(entry.input_tokens) - entry.output_rows
        for position, token in enumerate(entry.input_tokens, entry.cached_len):
            sharing = [branch_id for branch_id, branch in branches if position < branch.position]
            self._batch.add(token, position, [entry.seq_id, *sharing], position >= first_output)
        for branch_id, branch in branches:
            self._batch.add(branch.token, branch.position, [branch_id], True)

    def graft(self, seq_id: int, branch: int | None) -> None:
        if branch is not None:
            source = self._branch_ids[branch]
            self.context.share(source, seq_id, self.context.position_range(source)[1] + 1)
        for branch_id in self._branch_ids:
            self.context.truncate(branch_id, 0)

    def compile_grammar(self, source: str) -> Grammar:
        return self._grammars.compile(source)

    @cached_property
    def _grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.model.vocabulary)


def find_room(spec: EngineSpec) -> Room:
    """Only the replica's own GPUs are asked, since asking opens them."""
    ids: Sequence[int | str] = spec.gpu_ids or range(math.ceil(spec.gpus))
    gpus = [] if spec.gpu_bytes == 0 else gpus_given(ids)
    return Room(share_of_memory_bytes(spec.memory_share), [Card(g, *g.memory()) for g in gpus])


def _pass_on_warning(who: str, found: Fit, warning: str) -> None:
    """llama.cpp takes a cache that many sequences share for one sequence's context."""
    if "training context overflow" not in warning or found.rules.is_stretched:
        logger.warning("Warning from llama.cpp, for %s: %s", who, warning)


def _model_options(spec: EngineSpec, found: Fit, room: Room) -> dict[str, Any]:
    """Replicas that cannot each have a packed copy of the weights share the mapped file."""
    options: dict[str, Any] = found.model_options | {"devices": [gpu.name for gpu in found.gpus]}
    packs = choose_kernels(options.get("kernels", "auto")).multiplies and not found.gpus
    if packs and not fits_packed(Path(spec.path), room.host_bytes):
        return {"load_mode": "mmap"} | options
    return options


def _open_context(model: Model, spec: EngineSpec, found: Fit, who: str) -> tuple[Context, Sizes]:
    """Another program may have taken memory since it was measured, so this tries smaller ones."""
    rules, sizes = found.rules, found.sizes
    while True:
        try:
            return Context(model, **sizes.options), sizes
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
