"""The ASGI application: every route, on any gateway."""

from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from caravan.deploy.api import chat_completions, completions
from caravan.deploy.api.errors import ApiError
from caravan.deploy.api.request_id import RequestIdMiddleware
from caravan.deploy.api.served import Catalog, ServedModel
from caravan.deploy.api.service import Endpoint, Service, generating
from caravan.deploy.api.status import status_routes
from caravan.deploy.api.transport import error_response
from caravan.deploy.gateway import Gateway, RefusedError

ENDPOINTS: list[Endpoint[Any]] = [
    generating(
        "/v1/chat/completions",
        "OpenAI chat completions",
        chat_completions.ChatBody,
        chat_completions.plan,
        chat_completions.ChatReply,
    ),
    generating(
        "/v1/completions",
        "OpenAI text completions",
        completions.CompletionBody,
        completions.plan,
        completions.CompletionReply,
    ),
]


def create_app(models: list[ServedModel], gateway: Gateway) -> FastAPI:
    app = FastAPI(title="Caravan", docs_url=None, redoc_url=None)
    catalog = Catalog(models)
    service = Service(catalog, gateway)
    for endpoint in ENDPOINTS:
        app.add_route(endpoint.path, service.handler(endpoint), ["POST"], include_in_schema=False)
    app.include_router(status_routes(catalog, gateway))
    for kind in (ApiError, RefusedError, HTTPException):
        app.add_exception_handler(kind, _on_error)
    app.add_middleware(RequestIdMiddleware)
    return app


async def _on_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {path}"
        error = ApiError(message, status=error.status_code, headers=dict(error.headers or {}))
    return error_response(error, path)
