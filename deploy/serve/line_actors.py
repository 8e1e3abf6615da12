"""The actors of one line, from their start to the first fault of any. They end together."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from caravan.actors.handle import NAMESPACE, Handle, Method, OwnedActor
from caravan.actors.stage.actor import SliceActor, StageActor
from caravan.actors.stage.target import LineTargetActor
from caravan.cluster.specs import TargetSpec
from caravan.cluster.stages.division import LayerTable, StageDevice
from caravan.deploy.placement.lines import LineDevice
from caravan.deploy.placement.per_node import Node
from caravan.deploy.ports import link_ports_of
from caravan.deploy.ray_private.classes import remote_class
from caravan.deploy.serve.engine_replicas import environment_options
from caravan.deploy.serve.line_devices import LineDevices
from caravan.deploy.serve.replicas import DRAIN_TIMEOUT_S, cause_of, fault_before
from caravan.errors import UserError

T = TypeVar("T")

_INQUIRY_S = 1.0


class _Stage(NamedTuple):
    actor: Handle
    node: Node
    title: str  # for messages


class LineActors:
    def __init__(self, spec: TargetSpec, devices: LineDevices) -> None:
        self.name = spec.id
        self._stages: list[_Stage] = []
        for number, device in enumerate(devices.chosen, 1):
            is_last, node = number == len(devices.chosen), devices.nodes[device.node]
            own = _on_device(spec if is_last else replace(spec, id=f"{spec.id}/{number}"), device)
            options = remote_class(LineTargetActor if is_last else StageActor).options(
                name=own.id,
                namespace=NAMESPACE,
                max_concurrency=10_000,
                num_cpus=device.cpus,
                num_gpus=device.reserved_gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(devices.groups[device]),
                **environment_options(),
            )
            title = f"stage {number} on {node.address}"
            self._stages.append(_Stage(Handle(options.remote(own)), node, title))
        self._target = self._stages[-1].actor

    async def check_gpus(self, check: Callable[[], None]) -> None:
        await self._each(lambda stage, _: stage.actor.call(SliceActor.check_gpus, check))

    async def measure(self, table: LayerTable, fit_threads: bool) -> list[StageDevice]:
        return await self._each(lambda s, _: s.actor.call(SliceActor.measure, table, fit_threads))

    async def start(
        self, table: LayerTable, division: list[range], fetch: Callable[[range], Path]
    ) -> None:
        def load(stage: _Stage, index: int) -> Awaitable[Any]:
            layers = division[index]
            size_bytes = table.stored_bytes(layers)
            return stage.actor.call(SliceActor.load, partial(fetch, layers), layers, size_bytes)

        def listen(stage: _Stage, _: int) -> Awaitable[Any]:
            ports = link_ports_of(stage.node.labels)
            return stage.actor.call(SliceActor.listen, stage.node.address, ports)

        def ready(stage: _Stage, _: int) -> Awaitable[None]:
            if stage.actor is self._target:
                return stage.actor.call(LineTargetActor.lead, statuses)
            return stage.actor.call(OwnedActor.ready)

        statuses = await self._each(load)
        first, *others = await self._each(listen)
        await self._each(lambda s, index: s.actor.call(SliceActor.link, [*others, first][index]))
        await self._each(ready)

    async def fault(self, check: Method[[], object], timeout_s: float) -> str:
        """Waits for one, and says what it was."""

        async def watch(stage: _Stage) -> str:
            death = asyncio.ensure_future(stage.actor.call(OwnedActor.outlive))
            fault = await fault_before(death, stage.actor, check, timeout_s)
            return f"{stage.title} {fault or 'died'}"

        first = await first_of(*map(watch, self._stages))
        # The target ends itself when it loses a stage, and that may be noticed first.
        faults = await asyncio.gather(*(_inquire(stage, check) for stage in self._stages[:-1]))
        return next(filter(None, faults), first)

    async def drain(self) -> None:
        with contextlib.suppress(RayError, TimeoutError):
            async with asyncio.timeout(DRAIN_TIMEOUT_S + 1):
                await self._target.call(OwnedActor.drain, DRAIN_TIMEOUT_S)

    def end(self) -> None:
        for stage in reversed(self._stages):
            ray.kill(stage.actor.actor)

    async def _each(self, call: Callable[[_Stage, int], Awaitable[T]]) -> list[T]:
        """All at once. A failure names its stage, and keeps its cause for `keep_trying`."""

        async def named(index: int, stage: _Stage) -> T:
            try:
                return await call(stage, index)
            except RayError as error:
                cause = error.cause if isinstance(error, RayTaskError) else None
                kind = type(cause) if isinstance(cause, UserError) else UserError
                raise kind(f"{stage.title}: {cause_of(error)}") from error

        return await asyncio.gather(*(named(*numbered) for numbered in enumerate(self._stages)))


async def first_of(*waits: Awaitable[T]) -> T:
    tasks = list(map(asyncio.ensure_future, waits))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()


async def _inquire(stage: _Stage, check: Method[[], object]) -> str | None:
    try:
        await asyncio.wait_for(stage.actor.call(check), _INQUIRY_S)
    except TimeoutError:
        return f"{stage.title} gives no answer"
    except RayTaskError as error:
        return f"{stage.title} failed: {cause_of(error)}"
    except RayError:
        return f"{stage.title} died"
    return None


def _on_device(spec: TargetSpec, device: LineDevice) -> TargetSpec:
    return replace(
        spec,
        path="",
        threads=device.threads,
        gpus=device.gpus,
        memory_share=device.memory_share,
        model_options=spec.model_options | ({} if device.gpus else {"n_gpu_layers": 0}),
    )
