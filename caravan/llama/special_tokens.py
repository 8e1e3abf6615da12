"""Finds special tokens in a text, to cut it where llama.cpp would split it anyway.

llama.cpp's own search takes time in the square of the number that it finds.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby

_PART_CHARS = 2048


class SpecialTokens:
    def __init__(self, texts: Collection[str], *, blanks_are_stripped: bool) -> None:
        """`blanks_are_stripped` says that some token swallows the blanks beside it."""
        self._pattern = re.compile(longest_of(texts))
        self._longest_chars = max(map(len, texts), default=0)
        self._blanks_are_stripped = blanks_are_stripped

    def parts(self, text: str) -> Iterator[str]:
        """Each begins with the token that ends the one before, so both keep their neighbour."""
        start, position = 0, _PART_CHARS
        while match := self._pattern.search(text, position):
            position = match.end()
            if self._is_certain(text, *match.span()):
                yield text[start:position]
                start, position = match.start(), position + _PART_CHARS
        yield text[start:]

    def _is_certain(self, text: str, start: int, end: int) -> bool:
        """Whether no other token can take any of these characters."""
        if self._blanks_are_stripped and (text[start].isspace() or text[end - 1].isspace()):
            return False
        for i in range(end - 1, max(-1, start - self._longest_chars), -1):
            other = self._pattern.match(text, i)
            if other and other.end() > (start if i < start else end):
                return False
        return True


def longest_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of `texts`. A flat list of thousands would be tried one by one."""
    texts = list(texts)
    if len(texts) == 1:
        return re.escape(texts[0])
    branches = [re.escape(first) + longest_of(rests) for first, rests in by_first(texts)]
    if "" in texts:
        branches.append("")
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"


def by_first(texts: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Each first character, with what follows it in `texts`."""
    groups = groupby(sorted(filter(None, texts)), lambda text: text[0])
    return [(first, [text[1:] for text in group]) for first, group in groups]
