"""Starts and stops a whole cluster on this machine."""

import contextlib
import logging
import math
import os
import shutil
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from caravan.deploy.config import Config
from caravan.deploy.errors import UserError
from caravan.deploy.local import settings
from caravan.deploy.local.nursery import Nursery, importing
from caravan.deploy.local.relay import LogReceiver
from caravan.deploy.machine import find_machine
from caravan.deploy.placement import ModelPlacement, check_fit, place, pools
from caravan.deploy.preflight import listen, with_local_files

_APPLICATION = "caravan"
_MAX_TEMP_PATH = 24  # Ray adds 80 characters for its sockets, whose paths end at 104

logger = logging.getLogger(__name__)


class _StartFailures(logging.Filter):
    """Takes the errors of replicas that cannot start, so that the first can be raised instead."""

    first: str | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        self.first = self.first or record.getMessage()
        return False


class LocalCluster:
    """Serves from `__enter__` on, and leaves nothing behind at `__exit__`.

    Enter it on the main thread, before anything has imported Ray: it sets Ray's environment.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self._cleanup = contextlib.ExitStack()

    @property
    def url(self) -> str:
        host = self.config.host.strip("[]")
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.config.port}"

    def __enter__(self) -> Self:
        if "ray" in sys.modules:
            raise UserError("Ray is imported already, so it can no longer be made private")
        try:
            self._start()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _start(self) -> None:
        listen(self.config.host, self.config.port).close()
        settings.apply()
        folder = self._cleanup.enter_context(_private_folder())
        self._nursery = Nursery(folder)
        self._cleanup.callback(self._nursery.stop)
        machine = find_machine()
        check_fit(place(self.config, machine), machine)  # before a download of many gigabytes
        config = self.config = with_local_files(self.config)
        placements = place(config, machine)
        for model in placements:
            logger.info("Loading %s", _describe(model))

        with importing():
            from ray import serve

            from caravan.deploy.application import assemble
            from caravan.deploy.local.node import PrivateRay, slow_serve_controller

        self._ray = PrivateRay(folder, self._nursery.worker_command)
        self._cleanup.callback(self._ray.stop)
        self._cleanup.callback(LogReceiver(folder).close)  # first: replicas would report the end
        cpus = math.ceil(sum(pool.cpus * pool.replicas for pool in pools(placements)))
        self._ray.start(max(cpus, machine.cpus), machine.gpus)

        failures = _StartFailures()
        logging.getLogger("caravan.start").addFilter(failures)
        try:
            serve.start(proxy_location="Disabled")
            [self._ingress] = serve.run_many(
                [serve.RunTarget(assemble(config, placements, listen=True), _APPLICATION, None)],
                wait_for_ingress_deployment_creation=False,
                wait_for_applications_running=False,
            )
            while not self._serving():
                if failures.first:
                    raise UserError(failures.first)
                self.check()
                time.sleep(0.1)
        finally:
            logging.getLogger("caravan.start").removeFilter(failures)
        slow_serve_controller()

    def _serving(self) -> bool:
        from caravan.deploy.local.node import is_deployed

        if not is_deployed(_APPLICATION):
            return False
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            direct.open(f"{self.url}/health", timeout=5).close()
        except OSError:
            return False
        return True

    def check(self) -> None:
        """Raises if a process has ended that nothing would restart."""
        if not self._ray.alive or self._nursery.process.poll() is not None:
            raise UserError("one of Ray's own processes has ended; was memory short?")

    def drain(self) -> None:
        """Take no more requests, and return when those under way have been answered."""
        from ray.exceptions import RayError

        from caravan.deploy.replicas import DRAIN_TIMEOUT_S

        with contextlib.suppress(RayError, TimeoutError):
            self._ingress.drain.remote().result(timeout_s=DRAIN_TIMEOUT_S + 5)


@contextlib.contextmanager
def _private_folder() -> Iterator[Path]:
    parent = tempfile.gettempdir()
    too_long = len(os.fsencode(parent)) + len("/caravan-12345678") > _MAX_TEMP_PATH
    folder = tempfile.mkdtemp(prefix="caravan-", dir="/tmp" if too_long else parent)
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _describe(model: ModelPlacement) -> str:
    def count(number: float, noun: str) -> str:
        return f"{number:g} {noun}{'' if number <= 1 else 's'}"

    described = [
        f"{count(pool.replicas, role)} on "
        + (count(pool.gpus, "GPU") if pool.gpus else count(pool.threads, "CPU thread"))
        + (" each" if pool.replicas > 1 else "")
        for role, pool in (("target", model.target), ("draft", model.draft))
        if pool
    ]
    return f"{model.config.name}: {', '.join(described)}"
