"""From an engine's count of cells to llama.cpp's positions.

They differ only under M-RoPE, where a picture of h by w cells takes only max(h, w) positions.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caravan.cluster.backend import Bytes
from caravan.cluster.media import MediaChunk, MediaPiece
from caravan.cluster.state_parts import join_states, split_states

# Begins a saved state that has such pictures. The number is the format's version.
_MARK = np.frombuffer(b"mrope\x00\x00\x01", np.uint8)
POSITION_SECTIONS = 4  # positions for each row, of which only M-RoPE reads more than the first


class _Picture(NamedTuple):
    first_cell: int
    end_position: int
    lag: int  # cells less positions, once it is over


class Positions:
    def __init__(self) -> None:
        self._pictures: dict[int, list[_Picture]] = {}  # of the sequences that have any

    def __bool__(self) -> bool:
        return bool(self._pictures)

    def of(self, seq_id: int, n_cells: int) -> int:
        """The position that follows so many cells, which do not end inside a picture."""
        pictures = reversed(self._pictures.get(seq_id, ()))
        return n_cells - next((p.lag for p in pictures if p.first_cell < n_cells), 0)

    def least_length(self, seq_id: int) -> int:
        """llama.cpp counts a picture at the end of a sequence as one position."""
        return self._pictures[seq_id][-1].end_position if seq_id in self._pictures else 0

    def begin(self, seq_id: int, n_cells: int, chunk: MediaChunk) -> None:
        if chunk.positions != chunk.cells:
            end = self.of(seq_id, n_cells) + chunk.positions
            picture = _Picture(n_cells, end, n_cells + chunk.cells - end)
            self._pictures.setdefault(seq_id, []).append(picture)

    def share(self, source: int, destination: int, n_cells: int) -> None:
        kept = [p for p in self._pictures.get(source, ()) if p.first_cell < n_cells]
        self._pictures.pop(destination, None)
        if kept:
            self._pictures[destination] = kept

    def truncate(self, seq_id: int, n_cells: int) -> None:
        if seq_id in self._pictures:
            self.share(seq_id, seq_id, n_cells)

    def pack(self, seq_id: int, state: Bytes) -> Bytes:
        if seq_id not in self._pictures:
            return state
        table = np.array(self._pictures[seq_id], np.int64).ravel().view(np.uint8)
        return np.concatenate([_MARK, join_states([table, state])])

    def unpack(self, seq_id: int, packed: Bytes) -> Bytes:
        self._pictures.pop(seq_id, None)
        if not np.array_equal(packed[: len(_MARK)], _MARK):
            return packed
        table, state = split_states(packed[len(_MARK) :])
        rows = table.view(np.int64).reshape(-1, len(_Picture._fields)).tolist()
        self._pictures[seq_id] = [_Picture(*row) for row in rows]
        return state


def positions_of(piece: MediaPiece, n_cells: int, start: int) -> NDArray[np.int32]:
    """Four for each cell, in a chunk that begins at `start`. Only M-RoPE reads all four."""
    cells, (_, _, grid, moves) = slice(piece.offset, piece.offset + n_cells), piece.embedding
    if grid is None or moves is None:
        grid = np.tile(np.arange(piece.chunk.cells, dtype=np.int32), (POSITION_SECTIONS, 1))
        moves = np.ones_like(grid)
    return np.ascontiguousarray((grid[:, cells] + start * moves[:, cells]).T, np.int32)
