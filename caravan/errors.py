"""Errors that are the user's to mend."""

from collections.abc import Iterable
from difflib import SequenceMatcher

_LEAST_SIMILARITY = 0.75
_LONG_NAME_CHARS = 11  # from this length on, a name may have two typos
_SHORTEST_ABBREVIATION = 3
_LONGEST_COMPARED = 200  # comparing takes quadratic time


class UserError(Exception):
    """Its message is one line that names the cause; the command prints it with no traceback."""


class ClusterError(UserError):
    """A cluster did not start, or refused or failed a request. `status` is its HTTP status."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class UnknownSourceError(UserError):
    """The hub or the cache has no model of that name."""


class HubOutageError(UserError):
    """The hub is away or busy. Unlike the others, this may pass by itself."""


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` misspells or abbreviates. A wild guess would only mislead."""

    def plain(text: str) -> str:
        return text[:_LONGEST_COMPARED].lower().lstrip("-").replace("-", "_")

    typed, near = plain(name), {}
    for candidate in known:
        word = plain(candidate)
        matcher = SequenceMatcher(None, typed, word)
        length = max(len(typed), len(word))
        typos = length - sum(block.size for block in matcher.get_matching_blocks())
        most_typos = 2 if length >= _LONG_NAME_CHARS else 1
        is_misspelt = typos <= most_typos and matcher.ratio() >= _LEAST_SIMILARITY
        if is_misspelt or (len(typed) >= _SHORTEST_ABBREVIATION and word.startswith(typed)):
            near[candidate] = matcher.ratio()
    return max(near, key=near.__getitem__, default=None)


def did_you_mean(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """The end of a message about an unknown name, with its semicolon. It may be empty."""
    hint = f"did you mean {found}?" if (found := nearest(name, known)) else otherwise
    return hint and f"; {hint}"
