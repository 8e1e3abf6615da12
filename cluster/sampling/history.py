"""A sequence's tokens so far, as the penalties read them."""

import numpy as np
from numpy.typing import NDArray

from caravan.cluster.sampling.settings import Sampling

TokenHistory = list[int] | NDArray[np.int32]


def last_tokens(tokens: TokenHistory, count: int) -> NDArray[np.int32]:
    """A count of -1 is all of them. The cells of images and sounds do not count."""
    last = np.asarray(tokens if count < 0 else tokens[max(0, len(tokens) - count) :], np.int32)
    if last.min(initial=0) >= 0:
        return last
    every = np.asarray(tokens, np.int32)
    return last_tokens(every[every >= 0], count)


class TokenMirror:
    """An array that follows a growing list, because converting a long list costs milliseconds."""

    def __init__(self) -> None:
        self._array = np.empty(0, np.int32)
        self._copied = 0

    def rewind(self, n_tokens: int) -> None:
        """The list has lost or changed what came after its first so many."""
        self._copied = min(self._copied, n_tokens)

    def history(self, tokens: list[int], settings: Sampling) -> TokenHistory:
        """It holds until the list changes. Settings that never read far back get the list."""
        if not settings.dry_multiplier and settings.repeat_penalty == 1.0:
            return tokens
        if len(tokens) > len(self._array):
            self._array = np.resize(self._array, 2 * len(tokens))
        self._array[self._copied : len(tokens)] = tokens[self._copied :]
        self._copied = len(tokens)
        return self._array[: len(tokens)]
