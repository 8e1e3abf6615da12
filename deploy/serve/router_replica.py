"""The one replica that owns the router, keeps the registry and watches Serve's controller."""

import asyncio
from collections.abc import AsyncIterator

from caravan.actors.router.actor import RouterActor
from caravan.cluster.specs import Runtime
from caravan.config.changes import Change, ChangeStatus
from caravan.deploy.placement.hardware import Hardware
from caravan.deploy.registry.entries import Registry
from caravan.deploy.serve.controller_watch import watch_controller
from caravan.deploy.serve.registry_keeper import RegistryKeeper
from caravan.deploy.serve.replicas import (
    ActorOwner,
    free_name,
    reporting_failure,
    tell_router,
    this_node,
)


class RouterReplica(ActorOwner):
    async def __init__(self, registry: Registry, hardware: Hardware, runtime: Runtime) -> None:  # type: ignore[misc]
        with reporting_failure("the router"):
            self._keeper = RegistryKeeper(registry, hardware, runtime)
            spec = self._keeper.spec
            await free_name(spec.name)
            # On another node than its replica, the loss of either would take it away.
            await self.own(
                RouterActor, spec, spec.name, num_cpus=0, scheduling_strategy=this_node()
            )
        self._keeper.start()
        watch = watch_controller(
            lambda message: tell_router(RouterActor.warn, message),
            restarts=runtime.restarts_controller,
        )
        self._controller_watch = asyncio.create_task(watch)

    async def apply(self, change: Change) -> AsyncIterator[ChangeStatus]:
        async for update in self._keeper.apply(change):
            yield update

    def _current(self, spec: object) -> object:
        return self._keeper.spec
