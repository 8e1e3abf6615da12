"""A Ray node made of the two parts that Caravan uses: the GCS and the raylet.

`ray.init` would add a dashboard, an autoscaler, a log monitor and two agents, and has no way to
leave them out. So this uses the private `Node` behind it, which is why Ray's version is pinned.
"""

import logging
import subprocess
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray import _raylet
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.serve.context import _get_global_client

from caravan.actors.host import total_memory_bytes
from caravan.deploy.errors import UserError
from caravan.deploy.local.processes import kill_tree

# It carries cached prefixes from one target to another, and takes memory only as it is used.
_MAX_OBJECT_STORE_BYTES = 2 << 30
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


def is_deployed(application: str) -> bool:
    """`serve.status` says the same, for a hundred times the work."""
    client = _get_global_client()
    assert client is not None
    overview = client.get_serve_status(application)
    if overview.app_status.status == "DEPLOY_FAILED":
        messages = [d.message for d in overview.deployment_statuses if d.message.strip()]
        cause = [*messages, overview.app_status.message][0].strip().rpartition("\n")[2]
        raise UserError(f"the cluster cannot start: {cause}")
    return bool(overview.app_status.status == "RUNNING")


def slow_serve_controller() -> None:
    """Its loop runs ten times a second, which shortens the start and is waste from then on."""

    def slow(_: object) -> None:
        vars(sys.modules["ray.serve._private.controller"])["CONTROL_LOOP_INTERVAL_S"] = 0.5

    ray.get(ray.get_actor("SERVE_CONTROLLER_ACTOR", "serve").__ray_call__.remote(slow))


class PrivateRay:
    """Call `start` on the main thread: on Linux its processes end with the calling thread."""

    def __init__(self, folder: Path, worker_command: list[str]) -> None:
        self._folder = folder
        self._worker_command = worker_command
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self, cpus: int, gpus: int) -> None:
        parameters = RayParams(
            num_cpus=cpus,
            num_gpus=gpus,
            resources={"TPU": 0},  # on finding one, Ray would ask the cloud about it
            object_store_memory=min(_MAX_OBJECT_STORE_BYTES, total_memory_bytes() // 8),
            temp_dir=str(self._folder),
            no_monitor=True,
            include_log_monitor=False,  # type: ignore[arg-type]
            include_dashboard=False,
        )
        for name in ("ray", "ray.serve"):
            logging.getLogger(name).addFilter(lambda _: False)
        logging.getLogger("ray").setLevel(logging.CRITICAL)
        with patch("ray._private.services.ConsolePopen", self._launch):
            node = _BareNode(parameters, head=True, shutdown_at_exit=False)
        with (
            # That listener prints a paragraph for each dead worker, where a replica logs a line.
            patch("ray._private.worker.listen_error_messages", lambda *_: None),
            patch("ray._private.utils.set_sigterm_handler", lambda _: None),
        ):
            ray.init(address=node.address, log_to_driver=False, logging_level=logging.CRITICAL)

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
