"""Gathers each step's guesses: lookups always, the draft model where it should pay."""

from collections.abc import Callable

import numpy as np

from caravan.cluster.arrays import Floats
from caravan.cluster.messages import Origin
from caravan.cluster.sampling.sampler import is_greedy
from caravan.cluster.scheduling.backend import Limits
from caravan.cluster.scheduling.batch import Branch
from caravan.cluster.scheduling.costs import CostCurve
from caravan.cluster.scheduling.running import Live
from caravan.cluster.speculation.acceptance import Acceptance, Proposal
from caravan.cluster.speculation.client import DraftClient
from caravan.cluster.speculation.controller import Choice, DraftCosts, GammaController, Load, Order
from caravan.cluster.speculation.guesses import Guesses
from caravan.cluster.speculation.lookup import OutputStore, as_text
from caravan.cluster.speculation.messages import RIDING_TOKENS
from caravan.cluster.speculation.verifier import NO_DRAFT, Draft

MAX_GAMMA = 31
_CATCH_UP_TOKENS = 256  # in one call, since a drafter on our device holds up our streams
_BACKGROUND_TOKENS = 1024  # one on its own device holds up only its other targets
_USUAL_REPLY_TOKENS = 128
# Reading a prompt may take this part of what drafts should save: lookups will do some of that.
_READING_ODDS = 0.4
# Evidence against the draft model fades by this much each step, and that is what probes it.
_FADING = 0.998


