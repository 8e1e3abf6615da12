"""What passes between a target that decodes and the prefill replica that reads for it."""

from collections import deque
from typing import NamedTuple

from msgspec import Struct

from caravan.cluster.backend import Bytes
from caravan.cluster.messages import Sequence


class PrefillOrder(Struct):
    """Asks for the state of all but the last token of `sequence.prompt`."""

    sequence: Sequence  # its id names the order
    start: int  # the decoder has this many tokens already
    piece_tokens: int  # the most that it can restore between two steps
    fingerprint: str

    @property
    def end(self) -> int:
        return len(self.sequence.prompt) - 1


class Piece(NamedTuple):
    """The cells of some tokens. Memory without history has one piece, which is its whole state."""

    start: int
    end: int
    state: Bytes


class PieceQueue:
    """One thread puts and another takes. Each has a count of its own, so there is no lock."""

    def __init__(self) -> None:
        self._pieces: deque[Piece] = deque()
        self._put_bytes = self._taken_bytes = 0
        self.ended = False  # no more will be put

    def __len__(self) -> int:
        return len(self._pieces)

    @property
    def held_bytes(self) -> int:
        return self._put_bytes - self._taken_bytes

    @property
    def exhausted(self) -> bool:
        return self.ended and not self._pieces

    def put(self, piece: Piece) -> None:
        self._put_bytes += piece.state.nbytes
        self._pieces.append(piece)

    def take(self, most_bytes: int = 0) -> list[Piece]:
        """The oldest, however large, and as many more as fit."""
        taken: list[Piece] = []
        while self._pieces and (not taken or self._pieces[0].state.nbytes <= most_bytes):
            taken.append(self._pieces.popleft())
            most_bytes -= taken[-1].state.nbytes
            self._taken_bytes += taken[-1].state.nbytes
        return taken
