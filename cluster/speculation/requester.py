"""What a target asks of its draft model: for which sequences, how far, and with what reading."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from caravan.cluster.backend import Floats
from caravan.cluster.costs import CostCurve
from caravan.cluster.speculation.client import DraftClient
from caravan.cluster.speculation.controller import DraftCosts, DraftPlan, GammaController, StepLoad
from caravan.cluster.speculation.messages import MAX_INLINE_CATCH_UP_TOKENS, DraftRequest
from caravan.cluster.speculation.proposals import Draft, Proposals

MAX_AUTO_GAMMA = 31  # the most that the controller chooses by itself
_CATCH_UP_TOKENS = 256  # in one call that a step waits for
_READING_SHARE = 0.7  # of the time that a step has to spare
_BACKGROUND_TOKENS = 1024  # in a call that no step waits for, to a drafter on its own device
_USUAL_REPLY_TOKENS = 128
# Prefilling the drafter may take this part of the time that its drafts are expected to save.
_READING_ODDS = 0.4


@dataclass
class DraftRequester:
    _costs: CostCurve
    _controller: GammaController
    _gamma: int | None
    _wants_runners_up: Callable[[], bool]

    def request(
        self,
        client: DraftClient,
        batch: list[Proposals],
        load: StepLoad,
        held_chances: Floats,
        prompts_wait: bool,
    ) -> float | None:
        """Sends a call for this step to wait for, if that should pay.

        Returns how many tokens the drafter has yet to read, on average for each sequence.
        """
        costs = self._draft_costs(client)
        expected = np.array([proposals.expectation() for proposals in batch])
        if self._gamma:
            drafted = (expected[:, None] ** np.arange(1, held_chances.shape[1] + 1)).sum(axis=1)
            short = np.flatnonzero(held_chances.sum(axis=1) < drafted).tolist()
            plan: DraftPlan | None = DraftPlan(short, [0.0] * held_chances.shape[1], np.inf)
        else:
            plan = self._controller.plan_draft(load, held_chances, expected, costs)
        if plan is None:
            client.flush()
            return None

        asked, backlog_tokens = [], 0
        for proposals in (batch[index] for index in plan.sequences):
            sequence = proposals.sequence
            if not client.takes(sequence):
                continue
            backlog = client.backlog_tokens(sequence)
            if backlog > MAX_INLINE_CATCH_UP_TOKENS and client.link.shares_device:
                made = len(sequence.tokens) - sequence.prompt_tokens
                to_come = min(sequence.room, max(made, _USUAL_REPLY_TOKENS))
                worth_ms = _READING_ODDS * to_come * plan.saving_ms
                holds_up = prompts_wait and backlog > 2 * MAX_AUTO_GAMMA
                if holds_up or backlog * costs.token_ms > worth_ms:
                    continue
            asked.append(proposals)
            backlog_tokens += backlog
        if not asked:
            return None
        # A drafter on our device holds up our streams, so it reads a long prompt in slices.
        read_tokens = min(backlog_tokens, _CATCH_UP_TOKENS)
        if client.link.shares_device:
            spare_ms = load.budget_ms - load.plain_ms
            read_tokens = min(read_tokens, client.tokens_read_in(_READING_SHARE * spare_ms))
        reading_ms = read_tokens * costs.token_ms
        if not client.link.shares_device and backlog_tokens > _CATCH_UP_TOKENS:
            self._send(client, [(one, []) for one in asked], [0.0], _BACKGROUND_TOKENS, None)
            return None
        # However slow it has been, a drafter is late once it is far slower than the target.
        most_ms = 2 * (self._costs.step_ms() + len(asked) * self._costs.prefill_token_ms())
        token_ms = max(costs.each_token_ms(len(asked)), 1e-3)
        thresholds = plan.min_acceptance_by_depth[: self._gamma or 1 + int(most_ms / token_ms)]
        expected_ms = reading_ms + min(costs.round_trip_ms + len(thresholds) * token_ms, most_ms)
        self._send(client, [(one, []) for one in asked], thresholds, read_tokens, expected_ms)
        return backlog_tokens / len(asked)

    def request_ahead(
        self,
        client: DraftClient,
        batch: list[Proposals],
        drafts: list[Draft],
        depth: int,
        verify_ms: float,
    ) -> None:
        """On a device of its own, have the drafter go on as if this step's guesses will hold."""
        asked = [
            (proposals, draft.tokens)
            for proposals, draft in zip(batch, drafts, strict=True)
            if client.takes(proposals.sequence)
            and client.backlog_tokens(proposals.sequence) <= 2 * MAX_AUTO_GAMMA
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
        asked: list[tuple[Proposals, list[int]]],
        min_acceptance_by_depth: list[float],
        prefill_tokens: int,
        expected_ms: float | None,
    ) -> None:
        for proposals, assumed in asked:
            proposals.asked_at, proposals.assumed = len(proposals.sequence.tokens), assumed
        items = [client.item(proposals.sequence, assumed) for proposals, assumed in asked]
        chances = [rate.chance for rate in asked[0][0].acceptance.drafted]
        request = DraftRequest("", items, [], min_acceptance_by_depth, chances, prefill_tokens)
        request.runners_up = self._wants_runners_up()
        client.send(request, expected_ms)
