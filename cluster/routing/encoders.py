"""Which encoder gets a file."""

from collections import Counter

from caravan.cluster.status import ReplicaStatus

_REMEMBERED_FILES = 4096


class EncoderChoice:
    """The one that had the file last, for its cache, and otherwise the one with the fewest."""

    def __init__(self) -> None:
        self._last: dict[str, str] = {}  # by file, least recently used first
        self._sent: Counter[str] = Counter()  # to each encoder, since its last report

    def choose(self, ready: dict[str, ReplicaStatus], file: str | None) -> str:
        chosen = min(ready.values(), key=lambda e: e.running + e.waiting + self._sent[e.id]).id
        if file is not None:
            last = self._last.pop(file, "")
            chosen = self._last[file] = last if last in ready else chosen
            if len(self._last) > _REMEMBERED_FILES:
                del self._last[next(iter(self._last))]
        self._sent[chosen] += 1
        return chosen

    def forget_sent(self, encoder: str) -> None:
        self._sent.pop(encoder, None)
