"""Images and audio in a prompt.

A projector turns a file into chunks of embeddings, with a few text tokens between them. In a prompt
each cell of a chunk stands as a negative number that comes of the file's hash. So whatever
compares, hashes, routes or stores prefixes treats a picture as it does text.
"""

from bisect import bisect_right
from collections.abc import Iterable
from hashlib import sha256, shake_128
from typing import Literal, NamedTuple, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Modality = Literal["image", "audio"]


class BadMediaError(ValueError):
    """The file is damaged, of an unknown format or past a limit. The message says which."""


class MediaFile(NamedTuple):
    """As the client sent it. Only an encoder decodes it."""

    kind: Modality
    data: bytes
    digest: str

    @classmethod
    def of(cls, kind: Modality, data: bytes) -> Self:
        return cls(kind, data, sha256(data).hexdigest())


class MediaChunk(Struct, frozen=True):
    """What a projector encodes at once: an image, one of its tiles, or a stretch of sound."""

    id: str  # as `chunk_id` makes it
    cells: int
    positions: int  # fewer than its cells under M-RoPE, where a row or column shares one
    causal: bool = True  # if not, its cells attend to each other, so they need one decode

    def tokens(self) -> list[int]:
        noise = np.frombuffer(shake_128(self.id.encode()).digest(4 * self.cells), "<i4")
        tokens: list[int] = (noise | np.int32(-(2**31))).tolist()
        return tokens


def chunk_id(projector_fingerprint: str, file: MediaFile, index: int) -> str:
    return sha256(f"{projector_fingerprint} {file.kind} {file.digest} {index}".encode()).hexdigest()


class MediaLayout(Struct, frozen=True):
    """What stands for one file in a prompt: its chunks, and the text tokens around them."""

    parts: tuple[int | MediaChunk, ...]

    @property
    def chunks(self) -> list[MediaChunk]:
        return [part for part in self.parts if isinstance(part, MediaChunk)]

    @property
    def n_tokens(self) -> int:
        return sum(1 if isinstance(part, int) else part.cells for part in self.parts)

    def tokens(self) -> list[int]:
        return [
            t for part in self.parts for t in ([part] if isinstance(part, int) else part.tokens())
        ]


class Attachment(NamedTuple):
    """A file of a request, which the ingress keeps until the request ends."""

    file: MediaFile
    layout: MediaLayout
    field: str  # where the request had it, for errors


class ChunkEmbedding(NamedTuple):
    """What a target decodes in place of a chunk's tokens.

    Under M-RoPE each cell has four positions, in llama.cpp's order: time, row, column and a spare.
    For a chunk that starts at position p they are `grid + p * grid_moves`.
    """

    id: str
    rows: NDArray[np.float32]  # one for each cell
    grid: NDArray[np.int32] | None = None  # shape (4, cells); None for consecutive positions
    grid_moves: NDArray[np.int32] | None = None  # 0 or 1, in the same shape


class MediaPiece(NamedTuple):
    """The part of a chunk that one decode reads: from its cell `offset` on."""

    chunk: MediaChunk
    embedding: ChunkEmbedding
    offset: int


class MediaSpan(NamedTuple):
    start: int
    chunk: MediaChunk

    @property
    def end(self) -> int:
        return self.start + self.chunk.cells


class MediaSpans:
    """Where a prompt's chunks lie. A negative token that is no chunk's raises ValueError."""

    def __init__(self, prompt: list[int], chunks: Iterable[MediaChunk]) -> None:
        by_first_token: dict[int, list[tuple[MediaChunk, list[int]]]] = {}
        for chunk in chunks:
            tokens = chunk.tokens()
            by_first_token.setdefault(tokens[0], []).append((chunk, tokens))
        self.spans: list[MediaSpan] = []
        negative = np.flatnonzero(np.array(prompt, np.int64) < 0).tolist() if by_first_token else []
        index = 0
        while index < len(negative):
            start = negative[index]
            for chunk, tokens in by_first_token.get(prompt[start], ()):
                if prompt[start : start + chunk.cells] == tokens:
                    break
            else:
                raise ValueError("the prompt has only a part of an image or of a sound")
            self.spans.append(MediaSpan(start, chunk))
            index += chunk.cells
        self.cells = len(negative)
        self._ends = [span.end for span in self.spans]

    def __bool__(self) -> bool:
        return bool(self.spans)

    def after(self, n_tokens: int) -> list[MediaSpan]:
        """The spans that do not end within the first `n_tokens`."""
        return self.spans[bisect_right(self._ends, n_tokens) :]

    def whole(self, n_tokens: int) -> int:
        """The longest prefix of at most this length that does not end inside a span."""
        rest = self.after(n_tokens)
        return min(n_tokens, rest[0].start) if rest else n_tokens

    def completed(self, n_tokens: int) -> int:
        """The shortest prefix of at least this length that does not end inside a span."""
        rest = self.after(n_tokens)
        return rest[0].end if rest and rest[0].start < n_tokens else n_tokens

    def cells_after(self, n_tokens: int) -> int:
        return sum(span.end - max(span.start, n_tokens) for span in self.after(n_tokens))


NO_SPANS = MediaSpans([], ())


def text_tokens(tokens: Iterable[int]) -> list[int]:
    """A prompt without the cells of its images and sounds."""
    return [token for token in tokens if token >= 0]
