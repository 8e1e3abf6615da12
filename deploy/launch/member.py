"""This machine as a node of another's cluster."""

import contextlib
import logging
import time

from caravan.deploy.launch import settings
from caravan.deploy.launch.folder import private_folder
from caravan.deploy.launch.handshake import UnreachableError, Visit
from caravan.deploy.launch.lifetime import Lifetime
from caravan.deploy.launch.ports import Endpoint
from caravan.deploy.launch.versions import find_versions
from caravan.deploy.logs import LogReceiver
from caravan.deploy.placement.machine import Machine, find_machine, node_labels
from caravan.deploy.ray_private.nursery import Nursery, importing
from caravan.errors import UserError
from caravan.terminal import count

logger = logging.getLogger(__name__)


class Member(Lifetime):
    """Enter it on the main thread. `own` may lack its host."""

    def __init__(self, head: Endpoint, own: Endpoint, token: str, labels: dict[str, str]) -> None:
        super().__init__()
        self._head, self._own, self._token, self._labels = head, own, token, labels
        self._versions = find_versions()

    def _start(self) -> None:
        visit = self._visit = Visit(self._head, self._own, self._token, self._versions)
        self._cleanup.callback(visit.close)
        if visit.heads_versions.get("source") != self._versions["source"]:
            logger.warning("Warning: the head has other source code under the same version number.")
        settings.apply(self._token)
        folder = self._cleanup.enter_context(private_folder())
        self._nursery = Nursery(folder)
        self._cleanup.callback(self._nursery.stop)
        machine = find_machine()
        with importing():
            from caravan.deploy.ray_private.node import PrivateRay

        self._ray = PrivateRay(folder, self._nursery.worker_command, visit.own)
        self._cleanup.callback(self._ray.stop)
        self._cleanup.callback(LogReceiver(folder).close)
        labels = self._labels | node_labels(machine)
        try:
            self._ray.join(self._head, machine.cpus, machine.gpus, labels)
        except Exception as error:
            cause = str(error).strip().rpartition("\n")[2]
            kind = UserError if visit.wait(0) else UnreachableError
            raise kind(f"Ray cannot join {self._head}: {cause}") from None
        visit.announce(_devices(machine))
        logger.info("Joined %s as %s, with %s", self._head, visit.own.host, _devices(machine))

    def stay(self) -> None:
        """Returns when the head has gone, or has given this node up for dead."""
        while self._visit.wait(1) and self._is_whole():
            pass

    def drain(self) -> None:
        """Take no more replicas, and return when those here have finished or moved their work."""
        from ray.exceptions import RayError

        from caravan.deploy.serve.replicas import DRAIN_TIMEOUT_S

        deadline_s = time.monotonic() + DRAIN_TIMEOUT_S + 15
        with contextlib.suppress(RayError):
            self._ray.drain()
            while self._visit.wait(0.1) and self._is_whole() and time.monotonic() < deadline_s:
                pass

    def _is_whole(self) -> bool:
        return self._ray.alive and self._nursery.process.poll() is None


def _devices(machine: Machine) -> str:
    counts = (machine.cpus, "core"), (machine.gpus, "GPU")
    return " and ".join(count(n, noun) for n, noun in counts if n)
