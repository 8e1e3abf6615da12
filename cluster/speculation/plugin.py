"""The drafter's side, when it is a user's DraftModel."""

from collections.abc import Callable
from operator import index

from caravan.cluster.speculation.draft_model import DraftModel
from caravan.cluster.speculation.messages import Drafted, DraftReply, DraftRequest


class PluginDrafter:
    """Answers one target's draft requests from a user's DraftModel, trusting nothing it returns."""

    def __init__(self, model: DraftModel, clock_ms: Callable[[], float]) -> None:
        self._model = model
        self._clock_ms = clock_ms
        self._tokens: dict[str, list[int]] = {}
        self._token_ms = 0.0

    def draft(self, request: DraftRequest) -> DraftReply:
        started_ms = self._clock_ms()
        for sequence_id in request.finished:
            self._tokens.pop(sequence_id, None)
        for item in request.items:
            self._tokens.setdefault(item.id, [])[item.start :] = item.tokens
        gamma = sum(floor < 1.0 for floor in request.floors)
        drafts = []
        for item in request.items:
            guesses = self._model.draft_tokens(self._tokens[item.id].copy(), gamma)[:gamma]
            # max() takes its first argument over a NaN.
            checked = [(max(0, index(t)), min(1.0, max(0.0, float(p)))) for t, p in guesses]
            drafts.append(Drafted(item.id, checked))
        busy_ms = self._clock_ms() - started_ms
        if not (guessed := sum(len(drafted.guesses) for drafted in drafts)):
            return DraftReply(drafts, 0.0, self._token_ms, 0.0)  # its time goes to the round trip
        self._token_ms += 0.2 * (busy_ms / guessed - self._token_ms)
        return DraftReply(drafts, busy_ms, self._token_ms, 0.0)
