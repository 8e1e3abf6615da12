"""Runs the application on a Ray cluster that someone else started, from one of its nodes."""

import contextlib
import os
import socket
import time

from caravan.cluster.specs import Runtime
from caravan.config.schema import Config
from caravan.deploy.launch.serving import Serving, log_loading
from caravan.deploy.launch.settings import DRIVER
from caravan.deploy.placement.hardware import Hardware
from caravan.deploy.placement.needs import place_in_turns
from caravan.deploy.serve.preflight import with_local_files
from caravan.errors import UserError
from caravan.llama.host import available_memory_bytes

_CONNECT_TIMEOUT_S = 5
_CHECK_PERIOD_S = 10
_DEFAULT_PORT = "6379"


class ExistingCluster(Serving):
    """The API listens on this machine. Ray, and whatever else runs on it, is left as it was."""

    def __init__(self, config: Config, address: str, runtime: Runtime | None = None) -> None:
        super().__init__(config, runtime)
        self._address = address.strip()
        self._check_due_s = float("inf")
        self._drained = False

    def _start(self) -> None:
        self._reserve_port()
        address = _reachable(self._address)
        for name, value in DRIVER.items():
            os.environ.setdefault(name, value)
        self.config = with_local_files(self.config)

        import ray
        from ray import serve

        from caravan.deploy.autoscaling import live_nodes
        from caravan.deploy.ray_private.driver import connect, remove, serve_is_running
        from caravan.deploy.serve.application import cluster_machine
        from caravan.deploy.serve.replicas import cause_of

        self._cleanup.callback(ray.shutdown)
        try:
            connect(address)
        except ray.exceptions.AuthenticationError:
            raise UserError(
                f"Ray at {address} wants its token: set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN"
            ) from None
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            stranger = "No node info found" in str(error)
            cause = "this machine is not one of its nodes" if stranger else cause_of(error)
            raise UserError(f"cannot use Ray at {address}: {cause}") from None

        machine, free_bytes = cluster_machine(self._runtime), available_memory_bytes()
        hardware = Hardware(machine, free_bytes, can_grow=True, nodes=live_nodes())
        placements = place_in_turns(self.config, hardware)
        log_loading(placements)
        # Only one can listen there, so no two share a name.
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        self.application = f"caravan-{host}-{self.config.port}"
        ours = not serve_is_running()
        self._cleanup.callback(
            lambda: remove(self.application, stop_serve=ours, wait=self._drained)
        )
        serve.start(proxy_location="Disabled")  # of no effect on a Serve that runs
        self._deploy(placements, hardware)
        self._check_due_s = time.monotonic() + _CHECK_PERIOD_S

    def check(self) -> None:
        from ray import serve
        from ray.exceptions import RayError

        if time.monotonic() < self._check_due_s:
            return
        self._check_due_s = time.monotonic() + _CHECK_PERIOD_S
        with contextlib.suppress(RayError):  # Serve's controller is restarting
            if self.application not in serve.status().applications:
                raise UserError(f"{self.application} is no longer deployed on that Ray cluster")

    def drain(self) -> None:
        super().drain()
        self._drained = True


def _reachable(address: str) -> str:
    """Ray itself would try for minutes."""
    if address == "auto":
        return address
    host, _, port = (address if ":" in address else f"{address}:{_DEFAULT_PORT}").rpartition(":")
    if "/" in host or not host or not port.isdecimal() or host == "local" or int(port) > 65535:
        raise UserError(f"--address should be auto, or the HOST:PORT of Ray's head, not {address}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot reach Ray at {host}:{port}: {cause}") from None
    return f"{host}:{port}"
