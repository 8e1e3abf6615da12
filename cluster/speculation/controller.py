"""How many guesses pay.

Time has a price: the tokens that the target usually makes in it. A choice's surplus is the tokens
that it should add, less the price of the time that it adds. Taking the largest surplus each step
maximises tokens per second in the long run, and zero is a normal answer.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caravan.cluster.backend import Floats, Ints
from caravan.cluster.costs import BatchShape, CostCurve
from caravan.cluster.memory_policy import MemoryPolicy

_OPTIMISM = 0.3  # standard deviations, so that untried batch sizes get tried
_EVERY_SIZE_BELOW = 36
_SMOOTHING = 0.04
_OWN_DECODE_CHANCE = 0.25  # after a miss; otherwise guesses make the runs equal again
_SEARCH_SHARE = 0.01  # of plain steps' time, for looking for guesses that do not repay it
_LONGEST_PAUSE_STEPS = 15
# A plain step follows this many speculative ones, then this many times more, up to the second.
_RUN_GROWTH = 3
_LONGEST_RUN_STEPS = 200


class StepLoad(NamedTuple):
    """A step before any guess is added."""

    sequences: int
    tokens: int
    cells: int
    ragged: bool
    budget_tokens: int  # of guesses
    plain_ms: float = 0.0  # its predicted time
    budget_ms: float = 0.0  # the most that it may take with guesses, drafting included
    decodes: int = 1
    flights: int = 1  # steps under way in a line of stages, all of which wait while one drafts

    def shape(self, extra_tokens: Ints, ragged: NDArray[np.bool_] | bool) -> BatchShape:
        tokens = self.tokens + extra_tokens
        pairs = tokens * (self.cells / self.sequences)
        masked = (tokens * self.cells - pairs) * ragged
        outputs = self.sequences + extra_tokens
        return BatchShape(tokens, outputs, self.cells, pairs, masked, self.decodes)


class DraftCosts(NamedTuple):
    round_trip_ms: float
    step_ms: float
    token_ms: float

    def each_token_ms(self, sequences: int) -> float:
        return self.step_ms + (sequences - 1) * self.token_ms


class DraftPlan(NamedTuple):
    """What to ask of the draft model."""

    sequences: list[int]
    min_acceptance_by_depth: list[float]  # as in `DraftRequest`
    saving_ms: float  # for each token that one of those sequences makes


class VerifyPlan(NamedTuple):
    """How many of each sequence's guesses a step verifies, and which branches."""

    gammas: list[int]
    branches: list[int]
    verify_ms: float
    plain_ms: float  # for the step with no guess
    saving_ms: float = 0.0  # expected, against plain steps for as many tokens


