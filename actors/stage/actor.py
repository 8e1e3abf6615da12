"""The stage actor: a slice of a model on its device, between two links."""

import asyncio
import dataclasses
import logging
import math
import os
import pkgutil
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Generic

import ray

from caravan.actors.engine_actor import MAX_CHUNK_TOKENS, S, device_of, on_own_thread, with_gpus
from caravan.actors.handle import OwnedActor
from caravan.actors.stage.handshake import LinkAddress, LinkListener, call_stage
from caravan.actors.stage.links import StageLinks
from caravan.actors.worker import Worker, clock_ms
from caravan.cluster.specs import EngineSpec
from caravan.cluster.stages.division import LayerTable, StageDevice
from caravan.cluster.stages.messages import Decode, StageMessage
from caravan.cluster.stages.stage import Slice, serve
from caravan.cluster.status import StageStatus
from caravan.llama.host import physical_cpus, release_freed_memory

logger = logging.getLogger(__name__)


class SliceActor(OwnedActor, Generic[S]):
    """Any stage of a line, the last too. Its owner calls these in turn, and then `ready`."""

    _spec: S  # without a path until `load`

    async def check_gpus(self, check: Callable[[], None]) -> None:
        if self._spec.gpus:
            await on_own_thread(check)

    async def measure(self, table: LayerTable, fit_threads: bool) -> StageDevice:
        """`fit_threads` is for a number that came from Ray, which may count a core twice."""
        threads = min(self._spec.threads, physical_cpus()) if fit_threads else self._spec.threads
        self._spec = dataclasses.replace(with_gpus(self._spec), threads=threads)
        measure: Callable[..., StageDevice] = pkgutil.resolve_name(
            self._spec.runtime.measure_device
        )
        return await on_own_thread(partial(measure, self._spec, table))

    async def load(self, fetch: Callable[[], Path], layers: range, size_bytes: int) -> StageStatus:
        spec = self._spec = dataclasses.replace(self._spec, path=str(await on_own_thread(fetch)))
        release_freed_memory()  # of timing the device and copying the slice
        make = pkgutil.resolve_name(spec.runtime.slice_backend)
        self._slice: Slice = await on_own_thread(partial(make, spec))
        return StageStatus(
            node=ray.get_runtime_context().get_node_id(),
            pid=os.getpid(),
            device=device_of(spec),
            threads=spec.threads,
            first_layer=layers.start,
            end_layer=layers.stop,
            weight_bytes=size_bytes,
            kernels=self._slice.limits.kernels,
        )

    async def listen(self, host: str, ports: Sequence[int]) -> LinkAddress:
        self._listener = LinkListener(host, ports)
        return self._listener.address

    async def link(self, next_stage: LinkAddress) -> None:
        before, after = await asyncio.gather(self._listener.accept(), call_stage(next_stage))
        self._links = StageLinks(before, after, self._on_message, self._on_break)

    @abstractmethod
    def _on_message(self, message: StageMessage, arrived_ms: float) -> None: ...

    def _on_break(self, cause: Exception) -> None:
        if not isinstance(cause, ConnectionError):  # which only echoes what happened elsewhere
            logger.warning("Warning: %s has lost its link: %s", self._spec.id, cause)


class StageActor(SliceActor[EngineSpec]):
    """It stays when its links break, so that its owner can see which stage was at fault."""

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self._worker = Worker(lambda: False, partial(os._exit, 1), spec.runtime.stall_s)
        self._quickest_decode_ms = math.inf

    async def ready(self) -> None:
        self._worker.start()

    async def check(self) -> None:
        """The stall limit follows the quickest decode, so a slow start hides no later hang."""
        self._worker.check(MAX_CHUNK_TOKENS * self._quickest_decode_ms / 1000)

    async def drain(self, timeout_s: float) -> None:
        """There is nothing to finish: the line's target holds the sequences."""

    def _on_message(self, message: StageMessage, arrived_ms: float) -> None:
        self._worker.post(partial(self._pass_on, message, arrived_ms))

    def _pass_on(self, message: StageMessage, arrived_ms: float) -> None:
        serve(self._slice, message, arrived_ms, clock_ms)
        self._links.send(message)
        if isinstance(message.work, Decode):
            self._quickest_decode_ms = min(self._quickest_decode_ms, message.busy_ms[-1])
