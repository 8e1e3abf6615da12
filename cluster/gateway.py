"""What the HTTP API needs from the cluster behind it."""

from collections.abc import Collection
from typing import Literal, Protocol

from msgspec import Struct

from caravan.cluster.media import Attachment, MediaFile, MediaLayout
from caravan.cluster.messages import Progress, Sequence
from caravan.cluster.monitoring.messages import MonitorCall, Snapshot
from caravan.cluster.responses import StoreAnswer, StoreCall
from caravan.cluster.routing.allowance import AllowanceCall
from caravan.cluster.routing.messages import Refusal
from caravan.cluster.status import ClusterStatus

# Why sequences needed a target: they were new, theirs was lost, it asked them to move (as when it
# drains), or the ingress had taken them back (as for a longer context).
Cause = Literal["new", "lost", "moved", "resumed"]


class RefusedError(Exception):
    """The cluster cannot take the request now, and may later."""

    def __init__(self, message: str, retry_after_s: int = 1) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class OverloadedError(RefusedError):
    """The queue is full (HTTP 429)."""


class UnavailableError(RefusedError):
    """No target took the request before its deadline (HTTP 503)."""


def refused(answer: Refusal) -> RefusedError:
    kind = OverloadedError if answer.queue_full else UnavailableError
    return kind(answer.reason, answer.retry_after_s)


class Placement(Struct, kw_only=True):
    """Where some of a request's sequences went, and on what grounds."""

    replica: str
    cause: Cause = "new"
    previous: str | None = None
    sequences: int = 1
    position: int = 0  # tokens generated before it
    candidates: int = 1
    cached_tokens: int = 0  # as the router believed
    donor: str | None = None
    prefiller: str | None = None
    at_s: float  # on the monotonic clock


class Run(Protocol):
    """The sequences of one request on their way. Failover happens out of sight behind it.

    Both waits may be cancelled, to send a heartbeat say, and begun again without loss.
    """

    placements: list[Placement]  # one list, which grows

    async def placed(self) -> None:
        """Return once a target has the request, or raise `RefusedError`."""

    async def next(self) -> list[Progress]:
        """Wait for events, gapless and in order for each sequence.

        Returns [] once every sequence has finished or been stopped. May raise `RefusedError`.
        """

    def stop(self, sequence_id: str) -> None:
        """Want no more of one sequence."""

    def close(self) -> None:
        """Free whatever still runs. Always call this."""


class Gateway(Protocol):
    def start(
        self, model: str, sequences: list[Sequence], attachments: Collection[Attachment] = ()
    ) -> Run:
        """They may differ only in the fields of `groups.GroupMember`.

        Their prompts may hold the whole `layout.tokens()` of any of the attachments.
        """

    async def lay_out(
        self, model: str, file: MediaFile, tenant: str = "", cache_salt: str = ""
    ) -> MediaLayout:
        """Has an encoder check the file. May raise `BadMediaError` or `RefusedError`."""

    async def context_tokens(self, model: str) -> int:
        """The longest sequence that a target of `model` takes. May raise `UnavailableError`."""

    async def wake(self, model: str) -> None:
        """Returns once a target of `model` is ready. May raise `UnavailableError`."""

    def keep_alive(self, model: str, idle_s: float) -> None:
        """A model that may sleep does so after this long without work, until it next wakes."""

    async def status(self) -> ClusterStatus:
        """May raise `UnavailableError`."""

    async def monitor(self, call: MonitorCall) -> Snapshot | None:
        """Passes a call to the router's monitor. May raise `UnavailableError`."""

    async def allowance(self, call: AllowanceCall) -> Refusal | None:
        """Passes a call to a key's allowance in the router. May raise `UnavailableError`."""

    async def stored_responses(self, key: str, call: StoreCall) -> StoreAnswer:
        """Passes a call to a key's responses in the router. May raise `UnavailableError`."""
