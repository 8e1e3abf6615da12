"""The ASGI application: every route, on any gateway."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from caravan.cluster.gateway import Gateway, RefusedError
from caravan.config.access import AccessConfig
from caravan.config.changes import Registrar
from caravan.config.schema import Config, LogsConfig
from caravan.server.catalog import Catalog
from caravan.server.dashboard.shell import shell_routes
from caravan.server.dialects.endpoints import ENDPOINTS
from caravan.server.errors import ApiError, Json
from caravan.server.http.access import AccessMiddleware
from caravan.server.http.admin_routes import admin_routes
from caravan.server.http.bodies import BodyReader
from caravan.server.http.llama_server_routes import llama_server_routes
from caravan.server.http.monitoring_routes import monitoring_routes
from caravan.server.http.ollama_routes import ollama_routes
from caravan.server.http.openapi import with_endpoints, with_keys
from caravan.server.http.recording import RecordingMiddleware
from caravan.server.http.response_routes import response_routes
from caravan.server.http.status_routes import status_routes
from caravan.server.http.transport import answer_post, error_response
from caravan.server.models import ServedModel
from caravan.server.monitoring.recorder import Observer, Recorder
from caravan.server.monitoring.request_log import log_json, log_text
from caravan.server.monitoring.spans import Spans, wanted_exporters
from caravan.server.service import Service

_CORS_EXPOSED_HEADERS = [
    "retry-after",
    "x-request-id",
    "request-id",
    "x-caravan-replica",
    "x-caravan-truncated",
]


def create_app(
    models: list[ServedModel],
    gateway: Gateway,
    access: AccessConfig | None = None,
    config: Config | None = None,
    *,
    behind_serve: bool = False,
    keep_alive_s: float | None = None,
    registrar: Registrar | None = None,
) -> FastAPI:
    """`config` says how to log, and what the cluster should consist of."""
    access = access or AccessConfig()
    routes = {endpoint.path for endpoint in ENDPOINTS}
    spans = Spans(exporters, routes) if (exporters := wanted_exporters()) else None
    recorder = Recorder(gateway, routes, _observers(config.logs if config else LogsConfig(), spans))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await recorder.flush()
        if spans:
            await asyncio.to_thread(spans.close)

    app = FastAPI(
        title="Caravan",
        version=version("llama-caravan"),
        lifespan=lifespan,
        docs_url=None,  # the dashboard's shell has that page
        redoc_url=None,
    )
    catalog = app.state.catalog = Catalog(models, access, config, registrar)
    app.state.recorder = recorder
    service = app.state.service = Service(catalog, gateway, recorder)
    bodies = BodyReader()
    for endpoint in ENDPOINTS:
        handler = partial(answer_post, service, bodies, endpoint, keep_alive_s)
        app.add_route(endpoint.path, handler, ["POST"], include_in_schema=False)
    app.include_router(status_routes(catalog, gateway))
    app.include_router(monitoring_routes(catalog, recorder))
    app.include_router(admin_routes(catalog, bodies))
    app.include_router(response_routes(catalog, gateway))
    app.include_router(llama_server_routes(catalog, gateway))
    app.include_router(ollama_routes(catalog, gateway, bodies))
    shell = shell_routes()
    app.router.routes += shell
    for kind in (ApiError, RefusedError, HTTPException):
        app.add_exception_handler(kind, _on_error)
    shared = gateway if config and config.ingresses > 1 else None
    app.add_middleware(AccessMiddleware, catalog, {route.path for route in shell}, shared)
    if access.cors_origins:  # outside the guard: a preflight has no key, and a page may read a 401
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.cors_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=_CORS_EXPOSED_HEADERS,
        )
    app.add_middleware(RecordingMiddleware, recorder, behind_serve)
    own_spec = app.openapi

    def spec() -> Json:
        whole = with_endpoints(own_spec(), ENDPOINTS)
        return with_keys(whole) if access.key_digests else whole

    app.openapi = cache(spec)  # type: ignore[method-assign]
    return app


def _observers(logs: LogsConfig, spans: Spans | None) -> list[Observer]:
    observers: list[Observer] = [spans.add] if spans else []
    if logs.requests:
        observers.append(log_json if logs.format == "json" else log_text)
    return observers


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        error = ApiError(message, status=error.status_code, headers=dict(error.headers or {}))
    return error_response(error, request.scope)
