"""Says when Serve's controller falls silent. Until it is back, no lost replica is replaced."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from ray.exceptions import RayError

from caravan.deploy.ray_private.controller import slow_serve_controller
from caravan.deploy.ray_private.driver import (
    controller_pid,
    restart_controller,
)

_PERIOD_S = 5
_SILENCE_S = 10
_RESTART_AFTER_S = 30

logger = logging.getLogger(__name__)


async def watch_controller(warn: Callable[[str], Awaitable[object]], *, restarts: bool) -> None:
    last_pid, silent_s = None, 0
    while True:
        with contextlib.suppress(RayError, ValueError):  # it is restarting, or Serve is stopping
            try:
                pid = await asyncio.wait_for(controller_pid(), _SILENCE_S)
            except TimeoutError:
                silent_s += _SILENCE_S
                if silent_s == _SILENCE_S:
                    message = f"Serve's controller has been silent for {silent_s} s"
                    logger.warning("Warning: %s; meanwhile no pool can change", message)
                    await warn(message)
                if restarts and silent_s % _RESTART_AFTER_S == 0:
                    logger.warning("Serve's controller has hung; replacing it")
                    restart_controller()
                continue
            if silent_s:
                logger.info("Serve's controller answers again")
            if restarts and last_pid not in (None, pid):
                await asyncio.to_thread(slow_serve_controller)
            last_pid, silent_s = pid, 0
        await asyncio.sleep(_PERIOD_S)
