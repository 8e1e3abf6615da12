"""How many guesses pay.

Time has a price: the tokens that the target usually makes in it. A choice's surplus is the tokens
that it should add, less the price of the time that it adds. Taking the largest surplus each step
maximises tokens per second in the long run, and zero is a normal answer.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caravan.cluster.arrays import Floats, Ints
from caravan.cluster.costs import CostCurve, Shape

_OPTIMISM = 0.3  # standard deviations, so that untried batch sizes get tried
_EVERY_SIZE_BELOW = 36
_SMOOTHING = 0.04
_SEARCH_SHARE = 0.01  # of plain steps' time, for looking for guesses that do not repay it
_LONGEST_PAUSE_STEPS = 15
_RUN_GROWTH = 3
_LONGEST_RUN_STEPS = 200


class Load(NamedTuple):
    """A step before any guess is added."""

    sequences: int
    tokens: int
    cells: int
    ragged: bool
    budget_tokens: int  # of guesses
    budget_ms: float  # for the step, with its drafting

    def shape(self, extra_tokens: Ints, ragged: NDArray[np.bool_] | bool) -> Shape:
        tokens = self.tokens + extra_tokens
        pairs = tokens * (self.cells / self.sequences)
        masked = (tokens * self.cells - pairs) * ragged
        return Shape(tokens, self.sequences + extra_tokens, self.cells, pairs, masked)


class DraftCosts(NamedTuple):
    round_trip_ms: float
    step_ms: float
    token_ms: float

    def each_token_ms(self, sequences: int) -> float:
        return self.step_ms + (sequences - 1) * self.token_ms


class Order(NamedTuple):
    """What to ask of the draft model."""

    sequences: list[int]
    floors: list[float]
    saving_ms: float  # for each token that one of those sequences makes


class Choice(NamedTuple):
    gammas: list[int]
    branches: list[int]
    verify_ms: float
    plain_ms: float  # for the step with no guess
    saving_ms: float = 0.0  # expected, against plain steps for as many tokens


class GammaController:
    def __init__(self, costs: CostCurve) -> None:
        self._costs = costs
        self._worth_ms = self._spent_ms = 1.0
        self._loss_ms = 0.0
        self._run_steps, self._longest_run_steps = 0, _RUN_GROWTH  # with no plain one among them

    def observe(self, plain_ms: float, elapsed_ms: float) -> None:
        """What plain steps would take for a step's tokens, and what it took with drafting."""
        self._worth_ms += _SMOOTHING * (plain_ms - self._worth_ms)
        self._spent_ms += _SMOOTHING * (elapsed_ms - self._spent_ms)

    def pause_steps(self, choice: Choice, search_ms: float) -> int:
        """Steps to go without guesses, after the host took `search_ms` to find and weigh these.

        Beside a CPU's step that is nothing, but for a large batch on a GPU it is a tenth. And every
        choice rests on the time of a plain step, which only a plain step can correct.
        """
        loss_ms = search_ms - choice.saving_ms
        self._loss_ms += _SMOOTHING * (loss_ms - self._loss_ms)
        steps = min(loss_ms, self._loss_ms) / (_SEARCH_SHARE * choice.plain_ms)
        self._run_steps = self._run_steps + 1 if choice.branches or any(choice.gammas) else 0
        if self._run_steps >= self._longest_run_steps:
            self._longest_run_steps = min(_RUN_GROWTH * self._run_steps, _LONGEST_RUN_STEPS)
            self._run_steps, steps = 0, max(steps, 1)
        return min(max(int(steps), 0), _LONGEST_PAUSE_STEPS)

    def _tokens_per_ms(self, load: Load, plain_ms: float) -> float:
        return max(1.0, self._worth_ms / self._spent_ms) * load.sequences / plain_ms

    def order(
        self, load: Load, in_hand: Floats, acceptance: Floats, drafter: DraftCosts
    ) -> Order | None:
        """Which sequences the draft model should serve, and when it should stop.

        `in_hand` has a row for each sequence, with the chances of the guesses that it already
        has. `acceptance` is what each can expect of a drafted token.
        """
        depth = min(in_hand.shape[1], load.budget_tokens // load.sequences)
        if depth < 1:
            return None
        gammas = np.arange(depth + 1)
        times = self._costs.predict_ms(load.shape(gammas * load.sequences, load.ragged), _OPTIMISM)
        rate = self._tokens_per_ms(load, times[0])
        drafting_ms = drafter.round_trip_ms + gammas * drafter.step_ms
        depth = int(gammas[times + drafting_ms <= load.budget_ms].max(initial=0))
        if depth < 1:
            return None
        gammas, times = gammas[: depth + 1], times[: depth + 1]
        prices = rate * (times - times[0]) / load.sequences  # of each gamma, for one sequence

        held = (in_hand[:, :depth].cumsum(axis=1) - prices[1:]).max(axis=1, initial=0.0)
        gains = (acceptance[:, None] ** gammas[1:]).cumsum(axis=1) - prices[1:] - held[:, None]
        asked = np.flatnonzero((gains - rate * drafter.token_ms * gammas[1:]).max(axis=1) > 0)
        if not len(asked):
            return None
        token_price = rate * drafter.each_token_ms(len(asked)) / len(asked)
        surplus = gains[asked].mean(axis=0) - token_price * gammas[1:]
        best = surplus.max() - rate * drafter.round_trip_ms / len(asked)
        if best <= 0:
            return None

        # Going on from depth j to any depth k must gain more than it costs.
        runs = np.concatenate(([0.0], (acceptance[asked].mean() ** gammas[1:]).cumsum()))
        totals = prices + token_price * gammas
        further = gammas[None, 1:] - gammas[:-1, None]
        needed = (totals[None, 1:] - totals[:-1, None]) / runs[np.maximum(further, 1)]
        floors = np.where(further > 0, needed, np.inf).min(axis=1)
        floors[0] = 0.0
        return Order(
            asked.tolist(), floors.tolist(), best / rate / (1 + runs[surplus.argmax() + 1])
        )

    def choose(self, load: Load, chances: Floats, branch_chances: list[float]) -> Choice:
        """How many of each row's guesses to verify.

        One gamma for all lets llama.cpp's kernels attend sequence by sequence, so that is weighed
        beside the likeliest guesses of the whole batch.
        """
        n = load.sequences
        flat = np.concatenate((chances.T.ravel(), branch_chances))
        likeliest = np.argsort(-flat, kind="stable")
        most = min(int(np.count_nonzero(flat)), load.budget_tokens)
        picks = np.arange(most + 1)
        if most > _EVERY_SIZE_BELOW:
            picks = np.unique(np.geomspace(1, most + 1, _EVERY_SIZE_BELOW).round().astype(int)) - 1
        shortest = int(np.count_nonzero(chances, axis=1).min())
        gammas = np.arange(1, min(shortest, load.budget_tokens // n) + 1)

        gains = np.concatenate(([0.0], flat[likeliest[:most]].cumsum()))[picks]
        gains = np.concatenate((gains, chances.sum(axis=0).cumsum()[: len(gammas)]))
        ragged = np.concatenate((picks > 0, np.zeros(len(gammas), bool))) | load.ragged
        shape = load.shape(np.concatenate((picks, gammas * n)), ragged)
        times = self._costs.predict_ms(shape, _OPTIMISM)
        savings_ms = gains / self._tokens_per_ms(load, times[0]) - (times - times[0])
        savings_ms[1:][times[1:] > load.budget_ms] = -np.inf
        best = int(savings_ms.argmax())
        expected_ms = times[best], times[0], savings_ms[best]

        if best >= len(picks):
            return Choice([int(gammas[best - len(picks)])] * n, [], *expected_ms)
        taken = likeliest[: picks[best]]
        own = np.bincount(taken[taken < chances.size] % n, minlength=n)
        branches = taken[taken >= chances.size] - chances.size
        return Choice(own.tolist(), branches.tolist(), *expected_ms)
