"""Applies changes to the registry, one at a time. It runs in the replica that owns the router."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import ray
from msgspec import msgpack
from ray import serve

from caravan.actors.handle import find
from caravan.actors.router.actor import RouterActor
from caravan.actors.router.client import RouterClient
from caravan.actors.router.followers import FollowerStatus
from caravan.cluster.routing.residency import Resources, total
from caravan.cluster.specs import RouterSpec, Runtime
from caravan.cluster.status import ClusterStatus
from caravan.config.changes import Change, ChangeStatus
from caravan.config.schema import Config, ModelConfig
from caravan.deploy.autoscaling import live_nodes
from caravan.deploy.placement.hardware import Hardware
from caravan.deploy.placement.needs import need_of
from caravan.deploy.placement.oversized import LineShape, better_shape
from caravan.deploy.placement.placement import describe
from caravan.deploy.ray_private.controller import set_pools
from caravan.deploy.registry import changes
from caravan.deploy.registry.entries import Entry, Registry
from caravan.deploy.serve.deployments import pool_deployments
from caravan.deploy.serve.preflight import claim_files, with_local_files
from caravan.deploy.serve.readiness import has_its_encoders
from caravan.deploy.serve.replicas import cause_of, router_name, this_node
from caravan.errors import UserError
from caravan.store.inventory import list_unfinished
from caravan.terminal import size

T = TypeVar("T")
Say = Callable[[str], None]

_POLL_S = 0.05
_PROGRESS_S = 2.0
_NODES_S = 10.0
_STAGES_S = 2.0
_MAKING_WAY_S = 15.0

logger = logging.getLogger(__name__)


class RegistryKeeper:
    def __init__(self, first: Registry, hardware: Hardware, runtime: Runtime) -> None:
        self._registry, self._hardware, self._runtime = first.latest(), hardware, runtime
        self._router = RouterClient(partial(find, router_name()))
        self._application = serve.get_replica_context().app_name
        self._changing, self._writing = asyncio.Lock(), asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self.spec = self._spec_of(self._registry)

    def start(self) -> None:
        """Call it once the router runs. It finishes what an earlier keeper had begun."""
        self._run(self._recover())
        if not self._hardware.alone:
            self._run(self._follow_nodes())
            self._run(self._follow_stages())

    async def apply(self, change: Change) -> AsyncIterator[ChangeStatus]:
        said: asyncio.Queue[ChangeStatus] = asyncio.Queue()
        self._run(self._answer(change, said))
        update = ChangeStatus("progress", "Waiting for another change")
        while update.kind == "progress":
            try:
                update = await asyncio.wait_for(said.get(), _PROGRESS_S)
            except TimeoutError:  # the same again, as a heartbeat
                fetched = sum(
                    model.size_bytes for model in await asyncio.to_thread(list_unfinished)
                )
                if fetched and update.text.startswith("Fetching"):
                    update = update._replace(text=f"Fetching: {size(fetched)} so far")
            yield update

    def _run(self, work: Any) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _answer(self, change: Change, said: asyncio.Queue[ChangeStatus]) -> None:
        def say(text: str) -> None:
            said.put_nowait(ChangeStatus("progress", text))

        try:
            update = ChangeStatus("done", await self._apply(change, say))
            logger.info("%s", update.text)
        except Exception as error:
            is_unknown = isinstance(error, changes.UnknownModelError)
            update = ChangeStatus("unknown" if is_unknown else "refused", cause_of(error))
        said.put_nowait(update)

    async def _apply(self, change: Change, say: Say) -> str:
        """The files come first, outside the lock, so that a download holds up no other change."""
        while True:
            before = self._registry
            difference = await asyncio.to_thread(changes.read_change, change, before)
            asked = [model.model_copy(deep=True) for model in difference.added]
            if asked:
                say(f"Fetching {', '.join(model.name for model in asked)}")
                arguments = asked, before.config, self._hardware.alone
                local = await _in_process(_fetch_files, *arguments)
            async with self._changing:
                difference = await asyncio.to_thread(changes.read_change, change, self._registry)
                if difference.added == asked:  # no other change has altered what this one means
                    local = local if asked else []
                    difference.added = [
                        m for m in local if not changes.is_served(m, self._registry)
                    ]
                    return await self._make(difference, say)

    async def _make(self, difference: changes.Difference, say: Say) -> str:
        added: list[Entry] = []
        config = difference.config or self._registry.config
        if difference.added:
            arguments = difference, self._registry, self._hardware_now(), self._capacity(config)
            added, known = await _in_process(changes.place_added, *arguments)
            await self._write(lambda r: r.with_entries([*added, *_remeasured(r, known)]))
        names = {*difference.removed, *(entry.config.name for entry in added)}
        old = [entry for name, entry in self._registry.listed.items() if name in names]
        old_config = self._registry.config

        def switch(registry: Registry) -> Registry:
            listed = _edited(registry, added, stage="listed")
            retired = [replace(entry, stage="retired") for entry in old]
            return replace(registry.with_entries([*listed, *retired]), config=config)

        serving: list[Entry] = []  # they may have requests when a later one fails to start

        def undo(registry: Registry) -> Registry:
            retired = _edited(registry, serving, stage="retired")
            unused = [entry for entry in added if entry not in serving]
            return replace(registry.with_entries([*old, *retired], unused), config=old_config)

        try:
            if faults := [one.fault for one in await self._followers() if one.fault]:
                raise UserError(faults[0])
            # The old versions serve until the new have started, unless they are in the way.
            tried = [entry for entry in added if self._fits_beside_pinned(entry, config)]
            await self._start(tried, difference.woken, say)
            await self._write(switch)
            serving += tried
            await self._followers()
            self._run(self._remove_when_finished(old))
            for entry in added:
                if entry not in tried:
                    await self._start([entry], difference.woken, say)
                    serving.append(entry)
        except Exception:
            await self._write(undo)
            await self._followers()
            self._run(self._remove_when_finished(serving))
            raise
        await self._start(
            [self._registry.listed[n] for n in difference.woken if n not in names],
            difference.woken,
            say,
        )
        return _summary(added, old, difference)

    def _fits_beside_pinned(self, entry: Entry, config: Config) -> bool:
        entries = (e for e in self._registry.entries if e.key == entry.key or not e.config.sleeps)
        return total(need_of(e.placement) for e in entries).fits_in(self._capacity(config))

    async def _start(self, entries: list[Entry], woken: list[str], say: Say) -> None:
        """Starts the pinned entries and those that are to be woken, and waits for each."""
        for entry in entries:
            if entry.config.sleeps and entry.config.name not in woken:
                continue
            say(f"Loading {describe(entry.placement)}")
            if not entry.deployed:
                while not (
                    self._hardware.can_grow or await self._router.call(RouterActor.has_room)
                ):
                    await asyncio.sleep(_POLL_S)
                await self._write(partial(_with_deployed, entry))
            if cause := await self._router.call(RouterActor.start, entry.key):
                raise UserError(cause.replace(entry.key, entry.config.name))
            if entry.placement.encoder:
                await self._wait_for_encoders(entry)

    async def _wait_for_encoders(self, entry: Entry) -> None:
        limit_s = self.spec.queue_timeout_s
        deadline_s = time.monotonic() + limit_s
        while time.monotonic() < deadline_s:
            status = msgpack.decode(await self._router.call(RouterActor.status), type=ClusterStatus)
            try:
                if has_its_encoders([entry], status):
                    return
            except UserError as error:
                raise UserError(str(error).replace(entry.key, entry.config.name)) from None
            await asyncio.sleep(4 * _POLL_S)
        raise UserError(f"no encoder of {entry.config.name} started within {limit_s:g} s")

    async def _remove_when_finished(self, entries: list[Entry]) -> None:
        async def remove(key: str) -> None:
            while any(key in one.finishing for one in await self._followers()):
                await asyncio.sleep(4 * _POLL_S)
            await self._write(
                lambda r: r.with_entries(
                    (), [e for e in r.entries if (e.key, e.stage) == (key, "retired")]
                )
            )

        await asyncio.gather(*(remove(entry.key) for entry in entries))

    async def _followers(self) -> list[FollowerStatus]:
        version = self._registry.version
        while (said := await self._router.call(RouterActor.followers, version)) is None:
            await asyncio.sleep(_POLL_S)
        return said

    async def _write(self, edit: Callable[[Registry], Registry]) -> None:
        """Ray's store first, then the router, which must know a pool before Serve asks about it."""
        async with self._writing:
            registry = replace(edit(self._registry), version=self._registry.version + 1)
            await asyncio.to_thread(registry.store)
            self._registry = registry
            await self._tell_router()
            entries = [entry for entry in registry.entries if entry.deployed]
            pools = [
                d for e in entries for d in pool_deployments(e, registry.config, self._runtime)
            ]
            await asyncio.to_thread(set_pools, self._application, pools)

    async def _tell_router(self) -> None:
        self.spec = await asyncio.to_thread(self._spec_of, self._registry, self.spec.name)
        await self._router.call(RouterActor.reconfigure, self.spec)

    async def _recover(self) -> None:
        if self._registry.version:
            async with self._changing:
                staged = [entry for entry in self._registry.entries if entry.stage == "staged"]
                await self._write(lambda registry: registry.with_entries((), staged))
                entries = self._registry.entries
                self._run(self._remove_when_finished([e for e in entries if e.stage == "retired"]))
                await self._start([e for e in entries if not e.deployed], [], logger.info)

    async def _follow_nodes(self) -> None:
        while True:
            await asyncio.sleep(_NODES_S)
            if any(entry.config.sleeps for entry in self._registry.entries):
                async with self._writing:
                    await self._tell_router()

    async def _follow_stages(self) -> None:
        """Divides a model that no machine holds, as soon as several together do."""
        gpu_build, seen = self._hardware.machine.gpu_build, None
        while True:
            await asyncio.sleep(_STAGES_S)
            if not any(entry.placement.oversized for entry in self._registry.entries):
                continue
            async with self._changing:
                nodes = await asyncio.to_thread(live_nodes)
                if seen == (nodes, self._registry.version):
                    continue
                seen = nodes, self._registry.version
                for entry in self._registry.listed.values():
                    try:
                        arguments = entry.placement, nodes, gpu_build
                        if shape := await asyncio.to_thread(better_shape, *arguments):
                            await self._restage(entry, shape)
                    except Exception as error:
                        logger.warning("Cannot divide %s: %s", entry.config.name, cause_of(error))

    async def _restage(self, old: Entry, shape: LineShape) -> None:
        """The old version goes first: it cannot serve well, and holds memory that the new needs."""
        capacity = self._capacity(self._registry.config)
        arguments = old, shape, self._registry, self._hardware_now(), capacity
        new = await _in_process(changes.restaged, *arguments)
        logger.info("The machines have changed. Loading %s", describe(new.placement))
        await self._write(lambda registry: registry.with_entries([new]))
        await self._followers()
        switched = replace(new, stage="listed"), replace(old, stage="retired")
        await self._write(lambda registry: registry.with_entries(switched))
        await asyncio.wait([self._run(self._remove_when_finished([old]))], timeout=_MAKING_WAY_S)
        await self._write(partial(_with_deployed, new))

    def _spec_of(self, registry: Registry, name: str = "") -> RouterSpec:
        capacity = self._capacity(registry.config)
        return registry.router_spec(name or router_name(), capacity, self._hardware.can_grow)

    def _capacity(self, config: Config) -> Resources:
        capacity = self._hardware.capacity(config)
        if self._hardware.alone:
            return capacity
        workers = _workers()
        gpus, host_bytes = (
            sum(node.get(name, 0) for node in workers) for name in ("GPU", "memory")
        )
        return capacity._replace(gpus=gpus, host_bytes=host_bytes)

    def _hardware_now(self) -> Hardware:
        """A cluster's GPUs may have come since the start, and their sizes are not known here."""
        machine, gpus = self._hardware.machine, int(self._capacity(self._registry.config).gpus)
        machine = replace(machine, gpus=max(gpus, machine.gpus))
        hardware = replace(self._hardware, machine=machine, nodes=live_nodes())
        if hardware.can_grow and (most := max((w.get("memory", 0) for w in _workers()), default=0)):
            return replace(hardware, host_bytes=int(most))  # the head may run no model at all
        return hardware


