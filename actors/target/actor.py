"""The target actor: an engine on its device, and the calls that feed it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import msgpack

from caravan.actors.draft.actor import DraftActor
from caravan.actors.draft.links import ActorLink, PluginLink, load_drafter
from caravan.actors.engine_actor import EngineActor
from caravan.actors.handle import UNREACHABLE, find
from caravan.actors.target.disk_tier import DiskTier
from caravan.actors.target.model_files import ModelFiles
from caravan.actors.target.prefill_client import PrefillClient
from caravan.actors.target.prefill_service import PrefillService
from caravan.actors.target.settings import RequestError, SharedSettings
from caravan.actors.worker import clock_ms
from caravan.cluster.backend import Backend, Grammar, Limits
from caravan.cluster.costs import check_numbers, warm_up
from caravan.cluster.engine.embedding import EmbeddingEngine
from caravan.cluster.engine.engine import Engine
from caravan.cluster.engine.protocol import TargetEngine, failure
from caravan.cluster.failover.outbox import ABANDONED_S, LEASE_S, Key, Outbox
from caravan.cluster.groups import SettingsCache
from caravan.cluster.handover.messages import Piece, PrefillOrder
from caravan.cluster.handover.receiver import Receiver, Source
from caravan.cluster.kv.prefixes import Prefix
from caravan.cluster.kv.ram_tier import SavedState
from caravan.cluster.media import ChunkEmbedding
from caravan.cluster.messages import Progress, Sequence
from caravan.cluster.routing.messages import Instructions, Report
from caravan.cluster.specs import TargetSpec
from caravan.cluster.speculation.client import DraftClient
from caravan.cluster.status import ReplicaStatus

_FETCH_TIMEOUT_S = 10.0
_LONGEST_INPUT_S = 600.0
_FINISH_BEFORE_MOVING_S = 1.0
_LEND_KV_S = 1.0  # after a move, so that the next target may fetch the KV and not compute it
_DRAIN_POLL_S = 0.05
_FLUSH_S = 0.5  # short, since a model that is waking may be waiting for this one's room
_FLUSH_POLL_S = 0.01


class TargetActor(EngineActor[TargetSpec]):
    role = "target"
    _engine: TargetEngine
    _service: PrefillService  # a prefill replica's

    def __init__(self, spec: TargetSpec) -> None:
        super().__init__(spec)
        self._outbox = Outbox()
        self._disk: DiskTier | None = None
        self._receiver: Receiver | None = None
        self._prefillers = PrefillClient(self._worker.wake)
        self._drafter_id: str | None = None
        self._peer_context_tokens = 0
        self._settings: SettingsCache[SharedSettings] = SettingsCache()
        # These belong to the worker's thread.
        self._attempts: dict[str, int] = {}
        self._in_use: dict[str, SharedSettings] = {}  # by sequence, to keep them cached
        self._suspect: Key = "", 0  # the last that was sent to run alone
        self._received: list[str] = []
        self._changed = False

    async def open(self, channel: str) -> str | None:
        """Returns the address of a socket that serves `events` too."""
        self._outbox.open(channel, self._lease_start_s())
        return self._local_address

    async def submit(
        self,
        channel: str,
        route_id: str,
        request: str,
        settings: bytes | None,
        payload: bytes,
        donor: str | None,
        prefiller: str | None = None,
    ) -> bool | None:
        """Take a `RequestGroup` whose events go to `channel`. False sends it elsewhere.

        A request's `settings` come once. None asks for them again.
        """
        if (shared := self._settings.get(request)) is None:
            if settings is None:
                return None
            self._settings.put(request, shared := SharedSettings(settings, self._backend))
        sequences, grammar = await shared.unpack(payload)
        offered = await self._fetch(donor, sequences[0]) if donor else None
        if self._disk and self._identity.state == "ready":
            offered = await self._disk.fetch(sequences[0], offered)
        if self._identity.state != "ready":
            return False
        keys = [(sequence.id, sequence.attempt) for sequence in sequences]
        tokens = min(self._identity.ctx_size, max(len(s.prompt) + s.max_tokens for s in sequences))
        self._outbox.expect(channel, keys, self._lease_start_s(), tokens)
        source = self._prefillers.source(prefiller, route_id) if prefiller else None
        self._worker.post(partial(self._add, route_id, shared, sequences, grammar, offered, source))
        return True

    async def events(self, channel: str) -> AsyncIterator[bytes]:
        """One lease: a message for each step, for `LEASE_S`."""
        arrived, started_s = asyncio.Event(), self._lease_start_s()
        self._outbox.renew(channel, started_s, arrived.set)
        self._loop.call_at(started_s + LEASE_S, arrived.set)
        while self._loop.time() < started_s + LEASE_S - 0.01:
            if events := self._outbox.take(channel):
                yield msgpack.encode(events)
            else:
                arrived.clear()
                await arrived.wait()

    async def cancel(self, keys: list[Key]) -> None:
        self._cancel(keys)

    async def supply(self, keys: list[Key], embeddings: list[ChunkEmbedding]) -> None:
        self._worker.post(partial(self._supply, keys, embeddings))

    async def export(self, salt: str, tokens: list[int]) -> SavedState | None:
        return await self._worker.call(partial(self._engine.export, Prefix(salt, tokens)))

    async def order_prefill(self, route_id: str, order: PrefillOrder) -> None:
        if self._identity.state == "ready":
            await self._service.order_prefill(route_id, order)

    async def await_pieces(self, order_id: str) -> int | None:
        return await self._service.await_pieces(order_id)

    async def take_pieces(self, order_id: str, most_bytes: int) -> list[Piece]:
        return await self._service.take_pieces(order_id, most_bytes)

    async def end_prefill(self, route_id: str, order_id: str | None) -> None:
        await self._service.end_prefill(route_id, order_id)

    async def drain(self, timeout_s: float) -> None:
        """Sequences finish here, or move as soon as another target could finish them."""
        self._announce_drain()
        started_s, linger_s = self._loop.time(), _DRAIN_POLL_S  # for the last message to leave
        while not self._is_drained() and self._loop.time() < started_s + timeout_s:
            await asyncio.sleep(_DRAIN_POLL_S)
            keys = self._outbox.fitting(self._peer_context_tokens)
            if keys and self._loop.time() > started_s + _FINISH_BEFORE_MOVING_S:
                self._outbox.deliver([Progress(*key, finish="moved") for key in keys])
                self._cancel(keys)
                linger_s = _LEND_KV_S
        await asyncio.gather(asyncio.sleep(linger_s), self.flush_disk(_FLUSH_S))

    async def flush_disk(self, timeout_s: float) -> None:
        """An idle engine writes what is left of its own accord, so this only waits for it."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._disk and not await self._worker.call(self._disk.is_flushed):
                    await asyncio.sleep(_FLUSH_POLL_S)

    def _is_drained(self) -> bool:
        return self._service.idle if self._spec.prefills_only else self._outbox.flushed

    def _answer_locally(self, request: bytes) -> AsyncIterator[bytes]:
        return self.events(request.decode())

    def _lease_start_s(self) -> float:
        """Returns the time, and schedules a check for abandoned channels `ABANDONED_S` later."""
        now_s = self._loop.time()
        self._loop.call_at(now_s + ABANDONED_S, self._expire, now_s + ABANDONED_S)
        return now_s

    def _expire(self, now_s: float) -> None:
        if abandoned := self._outbox.expire(now_s):
            self._cancel(abandoned)

    def _load(self) -> Limits:
        self._files = ModelFiles(Path(self._spec.path))
        self._backend = self._open_backend(self._spec.task)
        load = self._load_generator if self._spec.task == "generate" else self._load_embedder
        self._engine = load(self._backend)
        return self._backend.limits

    def _load_embedder(self, backend: Backend) -> TargetEngine:
        started_ms = clock_ms()
        check_numbers(backend.embed([[0]])[0])  # a model that cannot pool fails here too
        # An input is read in one step, however long it is.
        token_s = (clock_ms() - started_ms) / 1000
        self._worker.expect_turns_of(min(token_s * backend.limits.ctx_size, _LONGEST_INPUT_S))
        return EmbeddingEngine(backend, self._emit, clock_ms)

    def _load_generator(self, backend: Backend) -> TargetEngine:
        # Here and not at the top: whoever creates or calls this actor need not load llama.cpp.
        from caravan.llama.sizing import ram_tier_bytes

        spec = self._spec
        ram_bytes = ram_tier_bytes(spec) if spec.ram_cache_mb is None else spec.ram_cache_mb << 20
        speculation = "off" if spec.prefills_only else spec.speculation
        engine = self._new_engine(
            speculation=speculation, inter_token_ms=spec.inter_token_ms, ram_bytes=ram_bytes
        )
        warm_up(backend, engine.costs, clock_ms)
        if spec.drafter and engine.speculator:
            link = PluginLink(load_drafter(spec.drafter))
            engine.use_drafter(DraftClient(spec.id, link, clock_ms))
        if disk := spec.runtime.disk_cache:
            self._disk = DiskTier(disk, engine, clock_ms, self._worker.wake)
        if spec.prefills_only:
            self._service = PrefillService(
                engine, self._worker, self._loop, self._disk, self._acknowledge
            )
        else:
            self._receiver = Receiver(engine, spec.inter_token_ms)
        return engine

    def _new_engine(self, **settings: Any) -> Engine:
        return Engine(self._backend, self._emit, clock_ms, **settings)

    async def _fetch(self, donor: str, sequence: Sequence) -> SavedState | None:
        with contextlib.suppress(*UNREACHABLE):
            async with asyncio.timeout(_FETCH_TIMEOUT_S):
                tokens = sequence.prompt + sequence.output
                return await (await find(donor)).call(
                    TargetActor.export, sequence.cache_key, tokens
                )
        return None

    def _cancel(self, keys: list[Key]) -> None:
        self._outbox.forget(keys)
        self._worker.post(partial(self._remove, keys))

    def _apply(self, instructions: Instructions) -> None:
        super()._apply(instructions)
        self._peer_context_tokens = instructions.peer_context_tokens
        # With none on offer the old link stays: a router that has just restarted knows of none.
        drafter = instructions.drafter
        if drafter and drafter.id != self._drafter_id and not self._spec.drafter:
            self._drafter_id = drafter.id
            self._linking = asyncio.create_task(self._link(drafter))

    async def _link(self, drafter: ReplicaStatus) -> None:
        try:
            actor = await find(drafter.id)
            address = await actor.call(DraftActor.local_address)
        except UNREACHABLE:
            self._drafter_id = None
            return
        own = self._identity
        places = {(own.node, own.device), *((stage.node, stage.device) for stage in own.stages)}
        link = ActorLink(actor, address, shares_device=(drafter.node, drafter.device) in places)
        client = DraftClient(self._spec.id, link, clock_ms)
        self._worker.post(partial(self._engine.use_drafter, client))

    # The rest runs on the worker's thread.

    def _add(
        self,
        route_id: str,
        shared: SharedSettings,
        sequences: list[Sequence],
        grammar: Grammar | ValueError | None,
        offered: SavedState | None,
        source: Source | None,
    ) -> None:
        self._acknowledge(route_id)
        wanted = []
        for sequence in sequences:
            if self._attempts.get(sequence.id, 0) > sequence.attempt:
                # Given up while it was on its way, and overtaken by the next attempt.
                self._loop.call_soon_threadsafe(self._cancel, [(sequence.id, sequence.attempt)])
                continue
            self._attempts[sequence.id], self._in_use[sequence.id] = sequence.attempt, shared
            if sequence.alone:
                self._suspect = sequence.id, sequence.attempt
            wanted.append(sequence)
        if isinstance(grammar, ValueError):
            is_own = isinstance(grammar, RequestError)
            self._emit([failure(sequence, str(grammar), bad_request=is_own) for sequence in wanted])
        else:
            self._engine.add_group(wanted, grammar, offered)
        if source and self._receiver:
            self._receiver.expect(wanted[0].id if wanted else "", source)

    def _acknowledge(self, route_id: str) -> None:
        self._received.append(route_id)

    def _remove(self, keys: list[Key]) -> None:
        for sequence_id, attempt in keys:
            if self._attempts.get(sequence_id) == attempt:
                del self._attempts[sequence_id], self._in_use[sequence_id]
                self._engine.cancel(sequence_id)
                self._changed = True

    def _supply(self, keys: list[Key], embeddings: list[ChunkEmbedding]) -> None:
        for sequence_id, attempt in keys:
            if self._attempts.get(sequence_id) == attempt:
                self._engine.supply(sequence_id, embeddings)
                self._changed = True

    def _emit(self, events: list[Progress]) -> None:
        self._loop.call_soon_threadsafe(self._outbox.deliver, events)
        for event in events:
            if event.finish:
                self._attempts.pop(event.id, None)
                self._in_use.pop(event.id, None)
            if event.finish or event.wants_media or event.cached_tokens is not None:
                self._changed = True

    def _turn(self) -> bool:
        self._files.check()
        self._engine.step()
        if self._spec.prefills_only:
            has_handed_over = self._service.step()
            self._changed |= has_handed_over
        else:
            has_handed_over = self._receiver is not None and self._receiver.step()
        if self._changed or self._received or self._report_is_stale():
            self._changed = False
            self._publish()
        has_more_to_write = self._disk is not None and self._disk.step()
        return self._engine.busy or has_handed_over or has_more_to_write

    def _report(self, snapshot: bool) -> Report:
        report = self._engine.report(self._identity, snapshot)
        report.status.disk_cache_bytes = self._disk.used_bytes if self._disk else 0
        report.status.prefills_only = self._spec.prefills_only
        report.pull_bytes_per_ms = self._prefillers.bytes_per_ms
        report.isolating = self._attempts.get(self._suspect[0]) == self._suspect[1]
        report.received, self._received = self._received, []
        return report
