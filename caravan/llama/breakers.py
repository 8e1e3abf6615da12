"""Finds DRY's sequence breakers in a vocabulary, as llama.cpp does."""

import weakref
from collections import defaultdict
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from caravan.cluster.backend import Ints
from caravan.cluster.sampling.settings import MAX_BREAKER_TAIL_TOKENS, Breakers, Sampling
from caravan.llama.grammar import tokenize_continuation
from caravan.llama.vocabulary import Vocabulary

_BREAKER_BYTES = 40  # llama.cpp reads no more of one
_CACHED_LISTS = 32

_finders: weakref.WeakKeyDictionary[Vocabulary, "_Finder"] = weakref.WeakKeyDictionary()


def with_breakers(settings: Sampling, vocabulary: Vocabulary) -> Sampling:
    """The settings with their breakers as tokens. The first call reads the whole vocabulary."""
    if not (settings.dry_multiplier and settings.dry_sequence_breakers):
        return settings
    if vocabulary not in _finders:
        _finders[vocabulary] = _Finder(vocabulary)
    return replace(settings, breakers=_finders[vocabulary].find(settings.dry_sequence_breakers))


class _Finder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = weakref.proxy(vocabulary)  # or the cache would keep its model loaded
        pieces = [vocabulary.piece(token, special=True) for token in range(vocabulary.size)]
        self._bytes = np.frombuffer(b"".join(pieces), np.uint8)
        self._ends = np.cumsum([len(piece) for piece in pieces])
        self.find = lru_cache(_CACHED_LISTS)(self._find)

    def _find(self, texts: tuple[str, ...]) -> Breakers:
        whole = np.zeros(len(self._ends), np.bool_)
        heads: dict[bytes, Ints] = {}
        tails: dict[bytes, set[bytes]] = defaultdict(set)
        for breaker in {text.encode(errors="replace")[:_BREAKER_BYTES] for text in texts if text}:
            # The tokens that hold its first `length` bytes, and the place after each such match.
            places = (self._bytes == breaker[0]).nonzero()[0] + 1
            tokens = self._ends.searchsorted(places)
            for length in range(1, len(breaker)):
                at_end = places == self._ends[tokens]
                if at_end.any() and (tail := self._tail(breaker[length:])):
                    heads[breaker[:length]] = tokens[at_end]
                    tails[breaker[:length]].add(tail)
                goes_on = ~at_end & (self._bytes.take(places, mode="clip") == breaker[length])
                places, tokens = places[goes_on] + 1, tokens[goes_on]
            whole[tokens] = True
        all_heads = np.concatenate([np.empty(0, np.int64), *heads.values()])
        beginnings = np.repeat(np.arange(len(heads)), [len(group) for group in heads.values()])
        order = all_heads.argsort()
        return Breakers(
            np.packbits(whole, bitorder="little").tobytes(),
            all_heads[order].astype(np.int32).tobytes(),
            beginnings[order].astype(np.int32).tobytes(),
            tuple(tuple(tails[beginning]) for beginning in heads),
        )

    def _tail(self, rest: bytes) -> bytes:
        """Empty for a rest that begins within a character, which no text can spell."""
        if rest[0] & 0xC0 == 0x80:
            return b""
        tokens = tokenize_continuation(self._vocabulary, rest.decode(errors="ignore"))
        return np.array(tokens[:MAX_BREAKER_TAIL_TOKENS], np.int32).tobytes()
