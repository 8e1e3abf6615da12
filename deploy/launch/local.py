"""Starts and stops a whole cluster on this machine, or the head of one that others join."""

import contextlib
import logging
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

from caravan.config.schema import Config
from caravan.deploy.launch import settings
from caravan.deploy.launch.folder import private_folder
from caravan.deploy.launch.handshake import Reception
from caravan.deploy.launch.ports import Endpoint
from caravan.deploy.launch.serving import Serving
from caravan.deploy.launch.versions import find_versions
from caravan.deploy.logs import LogReceiver
from caravan.deploy.placement.machine import find_machine, node_labels
from caravan.deploy.placement.placement import check_fit, describe, place, place_on_cluster, pools
from caravan.deploy.ray_private.nursery import Nursery, importing
from caravan.deploy.serve.preflight import check_listening, reserve, with_local_files
from caravan.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Invitation:
    """Opens a cluster to other machines. `announce` is called as soon as they can join."""

    endpoint: Endpoint
    token: str
    announce: Callable[[], None]


class LocalCluster(Serving):
    """Enter it on the main thread, before anything has imported Ray: it sets Ray's environment."""

    def __init__(self, config: Config, invitation: Invitation | None = None) -> None:
        super().__init__(config)
        self._invitation = invitation

    def _start(self) -> None:
        if "ray" in sys.modules:
            raise UserError("Ray is imported already, so it can no longer be made private")
        invitation = self._invitation
        endpoint = invitation.endpoint if invitation else None
        check_listening(self.config)
        self._cleanup.enter_context(reserve(self.config.host, self.config.port))
        if endpoint:
            endpoint.check_free()
            if self.config.port in endpoint.block:
                raise UserError(f"--port is among the cluster's own ports, {endpoint.block_text}")
        settings.apply(invitation.token if invitation else None)
        folder = self._cleanup.enter_context(private_folder())
        self._nursery = Nursery(folder)
        self._cleanup.callback(self._nursery.stop)
        machine = find_machine()
        if not invitation:
            check_fit(place(self.config, machine), machine)  # before a download of many gigabytes
        elif any(pool.config.needs_gpu for pool in pools(place(self.config, machine))):
            try:
                machine.require_gpu()
            except UserError as error:
                logger.warning("Warning: waiting for a machine with a GPU. On this one, %s", error)
        self.config = with_local_files(self.config)
        placements = (place_on_cluster if invitation else place)(self.config, machine)
        for model in placements:
            logger.info("Loading %s", describe(model))

        with importing():
            from ray import serve

            import caravan.deploy.serve.application  # noqa: F401
            from caravan.deploy.ray_private.driver import slow_serve_controller
            from caravan.deploy.ray_private.node import PrivateRay

        self._ray = PrivateRay(folder, self._nursery.worker_command, endpoint)
        self._cleanup.callback(self._ray.stop)
        self._cleanup.callback(LogReceiver(folder).close)  # first: replicas would report the end
        # Alone, this machine takes every replica, even if they ask for more cores than it has.
        asked = 0 if invitation else sum(pool.cpus * pool.replicas for pool in pools(placements))
        self._ray.start(max(math.ceil(asked), machine.cpus), machine.gpus, node_labels(machine))
        serve.start(proxy_location="Disabled")
        if invitation:
            reception = Reception(invitation.endpoint, invitation.token, find_versions())
            self._cleanup.enter_context(contextlib.closing(reception))
            invitation.announce()
        self._deploy(placements, alone=not invitation)
        slow_serve_controller()

    def check(self) -> None:
        if not self._ray.alive or self._nursery.process.poll() is not None:
            raise UserError("one of Ray's own processes has ended; was memory short?")
