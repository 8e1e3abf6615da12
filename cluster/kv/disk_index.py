"""What a disk tier holds: which entry matches a prompt, which replaces which, and which must go.

An entry's key is a digest of its salt and then its tokens. In sorted order, the keys that share
most with a prompt lie beside the prompt's own, so a lookup is a binary search.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping
from hashlib import sha256
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from caravan.cluster.backend import Bytes
from caravan.cluster.kv.prefixes import Prefix, common_length

_SALT_BYTES, _TOKEN_BYTES = 32, 4
_NEIGHBOURS = 8  # A lookup compares this many entries on each side of the prompt.
# The next turn may drop this many of a prompt's last tokens, such as an empty thinking block.
_REWRITTEN_TOKENS = 4

_by_key = attrgetter("key")


def key_of(prefix: Prefix) -> bytes:
    salt = sha256(prefix.salt.encode(errors="surrogatepass")).digest()
    return salt + np.array(prefix.tokens, "<i4").tobytes()


def _first_tokens(key: bytes, n_tokens: int) -> bytes:
    return key[: _SALT_BYTES + _TOKEN_BYTES * n_tokens]


def _common_tokens(a: bytes, b: bytes) -> int:
    return max(0, common_length(a, b) - _SALT_BYTES) // _TOKEN_BYTES


class Turn(NamedTuple):
    """A request that has ended: the key of its prompt and reply, and where its prompt ends."""

    key: bytes
    prompt_tokens: int

    def supersedes(self, other: "Turn") -> bool:
        """A later turn repeats the other's prompt, though a template may rewrite the reply."""
        if self.key.startswith(other.key):
            return True
        repeated = _first_tokens(other.key, max(1, other.prompt_tokens - _REWRITTEN_TOKENS))
        return self.prompt_tokens >= other.prompt_tokens and self.key.startswith(repeated)


class StoredPart(Struct, frozen=True, array_like=True):
    """A state or a checkpoint within an entry."""

    n_tokens: int
    size_bytes: int
    checksum: int

    def new_buffer(self) -> Bytes:
        return np.empty(self.size_bytes, np.uint8)


class DiskEntry(Struct, frozen=True):
    """The first part is the sequence's whole state, and any others are checkpoints along it."""

    name: str
    turn: Turn
    parts: tuple[StoredPart, ...]

    @property
    def key(self) -> bytes:
        return self.turn.key

    @property
    def tokens(self) -> list[int]:
        return list(np.frombuffer(self.key, "<i4", offset=_SALT_BYTES).tolist())

    @property
    def is_consistent(self) -> bool:
        if not self.parts or any(min(p.n_tokens, p.size_bytes) <= 0 for p in self.parts):
            return False
        n_tokens = self.parts[0].n_tokens
        return len(self.key) == _SALT_BYTES + _TOKEN_BYTES * n_tokens and all(
            part.n_tokens < n_tokens for part in self.parts[1:]
        )


class DiskHit(NamedTuple):
    entry: DiskEntry
    n_tokens: int
    checkpoint: int = 0  # This is the index of the part to go on from, or zero for the state alone.

    @property
    def size_bytes(self) -> int:
        return sum(self.entry.parts[part].size_bytes for part in {0, self.checkpoint})


class _ResumePoint(NamedTuple):
    key: bytes
    hit: DiskHit


class DiskIndex:
    """The entries of one fingerprint. It never changes, so any thread may ask it."""

    def __init__(self, entries: Iterable[DiskEntry], keeps_history: bool) -> None:
        self.entries = sorted(entries, key=_by_key)
        self._keeps_history = keeps_history
        points = (
            _ResumePoint(_first_tokens(entry.key, part.n_tokens), DiskHit(entry, part.n_tokens, n))
            for entry in ([] if keeps_history else self.entries)
            for n, part in enumerate(entry.parts)
        )
        self._points = sorted(points, key=_by_key)

    def hits(self, key: bytes, limit: int) -> list[DiskHit]:
        """The entries that could give most of the key's first `limit` tokens."""
        key = _first_tokens(key, limit)
        if not self._keeps_history:
            return list(self._resume_points(key))
        hits = (DiskHit(entry, _common_tokens(entry.key, key)) for entry in self._around(key))
        return [hit for hit in hits if hit.n_tokens]

    def has_later_turn(self, turn: Turn) -> bool:
        return any(
            entry.turn.prompt_tokens > turn.prompt_tokens and entry.turn.supersedes(turn)
            for entry in self._around(turn.key)
        )

    def superseded_by(self, turn: Turn) -> list[str]:
        return [entry.name for entry in self.entries if turn.supersedes(entry.turn)]

    def _around(self, key: bytes) -> list[DiskEntry]:
        at = bisect_right(self.entries, key, key=_by_key)
        return self.entries[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS]

    def _resume_points(self, key: bytes) -> Iterator[DiskHit]:
        """The longest points that are prefixes of the key.

        Any such point is also a prefix of the key's predecessor, so a miss shortens the key.
        """
        while at := bisect_right(self._points, key, key=_by_key):
            before = self._points[at - 1].key
            if key.startswith(before):
                near = self._points[max(0, at - _NEIGHBOURS) : at]
                yield from (point.hit for point in near if key.startswith(point.key))
                return
            key = key[: common_length(before, key)]


class FileUse(NamedTuple):
    used_ns: int
    size_bytes: int


def choose_evictions(
    files: Mapping[str, FileUse], room_bytes: int, superseded: Collection[str] = ()
) -> list[str]:
    """What must go for the rest to fit: superseded entries, and then the least recently used."""
    excess_bytes = sum(use.size_bytes for use in files.values()) - room_bytes
    chosen = []
    for name in sorted(files, key=lambda name: (name not in superseded, files[name].used_ns)):
        if excess_bytes <= 0:
            break
        chosen.append(name)
        excess_bytes -= files[name].size_bytes
    return chosen
