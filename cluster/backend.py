"""What the logic asks of a model: llama.cpp in service, a script in tests and simulations."""

from collections.abc import Callable, Iterator
from enum import Enum
from typing import NamedTuple, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from caravan.cluster.media import ChunkEmbedding, MediaFile, MediaLayout, MediaPiece
from caravan.cluster.memory_policy import MemoryPolicy
from caravan.cluster.messages import AdapterSet
from caravan.cluster.sampling.settings import Sampling

Logits = NDArray[np.float32]
Hidden = NDArray[np.float32]  # what one layer gives the next: a row for each token
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]
Clock = Callable[[], float]  # milliseconds; real in service, and simulated in tests
Meanwhile = Callable[[], None] | None  # work that needs neither the backend nor a decode's logits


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
    media: MediaPiece | None = None  # in place of the tokens; such an entry has a decode to itself

    @property
    def n_tokens(self) -> int:
        return len(self.input_tokens) + len(self.branches)

    @property
    def n_outputs(self) -> int:
        return self.output_rows + len(self.branches)


class Draw(NamedTuple):
    """A row that is ready to sample: bias, penalties and masks are in it already."""

    logits: Logits
    settings: Sampling
    position: int  # how many tokens come before the one to choose


class Limits(Struct, frozen=True, kw_only=True):
    cells: int
    sequence_ids: int
    ctx_size: int  # the longest sequence; at most `cells`
    parallel: int  # sequences that run at once; at most `sequence_ids` and `output_rows`
    batch_tokens: int
    output_rows: int
    vocabulary_size: int
    end_tokens: frozenset[int]
    memory: MemoryPolicy = MemoryPolicy()
    branches: int = 0  # in one decode; each takes a sequence id beyond `sequence_ids`
    bytes_per_cell: int = 0
    fingerprint: str = ""  # equal where one backend can restore what another saved
    weights: str = ""  # fingerprints of the model alone, and of its vocabulary
    vocabulary: str = ""
    adapters: dict[str, str] = {}  # the name of each LoRA adapter, by its fingerprint
    micro_batch_tokens: int = 0  # on a GPU, the most that it computes at once
    embedding_width: int = 0  # of a media chunk's rows; 0 if it takes none
    noncausal_tokens: int = 0  # the largest chunk whose cells can attend to each other
    has_head: bool = False  # these five are only passed on to `ReplicaStatus`
    offload: str = ""
    draft_bytes: int | None = None
    kernels: str = ""
    kernels_reason: str = ""


class SequenceMemory(Protocol):
    """The cache of a model's layers, by sequence id."""

    def share(self, source: int, destination: int, n_tokens: int) -> None:
        """Memory without history needs `resume` next, unless that is all of the source."""

    def truncate(self, seq_id: int, n_tokens: int) -> None:
        """Memory without history goes back to zero, or as far as `MemoryPolicy` says."""

    def checkpoint(self, seq_id: int) -> Bytes:
        """The sequence's window or state, without its full-attention cells."""

    def resume(self, seq_id: int, n_tokens: int, checkpoint: Bytes) -> None:
        """Go back to where a checkpoint was taken. It fails as `restore` does."""

    def bookmark(self, seq_id: int) -> None:
        """Keep the recurrent state as it is now, so that `end_bookmark` can go back to it."""

    def end_bookmark(self, seq_id: int, *, go_back: bool) -> None: ...

    def save(self, seq_id: int) -> Bytes: ...

    def restore(self, seq_id: int, state: Bytes) -> None:
        """A state that it cannot use raises ValueError, and leaves the sequence empty."""

    def save_tail(self, seq_id: int, start: int) -> Bytes:
        """The cells from `start` on. This is for text alone, in memory that keeps its history."""

    def restore_tail(self, seq_id: int, start: int, state: Bytes) -> None:
        """Adds them to a sequence that has the `start` before them. It fails as `restore` does."""


class Backend(SequenceMemory, Protocol):
    @property
    def limits(self) -> Limits: ...

    @property
    def head(self) -> "Head | None": ...

    @property
    def sampler(self) -> "BatchSampler | None": ...

    def decode(self, entries: list[BatchEntry], meanwhile: Meanwhile = None) -> Logits:
        """The entries' output rows in order, ours to change until the next decode.

        It returns when the device has finished, even with no rows, so that it can be timed.
        Before that it calls `meanwhile` once, if it can while the device is still at work.
        """

    def embed(self, inputs: list[list[int]]) -> list[Logits]:
        """One pooled vector for each input. Only embedding and reranking models are asked."""

    def use_adapters(self, adapters: AdapterSet) -> None:
        """For all later decodes. The cache stays, and the next decode may take longer."""

    def compile_grammar(self, source: str) -> "Grammar": ...

    def graft(self, seq_id: int, branch: int | None) -> None:
        """Drop the last decode's branches, except one that becomes the sequence's next token."""


class BatchSampler(Protocol):
    """A quicker way to the tokens of `sampling.sampler.sample`, for settings that are plain."""

    def sample(self, draws: list[Draw]) -> list[int | None]:
        """None leaves a row to the caller, as when rounding could change its token."""


class Head(Protocol):
    """A model's own multi-token prediction (MTP) head, which guesses from its hidden states."""

    @property
    def most_tokens(self) -> int:
        """That one sequence can decode between two resets."""

    def decode(self, tokens: dict[int, int]) -> Logits:
        """A row for each sequence id, after one more token: first the model's, then guesses."""

    def reset(self) -> None:
        """Forget those tokens. Nothing else may happen to the backend before this."""


class Projector(Protocol):
    """Turns images and sounds into a model's embeddings. A bad file raises BadMediaError."""

    @property
    def fingerprint(self) -> str:
        """Equal where the same file gives the same chunks."""

    def lay_out(self, file: MediaFile) -> MediaLayout:
        """Decodes the file, and encodes nothing. It may run beside `encode`, on any thread."""

    def encode(self, file: MediaFile) -> Iterator[ChunkEmbedding]:
        """Each of the layout's chunks in turn. One thread may take turns between several files."""


class Grammar(Protocol):
    """Where one sequence stands in its grammar. Methods raise ValueError when it gives up."""

    @property
    def done(self) -> bool: ...

    def copy(self) -> "Grammar": ...

    def mask(self, logits: Logits) -> None: ...

    def advance(self, token: int) -> None: ...

    def forced(self) -> list[int]: ...

    def accepts(self, tokens: list[int]) -> int: ...
