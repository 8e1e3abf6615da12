"""Token prefixes, named by chained block hashes so that a router can know them without tokens."""

from array import array
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from itertools import islice
from typing import Generic, TypeVar

BLOCK_TOKENS = 32
# A lookup compares the newest members that share its last block: every slot, but not a whole tier.
_MOST_COMPARED = 256


def common_length(a: Sequence[int], b: Sequence[int], start: int = 0) -> int:
    """The length of the common prefix, given that it is at least `start`."""
    low, high = start, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def _digest(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest(), "little")


def resume_mark(block: int) -> int:
    """Published beside a block's hash by memory without history, if it can go on from there."""
    return block ^ 1


class Prefix:
    """Tokens under a cache salt. `hashes[i]` names the salt and the first i whole blocks."""

    def __init__(self, salt: str, tokens: Iterable[int] = ()) -> None:
        self.salt = salt
        self.tokens = list(tokens)
        self.hashes = [_digest(salt.encode(errors="surrogatepass"))]
        self.rehash()

    def rehash(self) -> list[int]:
        """Catch up with appended tokens, and return the new hashes."""
        known = len(self.hashes)
        if len(self.tokens) < known * BLOCK_TOKENS:
            return []
        for end in range(known * BLOCK_TOKENS, len(self.tokens) + 1, BLOCK_TOKENS):
            block = array("i", self.tokens[end - BLOCK_TOKENS : end]).tobytes()
            self.hashes.append(_digest(self.hashes[-1].to_bytes(8, "little") + block))
        return self.hashes[known:]

    def cut(self, n_tokens: int) -> list[int]:
        """Keep the first tokens, and return the hashes that go."""
        kept = n_tokens // BLOCK_TOKENS + 1
        dropped = self.hashes[kept:]
        del self.tokens[n_tokens:], self.hashes[kept:]
        return dropped


class BlockIndex:
    """The block hashes that a target holds or is about to, and how they have changed."""

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}
        self._changed: set[int] = set()  # added or removed since the last `changes`

    def __contains__(self, block: int) -> bool:
        return block in self._counts

    def add(self, hashes: Iterable[int]) -> None:
        for block in hashes:
            count = self._counts[block] = self._counts.get(block, 0) + 1
            if count == 1:
                self._changed ^= {block}

    def remove(self, hashes: Iterable[int]) -> None:
        for block in hashes:
            self._counts[block] -= 1
            if not self._counts[block]:
                del self._counts[block]
                self._changed ^= {block}

    def changes(self, snapshot: bool = False) -> tuple[list[int], list[int]]:
        """What came and what went since the last call, or everything as having come."""
        changed, self._changed = self._changed, set()
        if snapshot:
            return list(self._counts), []
        return [b for b in changed if b in self._counts], list(changed - self._counts.keys())


P = TypeVar("P", bound=Prefix)


class PrefixTree(Generic[P]):
    """Finds, among its members, the one that shares most with a prompt. Nodes are block hashes."""

    def __init__(self, block_index: BlockIndex) -> None:
        self._block_index = block_index
        self._members: dict[int, dict[P, None]] = {}

    def add(self, member: P, hashes: list[int]) -> None:
        for block in hashes:
            self._members.setdefault(block, {})[member] = None
        self._block_index.add(hashes)

    def remove(self, member: P, hashes: list[int]) -> None:
        for block in hashes:
            del self._members[block][member]
            if not self._members[block]:
                del self._members[block]
        self._block_index.remove(hashes)

    def longest(self, prompt: Prefix, limit: int) -> tuple[P | None, int]:
        """The shortest member with the longest common prefix, counted up to `limit` tokens."""
        depth = min(len(prompt.hashes) - 1, limit // BLOCK_TOKENS)
        while depth >= 0 and prompt.hashes[depth] not in self._members:
            depth -= 1
        if depth < 0:
            return None, 0
        start = depth * BLOCK_TOKENS
        tail = prompt.tokens[start : min(limit, start + BLOCK_TOKENS)]

        def score(member: P) -> tuple[int, int]:
            own = member.tokens[start : start + len(tail)]
            return common_length(own, tail), -len(member.tokens)

        best = max(islice(reversed(self._members[prompt.hashes[depth]]), _MOST_COMPARED), key=score)
        # The tokens have the last word, so a hash collision can cost time but never an answer.
        length = reusable(best, prompt, limit)
        return (best, length) if length else (None, 0)

    def longest_whole(self, prompt: Prefix, limit: int, least: int = 1) -> tuple[P | None, int]:
        """The longest member that is a prefix of the prompt, of `least` to `limit` tokens."""
        deepest = min(len(prompt.hashes) - 1, limit // BLOCK_TOKENS)
        for depth in range(deepest, least // BLOCK_TOKENS - 1, -1):
            whole = [
                member
                for member in self._members.get(prompt.hashes[depth], ())
                if len(member.hashes) == depth + 1
                and reusable(member, prompt, limit) == len(member.tokens) >= least
            ]
            if whole:
                best = max(whole, key=lambda member: len(member.tokens))
                return best, len(best.tokens)
        return None, 0


def reusable(held: Prefix, prompt: Prefix, limit: int) -> int:
    """How many of the prompt's first `limit` tokens `held` has."""
    return min(limit, common_length(held.tokens, prompt.tokens)) if held.salt == prompt.salt else 0
