"""Gathers each step's guesses: lookups always, the draft model where it should pay."""

from typing import NamedTuple

import numpy as np

from caravan.cluster.backend import Branch, Clock, Floats, Limits
from caravan.cluster.costs import DEFAULT_INTER_TOKEN_MS, CostCurve
from caravan.cluster.memory_policy import MemoryPolicy
from caravan.cluster.sampling.sampler import is_greedy
from caravan.cluster.sequence import SequenceState
from caravan.cluster.speculation.acceptance import Acceptance, Proposal
from caravan.cluster.speculation.client import DraftClient
from caravan.cluster.speculation.controller import GammaController, StepLoad, VerifyPlan
from caravan.cluster.speculation.lookup import OutputStore, as_text
from caravan.cluster.speculation.messages import MAX_INLINE_CATCH_UP_TOKENS
from caravan.cluster.speculation.proposals import NO_DRAFT, Draft, Proposals
from caravan.cluster.speculation.requester import MAX_AUTO_GAMMA, DraftRequester

# Without an inter-token target of the user's, a step may take this many plain steps' time.
_LONGEST_STEP_RATIO = 3.0
# A target that plain steps cannot meet either is no reason to give up guesses that are nearly free.
_SHORTEST_LIMIT_RATIO = 1.5
# Past acceptance counts this much less each step, so a draft model that did badly is tried again.
_EVIDENCE_DECAY = 0.998


class Forecast(NamedTuple):
    """What a step's time is to be judged by."""

    plain_token_ms: float = 0.0
    caught_up: bool = False  # the drafter read a prompt, which says nothing about later steps


