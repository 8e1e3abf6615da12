"""The gateway to a cluster on Ray: how an ingress reaches the router, targets and encoders."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import TypeVar

from msgspec import msgpack
from msgspec.structs import replace

from caravan.actors.encoder.client import EncoderClient
from caravan.actors.handle import find
from caravan.actors.media_feed import MediaFeed
from caravan.actors.router.actor import RouterActor
from caravan.actors.router.client import RESTART_S, RouterClient
from caravan.actors.target.channel import Channel, PackedSettings
from caravan.cluster.failover.tracker import RunTracker
from caravan.cluster.gateway import UnavailableError, refused
from caravan.cluster.media import Attachment, MediaFile, MediaLayout
from caravan.cluster.messages import Progress, Sequence
from caravan.cluster.monitoring.messages import MonitorCall, Snapshot
from caravan.cluster.responses import StoreAnswer, StoreCall
from caravan.cluster.routing.allowance import AllowanceCall
from caravan.cluster.routing.messages import Refusal
from caravan.cluster.status import ClusterStatus

T = TypeVar("T")

_CONTEXT_FRESH_S = 10.0
_STATUS_TIMEOUT_S = 3.0
_POLL_S = 0.1

_decode_status = msgpack.Decoder(ClusterStatus).decode
_decode_snapshot = msgpack.Decoder(Snapshot | None).decode


class RayRun:
    """Gets a tracker's sequences their targets, and lets a caller wait for its events."""

    def __init__(
        self,
        model: str,
        sequences: list[Sequence],
        router: RouterClient,
        channel_to: Callable[[str], Channel],
        attachments: Collection[Attachment] = (),
        encoders: EncoderClient | None = None,
    ) -> None:
        if chunks := {chunk: None for one in attachments for chunk in one.layout.chunks}:
            sequences = [replace(sequence, media=list(chunks)) for sequence in sequences]
        self._router = router
        self._channel_to = channel_to
        self._settings = PackedSettings(sequences[0])
        self._tracker = RunTracker(model, sequences, self._on_change)
        self.placements = self._tracker.placements
        self._feed = None
        if attachments and encoders:
            encode = partial(encoders.encode, model, sequences[0].tenant, sequences[0].cache_salt)
            self._feed = MediaFeed(attachments, self._tracker, encode, channel_to, self._fail)
        self._changed = asyncio.Event()
        self._failure: Exception | None = None
        self._placing = asyncio.create_task(self._place())

    async def placed(self) -> None:
        while not (self.placements or self._tracker.finished):
            await self._change()

    async def next(self) -> list[Progress]:
        while not (events := self._tracker.take_events()) and not self._tracker.finished:
            await self._change()
        return events

    def stop(self, sequence_id: str) -> None:
        self._tracker.stop(sequence_id)

    def close(self) -> None:
        self._tracker.stop()
        self._placing.cancel()

    def _on_change(self) -> None:
        self._changed.set()
        if self._feed:
            self._feed.update()
        if self._tracker.needs_target and self._placing.done() and not self._failure:
            self._placing = asyncio.create_task(self._place())

    async def _change(self) -> None:
        if self._failure:
            raise self._failure
        self._changed.clear()
        await self._changed.wait()

    async def _place(self) -> None:
        tracker = self._tracker
        try:
            while tracker.needs_target:
                request = tracker.route_request()
                answer = await self._router.assign(request)
                if not tracker.awaits_answer:
                    self._router.withdraw(request)
                elif isinstance(answer, Refusal):
                    raise refused(answer)
                else:
                    channel = self._channel_to(answer.target)
                    sequences = tracker.place(answer, channel.cancel, time.monotonic())
                    channel.submit(tracker, request.id, self._settings, sequences, answer)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._failure = error
        self._changed.set()


class RayGateway:
    def __init__(self, router_name: str) -> None:
        self._router = RouterClient(partial(find, router_name))
        self._encoders = EncoderClient(self._router)
        self._channels: dict[str, Channel] = {}
        self._contexts: dict[str, int] = {}
        self._refreshes: dict[str, tuple[float, asyncio.Task[str]]] = {}

    def start(
        self, model: str, sequences: list[Sequence], attachments: Collection[Attachment] = ()
    ) -> RayRun:
        return RayRun(model, sequences, self._router, self._channel_to, attachments, self._encoders)

    async def lay_out(
        self, model: str, file: MediaFile, tenant: str = "", cache_salt: str = ""
    ) -> MediaLayout:
        return await self._encoders.lay_out(model, tenant, cache_salt, file)

    async def context_tokens(self, model: str) -> int:
        """Only the first request waits for the answer; later ones have the last that was heard."""
        asked_s, task = self._refreshes.get(model, (0.0, None))
        stale = model not in self._contexts or time.monotonic() - asked_s > _CONTEXT_FRESH_S
        if task is None or (stale and task.done()):
            task = asyncio.create_task(self._refresh(model))
            self._refreshes[model] = time.monotonic(), task
        if model not in self._contexts and (cause := await asyncio.shield(task)):
            raise UnavailableError(cause)
        return self._contexts[model]

    async def wake(self, model: str) -> None:
        if cause := await self._router.call(RouterActor.start, model):
            raise UnavailableError(cause)

    def keep_alive(self, model: str, idle_s: float) -> None:
        self._router.tell(RouterActor.keep_alive, model, idle_s)

    def forget(self, model: str) -> None:
        self._contexts.pop(model, None)
        self._refreshes.pop(model, None)
        self._encoders.forget(model)

    async def status(self) -> ClusterStatus:
        return _decode_status(await _promptly(self._router.call_once(RouterActor.status)))

    async def monitor(self, call: MonitorCall) -> Snapshot | None:
        answer = self._router.call_once(RouterActor.monitor, msgpack.encode(call))
        snapshot: Snapshot | None = _decode_snapshot(await _promptly(answer))
        return snapshot

    async def allowance(self, call: AllowanceCall) -> Refusal | None:
        return await _promptly(self._router.call_once(RouterActor.allowance, call))

    async def stored_responses(self, key: str, call: StoreCall) -> StoreAnswer:
        return await _promptly(self._router.call_once(RouterActor.stored_responses, key, call))

    async def _refresh(self, model: str) -> str:
        """Returns what went wrong, if anything. The router holds the call while a model wakes."""
        deadline_s = time.monotonic() + RESTART_S
        with contextlib.suppress(UnavailableError):
            while time.monotonic() < deadline_s:
                answer = await self._router.call(RouterActor.context_tokens, model)
                if isinstance(answer, Refusal):
                    return answer.reason
                if answer:
                    self._contexts[model] = answer
                    return ""
                await asyncio.sleep(_POLL_S)
        return f"no replica of {model} is running"

    def _channel_to(self, target: str) -> Channel:
        if target not in self._channels:
            self._channels[target] = Channel(target, self._closed)
        return self._channels[target]

    def _closed(self, channel: Channel, lost: bool) -> None:
        del self._channels[channel.target]
        if lost:
            self._router.tell(RouterActor.lost, channel.target)


async def _promptly(answer: Awaitable[T]) -> T:
    try:
        return await asyncio.wait_for(answer, _STATUS_TIMEOUT_S)
    except TimeoutError:
        raise UnavailableError("the router does not answer") from None
