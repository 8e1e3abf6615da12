"""What a model's memory can do with a sequence's past.

Full attention keeps a cell for every token, so any prefix can be shared and any token taken back.
A sliding window recycles its older cells, and a recurrent layer has one state for the whole past.
Such memory goes on only from a sequence's end, or from a checkpoint: a copy of the window or state,
which is joined to the full-attention cells of any sequence with that prefix.
"""

from typing import Literal

from msgspec import Struct

MemoryName = Literal["attention", "window", "state"]


class MemoryPolicy(Struct, frozen=True, kw_only=True):
    """Each sequence id has a window and a state to itself, so to count ids is to count those."""

    window_tokens: int = 0  # zero too if every cell of the window is kept
    has_state: bool = False
    # A state can take back this many tokens of the last decode, if it had at most so many.
    snapshots: int = 0
    # For a longer run, the state before it is kept, for this many sequences at once. A miss
    # returns there, and the tokens that were right are decoded again.
    bookmarks: int = 0
    shares: bool = True  # False if the window cache has no room for forks' own windows
    checkpoint_bytes: int = 0
    control_tokens: frozenset[int] = frozenset()  # these stand between messages

    @property
    def keeps_history(self) -> bool:
        return not (self.window_tokens or self.has_state)

    @property
    def name(self) -> MemoryName:
        return "state" if self.has_state else "window" if self.window_tokens else "attention"

    def needs_bookmark(self, run_tokens: int) -> bool:
        return self.has_state and run_tokens > self.snapshots + 1
