"""What the logic asks of a model: llama.cpp in service, a script in tests and simulations."""

from typing import Protocol

from msgspec import Struct

from caravan.cluster.arrays import Bytes, Logits
from caravan.cluster.batch import BatchEntry


class Limits(Struct, frozen=True, kw_only=True):
    cells: int
    sequence_ids: int
    ctx_size: int  # the longest sequence; at most `cells`
    parallel: int  # sequences that run at once; at most `sequence_ids` and `output_rows`
    batch_tokens: int
    output_rows: int
    vocabulary_size: int
    end_tokens: frozenset[int]
    # False for sliding-window and recurrent memory, which keeps no full history. It can neither
    # share nor drop part of a sequence, so only a whole saved state is of use again.
    rewindable: bool = True
    branches: int = 0  # in one decode; each takes a sequence id beyond `sequence_ids`
    bytes_per_cell: int = 0
    fingerprint: str = ""  # equal where one backend can restore what another saved
    kernels: str = ""  # these two are only passed on to `ReplicaStatus`
    kernels_reason: str = ""


class Backend(Protocol):
    @property
    def limits(self) -> Limits: ...

    def decode(self, entries: list[BatchEntry]) -> Logits:
        """The entries' output rows in order, ours to change until the next decode."""

    def embed(self, inputs: list[list[int]]) -> list[Logits]:
        """One pooled vector for each input. Only embedding and reranking models are asked."""

    def compile_grammar(self, source: str) -> "Grammar": ...

    def share(self, source: int, destination: int, n_tokens: int) -> None: ...

    def truncate(self, seq_id: int, n_tokens: int) -> None: ...

    def graft(self, seq_id: int, branch: int | None) -> None:
        """Drop the last decode's branches, but for one that becomes the sequence's next token."""

    def save(self, seq_id: int) -> Bytes: ...

    def restore(self, seq_id: int, state: Bytes) -> None:
        """A state that it cannot use raises ValueError, and leaves the sequence empty."""


class Grammar(Protocol):
    """Where one sequence stands in its grammar. Methods raise ValueError when it gives up."""

    @property
    def done(self) -> bool: ...

    def mask(self, logits: Logits) -> None: ...

    def advance(self, token: int) -> None: ...

    def forced(self) -> list[int]: ...

    def accepts(self, tokens: list[int]) -> int: ...