class Speculator:
    def __init__(
        self, limits: Limits, costs: CostCurve, gamma: int | None, clock_ms: Callable[[], float]
    ) -> None:
        """A `gamma` fixes what the controller would otherwise choose."""
        self.client: DraftClient | None = None
        self.controller = GammaController(costs)
        self._limits = limits
        self._costs = costs
        self._gamma = gamma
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
        load = Load(len(sequences), sum(pending), cells, ragged, budget_tokens)
        batch = [self._guesses_of(sequence) for sequence in sequences]
        for guesses in batch:
            guesses.refresh(depth)

        self._collect()
        best = [guesses.best(depth) for guesses in batch]
        in_hand = _matrix(best, depth)
        if self._ask(batch, load, in_hand, prompts_wait):
            best = [guesses.best(depth) for guesses in batch]
            in_hand = _matrix(best, depth)

        options = self._branches(*best[0]) if len(batch) == 1 else []
        if self._gamma:
            share = budget_tokens // len(batch)
            plain_ms = self._costs.predict_ms(load.shape(np.zeros(1, np.int64), False))[0]
            choice = Choice([min(len(chances), share) for _, chances in best], [], np.inf, plain_ms)
        else:
            chances = [chance for chance, _ in options]
            choice = self.controller.choose(load, in_hand, chances)
            search_ms = self._clock_ms() - started_ms - self._waited_ms
            client = self.client
            if client and not client.link.shares_device and (self._priming or not client.free):
                search_ms = 0.0  # what it has set going pays in later steps
            self._paused_steps = self.controller.pause_steps(choice, search_ms)
            self._priming = False
        gammas, taken, verify_ms, plain_ms, _ = choice
        self._plain_token_ms = float(plain_ms) / len(batch)

        drafts = []
        for sequence, (proposal, chances), gamma in zip(sequences, best, gammas, strict=True):
            if not (gamma or taken):
                drafts.append(NO_DRAFT)
                continue
            tokens = proposal.tokens[: min(gamma, len(chances))]
            fillers = gamma - len(tokens)
            origin = proposal.origin if tokens or taken else Origin.TARGET
            branches = tuple(options[index][1] for index in taken)
            drafts.append(Draft(tokens + sequence.tokens[-1:] * fillers, origin, branches, fillers))
        if self._paused_steps <= 1:
            self._ask_ahead(batch, drafts, depth, verify_ms)
        return drafts

    def _guesses_of(self, sequence: Live) -> Guesses:
        key = sequence.request.id
        if key not in self._guesses:
            acceptance = self._acceptance[is_greedy(sequence.sampling)]
            self._guesses[key] = Guesses(sequence, acceptance, self._store)
        return self._guesses[key]

    def _branches(self, proposal: Proposal, chances: list[float]) -> list[tuple[float, Branch]]:
        """The likeliest second guesses. Only a lone sequence gets any: in a batch, free places
        are better filled with the other sequences' first guesses."""
        options = [
            (reached * min(rate.chance, 0.5), Branch(proposal.start + depth, token))
            for depth, ((token, rate), reached) in enumerate(
                zip(proposal.runners_up[: len(chances)], [1.0, *chances], strict=False)
            )
        ]
        return sorted(options, reverse=True)[: self._limits.branches]

    def _draft_costs(self, client: DraftClient) -> DraftCosts:
        return client.costs(self._costs.step_ms(), self._costs.prefill_token_ms())

    def _collect(self, at_once: bool = False) -> None:
        started_ms = self._clock_ms()
        replies = self.client.collect(at_once) if self.client else []
        self._waited_ms += self._clock_ms() - started_ms
        for drafted in replies:
            if drafted.id in self._guesses:
                self._guesses[drafted.id].receive(drafted, self._limits.vocabulary_size)

    def _ask(self, batch: list[Guesses], load: Load, in_hand: Floats, prompts_wait: bool) -> bool:
        """Call the draft model and wait for it, if that should pay."""
        client = self.client
        if client is None or not client.free:
            return False
        costs = self._draft_costs(client)
        expected = np.array([guesses.expectation() for guesses in batch])
        if self._gamma:
            drafted = (expected[:, None] ** np.arange(1, in_hand.shape[1] + 1)).sum(axis=1)
            short = np.flatnonzero(in_hand.sum(axis=1) < drafted).tolist()
            order: Order | None = Order(short, [0.0] * in_hand.shape[1], np.inf)
        else:
            order = self.controller.order(load, in_hand, expected, costs)
        if order is None:
            client.flush()
            return False

        asked, backlog_tokens = [], 0
        for guesses in (batch[index] for index in order.sequences):
            sequence = guesses.sequence
            if not client.takes(sequence):
                continue
            backlog = client.backlog_tokens(sequence)
            if backlog > RIDING_TOKENS and client.link.shares_device:
                made = len(sequence.tokens) - sequence.prompt_tokens
                to_come = min(sequence.room, max(made, _USUAL_REPLY_TOKENS))
                worth_ms = _READING_ODDS * to_come * order.saving_ms
                holds_up = prompts_wait and backlog > 2 * MAX_GAMMA
                if holds_up or backlog * costs.token_ms > worth_ms:
                    continue
            asked.append(guesses)
            backlog_tokens += backlog
        if not asked:
            return False
        reading_ms = min(backlog_tokens, _CATCH_UP_TOKENS) * costs.token_ms
        if not client.link.shares_device and backlog_tokens > _CATCH_UP_TOKENS:
            self._send(client, [(g, []) for g in asked], [0.0], _BACKGROUND_TOKENS, None)
            return False
        # However slow it has been, a drafter is late once it is far slower than the target.
        most_ms = 2 * (self._costs.step_ms() + len(asked) * self._costs.prefill_token_ms())
        token_ms = max(costs.each_token_ms(len(asked)), 1e-3)
        floors = order.floors[: self._gamma or 1 + int(most_ms / token_ms)]
        expected_ms = reading_ms + min(costs.round_trip_ms + len(floors) * token_ms, most_ms)
        self._send(client, [(g, []) for g in asked], floors, _CATCH_UP_TOKENS, expected_ms)
        self._collect(at_once=True)
        self._caught_up = backlog_tokens > 2 * MAX_GAMMA
        return True

    def _ask_ahead(
        self, batch: list[Guesses], drafts: list[Draft], depth: int, verify_ms: float
    ) -> None:
        """On a device of its own, have the drafter go on as if this step's guesses will hold."""
        client = self.client
        if client is None or client.link.shares_device or not client.free:
            return
        asked = [
            (guesses, draft.tokens[: len(draft.tokens) - draft.fillers])
            for guesses, draft in zip(batch, drafts, strict=True)
            if client.takes(guesses.sequence)
            and client.backlog_tokens(guesses.sequence) <= 2 * MAX_GAMMA
        ]
        if not asked:
            return
        costs = self._draft_costs(client)
        token_ms = costs.each_token_ms(len(asked))
        # The first of these can only confirm the token that this step adds of its own.
        n_tokens = int(min(depth + 1, (verify_ms - costs.round_trip_ms) / token_ms))
        if n_tokens >= 2:
            expected_ms = costs.round_trip_ms + n_tokens * token_ms
            self._send(client, asked, [0.0] * n_tokens, _CATCH_UP_TOKENS, expected_ms)

    def _send(
        self,
        client: DraftClient,
        asked: list[tuple[Guesses, list[int]]],
        floors: list[float],
        prefill_tokens: int,
        expected_ms: float | None,
    ) -> None:
        for guesses, assumed in asked:
            guesses.asked_at, guesses.assumed = len(guesses.sequence.tokens), assumed
        items = [client.item(guesses.sequence, assumed) for guesses, assumed in asked]
        chances = [rate.chance for rate in asked[0][0].acceptance.drafted]
        runners_up = len(self._guesses) == 1 and self._limits.branches > 0 and not self._gamma
        client.send(items, floors, chances, prefill_tokens, runners_up, expected_ms)


def _matrix(best: list[tuple[Proposal, list[float]]], depth: int) -> Floats:
    matrix = np.zeros((len(best), depth))
    for row, (_, chances) in zip(matrix, best, strict=True):
        if chances:
            row[: len(chances)] = chances
    return matrix
