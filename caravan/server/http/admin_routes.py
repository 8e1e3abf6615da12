"""The routes that load and unload models. `AccessMiddleware` guards them."""

from collections.abc import AsyncIterator

import msgspec
from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from caravan.config.changes import Change, ChangeStatus, LoadModel, Reload, UnloadModel
from caravan.server.catalog import Catalog, final_status
from caravan.server.errors import ApiError, Json
from caravan.server.generation.writers import DONE_EVENT, event
from caravan.server.http.bodies import BodyReader
from caravan.server.http.transport import json_response

LOAD_PATH, UNLOAD_PATH, RELOAD_PATH = "/models/load", "/models/unload", "/reload"
PULL_PATH, DELETE_PATH = "/api/pull", "/api/delete"
ADMIN_PATHS = LOAD_PATH, UNLOAD_PATH, RELOAD_PATH, DELETE_PATH
# Anyone may pull a model that the server has already. For a caller who is no admin, this key of the
# ASGI scope holds the error to raise if the pull would change anything.
NOT_ADMIN = "caravan.not_admin"


def admin_routes(catalog: Catalog, bodies: BodyReader) -> APIRouter:
    router = APIRouter()

    async def read(request: Request, *known: str) -> tuple[Json, bool]:
        """The body, and whether it asks for a stream. With `known`, those are its only fields."""
        async with bodies.read(request) as (data, _):
            try:
                body = msgspec.json.decode(data or b"{}", type=Json)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise ApiError(f"The body should be a JSON object: {error}") from None
        if not isinstance(streams := body.pop("stream", False), bool):
            raise ApiError("should be true or false", "stream")
        if known and (unknown := sorted(body.keys() - set(known))):
            raise ApiError("is not a field of this route", unknown[0][:200])
        return body, streams

    async def answer(change: Change, streams: bool) -> Response:
        updates = catalog.apply(change)
        if streams:
            return StreamingResponse(_events(updates), media_type="text/event-stream")
        return json_response(outcome(await final_status(updates)))

    @router.post(LOAD_PATH, summary="Load a model, or swap the one of that name")
    async def load(request: Request) -> Response:
        body, streams = await read(request)
        if offer := await catalog.offered_as(_model_in(body)):
            body = {"name": offer.name} | body | {"model": offer.source}
        return await answer(LoadModel(body), streams)

    @router.post(UNLOAD_PATH, summary="Unload a model or an adapter, after its requests")
    async def unload(request: Request) -> Response:
        body, streams = await read(request, "model")
        return await answer(UnloadModel(_model_in(body)), streams)

    @router.post(RELOAD_PATH, summary="Apply the edited config file and key files")
    async def reload(request: Request) -> Response:
        return await answer(Reload(), (await read(request, "stream"))[1])

    return router


def _model_in(body: Json) -> str:
    if not (isinstance(name := body.get("model"), str) and name.strip()):
        raise ApiError("is required, as text", "model")
    return name


def outcome(last: ChangeStatus) -> Json:
    if last.kind == "unknown":
        raise ApiError(last.text, status=404, code="model_not_found")
    if last.kind != "done":
        raise ApiError(last.text)
    return {"success": True, "message": last.text}


async def _events(updates: AsyncIterator[ChangeStatus]) -> AsyncIterator[bytes]:
    async for update in updates:
        try:
            payload = {"progress": update.text} if update.kind == "progress" else outcome(update)
        except ApiError as error:
            payload = error.for_openai()
        yield event(payload)
    yield DONE_EVENT
