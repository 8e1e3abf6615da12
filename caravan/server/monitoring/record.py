"""What is known of one request, for logs, spans and metrics. It holds no prompt, reply or key."""

import secrets
from dataclasses import dataclass, field
from itertools import pairwise
from time import monotonic
from typing import NamedTuple

from caravan.cluster.gateway import Placement
from caravan.cluster.messages import Progress
from caravan.server.errors import ApiError, as_api_error


def new_request_id() -> str:
    return "req_" + secrets.token_hex(12)


class Phases(NamedTuple):
    """Seconds. They follow each other, and end with the last token."""

    queue_s: float
    prefill_s: float
    decode_s: float


@dataclass(eq=False, slots=True)
class RequestRecord:
    """Moments are on the monotonic clock, and zero until they have come."""

    id: str = field(default_factory=new_request_id)
    path: str = ""
    trace_headers: dict[str, str] = field(default_factory=dict)
    status: int = 0
    error: str = ""  # a code, never a message
    error_status: int = 0  # differs from `status` when a stream has already begun
    model: str = ""
    model_key: str = ""  # which version of it
    finish: str = ""  # "stop", "length", "abort" or "error", once a run has ended
    truncated: str = ""  # what was cut from its input at its own asking, such as "messages=4"
    placements: list[Placement] = field(default_factory=list)  # the run's own list
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    accepted_tokens: int = 0
    rejected_tokens: int = 0
    generates: bool = False
    started_s: float = field(default_factory=monotonic)
    submitted_s: float = 0.0
    first_s: float = 0.0
    ended_s: float = 0.0
    waited_s: float = 0.0  # for a model's first replica, before it could be submitted
    counted_placements: int = 0  # these two are what the metrics have of it so far
    counted_first_token: bool = False
    _arrivals_s: list[float] = field(default_factory=list)
    _target_queue_s: float = 0.0

    def fail(self, error: Exception) -> ApiError:
        """Notes the error, and returns what the client may be told of it."""
        known = as_api_error(error)
        self.error, self.error_status = known.code or "invalid_request", known.status
        # A refusal, or a prompt that proved too long, is no failure of the run.
        self.finish = "error" if self.submitted_s and known.status == 500 else ""
        return known

    def arrived(self, events: list[Progress]) -> None:
        """Called for every step, so the arithmetic is left for later."""
        if events[0].error:
            return
        self._arrivals_s.append(monotonic())
        if not self.first_s:
            self.first_s = self._arrivals_s[0]
            self._target_queue_s = events[0].queue_ms / 1000

    def take_gaps_s(self) -> list[float]:
        """Between the steps since the last call."""
        gaps_s = [after - before for before, after in pairwise(self._arrivals_s)]
        del self._arrivals_s[:-1]
        return gaps_s

    def phases(self) -> Phases | None:
        if not (self.first_s and self.placements):
            return None
        scheduled_s = min(self.placements[0].at_s + self._target_queue_s, self.first_s)
        queue_s = self.waited_s + scheduled_s - self.submitted_s
        return Phases(queue_s, self.first_s - scheduled_s, self._arrivals_s[-1] - self.first_s)

    def timings_ms(self) -> dict[str, float]:
        phases = self.phases() or ()
        names = "queue_ms", "prefill_ms", "decode_ms"
        return {name: round(1000 * s, 1) for name, s in zip(names, phases, strict=False)}
