"""llama.cpp as the backend of an engine."""

from functools import cached_property
from pathlib import Path
from typing import Any

from caravan.cluster.backend import BatchEntry, Grammar, Limits, Logits
from caravan.cluster.specs import EngineSpec, Task
from caravan.cluster.status import Role
from caravan.llama.batch import LlamaBatch
from caravan.llama.context import Context
from caravan.llama.footprint import Room
from caravan.llama.grammar import GrammarCompiler
from caravan.llama.host import available_memory_bytes
from caravan.llama.kernels import choose_kernels, fits_packed
from caravan.llama.model import Model
from caravan.llama.sizing import choose_sizes, find_room


class LlamaBackend:
    def __init__(self, spec: EngineSpec, task: Task = "generate", role: Role = "target") -> None:
        host_bytes = available_memory_bytes()  # first, since packed weights take from it
        self.model = Model(spec.path, **_model_options(spec))
        room = Room(host_bytes, find_room().cards)
        sizes = choose_sizes(spec, self.model, task, role == "draft", room)
        self.context = context = Context(self.model, **sizes.options)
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
            bytes_per_cell=self.model.kv_bytes_per_cell(options.type_k, options.type_v),
            fingerprint=context.fingerprint,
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


def _model_options(spec: EngineSpec) -> dict[str, Any]:
    """Replicas that cannot each have a packed copy of the weights share the mapped file."""
    kernels = choose_kernels(spec.model_options.get("kernels", "auto"))
    if kernels.lays_out_weights and not fits_packed(Path(spec.path), spec.memory_share):
        return {"load_mode": "mmap"} | spec.model_options
    return spec.model_options
