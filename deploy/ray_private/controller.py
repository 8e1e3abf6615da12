"""What we change in Serve's controller: the pace of its loop, and an application's deployments."""

import asyncio
import contextlib
import sys
import time
from typing import Any

import ray
from ray.serve._private.deploy_utils import deploy_args_to_deployment_info, get_deploy_args
from ray.serve._private.utils import get_random_string

from caravan.deploy.ray_private.driver import controller_handle, require

_POOL_PREFIXES = "target-", "draft-"
_CONTROLLER_MODULE = "ray.serve._private.controller"
_SLOW_PERIOD_S, _QUICK_PERIOD_S, _QUICK_FOR_S = 0.5, 0.02, 2.0


class _Pace:
    """Takes the place of `asyncio` in the controller's module, to time its loop's sleep."""

    def __init__(self) -> None:
        self._loop, self._woken = asyncio.get_running_loop(), asyncio.Event()
        self._quick_until_s = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(asyncio, name)

    def hurry(self) -> None:
        self._quick_until_s = time.monotonic() + _QUICK_FOR_S
        self._loop.call_soon_threadsafe(self._woken.set)

    async def sleep(self, _usual_s: float) -> None:
        is_quick = time.monotonic() < self._quick_until_s
        self._woken.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_QUICK_PERIOD_S if is_quick else _SLOW_PERIOD_S):
                await self._woken.wait()


def slow_serve_controller() -> None:
    """Its loop runs ten times a second, which is waste unless a pool is changing."""

    def slow(_: object) -> None:
        vars(sys.modules[_CONTROLLER_MODULE])["asyncio"] = _Pace()

    require(f"{_CONTROLLER_MODULE}.asyncio")
    controller_handle().__ray_call__.remote(slow)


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
        manager = controller.application_state_manager
        state = manager._application_states[application]
        target = state._target_state
        if target.deleting or target.deployment_infos is None:
            return
        infos = {
            name: info
            for name, info in target.deployment_infos.items()
            if name in arguments or not name.startswith(_POOL_PREFIXES)
        }
        for name in arguments.keys() - infos.keys():
            infos[name] = deploy_args_to_deployment_info(**arguments[name], app_name=application)
        if infos.keys() != target.deployment_infos.keys():
            target.deployment_infos = infos
            state._update_status(type(state.status).DEPLOYING)
            manager.save_checkpoint()
            hurry_serve_controller()

    ray.get(controller_handle().__ray_call__.options(max_task_retries=-1).remote(edit))
