"""A Ray node made of the two parts that Caravan uses: the GCS and the raylet.

`ray.init` would add a dashboard, an autoscaler, a log monitor and two agents, and has no way to
leave them out. So this uses the private `Node` behind it, which is why Ray's version is pinned.
"""

import random
import subprocess
import time
from pathlib import Path
from typing import Any

import ray
from ray import _raylet
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.core.generated import autoscaler_pb2

from caravan.deploy.logs import silence_ray
from caravan.deploy.ports import NodeAddress
from caravan.deploy.processes import kill_tree
from caravan.deploy.ray_private.driver import changed, connect, patched, require
from caravan.deploy.ray_private.fork_server import ForkServer

_DRAIN_NOTICE_S = 60
_GCS_TIMEOUT_S = 5
_AGENT_FLAGS = ("--dashboard_agent_command=", "--runtime_env_agent_command=")
_WORKER_FLAG = "--python_worker_command="


class _BareNode(Node):
    def start_api_server(self, **_: Any) -> None:
        """No dashboard. It is also the part that probes cloud metadata addresses."""

    def start_raylet(self, *args: Any, **kwargs: Any) -> None:
        # The raylet waits for its agents to publish their ports; -1 says that there is none.
        native: Any = _raylet
        for port in (
            native.METRICS_AGENT_PORT_NAME,
            native.METRICS_EXPORT_PORT_NAME,
            native.DASHBOARD_AGENT_LISTEN_PORT_NAME,
            native.RUNTIME_ENV_AGENT_PORT_NAME,
        ):
            native.persist_port(self._session_dir, self.node_id, port, -1)
        # That check imports a web framework, to choose a flag for an agent that is not started.
        with patched("ray._private.utils.get_dashboard_dependency_error", lambda: None):
            super().start_raylet(*args, **kwargs)


def _addresses(address: NodeAddress) -> dict[str, Any]:
    # Not the same ports each time: after a cut, the others keep their dead connections to the old
    # ones for a while, and would give up a node that has just come back.
    ports = [port for port in address.spare_ports() if port not in address.link_ports]
    random.shuffle(ports)
    return {
        "node_ip_address": address.host,
        "node_manager_port": ports.pop(),
        "object_manager_port": ports.pop(),
        "worker_port_list": ",".join(map(str, ports)),
    }


def _raylet_command(command: list[str], worker_command: list[str]) -> list[str]:
    def rewrite(argument: str) -> str:
        if argument.startswith(_AGENT_FLAGS):
            # The raylet insists on a live process for each. This one waits on the raylet's pipe.
            return argument.partition("=")[0] + '=sh -c "read line"'
        if argument.startswith(_WORKER_FLAG):
            arguments = argument[argument.index(" --node-ip-address=") :]
            return _WORKER_FLAG + subprocess.list2cmdline(worker_command) + arguments
        return argument

    for flag in (*_AGENT_FLAGS, _WORKER_FLAG):
        if not any(argument.startswith(flag) for argument in command):
            raise changed(f"raylet flag {flag}")
    return list(map(rewrite, command))


class BareRay:
    """Start it on the main thread: its processes end with the calling thread."""

    def __init__(
        self,
        folder: Path,
        fork_server: ForkServer,
        address: NodeAddress | None,
        head: NodeAddress | None,
    ) -> None:
        self._folder, self._fork_server = folder, fork_server
        self._address, self._head = address, head
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self, offer: dict[str, Any]) -> None:
        require("ray._private.node.Node.start_api_server", "ray._private.node.Node.start_raylet")
        options = offer.copy()
        if self._address:
            options |= _addresses(self._address)
            options["labels"] = (offer["labels"] or {}) | self._address.labels
        if self._head:
            options["gcs_address"] = f"{self._head.host}:{self._head.gcs_port}"
        elif self._address:
            options["gcs_server_port"] = self._address.gcs_port
        parameters = RayParams(
            temp_dir=str(self._folder / "r"),  # Ray opens it to all, so it lies inside our own
            no_monitor=True,
            include_log_monitor=False,  # type: ignore[arg-type]
            include_dashboard=False,
            **options,
        )
        silence_ray()
        with patched("ray._private.services.ConsolePopen", self._launch):
            self._node = _BareNode(parameters, head=not self._head, shutdown_at_exit=False)
        for path in Path(self._node.get_sockets_dir_path()).iterdir():  # type: ignore[no-untyped-call]
            path.chmod(0o600)
        if not self._head:
            connect(self._node.address)

    def drain(self) -> None:
        """Has Serve stop the replicas here, each gracefully. The raylet then exits."""
        # Serve would first wait for replacements, which may have no room, if the time allowed.
        deadline_ms = int(1000 * (time.time() + _DRAIN_NOTICE_S))
        reason = autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION  # type: ignore[attr-defined]
        gcs = self._node.get_gcs_client()  # type: ignore[no-untyped-call]
        gcs.drain_node(self._node.node_id, reason, "leaving", deadline_ms, timeout=_GCS_TIMEOUT_S)

    def _launch(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        if Path(command[0]).name == "raylet":
            command = _raylet_command(command, self._fork_server.worker_command)
        # A session of its own keeps signals to our process group from stopping Ray in mid-drain.
        self._processes.append(subprocess.Popen(command, start_new_session=True, **options))
        return self._processes[-1]

    @property
    def alive(self) -> bool:
        processes = *self._processes, self._fork_server.process
        return all(process.poll() is None for process in processes)

    def stop(self) -> None:
        """End every process at once. Whatever needs draining has been drained."""
        try:
            ray.shutdown()
        finally:
            while self._processes:
                kill_tree(self._processes.pop())
