"""The thin Serve replicas that each own one actor.

Serve restarts and updates replicas, but cannot see the direct calls that their actors take, and
may hang itself. So a replica starts its actor again when it dies or stalls, with no help from
Serve, and drains it before it stops.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import os
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any, NoReturn

import psutil
import ray
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from caravan.actors.handle import NAMESPACE, UNREACHABLE, Handle, Method, OwnedActor, P, R, find
from caravan.actors.router.actor import RouterActor
from caravan.actors.router.client import ROUTER_NAME
from caravan.cluster.specs import EngineSpec, TargetSpec
from caravan.cluster.status import Role
from caravan.deploy.logs import log_to_replica
from caravan.deploy.ray_private.classes import remote_class
from caravan.errors import UserError

DRAIN_TIMEOUT_S = 300
CHECK_TIMEOUT_S = 15
_CHECK_PERIOD_S = 3
LOADING_SILENCE_S = 60
_ROUTER_TIMEOUT_S = 2
_BACKOFF_WITHOUT_ROUTER_S = 2

logger = logging.getLogger(__name__)
start_logger = logging.getLogger("caravan.start")  # an error here is a replica that cannot start


def router_name() -> str:
    return ROUTER_NAME.format(serve.get_replica_context().app_name)


def cause_of(error: BaseException) -> str:
    while isinstance(error, RayTaskError):
        error = error.cause
    lines = str(error).strip().splitlines() or [type(error).__name__]
    # Ray's own errors end with the cause, below a traceback or a preamble.
    return lines[-1] if isinstance(error, RayError) else " ".join(lines)


@contextlib.contextmanager
def reporting_failure(what: str) -> Iterator[None]:
    log_to_replica()
    try:
        yield
    except Exception as error:
        message = f"{what} cannot start: {cause_of(error)}"
        start_logger.error(message)
        raise UserError(message) from error


@contextlib.asynccontextmanager
async def backing_off(role: Role, model: str, pool: str) -> AsyncIterator[None]:
    """Serve replaces a replica that fails to start at once, and for ever, so this one lingers."""
    try:
        with reporting_failure(f"{'an' if role == 'encoder' else 'a'} {role} of {model}"):
            yield
    except UserError as error:
        backoff_s = await tell_router(RouterActor.failed_to_start, role, model, pool, str(error))
        await asyncio.sleep(backoff_s or _BACKOFF_WITHOUT_ROUTER_S)
        raise


async def tell_router(method: Method[P, R], *args: P.args, **kwargs: P.kwargs) -> R | None:
    """Returns its answer, or None when it is away."""
    with contextlib.suppress(*UNREACHABLE):
        async with asyncio.timeout(_ROUTER_TIMEOUT_S):
            return await (await find(router_name())).call(method, *args, **kwargs)
    return None


class ActorOwner:
    _actor: Handle | None = None  # None while it loads
    _watcher: asyncio.Task[None] | None = None

    async def own(
        self, actor_class: type[OwnedActor], spec: object, name: str, **options: Any
    ) -> None:
        remote = remote_class(actor_class)
        self._options = partial(
            remote.options, namespace=NAMESPACE, max_concurrency=10_000, **options
        )
        await self._start(spec, name)
        self._watcher = asyncio.create_task(self._watch(spec, name))

    async def _start(self, spec: object, name: str) -> None:
        self._name = name
        actor = Handle(self._options(name=name).remote(spec))
        try:
            self._process = psutil.Process(await actor.call(OwnedActor.pid))  # it is on this node
            loaded = asyncio.ensure_future(actor.call(OwnedActor.ready))
            if fault := await fault_before(loaded, actor, OwnedActor.pid, LOADING_SILENCE_S):
                self._end_process()
                raise UserError(f"it {fault}")
            await loaded
        except BaseException:
            ray.kill(actor.actor)
            raise
        self._actor = actor

    async def _watch(self, spec: object, name: str) -> None:
        """Serve would take seconds to see a death and to place another replica."""
        for restarts in itertools.count(1):
            assert self._actor is not None
            death = asyncio.ensure_future(self._actor.call(OwnedActor.outlive))
            fault = await fault_before(death, self._actor, OwnedActor.check, CHECK_TIMEOUT_S)
            logger.warning("%s %s; replacing it", self._name, fault or "died")
            self._end_process()
            self._actor = None
            try:
                await tell_router(RouterActor.lost, self._name)
                await free_name(self._name)
                if isinstance(spec, TargetSpec):
                    await tell_router(RouterActor.loading, spec.model, spec.pool)
                    if spec.encoders:
                        encoders = spec.encoders._replace(unloaded_bytes=0)
                        spec = dataclasses.replace(spec, encoders=encoders)
                if isinstance(spec, EngineSpec):
                    spec = dataclasses.replace(spec, id=f"{name}.{restarts}", draft_is_loaded=True)
                    await self._start(spec, spec.id)
                else:
                    await self._start(self._current(spec), name)
            except Exception as error:  # a new replica fetches the model again, and backs off
                await self._exit(f"cannot start: {cause_of(error)}")

    def _current(self, spec: object) -> object:
        """What a restarted actor is told in place of its first spec."""
        return spec

    def _end_process(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.kill()

    async def _exit(self, reason: str) -> NoReturn:
        """Serve would wait for three failed checks; a replica that is gone, it replaces at once."""
        logger.warning("%s %s; replacing it", self._name, reason)
        try:
            await tell_router(RouterActor.lost, self._name)
        finally:
            os._exit(1)

    async def __del__(self) -> None:
        actor, self._actor = self._actor, None
        if self._watcher is not None:
            self._watcher.cancel()
        if actor is not None:
            with contextlib.suppress(RayError, TimeoutError):
                async with asyncio.timeout(DRAIN_TIMEOUT_S + 1):
                    await actor.call(OwnedActor.drain, DRAIN_TIMEOUT_S)
            ray.kill(actor.actor)
            await tell_router(RouterActor.lost, self._name, planned=True)


async def fault_before(
    end: asyncio.Future[Any], actor: Handle, check: Method[[], object], timeout_s: float
) -> str | None:
    """Checks the actor until `end` comes, and returns any fault that it finds before."""
    end.add_done_callback(lambda _: end.cancelled() or end.exception())
    while not (await asyncio.wait([end], timeout=_CHECK_PERIOD_S))[0]:
        try:
            await asyncio.wait_for(actor.call(check), timeout_s)
        except TimeoutError:
            return f"gave no answer for {timeout_s} s"
        except RayTaskError as error:
            return f"failed: {cause_of(error)}"
        except RayError:
            pass  # a death, which brings the end
    return None


def this_node() -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


async def free_name(name: str) -> None:
    """The last actor may still hold the name. It has only soft state."""
    with contextlib.suppress(ValueError):  # no such actor
        while True:
            ray.kill(ray.get_actor(name, NAMESPACE))
            await asyncio.sleep(0.05)
