"""The last stage of a line. It has the engine, and is a target like any other to its callers."""

import os
import queue
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from caravan.actors.stage.actor import SliceActor
from caravan.actors.target.actor import TargetActor
from caravan.actors.worker import clock_ms
from caravan.cluster.backend import Backend, Limits
from caravan.cluster.engine.engine import Engine
from caravan.cluster.engine.pipeline import PipelinedEngine
from caravan.cluster.specs import TargetSpec, Task
from caravan.cluster.stages.line import Line
from caravan.cluster.stages.messages import StageMessage
from caravan.cluster.stages.stage import LastSlice
from caravan.cluster.status import ReplicaStatus, StageStatus


class _Ring(NamedTuple):
    """Neither call has to raise, for the process ends when a link breaks."""

    send: Callable[[StageMessage], None]
    receive: Callable[[], tuple[StageMessage, float]]


class LineTargetActor(TargetActor, SliceActor[TargetSpec]):
    def __init__(self, spec: TargetSpec) -> None:
        super().__init__(spec)
        self._arrivals: queue.SimpleQueue[tuple[StageMessage, float]] = queue.SimpleQueue()

    async def lead(self, stages: list[StageStatus]) -> None:
        """A line's owner calls this in place of `ready`, once the other stages are ready."""
        self._stages = stages
        await self.ready()

    def _on_message(self, message: StageMessage, arrived_ms: float) -> None:
        self._arrivals.put((message, arrived_ms))

    def _on_break(self, cause: Exception) -> None:
        """As after any target's death, its streams go on elsewhere at once."""
        super()._on_break(cause)
        os._exit(1)

    def _open_backend(self, task: Task = "generate") -> Backend:
        ring = _Ring(self._links.send, self._arrivals.get)
        self._line = Line(cast(LastSlice, self._slice), ring, clock_ms)
        return self._line

    def _new_engine(self, **settings: Any) -> Engine:
        return PipelinedEngine(self._line, self._emit, clock_ms, **settings)

    def _new_identity(self, limits: Limits | None) -> ReplicaStatus:
        return replace(super()._new_identity(limits), stages=self._stages)
