"""An exact count of the KV cache's cells and sequence ids.

llama.cpp has no free-cell query. The ledger mirrors what each operation does to physical cells:
decoding and restoring fill new ones, and only a fork shares them. A sliding window's cells and a
recurrent state are never shared: they come and go with the sequence's id.
"""

from bisect import bisect_left
from heapq import heappop, heappush


class Ledger:
    def __init__(self, cells: int, sequence_ids: int) -> None:
        self.total_cells = cells
        self.pinned_cells = 0  # held by a running sequence
        self.shared_cells = 0  # held by several of them
        self._free = list(range(cells))
        self._free_ids = list(range(sequence_ids))  # a heap, so that those in use are consecutive
        self._holders = [0] * cells
        self._pins = [0] * cells
        self._cells: dict[int, list[int]] = {}
        self._pinned: set[int] = set()

    @property
    def free_cells(self) -> int:
        return len(self._free)

    @property
    def free_ids(self) -> int:
        return len(self._free_ids)

    def open(self) -> int:
        """A new sequence id, empty and pinned."""
        seq_id = heappop(self._free_ids)
        self._cells[seq_id] = []
        self._pinned.add(seq_id)
        return seq_id

    def close(self, seq_id: int) -> None:
        self.truncate(seq_id, 0)
        self._pinned.discard(seq_id)
        del self._cells[seq_id]
        heappush(self._free_ids, seq_id)

    def grow(self, seq_id: int, n_cells: int) -> None:
        """Give a pinned sequence new cells."""
        cells = self._cells[seq_id]
        for _ in range(n_cells):
            cell = self._free.pop()
            self._holders[cell] = self._pins[cell] = 1
            cells.append(cell)
        self.pinned_cells += n_cells

    def fork(self, source: int, n_cells: int) -> int:
        """A new pinned sequence that shares the first cells of another."""
        seq_id = self.open()
        cells = self._cells[seq_id] = self._cells[source][:n_cells]
        for cell in cells:
            self._holders[cell] += 1
        self._count_pins(cells, 1)
        return seq_id

    def truncate(self, seq_id: int, n_cells: int) -> None:
        dropped = self._cells[seq_id][n_cells:]
        del self._cells[seq_id][n_cells:]
        if seq_id in self._pinned:
            self._count_pins(dropped, -1)
        for cell in dropped:
            self._holders[cell] -= 1
            if not self._holders[cell]:
                self._free.append(cell)

    def pin(self, seq_id: int) -> None:
        self._pinned.add(seq_id)
        self._count_pins(self._cells[seq_id], 1)

    def unpin(self, seq_id: int) -> None:
        self._pinned.remove(seq_id)
        self._count_pins(self._cells[seq_id], -1)

    # Forks share prefixes only, so both counts never rise along a sequence.

    def pinned_length(self, seq_id: int) -> int:
        """How many of the sequence's first cells some running sequence holds."""
        return bisect_left(self._cells[seq_id], True, key=lambda cell: not self._pins[cell])

    def shared_length(self, seq_id: int) -> int:
        """How many of the sequence's first cells another sequence holds too."""
        return bisect_left(self._cells[seq_id], True, key=lambda cell: self._holders[cell] == 1)

    def _count_pins(self, cells: list[int], change: int) -> None:
        for cell in cells:
            before = self._pins[cell]
            self._pins[cell] = before + change
            lower = before if change > 0 else before - 1
            if lower == 0:
                self.pinned_cells += change
            elif lower == 1:
                self.shared_cells += change
