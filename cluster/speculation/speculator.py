"""Gathers each step's guesses: lookups always, the draft model where it should pay."""

from collections.abc import Callable

import numpy as np

from caravan.cluster.arrays import Floats
from caravan.cluster.backend import Limits
from caravan.cluster.batch import Branch
from caravan.cluster.costs import DEFAULT_INTER_TOKEN_MS, CostCurve
from caravan.cluster.engine.verifier import NO_DRAFT, Draft
from caravan.cluster.sampling.sampler import is_greedy
from caravan.cluster.sequence import Live
from caravan.cluster.speculation.acceptance import Acceptance, Proposal
from caravan.cluster.speculation.client import DraftClient
from caravan.cluster.speculation.controller import Choice, GammaController, Load
from caravan.cluster.speculation.lookup import OutputStore, as_text
from caravan.cluster.speculation.messages import RIDING_TOKENS
from caravan.cluster.speculation.proposals import Guesses
from caravan.cluster.speculation.requester import MAX_GAMMA, Asker

# Without an inter-token target of the user's, a step may take this many plain steps' time.
_LONGEST_STEP_RATIO = 3.0
# A target that plain steps cannot meet either is no reason to give up guesses that are nearly free.
_SHORTEST_LIMIT_RATIO = 1.5
# Evidence against the draft model fades by this much each step, and that is what probes it.
_FADING = 0.998


class Speculator:
    def __init__(
        self,
        limits: Limits,
        costs: CostCurve,
        gamma: int | None,
        inter_token_ms: float | None,
        clock_ms: Callable[[], float],
    ) -> None:
        """A `gamma` fixes what the controller would otherwise choose."""
        self.client: DraftClient | None = None
        self.controller = GammaController(costs)
        self._asker = Asker(costs, self.controller, gamma, self._wants_runners_up)
        self._limits = limits
        self._costs = costs
        self._gamma = gamma
        self._inter_token_ms = inter_token_ms
        self._clock_ms = clock_ms
        self._store = OutputStore()
        self._acceptance = {greedy: Acceptance() for greedy in (True, False)}
        self._guesses: dict[str, Guesses] = {}
        self._caught_up = False  # the drafter read a prompt, which says nothing about later steps
        self._plain_token_ms = 0.0
        self._paused_steps = 0
        self._priming = False  # after a pause, nothing has been drafted ahead
        self._waited_ms = 0.0  # for the drafter, in this step

    def forget(self, sequence: Live) -> None:
        key = sequence.request.id
        if self._guesses.pop(key, None) is not None:
            self._store.add(sequence.salt, as_text(sequence.tokens[sequence.prompt_tokens :]))
        if self.client is not None:
            self.client.forget(key)

    def observe(self, tokens: int, elapsed_ms: float) -> float:
        """What the step of the last `propose` made. Returns what plain steps would take."""
        plain_ms = tokens * self._plain_token_ms or elapsed_ms
        if not self._caught_up:
            self.controller.observe(plain_ms, elapsed_ms)
        return plain_ms

    def rest(self) -> None:
        """With nothing to verify, let the drafter release what has finished."""
        self._collect()
        if self.client is not None:
            self.client.flush()

    def propose(self, sequences: list[Live], budget_tokens: int, prompts_wait: bool) -> list[Draft]:
        """A draft for each sequence, with at most `budget_tokens` guesses in all."""
        self._caught_up, self._plain_token_ms, self._waited_ms = False, 0.0, 0.0
        started_ms = self._clock_ms()
        if self.client is not None and self.client.free:
            for acceptance in self._acceptance.values():
                acceptance.model.fade(_FADING)
        if self._paused_steps:
            self._paused_steps -= 1
            self._priming = True
            self._collect()
            return [NO_DRAFT] * len(sequences)
        longest = max(len(sequence.tokens) for sequence in sequences)
        depth = min(self._gamma or MAX_GAMMA, self._limits.ctx_size - longest, budget_tokens)
        if depth < 1:
            return [NO_DRAFT] * len(sequences)
        pending = [sequence.pending for sequence in sequences]
        cells = sum(sequence.cached for sequence in sequences)
        ragged = min(pending) != max(pending)
        load = Load(len(sequences), sum(pending), cells, ragged, budget_tokens, 0.0)
        plain_ms = float(self._costs.predict_ms(load.shape(np.zeros(1, np.int64), ragged))[0])
        usual_ms = max(DEFAULT_INTER_TOKEN_MS, _LONGEST_STEP_RATIO * plain_ms)
        budget_ms = max(self._inter_token_ms or usual_ms, _SHORTEST_LIMIT_RATIO * plain_ms)
        load = load._replace(budget_ms=budget_ms)
        batch = [self._guesses_of(sequence) for sequence in sequences]
        for guesses in batch:
            guesses.refresh(depth)

        self._collect()
        best = [guesses.best(depth) for guesses in batch]
        in_hand = _matrix(best, depth)
        client = self.client
        if client and client.free:
            spare_ms = load.budget_ms - plain_ms
            backlog = self._asker.ask(client, batch, load, in_hand, spare_ms, prompts_wait)
            if backlog is not None:
                self._collect(at_once=True)
                self._caught_up = backlog > RIDING_TOKENS
                best = [guesses.best(depth) for guesses in batch]
                in_hand = _matrix(best, depth)

        options = self._branches(*best[0]) if len(batch) == 1 else []
        if self._gamma:
            share = budget_tokens // len(batch)
            choice = Choice([min(len(chances), share) for _, chances in best], [], np.inf, plain_ms)
        else:
            chances = [chance for chance, _ in options]
            left = load._replace(budget_ms=load.budget_ms - self._waited_ms)
            choice = self.controller.choose(left, in_hand, chances)
            search_ms = self._clock_ms() - started_ms - self._waited_ms
            if client and not client.link.shares_device and (self._priming or not client.free):
                search_ms = 0.0  # what it has set going pays in later steps
            self._paused_steps = self.controller.pause_steps(choice, search_ms)
            self._priming = False
        gammas, taken, verify_ms, plain_ms, _ = choice
        self._plain_token_ms = float(plain_ms) / len(batch)

        drafts = []
        branches = tuple(options[index][1] for index in taken)
        for (proposal, _), gamma in zip(best, gammas, strict=True):
            draft = Draft(proposal.tokens[:gamma], proposal.origin, branches)
            drafts.append(draft if gamma or branches else NO_DRAFT)
        if self._paused_steps <= 1 and client and client.free and not client.link.shares_device:
            self._asker.ask_ahead(client, batch, drafts, depth, verify_ms)
        return drafts

    def _guesses_of(self, sequence: Live) -> Guesses:
        key = sequence.request.id
        if key not in self._guesses:
            acceptance = self._acceptance[is_greedy(sequence.sampling)]
            self._guesses[key] = Guesses(sequence, acceptance, self._store)
        return self._guesses[key]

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
        return len(self._guesses) == 1 and self._limits.branches > 0 and not self._gamma

    def _collect(self, at_once: bool = False) -> None:
        started_ms = self._clock_ms()
        replies = self.client.collect(at_once) if self.client else []
        self._waited_ms += self._clock_ms() - started_ms
        for drafted in replies:
            if drafted.id in self._guesses:
                self._guesses[drafted.id].receive(drafted, self._limits.vocabulary_size)


def _matrix(best: list[tuple[Proposal, list[float]]], depth: int) -> Floats:
    matrix = np.zeros((len(best), depth))
    for row, (_, chances) in zip(matrix, best, strict=True):
        if chances:
            row[: len(chances)] = chances
    return matrix
