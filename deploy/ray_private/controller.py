"""What we change in Serve's controller: the pace of its loop, and an application's deployments."""

import asyncio
import contextlib
import math
import sys
import time
from typing import Any

import ray
from ray.serve._private.deploy_utils import deploy_args_to_deployment_info, get_deploy_args
from ray.serve._private.utils import get_random_string

from caravan.deploy.ray_private.classes import POOL_PREFIXES, share_pool_classes
from caravan.deploy.ray_private.driver import controller_handle, require

_CONTROLLER_MODULE = "ray.serve._private.controller"
# The loop's period, by the time since a change. It eases off, to leave the cores to the load.
_PERIODS_S = {0.2: 0.01, 2.0: 0.1, math.inf: 0.5}


class _Pace:
    """Takes the place of `asyncio` in the controller's module, to time its loop's sleep."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None  # this is made on another thread
        self._woken, self._changed_s = asyncio.Event(), -math.inf

    def __getattr__(self, name: str) -> Any:
        return getattr(asyncio, name)

    def hurry(self) -> None:
        self._changed_s = time.monotonic()
        if self._loop:
            self._loop.call_soon_threadsafe(self._woken.set)

    async def sleep(self, _usual_s: float) -> None:
        self._loop, since_s = asyncio.get_running_loop(), time.monotonic() - self._changed_s
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(next(s for end, s in _PERIODS_S.items() if since_s <= end)):
                await self._woken.wait()
        self._woken.clear()


def slow_serve_controller() -> None:
    """Its loop runs ten times a second, which is waste unless a pool is changing."""

    def slow(_: object) -> None:
        vars(sys.modules[_CONTROLLER_MODULE])["asyncio"] = _Pace()
        share_pool_classes()

    require(f"{_CONTROLLER_MODULE}.asyncio")
    ray.get(controller_handle().__ray_call__.remote(slow))


def hurry_serve_controller() -> None:
    """In its own process, from any thread. Starting a replica takes several turns of the loop."""
    if isinstance(pace := vars(sys.modules[_CONTROLLER_MODULE])["asyncio"], _Pace):
        pace.hurry()


def set_pools(application: str, pools: list[Any]) -> None:
    """Adds those of these bound deployments that it lacks, and removes any other pools.

    Serve itself can only deploy a whole application anew, which replaces every replica. This one
    keeps its config and version, so KubeRay and `serve deploy` see no change.
    """
    arguments = {
        (deployment := pool._bound_deployment).name: get_deploy_args(
            deployment.name,
            deployment._replica_config,
            deployment_config=deployment._deployment_config,
            version=get_random_string(),
        )
        for pool in pools
    }

    def edit(controller: Any) -> None:
        share_pool_classes()
        manager = controller.application_state_manager
        state = manager._application_states[application]
        target = state._target_state
        if target.deleting or target.deployment_infos is None:
            return
        infos = {
            name: info
            for name, info in target.deployment_infos.items()
            if name in arguments or not name.startswith(POOL_PREFIXES)
        }
        for name in arguments.keys() - infos.keys():
            infos[name] = deploy_args_to_deployment_info(**arguments[name], app_name=application)
        if infos.keys() != target.deployment_infos.keys():
            target.deployment_infos = infos
            state._update_status(type(state.status).DEPLOYING)
            manager.save_checkpoint()
            hurry_serve_controller()

    ray.get(controller_handle().__ray_call__.options(max_task_retries=-1).remote(edit))
