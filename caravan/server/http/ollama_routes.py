"""Ollama's routes that describe and change models."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import ClassVar

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from caravan.cluster.gateway import Gateway, UnavailableError
from caravan.config.changes import ChangeStatus, LoadModel, UnloadModel
from caravan.server.catalog import Catalog, final_status
from caravan.server.dialects.body import Body, parse
from caravan.server.dialects.ollama.common import NDJSON, json_line, timestamp
from caravan.server.dialects.ollama.models import listed, shown
from caravan.server.errors import ApiError, Json
from caravan.server.http.admin_routes import DELETE_PATH, NOT_ADMIN, PULL_PATH, outcome
from caravan.server.http.bodies import BodyReader
from caravan.server.http.transport import json_response

# Clients compare this with the release of Ollama that brought a feature, so it is not our own.
_VERSION = "0.12.11"
_CENTURY_S = 100 * 365 * 86_400  # Ollama says "never" with a date
_SHOW_SCHEMA = {"properties": {"model": {"type": "string", "description": "The model's name."}}}
_SHOW_SPEC = {"requestBody": {"content": {"application/json": {"schema": _SHOW_SCHEMA}}}}


class _NameBody(Body, kw_only=True):
    synonyms: ClassVar[dict[str, str]] = {"name": "model"}

    stream: bool = True


def ollama_routes(catalog: Catalog, gateway: Gateway, bodies: BodyReader) -> APIRouter:
    router = APIRouter()

    async def read(request: Request) -> _NameBody:
        async with bodies.read(request) as (data, _):
            body = await asyncio.to_thread(parse, data, _NameBody)
        if not body.model.strip():
            raise ApiError("this field is required", "model")
        return body

    @router.head("/api/version", include_in_schema=False)
    @router.get("/api/version", summary="The release of Ollama whose API this follows")
    async def version() -> Response:
        return json_response({"version": _VERSION})

    @router.head("/api/tags", include_in_schema=False)
    @router.get("/api/tags", summary="List the models, as Ollama does")
    async def tags() -> Response:
        known = [(name, one.path, one, one.modalities) for name, one in catalog.by_name.items()]
        offers = [o for o in (await catalog.offered()).values() if not catalog.served(o.name)]
        offered = ((o.name, o.path, None, catalog.modalities_of(o)) for o in offers)
        cards = await asyncio.to_thread(lambda: [listed(*one) for one in (*known, *offered)])
        return json_response({"models": cards})

    @router.post("/api/show", summary="Describe a model, as Ollama does", openapi_extra=_SHOW_SPEC)
    async def show(request: Request) -> Response:
        """Front ends ask this of every model on offer, so it loads none."""
        name = (await read(request)).model
        if offer := await catalog.offered_as(name):
            modalities = await asyncio.to_thread(catalog.modalities_of, offer)
            card = await asyncio.to_thread(shown, offer.name, offer.path, None, modalities, 0)
            return json_response(card)
        model = catalog.find(name)
        tokens = model.expected_context_tokens
        with suppress(UnavailableError):
            tokens = (await gateway.status()).longest_context(model.name) or tokens
        facts = model.name, model.path, model, model.modalities, tokens
        return json_response(await asyncio.to_thread(shown, *facts))

    @router.get("/api/ps", summary="List the models that are in memory, as Ollama does")
    async def running() -> Response:
        status, cards = await gateway.status(), []
        sleeps_in_s = {model.name: model.sleeps_in_s for model in status.models}
        leaving = {model.name for model in status.models if model.state in ("asleep", "evicted")}
        for model in catalog.models:
            if model.name not in leaving and (targets := status.ready_targets(model.name)):
                facts = model.name, model.path, model, model.modalities
                card = await asyncio.to_thread(listed, *facts)
                left_s = sleeps_in_s.get(model.name)
                on_gpu = any(target.device.startswith("gpu") for target in targets)
                card["expires_at"] = timestamp(
                    time.time() + (_CENTURY_S if left_s is None else left_s)
                )
                card["size_vram"] = card["size"] if on_gpu else 0
                card["context_length"] = max(target.ctx_size for target in targets)
                cards.append(card)
        return json_response({"models": cards})

    @router.post(PULL_PATH, summary="Fetch a model and offer it, as Ollama's pull does")
    async def pull(request: Request) -> Response:
        body = await read(request)
        # Many applications pull their model at every start, so that needs no admin's rights.
        if catalog.served(body.model) or await catalog.offered_as(body.model):
            return json_response({"status": "success"})
        if refusal := request.scope.get(NOT_ADMIN):
            raise refusal
        settings = {"model": body.model, "name": body.model.removesuffix(":latest")}
        updates = catalog.apply(LoadModel(settings, for_request=True))
        if body.stream:
            return StreamingResponse(_pull_lines(updates), media_type=NDJSON)
        return json_response(_pull_status(await final_status(updates)))

    @router.delete(DELETE_PATH, summary="Stop serving a model. No file is deleted")
    async def delete(request: Request) -> Response:
        name = (await read(request)).model
        if not await catalog.offered_as(name):
            change = UnloadModel(catalog.served(name) or name)
            outcome(await final_status(catalog.apply(change)))
        if offer := await catalog.offered_as(name):
            raise ApiError(
                f"{offer.name} is not loaded now, but stays on offer while its file is there. "
                "Caravan deletes no file for a client. On the server, use `caravan models remove` "
                "for one of its cache, or Ollama itself for one of Ollama's."
            )
        return Response()

    return router


def _pull_status(update: ChangeStatus) -> Json:
    if update.kind == "progress":
        return {"status": update.text}
    outcome(update)
    return {"status": "success"}


async def _pull_lines(updates: AsyncIterator[ChangeStatus]) -> AsyncIterator[bytes]:
    async for update in updates:
        try:
            yield json_line(_pull_status(update))
        except ApiError as error:
            yield json_line(error.for_ollama())
