"""A Ray of our own on this machine: its settings, its folder, its processes and their logs."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from caravan.deploy.launch import settings
from caravan.deploy.logs import LogReceiver
from caravan.deploy.ports import NodeAddress
from caravan.deploy.ray_private.fork_server import ForkServer, importing
from caravan.errors import UserError
from caravan.llama.host import total_memory_bytes

PUBLIC_API_VARIABLE = "CARAVAN_RAY_PUBLIC_API"

_MAX_TEMP_PATH = 24  # Ray adds up to 80 characters for its sockets, whose paths end at 104
# It carries cached prefixes from one target to another, and takes memory only as it is used.
_MAX_OBJECT_STORE_BYTES = 2 << 30


def uses_public_api() -> bool:
    value = os.environ.get(PUBLIC_API_VARIABLE, "").strip()
    if value not in ("", "0", "1"):
        raise UserError(f"{PUBLIC_API_VARIABLE} should be 0 or 1, not {value!r}")
    return value == "1" or sys.platform != "linux"


class RayNode:
    """Make it early and on the main thread: Ray reads its settings when it is first imported.

    `token` is that of a cluster of several machines. Closing `cleanup` ends it all.
    """

    def __init__(self, cleanup: contextlib.ExitStack, token: str | None = None) -> None:
        public = uses_public_api()
        if public and token:
            raise UserError(f"{PUBLIC_API_VARIABLE} is for one machine: unset it, or use --address")
        settings.apply(token)
        self._cleanup = cleanup
        too_long = len(os.fsencode(tempfile.gettempdir()) + b"/caravan-12345678/r") > _MAX_TEMP_PATH
        folder = tempfile.TemporaryDirectory(
            prefix="caravan-", dir="/tmp" if too_long else None, ignore_cleanup_errors=True
        )
        self._folder = Path(cleanup.enter_context(folder))
        self._fork_server = None if public else ForkServer(self._folder)
        if self._fork_server:
            cleanup.callback(self._fork_server.stop)

    def start(
        self,
        cpus: int,
        gpus: int,
        labels: dict[str, str] | None = None,
        address: NodeAddress | None = None,
        head: NodeAddress | None = None,
    ) -> None:
        """On loopback, or at `address`. It joins `head`, or is a head that this process drives."""
        folder, fork_server = self._folder, self._fork_server
        with importing():
            if fork_server:
                from caravan.deploy.ray_private.node import BareRay
            else:
                from caravan.deploy.launch.public_ray import PublicRay
        self._ray = (
            BareRay(folder, fork_server, address, head) if fork_server else PublicRay(folder)
        )
        self._cleanup.callback(self._ray.stop)
        self._cleanup.callback(LogReceiver(folder).close)  # first: replicas would report the end
        offer: dict[str, Any] = {
            "num_cpus": cpus,
            "num_gpus": gpus,
            "labels": labels,
            "resources": {"TPU": 0},  # on finding one, Ray would ask the cloud about it
            "object_store_memory": min(_MAX_OBJECT_STORE_BYTES, total_memory_bytes() // 8),
        }
        self._ray.start(offer)

    @property
    def alive(self) -> bool:
        return self._ray.alive

    def drain(self) -> None:
        from caravan.deploy.ray_private.node import BareRay

        assert isinstance(self._ray, BareRay)  # only such a node joins another
        self._ray.drain()