class Speculator:
    def __init__(
        self,
        limits: Limits,
        costs: CostCurve,
        gamma: int | None,
        inter_token_ms: float | None,
        clock_ms: Clock,
    ) -> None:
        """A `gamma` fixes what the controller would otherwise choose."""
        self.client: DraftClient | None = None
        self.controller = GammaController(costs, limits.memory)
        self._requester = DraftRequester(costs, self.controller, gamma, self._wants_runners_up)
        self._limits = limits
        self._costs = costs
        self._gamma = gamma
        self._inter_token_ms = inter_token_ms
        self._clock_ms = clock_ms
        self._store = OutputStore()
        self._acceptance = {greedy: Acceptance() for greedy in (True, False)}
        self._proposals: dict[str, Proposals] = {}
        self.forecast = Forecast()  # for the step of the last `propose`
        self._paused_steps = 0
        self._priming = False  # after a pause, nothing has been drafted ahead
        self._waited_ms = 0.0  # for the drafter, in this step

    def forget(self, sequence: SequenceState) -> None:
        key = sequence.request.id
        if self._proposals.pop(key, None) is not None:
            self._store.add(sequence.salt, as_text(sequence.tokens[sequence.prompt_tokens :]))
        if self.client is not None:
            self.client.forget(key)

    def observe(self, forecast: Forecast, tokens: int, elapsed_ms: float) -> float:
        """What a step made. Returns what plain steps would take."""
        plain_ms = tokens * forecast.plain_token_ms or elapsed_ms
        if not forecast.caught_up:
            self.controller.observe(plain_ms, elapsed_ms)
        return plain_ms

    def rest(self) -> None:
        """With nothing to verify, let the drafter release what has finished."""
        self._collect()
        if self.client is not None:
            self.client.flush()

    def propose(
        self, sequences: list[SequenceState], budget_tokens: int, prompts_wait: bool, flights: int
    ) -> list[Draft]:
        """A draft for each sequence, with at most `budget_tokens` guesses in all."""
        started_ms = self._clock_ms()
        depth = self._begin_step(sequences, budget_tokens)
        if depth < 1:
            return [NO_DRAFT] * len(sequences)
        load = self._load_of(sequences, budget_tokens)._replace(flights=flights)
        batch = [self._proposals_of(sequence) for sequence in sequences]
        best, chances = self._gather(batch, load, depth, prompts_wait)
        branches = self._branches(*best[0]) if len(batch) == 1 else []
        plan = self._plan(sequences, load, chances, [chance for chance, _ in branches], started_ms)
        self.forecast = self.forecast._replace(plain_token_ms=float(plan.plain_ms) / len(batch))
        chosen = tuple(branches[index][1] for index in plan.branches)
        drafts = [
            Draft(proposal.tokens[:gamma], proposal.origin, chosen) if gamma or chosen else NO_DRAFT
            for (proposal, _), gamma in zip(best, plan.gammas, strict=True)
        ]
        client = self.client
        if self._paused_steps <= 1 and client and client.free and not client.link.shares_device:
            self._requester.request_ahead(client, batch, drafts, depth, plan.verify_ms / flights)
        return drafts

    def _begin_step(self, sequences: list[SequenceState], budget_tokens: int) -> int:
        """Returns the most tokens to guess for a sequence: none while speculation is paused."""
        self.forecast, self._waited_ms = Forecast(), 0.0
        if self.client is not None and self.client.free:
            for acceptance in self._acceptance.values():
                acceptance.model.fade(_EVIDENCE_DECAY)
        if self._paused_steps:
            self._paused_steps -= 1
            self._priming = True
            self._collect()
            return 0
        shortest = min(len(sequence.tokens) for sequence in sequences)  # each is cut to its room
        depth = min(self._gamma or MAX_AUTO_GAMMA, self._limits.ctx_size - shortest, budget_tokens)
        memory = self._limits.memory
        return min(depth, memory.snapshots) if memory.has_state and not memory.bookmarks else depth

    def _load_of(self, sequences: list[SequenceState], budget_tokens: int) -> StepLoad:
        pending = [sequence.pending for sequence in sequences]
        cells = sum(sequence.cached for sequence in sequences)
        load = StepLoad(len(pending), sum(pending), cells, len(set(pending)) > 1, budget_tokens)
        if self._limits.memory.has_state:
            load = load._replace(ragged=False, decodes=len(set(pending)))
        plain_ms = float(self._costs.predict_ms(load.shape(np.zeros(1, np.int64), load.ragged))[0])
        usual_ms = max(DEFAULT_INTER_TOKEN_MS, _LONGEST_STEP_RATIO * plain_ms)
        budget_ms = max(self._inter_token_ms or usual_ms, _SHORTEST_LIMIT_RATIO * plain_ms)
        return load._replace(plain_ms=plain_ms, budget_ms=budget_ms)

    def _gather(
        self, batch: list[Proposals], load: StepLoad, depth: int, prompts_wait: bool
    ) -> tuple[list[tuple[Proposal, list[float]]], Floats]:
        """Each sequence's best proposal, from a lookup or the draft model, and their chances."""
        for proposals in batch:
            proposals.refresh(depth)
        self._collect()
        best, chances = _best_of(batch, depth)
        if self.client and self.client.free:
            backlog = self._requester.request(self.client, batch, load, chances, prompts_wait)
            if backlog is not None:
                self._collect(at_once=True)
                self.forecast = Forecast(caught_up=backlog > MAX_INLINE_CATCH_UP_TOKENS)
                return _best_of(batch, depth)
        return best, chances

    def _plan(
        self,
        sequences: list[SequenceState],
        load: StepLoad,
        chances: Floats,
        branch_chances: list[float],
        started_ms: float,
    ) -> VerifyPlan:
        """How many guesses to verify, and whether looking for them is worth its time."""
        memory = self._limits.memory
        if self._gamma:
            share = load.budget_tokens // load.sequences
            gammas = np.minimum(np.count_nonzero(chances, axis=1), share).tolist()
            gammas = _within_reach(gammas, sequences, memory) if memory.has_state else gammas
            return VerifyPlan(gammas, [], np.inf, load.plain_ms)
        left = load._replace(budget_ms=load.budget_ms - self._waited_ms)
        if memory.has_state:
            pending = np.array([sequence.pending for sequence in sequences])
            plan = self.controller.plan_equal_runs(left, chances, pending)
        else:
            plan = self.controller.plan_verify(left, chances, branch_chances)
        client, search_ms = self.client, self._clock_ms() - started_ms - self._waited_ms
        if client and not client.link.shares_device and (self._priming or not client.free):
            search_ms = 0.0  # the drafts that it has asked for pay in later steps
        self._paused_steps, self._priming = self.controller.pause_steps(plan, search_ms), False
        return plan

    def _proposals_of(self, sequence: SequenceState) -> Proposals:
        key = sequence.request.id
        if key not in self._proposals:
            acceptance = self._acceptance[is_greedy(sequence.sampling)]
            self._proposals[key] = Proposals(sequence, acceptance, self._store)
        return self._proposals[key]

    def _branches(self, proposal: Proposal, chances: list[float]) -> list[tuple[float, Branch]]:
        """The likeliest second guesses. Only a lone sequence gets any: in a batch, the other
        sequences' first guesses are better ones."""
        options = [
            (reached * min(rate.chance, 0.5), Branch(proposal.start + depth, token))
            for depth, ((token, rate), reached) in enumerate(
                zip(proposal.runners_up[: len(chances)], [1.0, *chances], strict=False)
            )
        ]
        return sorted(options, reverse=True)[: self._limits.branches]

    def _wants_runners_up(self) -> bool:
        return len(self._proposals) == 1 and self._limits.branches > 0 and not self._gamma

    def _collect(self, at_once: bool = False) -> None:
        started_ms = self._clock_ms()
        replies = self.client.collect(at_once) if self.client else []
        self._waited_ms += self._clock_ms() - started_ms
        for drafted in replies:
            if drafted.id in self._proposals:
                self._proposals[drafted.id].receive(drafted, self._limits.vocabulary_size)


def _within_reach(
    gammas: list[int], sequences: list[SequenceState], memory: MemoryPolicy
) -> list[int]:
    """Cuts a fixed gamma to what a state can take back.

    A sequence that has just returned to a bookmark gets none, or its run would grow with each miss.
    """
    bookmarks, cut = memory.bookmarks, []
    for gamma, sequence in zip(gammas, sequences, strict=True):
        if gamma and memory.needs_bookmark(sequence.pending + gamma):
            if bookmarks and sequence.pending == 1:
                bookmarks -= 1
            else:
                gamma = max(0, memory.snapshots + 1 - sequence.pending)
        cut.append(gamma)
    return cut


def _best_of(
    batch: list[Proposals], depth: int
) -> tuple[list[tuple[Proposal, list[float]]], Floats]:
    best = [proposals.best(depth) for proposals in batch]
    matrix = np.zeros((len(best), depth))
    for row, (_, chances) in zip(matrix, best, strict=True):
        if chances:
            row[: len(chances)] = chances
    return best, matrix
