"""Drafting without a model: continue the longest suffix that has been seen before."""

from collections import deque
from typing import NamedTuple

LONGEST_MATCH_TOKENS = 32  # a longer one says no more
_KEY_TOKENS = 3
_STORE_TOKENS = 200_000


def as_text(tokens: list[int]) -> str:
    """One character for each token, which makes `str.rfind` our search."""
    return "".join(map(chr, tokens))


class Found(NamedTuple):
    matched_tokens: int
    source: str
    end: int  # of the match, so where the continuation begins
    own: bool = False  # the source is the sequence itself

    def continuation(self, n_tokens: int) -> list[int]:
        text = self.source[self.end : self.end + n_tokens]
        if self.own:  # running off its own end, a sequence is in a loop
            text = (text * (n_tokens // len(text) + 1))[:n_tokens]
        return list(map(ord, text))


def _matched(text: str, source: str, end: int, known: int) -> int:
    most = min(LONGEST_MATCH_TOKENS, len(text), end)
    while known < most and text[-known - 1] == source[end - known - 1]:
        known += 1
    return known


def search(text: str, source: str) -> Found | None:
    """The latest of the longest matches of `text`'s suffix that something follows in `source`."""
    found, length, before = None, 0, len(source) - 1
    while length < min(LONGEST_MATCH_TOKENS, len(text)):
        start = source.rfind(text[-length - 1 :], 0, max(before, 0))
        if start < 0:
            break
        end = start + length + 1
        length, before = _matched(text, source, end, length + 1), end - 1
        found = Found(length, source, end, own=source is text)
    return found


class OutputStore:
    """Earlier outputs, each visible under its own salt only. The oldest go first."""

    def __init__(self, capacity_tokens: int = _STORE_TOKENS) -> None:
        self._capacity_tokens = capacity_tokens
        self.tokens = 0
        self._outputs: deque[tuple[str, str]] = deque()
        self._ends: dict[tuple[str, str], tuple[str, int]] = {}

    def add(self, salt: str, output: str) -> None:
        output = output[-self._capacity_tokens :]
        if len(output) <= _KEY_TOKENS:
            return
        self._outputs.append((salt, output))
        self.tokens += len(output)
        for end in range(_KEY_TOKENS, len(output)):
            self._ends[salt, output[end - _KEY_TOKENS : end]] = output, end
        while self.tokens > self._capacity_tokens:
            salt, oldest = self._outputs.popleft()
            self.tokens -= len(oldest)
            for end in range(_KEY_TOKENS, len(oldest)):
                key = salt, oldest[end - _KEY_TOKENS : end]
                if key in self._ends and self._ends[key][0] is oldest:
                    del self._ends[key]

    def search(self, salt: str, text: str) -> Found | None:
        if (place := self._ends.get((salt, text[-_KEY_TOKENS:]))) is None:
            return None
        return Found(_matched(text, *place, _KEY_TOKENS), *place)


class Lookup:
    """One sequence's view of itself, its predicted output and the store."""

    def __init__(self, salt: str, prediction: list[int], store: OutputStore) -> None:
        self.text = ""
        self._salt = salt
        self._prediction = as_text(prediction)
        self._store = store
        self._last: Found | None = None

    def find(self, tokens: list[int]) -> Found | None:
        added = as_text(tokens[len(self.text) :])
        self.text += added
        found = self._follow(added)
        if found is None or found.matched_tokens < LONGEST_MATCH_TOKENS:
            candidates = [
                found,
                search(self.text, self._prediction) if self._prediction else None,
                search(self.text, self.text),
                self._store.search(self._salt, self.text),
            ]
            found = max(filter(None, candidates), key=lambda f: f.matched_tokens, default=None)
        self._last = found
        return found

    def _follow(self, added: str) -> Found | None:
        """Stay on a match that came true: among equals, it is the one being copied."""
        if self._last is None:
            return None
        matched, source, end, own = self._last
        source = self.text if own else source
        if not source.startswith(added, end) or end + len(added) >= len(source):
            return None
        return Found(min(matched + len(added), LONGEST_MATCH_TOKENS), source, end + len(added), own)
