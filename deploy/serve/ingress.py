"""The Serve replica that answers HTTP: behind Serve's proxy, or on a port of its own."""

import asyncio
import contextlib
import gc
import logging
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from typing import Any

import uvicorn
from fastapi import FastAPI
from ray.serve.handle import DeploymentHandle

from caravan.cluster.specs import Runtime
from caravan.config.schema import Config
from caravan.deploy.ray_private.driver import end_hung_ingresses
from caravan.deploy.registry.entries import Registry
from caravan.deploy.sdk.handle import HandleMethods
from caravan.deploy.serve.registry_follower import RegistryFollower
from caravan.deploy.serve.replicas import DRAIN_TIMEOUT_S, reporting_failure, router_name
from caravan.deploy.sockets import PortInUseError, listen
from caravan.errors import UserError

_IDLE_CONNECTION_S = 90  # longer than clients keep an idle connection, so that they close it first
_FAILURE_BACKOFF_S = 5
_FIRST_PORT_WAIT_S, _LONGEST_PORT_WAIT_S = 0.25, 30
_HUNG_S = 1.0  # Serve has already found it silent for far longer

logger = logging.getLogger(__name__)


async def _create_api(
    registry: Registry,
    runtime: Runtime,
    parts: list["DeploymentHandle[Any]"],
    *,
    behind_serve: bool = False,
) -> FastAPI:
    """Of `parts`, only the router's is called. An application is what its ingress is bound to."""
    # Not at the top: whoever only builds the application has no use for these.
    from caravan.actors.gateway import RayGateway
    from caravan.server.app import create_app

    follower, gateway = RegistryFollower(registry, parts[0]), RayGateway(router_name())
    models, config = await follower.open(), follower.config
    if behind_serve and not config.access.key_digests:
        logger.warning("There is no API key: whoever can reach Serve's port can use it.")
    app = create_app(
        models,
        gateway,
        config.access,
        config,
        behind_serve=behind_serve,
        keep_alive_s=runtime.keep_alive_s,
        registrar=follower,
    )
    follower.follow(app, gateway)
    gc.freeze()  # a full collection stops every stream while it walks all that has been loaded
    return app


class ProxiedIngress(HandleMethods):
    def __init__(
        self, registry: Registry, runtime: Runtime, parts: list["DeploymentHandle[Any]"]
    ) -> None:
        self._arguments = registry, runtime, parts

    async def __serve_build_asgi_app__(self) -> FastAPI:
        with reporting_failure("the API"):
            app = await _create_api(*self._arguments, behind_serve=True)
            self._service = app.state.service
            return app


@contextlib.asynccontextmanager
async def _lingering_failure() -> AsyncIterator[None]:
    """Serve replaces a replica that fails to start at once, and for ever."""
    try:
        with reporting_failure("the API"):
            yield
    except UserError:
        await asyncio.sleep(_FAILURE_BACKOFF_S)
        raise


async def _take_port(config: Config) -> socket.socket:
    """An ingress that hangs keeps the port, and Serve would give it minutes to drain."""
    wait_s = _FIRST_PORT_WAIT_S
    while True:
        try:
            return listen(config.host, config.port)
        except PortInUseError:
            if await asyncio.to_thread(end_hung_ingresses, _HUNG_S):
                logger.warning("The API has hung; replacing it")
                wait_s = _FIRST_PORT_WAIT_S
            elif wait_s > 1:
                logger.warning(
                    "Port %d is in use; the API tries again in %g s", config.port, wait_s
                )
        await asyncio.sleep(wait_s)
        wait_s = min(2 * wait_s, _LONGEST_PORT_WAIT_S)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are Ray's


class ListeningIngress:
    """Spares each token the hop through a proxy, and the machine that proxy's process.

    Serve's own direct ingress starts a proxy all the same, and cannot bind a port again for a
    minute after a restart.
    """

    _server: _Server | None = None

    async def __init__(  # type: ignore[misc]
        self, registry: Registry, runtime: Runtime, parts: list["DeploymentHandle[Any]"]
    ) -> None:
        from caravan.deploy.serve.connection import HttpConnection, allow_connections

        async with _lingering_failure():
            allow_connections()
            settings = uvicorn.Config(
                await _create_api(registry, runtime, parts),
                http=HttpConnection,
                access_log=False,
                log_config=None,
                proxy_headers=False,
                server_header=False,
                ws="none",
                timeout_keep_alive=_IDLE_CONNECTION_S,
                timeout_graceful_shutdown=DRAIN_TIMEOUT_S,
            )
            listener = await _take_port(registry.config)
        self._server, self._thread = _Server(settings), threading.get_ident()
        self._serving = asyncio.create_task(self._server.serve([listener]))

    async def check_health(self) -> None:
        if self._server and self._serving.done() and not self._server.should_exit:
            raise RuntimeError("the HTTP server has stopped")

    def wait_for_loop(self) -> None:
        """On another's Ray, the API's loop has its own thread, and may hang alone."""
        if self._server and threading.get_ident() != self._thread:
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._serving.get_loop()).result()

    def close(self) -> bool:
        """Take no more connections. Returns whether the requests under way have been answered."""
        if self._server:
            self._server.should_exit = True
        return not self._server or self._serving.done()

    async def __del__(self) -> None:
        if not self.close():
            await asyncio.shield(self._serving)
