"""The application, kept running by this process on whichever Ray it is connected to."""

import contextlib
import itertools
import logging
import time
import urllib.request
from abc import abstractmethod
from typing import TYPE_CHECKING

from msgspec import msgpack

from caravan.cluster.specs import Runtime
from caravan.cluster.status import ClusterStatus
from caravan.config.schema import Config
from caravan.deploy.launch.lifetime import Lifetime
from caravan.deploy.placement.hardware import Hardware
from caravan.deploy.placement.oversized import whole_bytes
from caravan.deploy.placement.placement import ModelPlacement, describe
from caravan.deploy.serve.preflight import claim_files
from caravan.deploy.sockets import reserve
from caravan.errors import UserError
from caravan.terminal import size

if TYPE_CHECKING:
    from caravan.deploy.registry.entries import Registry

_QUICK_POLLS = 600  # a start that takes longer is waiting for a download or a machine
_FLUSH_S = 10.0

logger = logging.getLogger(__name__)


def log_loading(placements: list[ModelPlacement]) -> None:
    for model in placements:
        logger.info("Loading %s", describe(model))
        if model.oversized and model.targets[0].stages == 1:
            logger.warning(
                "Warning: %s needs %s, which no machine here has. It will be divided into stages "
                "once enough machines have joined; --stages N would wait for them.",
                model.config.name,
                size(whole_bytes(model.config, model.oversized)),
            )


def _status_of(application: str) -> ClusterStatus:
    import ray

    from caravan.actors.handle import NAMESPACE, Handle
    from caravan.actors.router.actor import RouterActor
    from caravan.actors.router.client import ROUTER_NAME

    router = Handle(ray.get_actor(ROUTER_NAME.format(application), NAMESPACE))
    status = ray.get(router.call(RouterActor.status), timeout=_FLUSH_S)
    return msgpack.decode(status, type=ClusterStatus)


def _flush_disk_caches(application: str) -> None:
    """The targets are about to be killed, perhaps with the last conversations still unwritten."""
    import ray

    from caravan.actors.handle import NAMESPACE, UNREACHABLE, Handle
    from caravan.actors.target.actor import TargetActor

    with contextlib.suppress(*UNREACHABLE, ValueError):  # an actor has gone, or hangs
        flushes = [
            Handle(ray.get_actor(replica.id, NAMESPACE)).call(TargetActor.flush_disk, _FLUSH_S)
            for replica in _status_of(application).replicas
            if replica.role == "target"
        ]
        ray.wait(flushes, num_returns=len(flushes), timeout=_FLUSH_S)


class _StartFailures(logging.Filter):
    """Takes the errors of replicas that cannot start, so that the first can be raised instead.

    Those of a model that is too large for its machine are only shown: more machines may come.
    """

    first: str | None = None

    def __init__(self, placements: list[ModelPlacement]) -> None:
        super().__init__()
        whole = (m for m in placements if m.oversized and m.targets[0].stages == 1)
        self._expected = tuple(f"a target of {model.config.name} cannot" for model in whole)

    def filter(self, record: logging.LogRecord) -> bool:
        if record.getMessage().startswith(self._expected):
            return True
        self.first = self.first or record.getMessage()
        return False


class Serving(Lifetime):
    application = "caravan"

    def __init__(self, config: Config, runtime: Runtime | None) -> None:
        super().__init__()
        self.config = config
        self._runtime = runtime or Runtime()

    @property
    def url(self) -> str:
        host = self.config.host.strip("[]")
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.config.port}"

    @abstractmethod
    def check(self) -> None:
        """Raises if something has ended that nothing would restart."""

    def stay(self) -> None:
        while True:
            time.sleep(1)
            self.check()

    def drain(self) -> None:
        logger.info("Finishing the requests under way. Ctrl-C again stops at once.")
        from caravan.deploy.ray_private.driver import drain_ingress
        from caravan.deploy.serve.replicas import DRAIN_TIMEOUT_S

        drain_ingress(self.application, DRAIN_TIMEOUT_S + 5)
        if self.config.disk_cache:
            _flush_disk_caches(self.application)

    def _reserve_port(self) -> None:
        if self.config.ingresses > 1:
            raise UserError("ingresses above 1 need Serve's proxy: deploy caravan:build_app")
        self._cleanup.enter_context(reserve(self.config.host, self.config.port))

    def _deploy(self, placements: list[ModelPlacement], hardware: Hardware) -> None:
        """Unless this machine is alone, replicas may wait for others that have yet to come."""
        from ray import serve

        from caravan.deploy.ray_private.driver import is_deployed
        from caravan.deploy.registry.entries import Registry
        from caravan.deploy.serve.application import assemble
        from caravan.deploy.serve.replicas import start_logger

        if not hardware.alone:
            claim_files(self.config)
        failures = _StartFailures(placements)
        start_logger.addFilter(failures)
        try:
            registry = Registry.of(self.config, placements)
            application = assemble(registry, self._runtime, hardware, listen=True)
            serve.run_many(
                [serve.RunTarget(application, self.application, None)],
                wait_for_ingress_deployment_creation=False,
                wait_for_applications_running=False,
            )
            for polls in itertools.count():
                is_started = is_deployed(self.application) or not hardware.alone
                if is_started and self._is_healthy() and self._has_encoders(registry):
                    return
                if failures.first:
                    raise UserError(failures.first)
                self.check()
                time.sleep(0.1 if polls < _QUICK_POLLS else 1)
        finally:
            start_logger.removeFilter(failures)

    def _has_encoders(self, registry: "Registry") -> bool:
        from caravan.actors.handle import UNREACHABLE
        from caravan.deploy.serve.readiness import has_its_encoders

        if not any(entry.placement.encoder for entry in registry.entries):
            return True
        try:
            status = _status_of(self.application)
        except (*UNREACHABLE, ValueError):  # the router is restarting
            return False
        return has_its_encoders(registry.latest().listed.values(), status)

    def _is_healthy(self) -> bool:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            direct.open(f"{self.url}/health", timeout=5).close()
        except OSError:
            return False
        return True
