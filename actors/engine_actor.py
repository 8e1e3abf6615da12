"""What targets, drafts and encoders have in common: a device, a worker thread and a reporter."""

import asyncio
import dataclasses
import os
import pkgutil
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Generic, TypeVar

import ray
from msgspec.structs import replace

from caravan.actors import local_socket
from caravan.actors.handle import OwnedActor, find
from caravan.actors.router.client import Reporter
from caravan.actors.worker import Worker, clock_ms
from caravan.cluster.backend import Backend, Limits
from caravan.cluster.routing.messages import HEARTBEAT_MS, Instructions, Report
from caravan.cluster.specs import EngineSpec, Task
from caravan.cluster.status import ReplicaStatus, Role

S = TypeVar("S", bound=EngineSpec)
T = TypeVar("T")

# A turn counts as stalled only after as long as this many one-token steps, which no chunk exceeds.
MAX_CHUNK_TOKENS = 512
# Ray shows every GPU to an actor that has none, and llama.cpp would take memory on them.
_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}


class EngineActor(OwnedActor, Generic[S]):
    role: Role

    def __init__(self, spec: S) -> None:
        self._spec = spec
        # Everyone who depends on this actor learns of a death at once, and goes elsewhere.
        self._worker = Worker(self._turn, partial(os._exit, 1), spec.runtime.stall_s)
        self._reported_ms = 0.0

    @abstractmethod
    def _load(self) -> Limits | None:
        """None for an actor without a llama.cpp context."""

    @abstractmethod
    def _turn(self) -> bool:
        """One step, on the worker's thread. Returns whether there is more to do."""

    @abstractmethod
    def _report(self, snapshot: bool) -> Report:
        """On the worker's thread."""

    def _answer_locally(self, request: bytes) -> AsyncIterator[bytes]:
        """The call that every step of a context makes, from a process on this machine."""
        raise NotImplementedError

    def _open_backend(self, task: Task = "generate") -> Backend:
        make: Callable[..., Backend] = pkgutil.resolve_name(self._spec.runtime.backend)
        return make(self._spec, task, self.role)

    def _new_identity(self, limits: Limits | None) -> ReplicaStatus:
        identity = ReplicaStatus(
            id=self._spec.id,
            role=self.role,
            model=self._spec.model,
            node=ray.get_runtime_context().get_node_id(),
            pid=os.getpid(),
            device=device_of(self._spec),
            threads=self._spec.threads,
            pool=self._spec.pool,
        )
        return _with_limits(identity, limits) if limits else identity

    def _apply(self, instructions: Instructions) -> None:
        if instructions.snapshot:
            self._worker.post(lambda: self._publish(snapshot=True))

    async def ready(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._spec = with_gpus(self._spec)
        limits = await on_own_thread(self._load)
        self._identity = self._new_identity(limits)
        self._local_address = await local_socket.listen(self._answer_locally) if limits else None
        first = self._report(snapshot=True)
        self._worker.expect_turns_of(MAX_CHUNK_TOKENS * first.step_ms / 1000)
        self._reporter = Reporter(partial(find, self._spec.router), first, self._apply)
        self._worker.start()

    async def check(self) -> None:
        self._worker.check()
        self._reporter.check()

    async def status(self) -> ReplicaStatus:
        return self._reporter.queue.latest.status

    async def local_address(self) -> str | None:
        return self._local_address

    def _announce_drain(self) -> None:
        self._identity = replace(self._identity, state="draining")
        self._post(Report(replace(self._reporter.queue.latest.status)))

    def _post(self, report: Report) -> None:
        report.status.state = self._identity.state  # a drain may have begun since it was written
        self._reporter.post(report)

    def _publish(self, snapshot: bool = False) -> None:
        self._reported_ms = clock_ms()
        self._loop.call_soon_threadsafe(self._post, self._report(snapshot))

    def _report_is_stale(self) -> bool:
        return clock_ms() - self._reported_ms > 0.9 * HEARTBEAT_MS


def with_gpus(spec: S) -> S:
    """Names the GPUs that Ray gave this actor. It must come before llama.cpp looks for any."""
    if not spec.gpus:
        os.environ.update(_NO_GPUS)
    return dataclasses.replace(spec, gpu_ids=tuple(map(str, ray.get_gpu_ids())))


def device_of(spec: EngineSpec) -> str:
    return f"gpu:{','.join(spec.gpu_ids)}" if spec.gpu_ids else "cpu"


async def on_own_thread(load: Callable[[], T]) -> T:
    """Runs `load` on a thread that then ends. The worker's watchdog would take it for a stall.

    It must end because OpenMP keeps a team for each thread that has decoded. With more threads than
    cores they sleep at every barrier, and decoding slows.
    """
    with ThreadPoolExecutor(1) as loader:
        return await asyncio.get_running_loop().run_in_executor(loader, load)


def _with_limits(identity: ReplicaStatus, limits: Limits) -> ReplicaStatus:
    return replace(
        identity,
        ctx_size=limits.ctx_size,
        parallel=limits.parallel,
        weights=limits.weights,
        memory=limits.memory.name,
        mtp=limits.has_head,
        offload=limits.offload,
        draft_bytes=limits.draft_bytes,
        kernels=limits.kernels,
        kernels_reason=limits.kernels_reason,
    )
