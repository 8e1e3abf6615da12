"""What travels round a line: from the engine through each stage, and back to the last one.

Every stage takes the messages in the order in which the engine sent them. So its cache goes through
the same states as every other's, and the engine's one ledger counts for all.
"""

from typing import Literal

from msgspec import Struct

from caravan.cluster.backend import BatchEntry, Bytes, Hidden, Limits

StateKind = Literal["whole", "tail", "checkpoint"]


class Share(Struct, tag=True, array_like=True):
    source: int
    destination: int
    n_tokens: int


class Truncate(Struct, tag=True, array_like=True):
    seq_id: int
    n_tokens: int


class Bookmark(Struct, tag=True, array_like=True):
    seq_id: int


class EndBookmark(Struct, tag=True, array_like=True):
    seq_id: int
    go_back: bool


Edit = Share | Truncate | Bookmark | EndBookmark


class Decode(Struct, tag=True):
    entries: list[BatchEntry]  # a media piece comes without its rows, which became `hidden`
    hidden: Hidden  # each stage puts its output here


class Save(Struct, tag=True):
    kind: StateKind
    seq_id: int
    n_tokens: int  # where a tail begins
    parts: list[Bytes] = []  # each stage adds its own
    error: str = ""


class Restore(Struct, tag=True):
    kind: StateKind
    seq_id: int
    n_tokens: int  # where a tail begins, or a checkpoint was taken
    parts: list[Bytes]  # each stage takes the first
    error: str = ""


class Survey(Struct, tag=True):
    limits: list[Limits] = []  # each stage adds its own


Work = Decode | Save | Restore | Survey


class StageMessage(Struct):
    edits: list[Edit]  # these need no answer, so they wait for some work to go with
    work: Work
    busy_ms: list[float] = []  # each stage's time for it
    held_ms: float = 0.0  # in all stages, with their queues. The rest of its trip is the links'
