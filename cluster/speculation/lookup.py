"""Drafting without a model: continue the longest suffix that has been seen before."""

from collections import deque
from typing import NamedTuple

from caravan.cluster.media import text_tokens

LONGEST_MATCH_TOKENS = 32  # a longer one says no more
_KEY_TOKENS = 3
_STORE_TOKENS = 200_000
_COPY_TOKENS = 6  # a match this long is a copy, which is likely to go on after an edit
_EDIT_TOKENS = 12  # the most that an edit may add or drop


def as_text(tokens: list[int]) -> str:
    """One character for each token, which makes `str.rfind` our search."""
    return "".join(map(chr, tokens))


class LookupMatch(NamedTuple):
    matched_tokens: int
    source: str
    end: int  # of the match, so where the continuation begins
    own: bool = False  # the source is the sequence itself
    resumed: bool = False  # it takes up a copy again, after an edit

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


def search(text: str, source: str) -> LookupMatch | None:
    """The latest of the longest matches of `text`'s suffix that something follows in `source`."""
    found, length, before = None, 0, len(source) - 1
    while length < min(LONGEST_MATCH_TOKENS, len(text)):
        start = source.rfind(text[-length - 1 :], 0, max(before, 0))
        if start < 0:
            break
        end = start + length + 1
        length, before = _matched(text, source, end, length + 1), end - 1
        found = LookupMatch(length, source, end, own=source is text)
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

    def search(self, salt: str, text: str) -> LookupMatch | None:
        if (place := self._ends.get((salt, text[-_KEY_TOKENS:]))) is None:
            return None
        return LookupMatch(_matched(text, *place, _KEY_TOKENS), *place)


class Lookup:
    """One sequence's view of itself, its predicted output and the store."""

    def __init__(self, salt: str, prediction: list[int], store: OutputStore) -> None:
        self.text = ""
        self._read_tokens = 0
        self._salt = salt
        self._prediction = as_text(prediction)
        self._store = store
        self._last: LookupMatch | None = None
        self._copy: LookupMatch | None = None  # where the last copy stopped
        self._copied_to = 0  # the sequence's length then

    def find(self, tokens: list[int]) -> LookupMatch | None:
        added = as_text(tokens[self._read_tokens :] if self._read_tokens else text_tokens(tokens))
        self._read_tokens = len(tokens)
        self.text += added
        found = self._follow(added) or self._resume()
        if found is None or found.matched_tokens < LONGEST_MATCH_TOKENS:
            candidates = [
                found,
                search(self.text, self._prediction) if self._prediction else None,
                search(self.text, self.text),
                self._store.search(self._salt, self.text),
            ]
            found = max(filter(None, candidates), key=_score, default=None)
        self._last = found
        return found

    def _follow(self, added: str) -> LookupMatch | None:
        """Stay on a match that came true: among equals, it is the one being copied."""
        if self._last is None:
            return None
        matched, source, end, own, resumed = self._last
        source = self.text if own else source
        kept = len(added)
        while not source.startswith(added[:kept], end):
            kept -= 1
        last = LookupMatch(
            min(matched + kept, LONGEST_MATCH_TOKENS), source, end + kept, own, resumed
        )
        if kept == len(added) and last.end < len(source):
            return last
        if last.matched_tokens >= _COPY_TOKENS or (resumed and last.matched_tokens > 1):
            self._copy, self._copied_to = last, len(self.text) - len(added) + kept
        return None

    def _resume(self) -> LookupMatch | None:
        """The last token, where it first comes again in the source of a copy that just broke."""
        if self._copy is None or len(self.text) - self._copied_to > _EDIT_TOKENS:
            return None
        source, end = self._copy.source, self._copy.end
        start = source.find(self.text[-1], end, min(end + _EDIT_TOKENS, len(source) - 1))
        if start < 0:
            return None
        matched = _matched(self.text, source, start + 1, 1)
        return LookupMatch(matched, source, start + 1, self._copy.own, resumed=True)


def _score(found: LookupMatch) -> int:
    return found.matched_tokens + _COPY_TOKENS // 2 * found.resumed
