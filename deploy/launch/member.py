"""This machine as a node of another's cluster."""

import contextlib
import logging
import time
from typing import Self

from caravan.deploy.launch.handshake import HandshakeClient, UnreachableError
from caravan.deploy.launch.lifetime import Lifetime
from caravan.deploy.launch.ray_node import RayNode
from caravan.deploy.launch.versions import find_versions
from caravan.deploy.placement.machine import Machine, find_machine, node_labels
from caravan.deploy.ports import NodeAddress
from caravan.errors import UserError
from caravan.terminal import count

_RETRY_S = 3

logger = logging.getLogger(__name__)


class Member(Lifetime):
    """Enter it on the main thread. `own` may lack its host."""

    def __init__(
        self, head: NodeAddress, own: NodeAddress, token: str, labels: dict[str, str]
    ) -> None:
        super().__init__()
        self._head, self._own, self._token, self._labels = head, own, token, labels
        self._versions = find_versions()
        self._has_joined = False

    def __enter__(self) -> Self:
        if not self._has_joined:
            return super().__enter__()
        logger.warning("Lost the cluster. Joining again as soon as it answers.")
        while True:
            time.sleep(_RETRY_S)
            with contextlib.suppress(UnreachableError):
                return super().__enter__()

    def _start(self) -> None:
        handshake = self._handshake = HandshakeClient(
            self._head, self._own, self._token, self._versions
        )
        self._cleanup.callback(handshake.close)
        if handshake.heads_versions.get("source") != self._versions["source"]:
            logger.warning("Warning: the head has other source code under the same version number.")
        self._ray = RayNode(self._cleanup, self._token)
        machine = find_machine(with_sizes=True)
        labels = self._labels | node_labels(machine)
        try:
            self._ray.start(machine.cpus, machine.gpus, labels, handshake.own, self._head)
        except Exception as error:
            cause = str(error).strip().rpartition("\n")[2]
            kind = UserError if handshake.wait(0) else UnreachableError
            raise kind(f"Ray cannot join {self._head}: {cause}") from None
        self._has_joined = True
        handshake.announce(_devices(machine))
        logger.info("Joined %s as %s, with %s", self._head, handshake.own.host, _devices(machine))

    def stay(self) -> None:
        """Returns when the head has gone, or has given this node up for dead."""
        while self._handshake.wait(1) and self._ray.alive:
            pass

    def drain(self) -> None:
        logger.info("Handing over the requests under way. Ctrl-C again stops at once.")
        from ray.exceptions import RayError

        from caravan.deploy.serve.replicas import DRAIN_TIMEOUT_S

        deadline_s = time.monotonic() + DRAIN_TIMEOUT_S + 15
        with contextlib.suppress(RayError):
            self._ray.drain()
            while self._handshake.wait(0.1) and self._ray.alive and time.monotonic() < deadline_s:
                pass


def _devices(machine: Machine) -> str:
    counts = (machine.cpus, "core"), (machine.gpus, "GPU")
    return " and ".join(count(n, noun) for n, noun in counts if n)