def _workers() -> list[dict[str, float]]:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    return [node for node in nodes if node.get("CPU") or node.get("GPU")]


async def _in_process(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function in a process that ends with the call, and so frees all of its memory."""
    task = _TASK.options(scheduling_strategy=this_node())
    result: T = await task.remote(function, *arguments)
    return result


def _call(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


_TASK: Any = ray.remote(max_calls=1, max_retries=0, num_cpus=0)(_call)  # Ray stores each one made


def _fetch_files(models: list[ModelConfig], config: Config, alone: bool) -> list[ModelConfig]:
    local = with_local_files(config.model_copy(update={"models": models}))
    if not alone:
        claim_files(local)
    return local.models


def _remeasured(registry: Registry, known: list[Entry]) -> list[Entry]:
    placements = {entry.key: entry.placement for entry in known}
    return [
        replace(e, placement=placements[e.key]) for e in registry.entries if e.key in placements
    ]


def _edited(registry: Registry, entries: list[Entry], **fields: Any) -> list[Entry]:
    """Sets fields on the registry's own versions of these entries, which may be newer."""
    keys = {entry.key for entry in entries}
    return [replace(entry, **fields) for entry in registry.entries if entry.key in keys]


def _with_deployed(entry: Entry, registry: Registry) -> Registry:
    return registry.with_entries(_edited(registry, [entry], deployed=True))


def _summary(added: list[Entry], old: list[Entry], difference: changes.Difference) -> str:
    before, after = ({entry.config.name for entry in entries} for entries in (old, added))
    # With the adapters and aliases that a model had, and its successor has not.
    gone = {name for entry in old for name in entry.config.names}
    gone -= {name for entry in added for name in entry.config.names}
    groups = {"Loaded": after - before, "Swapped": after & before, "Unloaded": gone}
    parts = [f"{verb} {', '.join(sorted(names))}." for verb, names in groups.items() if names]
    parts += ["Read the keys again."] if difference.config else []
    return " ".join(parts) or "It is loaded already."
