"""The Serve replica that owns a line of stages, and mends it.

It runs on the head and holds no device itself, so it outlasts any of the line's machines.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import time
from dataclasses import replace
from functools import partial

from caravan.actors.handle import OwnedActor
from caravan.actors.router.actor import RouterActor
from caravan.cluster.specs import Runtime, TargetSpec
from caravan.cluster.stages.division import LayerTable
from caravan.deploy.placement.placement import TargetPool
from caravan.deploy.serve.engine_replicas import (
    check_gpus,
    keep_trying,
    pool_name,
    replica_names,
    running_replicas,
    target_spec,
)
from caravan.deploy.serve.line_actors import LineActors, first_of
from caravan.deploy.serve.line_devices import LineDevices, NoDevicesError
from caravan.deploy.serve.replicas import (
    CHECK_TIMEOUT_S,
    LOADING_SILENCE_S,
    backing_off,
    router_name,
    tell_router,
)
from caravan.deploy.serve.shared_cuts import divide_alike
from caravan.deploy.serve.slice_files import fetch_slice, remote_layer_table, without_weights
from caravan.errors import UserError

_POLL_S = 1.0

logger = logging.getLogger(__name__)


class LineReplica:
    _line: LineActors | None = None  # None while it starts
    _mender: asyncio.Task[None] | None = None

    async def __init__(self, model: str, pool: TargetPool, offline: bool, runtime: Runtime) -> None:  # type: ignore[misc]
        self._model, self._pool, self._offline, self._runtime = model, pool, offline, runtime
        self._devices = LineDevices(pool, f"{router_name()}:{pool_name()}")
        self._division: list[range] | None = None
        self._starts = itertools.count()
        self._starter = asyncio.create_task(keep_trying(self._start, "target", model, pool))
        await self._starter
        self._mender = asyncio.create_task(self._mend())

    async def check_health(self) -> None:
        if self._mender and self._mender.done():
            self._mender.result()  # it ends only by raising

    async def _start(self) -> None:
        config = self._pool.config.without_projector()
        table = await asyncio.to_thread(remote_layer_table, config, self._offline)
        found = await asyncio.to_thread(without_weights, config, self._offline)
        fields = replica_names("target", self._model) | self._pool.engine_sizes()
        # Whether a stage is kept off the GPU depends on its own device.
        fields["model_options"] = config.llama_model_options
        spec = target_spec(found, self._runtime, **fields)
        while self._line is None:
            await self._reserve(table)
            await tell_router(RouterActor.loading, self._model, pool_name())
            name = f"{spec.id}.{restarts}" if (restarts := next(self._starts)) else spec.id
            try:
                await self._load(replace(spec, id=name), table)
            except Exception:
                # A machine that goes meanwhile is no failure of the model's.
                if not await asyncio.to_thread(self._devices.departed):
                    await asyncio.to_thread(self._devices.release)
                    raise

    async def _reserve(self, table: LayerTable) -> None:
        """Waits for machines for as long as it takes, and says so in the cluster's status."""
        said, due_s = "", 0.0
        while True:
            try:
                return await asyncio.to_thread(self._devices.reserve, table)
            except NoDevicesError as error:
                cause = f"a target of {self._pool.config.name} is {error}"
            if self._pool.per_node and await self._has_a_sibling():
                # Serve is about to want fewer lines, and stops those that are starting first.
                if self._mender:
                    os._exit(1)
            elif cause != said or time.monotonic() > due_s:
                if cause != said:
                    logger.warning("%s", cause[0].upper() + cause[1:])
                backoff_s = await tell_router(
                    RouterActor.failed_to_start, "target", self._model, pool_name(), cause
                )
                said, due_s = cause, time.monotonic() + (backoff_s or 0)
            await asyncio.sleep(_POLL_S)

    async def _has_a_sibling(self) -> bool:
        targets = await running_replicas(self._pool.config.name, "target")
        return any(target.pool == pool_name() for target in targets)

    async def _load(self, spec: TargetSpec, table: LayerTable) -> None:
        line, config = LineActors(spec, self._devices), self._pool.config

        async def load() -> None:
            await line.check_gpus(partial(check_gpus, self._pool, self._runtime))
            devices = await line.measure(table, bool(self._pool.per_node and not config.threads))
            owner = f"{router_name()}:{self._model}"
            self._division = await asyncio.to_thread(
                divide_alike, owner, config, table, devices, self._division
            )
            await line.start(table, self._division, partial(fetch_slice, config, self._offline))

        try:
            watches = line.fault(OwnedActor.pid, LOADING_SILENCE_S), self._departure()
            if fault := await first_of(load(), *watches):
                raise UserError(fault)
        except BaseException:
            line.end()
            raise
        self._line = line

    async def _mend(self) -> None:
        while line := self._line:
            departure = asyncio.ensure_future(self._departure())
            fault = await first_of(line.fault(OwnedActor.check, CHECK_TIMEOUT_S), departure)
            logger.warning("%s: %s; mending its line", line.name, fault)
            if is_leaving := departure.done() and not departure.cancelled():
                await first_of(line.drain(), line.fault(OwnedActor.check, CHECK_TIMEOUT_S))
            self._line = None
            line.end()
            await tell_router(RouterActor.lost, line.name, planned=is_leaving)
            await tell_router(RouterActor.loading, self._model, pool_name())
            while self._line is None:
                with contextlib.suppress(UserError):
                    async with backing_off("target", self._model, pool_name()):
                        await self._start()

    async def _departure(self) -> str:
        while not (nodes := await asyncio.to_thread(self._devices.departed)):
            await asyncio.sleep(_POLL_S)
        return f"{nodes[0].address} has gone, or is leaving"

    async def __del__(self) -> None:
        line, self._line = self._line, None
        (self._mender or self._starter).cancel()  # Serve may stop it while it waits for a machine
        if line is not None:
            await line.drain()
            line.end()
            await tell_router(RouterActor.lost, line.name, planned=True)
