"""Starts and stops a whole cluster on this machine, or the head of one that others join."""

import contextlib
import logging
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

from caravan.cluster.specs import Runtime
from caravan.config.schema import Config
from caravan.deploy.launch.handshake import HandshakeServer
from caravan.deploy.launch.ray_node import RayNode, uses_public_api
from caravan.deploy.launch.serving import Serving, log_loading
from caravan.deploy.launch.versions import find_versions
from caravan.deploy.placement.hardware import Hardware
from caravan.deploy.placement.machine import find_machine, node_labels
from caravan.deploy.placement.needs import place_in_turns
from caravan.deploy.placement.one_machine import check_fit, place
from caravan.deploy.placement.placement import pools
from caravan.deploy.ports import NodeAddress
from caravan.deploy.ray_private.fork_server import importing
from caravan.deploy.serve.preflight import with_local_files
from caravan.errors import UserError
from caravan.llama.host import available_memory_bytes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Invitation:
    """Opens a cluster to other machines. `announce` is called as soon as they can join."""

    endpoint: NodeAddress
    token: str
    announce: Callable[[], None]


class LocalCluster(Serving):
    """Enter it on the main thread, before anything has imported Ray: it sets Ray's environment."""

    def __init__(
        self, config: Config, invitation: Invitation | None = None, runtime: Runtime | None = None
    ) -> None:
        super().__init__(config, runtime)
        self._invitation = invitation

    def _start(self) -> None:
        if "ray" in sys.modules:
            raise UserError("Ray is imported already, so it can no longer be made private")
        invitation = self._invitation
        endpoint = invitation.endpoint if invitation else None
        self._reserve_port()
        if endpoint:
            endpoint.check_free()
            if self.config.port in endpoint.block:
                raise UserError(f"--port is among the cluster's own ports, {endpoint.block_text}")
        self._ray = RayNode(self._cleanup, invitation.token if invitation else None)
        machine = find_machine(self._runtime.gpus, with_sizes=True)
        if not invitation:
            check_fit(place(self.config, machine), machine)  # before a download of many gigabytes
        elif any(pool.config.needs_gpu for pool in pools(place(self.config, machine))):
            try:
                machine.require_gpu()
            except UserError as error:
                logger.warning("Warning: waiting for a machine with a GPU. On this one, %s", error)
        self.config = with_local_files(self.config)
        hardware = Hardware(machine, available_memory_bytes(), alone=not invitation)
        placements = place_in_turns(self.config, hardware)
        log_loading(placements)

        with importing():
            from ray import serve

            import caravan.deploy.serve.application  # noqa: F401
            from caravan.deploy.ray_private.controller import slow_serve_controller

        # Alone, this machine takes every replica, even if they ask for more cores than it has.
        asked = 0 if invitation else sum(p.cpus * p.replicas * p.stages for p in pools(placements))
        cpus = max(math.ceil(asked), machine.cpus)
        self._ray.start(cpus, machine.gpus, node_labels(machine), endpoint)
        serve.start(proxy_location="Disabled")
        if invitation:
            handshakes = HandshakeServer(invitation.endpoint, invitation.token, find_versions())
            self._cleanup.enter_context(contextlib.closing(handshakes))
            invitation.announce()
        self._runtime = replace(self._runtime, restarts_controller=not uses_public_api())
        self._deploy(placements, hardware)
        if not uses_public_api():
            slow_serve_controller()

    def check(self) -> None:
        if not self._ray.alive:
            raise UserError("one of Ray's own processes has ended; was memory short?")