class GammaController:
    def __init__(self, costs: CostCurve, memory: MemoryPolicy) -> None:
        self._costs, self._memory = costs, memory
        self._plain_ms_average = self._elapsed_ms_average = 1.0
        self._loss_ms = 0.0
        self._run_steps, self._longest_run_steps = 0, _RUN_GROWTH  # with no plain one among them

    def observe(self, plain_ms: float, elapsed_ms: float) -> None:
        """What plain steps would take for a step's tokens, and what it took with drafting."""
        self._plain_ms_average += _SMOOTHING * (plain_ms - self._plain_ms_average)
        self._elapsed_ms_average += _SMOOTHING * (elapsed_ms - self._elapsed_ms_average)

    def pause_steps(self, plan: VerifyPlan, search_ms: float) -> int:
        """Steps to go without guesses, after the host took `search_ms` to find and weigh these.

        Beside a CPU's step that is nothing, but for a large batch on a GPU it is a tenth. And every
        plan rests on the time of a plain step, which only a plain step can correct.
        """
        loss_ms = search_ms - plan.saving_ms
        self._loss_ms += _SMOOTHING * (loss_ms - self._loss_ms)
        steps = min(loss_ms, self._loss_ms) / (_SEARCH_SHARE * plan.plain_ms)
        self._run_steps = self._run_steps + 1 if plan.branches or any(plan.gammas) else 0
        if self._run_steps >= self._longest_run_steps:
            self._longest_run_steps = min(_RUN_GROWTH * self._run_steps, _LONGEST_RUN_STEPS)
            self._run_steps, steps = 0, max(steps, 1)
        return min(max(int(steps), 0), _LONGEST_PAUSE_STEPS)

    def _tokens_per_ms(self, load: StepLoad, plain_ms: float) -> float:
        return (
            max(1.0, self._plain_ms_average / self._elapsed_ms_average) * load.sequences / plain_ms
        )

    def plan_draft(
        self, load: StepLoad, held_chances: Floats, acceptance: Floats, drafter: DraftCosts
    ) -> DraftPlan | None:
        """Which sequences the draft model should serve, and when it should stop.

        `held_chances` has a row for each sequence, with the chances of the guesses that it already
        has. `acceptance` is what each can expect of a drafted token.
        """
        depth = min(held_chances.shape[1], load.budget_tokens // load.sequences)
        if self._memory.has_state and load.sequences > self._memory.bookmarks:
            depth = min(depth, self._memory.snapshots)
        if depth < 1:
            return None
        drafter = DraftCosts(*(load.flights * ms for ms in drafter))
        gammas = np.arange(depth + 1)
        times = self._costs.predict_ms(load.shape(gammas * load.sequences, load.ragged), _OPTIMISM)
        rate = self._tokens_per_ms(load, times[0])
        drafting_ms = drafter.round_trip_ms + gammas * drafter.step_ms
        depth = int(gammas[times + drafting_ms <= load.budget_ms].max(initial=0))
        if depth < 1:
            return None
        gammas, times = gammas[: depth + 1], times[: depth + 1]
        if self._memory.has_state:
            hits = acceptance ** gammas[:, None]
            times = times + self._going_back_ms(1, gammas[:, None], hits, hits.cumsum(axis=0) - 1)
        prices = rate * (times - times[0]) / load.sequences  # of each gamma, for one sequence

        held = (held_chances[:, :depth].cumsum(axis=1) - prices[1:]).max(axis=1, initial=0.0)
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
        thresholds = np.where(further > 0, needed, np.inf).min(axis=1)
        thresholds[0] = 0.0
        saving_ms = best / rate / (1 + runs[surplus.argmax() + 1])
        return DraftPlan(asked.tolist(), thresholds.tolist(), saving_ms)

    def plan_verify(
        self, load: StepLoad, chances: Floats, branch_chances: list[float]
    ) -> VerifyPlan:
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
            return VerifyPlan([int(gammas[best - len(picks)])] * n, [], *expected_ms)
        taken = likeliest[: picks[best]]
        own = np.bincount(taken[taken < chances.size] % n, minlength=n)
        branches = taken[taken >= chances.size] - chances.size
        return VerifyPlan(own.tolist(), branches.tolist(), *expected_ms)

    def plan_equal_runs(self, load: StepLoad, chances: Floats, pending: Ints) -> VerifyPlan:
        """The same for recurrent layers, where each length of run is a decode.

        So it tries each length, for the sequences that have the guesses to reach it.
        """
        memory = self._memory
        rows, counts = np.arange(load.sequences), np.count_nonzero(chances, axis=1)
        lengths = np.arange(1, (pending + counts).max() + 1)[:, None]  # the first guesses nothing
        gammas = lengths - pending
        gammas[(gammas < 0) | (gammas > counts)] = 0
        padded = np.pad(chances, ((0, 0), (1, 0)))
        gains = padded.cumsum(axis=1)[rows, gammas]
        bookmarked = lengths > memory.snapshots + 1
        has_bookmark = (-gains).argsort(axis=1).argsort(axis=1) < memory.bookmarks
        gammas[bookmarked & ~has_bookmark] = 0
        gains[gammas == 0] = 0

        runs = np.sort(pending + gammas, axis=1)
        decodes = 1 + np.count_nonzero(np.diff(runs, axis=1), axis=1)
        shape = load.shape(gammas.sum(axis=1), False)._replace(decodes=decodes)
        times = self._costs.predict_ms(shape, _OPTIMISM)
        later_ms = self._going_back_ms(pending, gammas, padded[rows, gammas], gains)
        savings_ms = gains.sum(axis=1) / self._tokens_per_ms(load, times[0]) - later_ms
        savings_ms -= times - times[0]
        too_much = (times > load.budget_ms) | (gammas.sum(axis=1) > load.budget_tokens)
        savings_ms[1:][too_much[1:]] = -np.inf
        best = int(savings_ms.argmax())
        return VerifyPlan(gammas[best].tolist(), [], times[best], times[0], savings_ms[best])

    def _going_back_ms(
        self, pending: Ints | int, gammas: Ints, hits: Floats, gains: Floats
    ) -> Floats:
        """What returns to bookmarks should add to the next step, for each row of choices.

        It decodes again whatever was right, maybe in a run of its own length. `hits` are the
        chances that all of a sequence's guesses are right, and `gains` how many should be.
        """
        bookmarked = (gammas > 0) & (pending + gammas > self._memory.snapshots + 1)
        misses = bookmarked * (1 - hits)
        tokens = (misses * pending + bookmarked * (gains - gammas * hits)).sum(axis=1)
        decodes = _OWN_DECODE_CHANCE * np.minimum(misses.sum(axis=1), hits.shape[1] - 1)
        later_ms: Floats = tokens * self._costs.prefill_token_ms() + decodes * self._costs.step_ms()
        return later_ms
