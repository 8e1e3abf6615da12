"""The interface for drafters of your own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import cycle, islice


class DraftModel(ABC):
    """Guesses how a sequence goes on. A wrong guess costs time and never changes the output."""

    @abstractmethod
    def draft_tokens(self, prefix: Sequence[int], gamma: int) -> list[tuple[int, float]]:
        """Up to `gamma` tokens to follow `prefix`, each with the drafter's probability for it."""


class SimpleDraftModel(DraftModel):
    """Always proposes the same tokens, cycling through them when gamma is larger."""

    def __init__(self, tokens: Sequence[int], probability: float) -> None:
        if not 0.0 <= probability <= 1.0:
            raise ValueError(f"probability must be between 0 and 1, not {probability}")
        self.tokens = list(tokens)
        self.probability = probability

    def draft_tokens(self, prefix: Sequence[int], gamma: int) -> list[tuple[int, float]]:
        if gamma < 0:
            raise ValueError(f"gamma must not be negative, not {gamma}")
        return [(token, self.probability) for token in islice(cycle(self.tokens), gamma)]

    def __repr__(self) -> str:
        return f"SimpleDraftModel({self.tokens}, {self.probability})"
