"""What the batch builder emits."""

from enum import Enum
from typing import NamedTuple

from msgspec import Struct


class BatchKind(Enum):
    DECODE_STEP = "decode step"
    PREFILL_CHUNK = "prefill chunk"


class Branch(NamedTuple):
    """A second guess for one position, decoded beside the first and followed by nothing."""

    position: int
    token: int


class BatchEntry(Struct):
    """One sequence's part of a decode: `input_tokens` take the positions from `cached_len` on."""

    seq_id: int
    kind: BatchKind
    input_tokens: list[int]
    cached_len: int
    output_rows: int = 1  # logits are wanted for this many of the last tokens
    branches: tuple[Branch, ...] = ()  # each adds a token and, after those, an output row

    @property
    def n_tokens(self) -> int:
        return len(self.input_tokens) + len(self.branches)

    @property
    def n_outputs(self) -> int:
        return self.output_rows + len(self.branches)
