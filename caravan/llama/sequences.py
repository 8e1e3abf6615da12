"""How each kind of memory shares, takes back and saves a sequence's tokens.

llama.cpp recycles a window's cell once it has slid out of the window of the one sequence that holds
it, and never while two do. Both ways of keeping a window rest on that.
"""

from caravan.cluster.backend import BatchEntry, Bytes
from caravan.cluster.memory_policy import MemoryPolicy
from caravan.cluster.state_parts import join_states, split_states
from caravan.llama.engine_context import EngineContext


class Sequences:
    """Full attention, which has a cell for every token."""

    def __init__(self, context: EngineContext) -> None:
        self._context = context

    def decoded(self, entries: list[BatchEntry]) -> None:
        pass

    def share(self, source: int, destination: int, n_tokens: int) -> None:
        self._context.share(source, destination, n_tokens)

    def truncate(self, seq_id: int, n_tokens: int) -> None:
        self._context.cut(seq_id, n_tokens)

    def save(self, seq_id: int) -> Bytes:
        return self._context.save(seq_id)

    def restore(self, seq_id: int, state: Bytes) -> None:
        self._context.restore(seq_id, state)

    def save_tail(self, seq_id: int, start: int) -> Bytes:
        if not self._context.options.kv_unified:  # no cells can pass between separate caches
            return self.save(seq_id)
        return self._context.save_range(seq_id, start, -1)

    def restore_tail(self, seq_id: int, state: Bytes) -> None:
        if self._context.options.kv_unified:
            self._context.restore_range(seq_id, state)
        else:
            self.restore(seq_id, state)

    def resume(self, seq_id: int, n_tokens: int, checkpoint: Bytes) -> None:
        self._context.restore_partial(seq_id, checkpoint)
        self._context.cut(seq_id, n_tokens)

    def bookmark(self, seq_id: int) -> None:
        """Memory that can go back anywhere needs none."""

    def end_bookmark(self, seq_id: int, n_tokens: int | None) -> None:
        if n_tokens is not None:
            self.truncate(seq_id, n_tokens)


class WholeWindows(Sequences):
    """A window cache of full size, made to keep every cell as full attention does.

    Each sequence has a twin id that holds its cells too, from before they leave its window.
    """

    def __init__(self, context: EngineContext) -> None:
        super().__init__(context)
        self._window = context.model.window_tokens
        self._twins = context.n_seq_max // 2
        self._held = [0] * self._twins  # by each twin

    def decoded(self, entries: list[BatchEntry]) -> None:
        for entry in entries:
            length = entry.cached_len + len(entry.input_tokens)
            # Some windows slide, and others start afresh at each multiple of their size.
            if length // self._window > self._held[entry.seq_id] // self._window:
                self._hold(entry.seq_id, length)

    def share(self, source: int, destination: int, n_tokens: int) -> None:
        self.truncate(destination, 0)
        self._context.tag(source, destination, 0, n_tokens)
        self._hold(destination, n_tokens)

    def truncate(self, seq_id: int, n_tokens: int) -> None:
        self._context.cut(seq_id, n_tokens)
        if n_tokens < self._held[seq_id]:
            self._context.cut(self._twins + seq_id, n_tokens)
            self._held[seq_id] = n_tokens

    def save(self, seq_id: int) -> Bytes:
        return self.save_tail(seq_id, 0)

    def restore(self, seq_id: int, state: Bytes) -> None:
        self.truncate(seq_id, 0)
        self.restore_tail(seq_id, state)

    def save_tail(self, seq_id: int, start: int) -> Bytes:
        """llama.cpp saves only a sequence's last window, so each window is saved as a sequence."""
        context, window = self._context, self._window
        starts = range(start, context.length(seq_id), window)
        return join_states([context.save_range(seq_id, n, n + window) for n in starts])

    def restore_tail(self, seq_id: int, state: Bytes) -> None:
        for part in split_states(state):
            self._hold(seq_id, self._context.restore_range(seq_id, part))

    def _hold(self, seq_id: int, n_tokens: int) -> None:
        self._context.tag(seq_id, self._twins + seq_id, self._held[seq_id], n_tokens)
        self._held[seq_id] = n_tokens


class WindowsAndStates(Sequences):
    """A fork gets a copy of the window, since shared cells would pile up and fill its cache.

    A state is shared until either sequence moves on. But one that has been rolled back lies in a
    snapshot until its next decode, and to share it would give the other the rejected state.
    """

    def __init__(self, context: EngineContext, memory: MemoryPolicy, spare_ids: range) -> None:
        super().__init__(context)
        self._is_unified, self._has_window = context.options.kv_unified, bool(memory.window_tokens)
        self._spare_ids = list(spare_ids)
        self._rolled_back: set[int] = set()
        self._bookmarks: dict[int, int | Bytes] = {}  # a spare id that shares the state, or a copy

    def decoded(self, entries: list[BatchEntry]) -> None:
        self._rolled_back.difference_update(entry.seq_id for entry in entries)

    def share(self, source: int, destination: int, n_tokens: int) -> None:
        context = self._context
        if not self._is_unified:
            return context.restore(destination, context.save(source))
        context.tag(source, destination, 0, n_tokens)
        if n_tokens >= context.length(source) and not self._can_share_state(source):
            context.restore_partial(destination, context.save_partial(source))
        return None

    def truncate(self, seq_id: int, n_tokens: int) -> None:
        self._context.cut(seq_id, n_tokens)
        (self._rolled_back.add if n_tokens else self._rolled_back.discard)(seq_id)

    def resume(self, seq_id: int, n_tokens: int, checkpoint: Bytes) -> None:
        super().resume(seq_id, n_tokens, checkpoint)
        self._rolled_back.discard(seq_id)

    def bookmark(self, seq_id: int) -> None:
        if self._spare_ids and self._can_share_state(seq_id):
            self._bookmarks[seq_id] = spare = self._spare_ids.pop()
            self._context.tag(seq_id, spare, 0, 0)
        else:
            self._bookmarks[seq_id] = self._context.save_partial(seq_id)

    def end_bookmark(self, seq_id: int, n_tokens: int | None) -> None:
        if isinstance(kept := self._bookmarks.pop(seq_id), int):
            if n_tokens is not None:
                self._context.tag(kept, seq_id, 0, 0)
                self._context.cut(seq_id, n_tokens)
            self._context.cut(kept, 0)
            self._spare_ids.append(kept)
        elif n_tokens is not None:
            self.resume(seq_id, n_tokens, kept)

    def _can_share_state(self, seq_id: int) -> bool:
        return not self._has_window and seq_id not in self._rolled_back
