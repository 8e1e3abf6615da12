"""What a stage does with a message."""

from typing import Protocol

from caravan.cluster.backend import (
    BatchEntry,
    BatchSampler,
    Bytes,
    Clock,
    Grammar,
    Hidden,
    Limits,
    SequenceMemory,
)
from caravan.cluster.stages.messages import (
    Bookmark,
    Decode,
    Edit,
    EndBookmark,
    Restore,
    Save,
    Share,
    StageMessage,
    Survey,
    Truncate,
)


class Slice(SequenceMemory, Protocol):
    """Consecutive layers of a model, with their part of the cache.

    Other batches are decoded between a run and its rollback. So a slice keeps every cell of a
    window, and goes back in a recurrent state by bookmarks alone. It takes no branches.
    """

    @property
    def limits(self) -> Limits: ...

    def forward(self, entries: list[BatchEntry], hidden: Hidden) -> Hidden:
        """A new array with a row for every token. The last slice answers as `Backend.decode`."""


class LastSlice(Slice, Protocol):
    """It lies beside the engine, and alone has the vocabulary and its matrices."""

    @property
    def sampler(self) -> BatchSampler | None: ...

    def look_up(self, entries: list[BatchEntry]) -> Hidden:
        """What the model's first layer reads for these tokens, or for a media piece."""

    def compile_grammar(self, source: str) -> Grammar: ...


def serve(own: Slice, message: StageMessage, arrived_ms: float, clock_ms: Clock) -> None:
    """Changes the message into the one for the next stage."""
    started_ms = clock_ms()
    for edit in message.edits:
        _apply(own, edit)
    match work := message.work:
        case Decode():
            work.hidden = own.forward(work.entries, work.hidden)
        case Save() | Restore():
            try:
                _copy(own, work)
            except ValueError as error:
                work.error = str(error)
        case Survey():
            work.limits.append(own.limits)
    now_ms = clock_ms()
    message.busy_ms.append(now_ms - started_ms)
    message.held_ms += now_ms - arrived_ms


def _apply(own: Slice, edit: Edit) -> None:
    match edit:
        case Share():
            own.share(edit.source, edit.destination, edit.n_tokens)
        case Truncate():
            own.truncate(edit.seq_id, edit.n_tokens)
        case Bookmark():
            own.bookmark(edit.seq_id)
        case EndBookmark():
            own.end_bookmark(edit.seq_id, go_back=edit.go_back)


def _copy(own: Slice, work: Save | Restore) -> None:
    if isinstance(work, Save):
        work.parts.append(_save(own, work))
    else:
        _restore(own, work, work.parts.pop(0))


def _save(own: Slice, work: Save) -> Bytes:
    if work.kind == "tail":
        return own.save_tail(work.seq_id, work.n_tokens)
    return own.save(work.seq_id) if work.kind == "whole" else own.checkpoint(work.seq_id)


def _restore(own: Slice, work: Restore, state: Bytes) -> None:
    if work.kind == "whole":
        own.restore(work.seq_id, state)
    elif work.kind == "tail":
        own.restore_tail(work.seq_id, work.n_tokens, state)
    else:
        own.resume(work.seq_id, work.n_tokens, state)
