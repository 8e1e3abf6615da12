"""A Ray node made of the two parts that Caravan uses: the GCS and the raylet.

`ray.init` would add a dashboard, an autoscaler, a log monitor and two agents, and has no way to
leave them out. So this uses the private `Node` behind it, which is why Ray's version is pinned.
"""

import random
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray import _raylet
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.core.generated import autoscaler_pb2

from caravan.deploy.launch.ports import Endpoint
from caravan.deploy.processes import kill_tree
from caravan.deploy.ray_private.driver import connect, silence_ray
from caravan.llama.host import total_memory_bytes

# It carries cached prefixes from one target to another, and takes memory only as it is used.
_MAX_OBJECT_STORE_BYTES = 2 << 30
_DRAIN_NOTICE_S = 60
_GCS_TIMEOUT_S = 5
_AGENT_FLAGS = ("--dashboard_agent_command=", "--runtime_env_agent_command=")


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
        with patch("ray._private.utils.get_dashboard_dependency_error", lambda: None):
            super().start_raylet(*args, **kwargs)


def _addresses(endpoint: Endpoint) -> dict[str, Any]:
    # Not the same ports each time: after a cut, the others keep their dead connections to the old
    # ones for a while, and would give up a node that has just come back.
    ports = endpoint.spare_ports()
    random.shuffle(ports)
    return {
        "node_ip_address": endpoint.host,
        "node_manager_port": ports.pop(),
        "object_manager_port": ports.pop(),
        "worker_port_list": ",".join(map(str, ports)),
    }


class PrivateRay:
    """On loopback, or at `endpoint` if other machines are to reach it.

    Start it on the main thread: on Linux its processes end with the calling thread.
    """

    def __init__(
        self, folder: Path, worker_command: list[str], endpoint: Endpoint | None = None
    ) -> None:
        self._folder = folder
        self._endpoint = endpoint
        self._worker_command = worker_command
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self, cpus: int, gpus: int, labels: dict[str, str] | None = None) -> None:
        """As the head, with this process as its driver."""
        port = {"gcs_server_port": self._endpoint.gcs_port} if self._endpoint else {}
        self._start_node(cpus, gpus, labels, head=True, **port)
        connect(self._node.address)

    def join(self, head: Endpoint, cpus: int, gpus: int, labels: dict[str, str]) -> None:
        self._start_node(cpus, gpus, labels, head=False, gcs_address=f"{head.host}:{head.gcs_port}")

    def drain(self) -> None:
        """Has Serve stop the replicas here, each gracefully. The raylet then exits."""
        # Serve would first wait for replacements, which may have no room, if the time allowed.
        deadline_ms = int(1000 * (time.time() + _DRAIN_NOTICE_S))
        reason = autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION  # type: ignore[attr-defined]
        gcs = self._node.get_gcs_client()  # type: ignore[no-untyped-call]
        gcs.drain_node(self._node.node_id, reason, "leaving", deadline_ms, timeout=_GCS_TIMEOUT_S)

    def _start_node(
        self, cpus: int, gpus: int, labels: dict[str, str] | None, *, head: bool, **options: Any
    ) -> None:
        if self._endpoint:
            options |= _addresses(self._endpoint)
        parameters = RayParams(
            labels=labels,
            num_cpus=cpus,
            num_gpus=gpus,
            resources={"TPU": 0},  # on finding one, Ray would ask the cloud about it
            object_store_memory=min(_MAX_OBJECT_STORE_BYTES, total_memory_bytes() // 8),
            temp_dir=str(self._folder),
            no_monitor=True,
            include_log_monitor=False,  # type: ignore[arg-type]
            include_dashboard=False,
            **options,
        )
        silence_ray()
        with patch("ray._private.services.ConsolePopen", self._launch):
            self._node = _BareNode(parameters, head=head, shutdown_at_exit=False)

    def _launch(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        # On Linux, keep signals sent to our process group from stopping Ray in mid-drain.
        # Elsewhere Ray's reaper needs that group to clean up after a kill.
        process = subprocess.Popen(
            [self._rewrite(argument) for argument in command],
            start_new_session=sys.platform == "linux",
            **options,
        )
        self._processes.append(process)
        return process

    def _rewrite(self, argument: str) -> str:
        flag, _, value = argument.partition("=")
        if argument.startswith(_AGENT_FLAGS):
            # The raylet insists on a live process for each. This one waits on the raylet's pipe.
            return f'{flag}=sh -c "read line"'
        if flag == "--python_worker_command":
            arguments = value[value.index(" --node-ip-address=") :]
            return f"{flag}={subprocess.list2cmdline(self._worker_command)}{arguments}"
        return argument

    @property
    def alive(self) -> bool:
        return all(process.poll() is None for process in self._processes)

    def stop(self) -> None:
        """End every process at once. Whatever needs draining has been drained."""
        try:
            ray.shutdown()
        finally:
            while self._processes:
                kill_tree(self._processes.pop())
