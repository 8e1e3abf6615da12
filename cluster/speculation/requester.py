"""What a target asks of its draft model: for which sequences, how far, and with what reading."""

from collections.abc import Callable

import numpy as np

from caravan.cluster.arrays import Floats
from caravan.cluster.costs import CostCurve
from caravan.cluster.engine.verifier import Draft
from caravan.cluster.speculation.client import DraftClient
from caravan.cluster.speculation.controller import DraftCosts, GammaController, Load, Order
from caravan.cluster.speculation.messages import RIDING_TOKENS
from caravan.cluster.speculation.proposals import Guesses

MAX_GAMMA = 31
_CATCH_UP_TOKENS = 256  # in one call that a step waits for
_READING_SHARE = 0.7  # of the time that a step has to spare
_BACKGROUND_TOKENS = 1024  # one on its own device holds up only its other targets
_USUAL_REPLY_TOKENS = 128
# Reading a prompt may take this part of what drafts should save: lookups will do some of that.
_READING_ODDS = 0.4


class Asker:
    def __init__(
        self,
        costs: CostCurve,
        controller: GammaController,
        gamma: int | None,
        wants_runners_up: Callable[[], bool],
    ) -> None:
        self._costs = costs
        self._controller = controller
        self._gamma = gamma
        self._wants_runners_up = wants_runners_up

    def ask(
        self,
        client: DraftClient,
        batch: list[Guesses],
        load: Load,
        in_hand: Floats,
        spare_ms: float,
        prompts_wait: bool,
    ) -> float | None:
        """Sends a call for this step to wait for, if that should pay.

        Returns how many tokens the drafter has yet to read, on average for each sequence.
        """
        costs = self._draft_costs(client)
        expected = np.array([guesses.expectation() for guesses in batch])
        if self._gamma:
            drafted = (expected[:, None] ** np.arange(1, in_hand.shape[1] + 1)).sum(axis=1)
            short = np.flatnonzero(in_hand.sum(axis=1) < drafted).tolist()
            order: Order | None = Order(short, [0.0] * in_hand.shape[1], np.inf)
        else:
            order = self._controller.order(load, in_hand, expected, costs)
        if order is None:
            client.flush()
            return None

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
            return None
        # A drafter on our device holds up our streams, so it reads a long prompt in slices.
        read_tokens = min(backlog_tokens, _CATCH_UP_TOKENS)
        if client.link.shares_device:
            read_tokens = min(read_tokens, client.tokens_read_in(_READING_SHARE * spare_ms))
        reading_ms = read_tokens * costs.token_ms
        if not client.link.shares_device and backlog_tokens > _CATCH_UP_TOKENS:
            self._send(client, [(g, []) for g in asked], [0.0], _BACKGROUND_TOKENS, None)
            return None
        # However slow it has been, a drafter is late once it is far slower than the target.
        most_ms = 2 * (self._costs.step_ms() + len(asked) * self._costs.prefill_token_ms())
        token_ms = max(costs.each_token_ms(len(asked)), 1e-3)
        floors = order.floors[: self._gamma or 1 + int(most_ms / token_ms)]
        expected_ms = reading_ms + min(costs.round_trip_ms + len(floors) * token_ms, most_ms)
        self._send(client, [(g, []) for g in asked], floors, read_tokens, expected_ms)
        return backlog_tokens / len(asked)

    def ask_ahead(
        self,
        client: DraftClient,
        batch: list[Guesses],
        drafts: list[Draft],
        depth: int,
        verify_ms: float,
    ) -> None:
        """On a device of its own, have the drafter go on as if this step's guesses will hold."""
        asked = [
            (guesses, draft.tokens)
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

    def _draft_costs(self, client: DraftClient) -> DraftCosts:
        return client.costs(self._costs.step_ms(), self._costs.prefill_token_ms())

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
        runners_up = self._wants_runners_up()
        client.send(items, floors, chances, prefill_tokens, runners_up, expected_ms)
