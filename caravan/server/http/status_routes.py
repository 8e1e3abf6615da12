"""The routes that describe the cluster: its models, health and replicas."""

import asyncio
import time
from collections.abc import Mapping

from fastapi import APIRouter
from starlette.responses import Response

from caravan.cluster.gateway import Gateway, RefusedError, UnavailableError
from caravan.cluster.media import Modality
from caravan.cluster.status import ClusterStatus
from caravan.server.catalog import Catalog
from caravan.server.errors import Json
from caravan.server.http.transport import json_response
from caravan.server.models import ServedModel
from caravan.server.offers import Offer


def status_routes(catalog: Catalog, gateway: Gateway) -> APIRouter:
    router = APIRouter()
    created = int(time.time())

    async def describe(models: Mapping[str, ServedModel | Offer]) -> list[Json]:
        try:
            status = await gateway.status()
        except RefusedError:
            status = ClusterStatus([], {})  # the names are known even while the cluster is not
        cards = []
        for name, model in models.items():
            if isinstance(model, Offer):
                modalities = await asyncio.to_thread(catalog.modalities_of, model)
                cards.append(_card(name, None, modalities, status, created))
            else:
                cards.append(_card(name, model, model.modalities, status, created))
        return cards

    @router.get("/models", summary="The same list as /v1/models")
    @router.get("/v1/models", summary="List the models and their aliases")
    async def models() -> Response:
        offered = {
            n: one for n, one in (await catalog.offered()).items() if n not in catalog.by_name
        }
        cards = await describe(catalog.by_name | offered)
        return json_response({"object": "list", "data": cards, "has_more": False})

    @router.get("/v1/models/{name:path}", summary="Describe one model")
    async def model(name: str) -> Response:
        if not name:  # the list, with a trailing slash
            return await models()
        found = await catalog.offered_as(name) or catalog.find(name)
        return json_response((await describe({name: found}))[0])

    @router.get("/v1/health", include_in_schema=False)
    @router.get("/health", summary="200 once every model can serve, and 503 otherwise")
    async def health() -> Response:
        status = await gateway.status()
        ready = {target.model for target in status.ready_targets()} | _on_demand(status)
        if any(model.name not in ready for model in catalog.models):
            raise UnavailableError("A model has no ready replica")
        return json_response({"status": "ok"})

    @router.get("/cluster", summary="The replicas and the router's queues")
    async def cluster() -> Response:
        return json_response(await gateway.status())

    return router


def _on_demand(status: ClusterStatus) -> set[str]:
    """A probe that failed while such a model sleeps would turn away the request that wakes it."""
    return {pool.model for pool in status.scaling if pool.takes_requests and not pool.min}


def _card(
    name: str,
    model: ServedModel | None,
    modalities: frozenset[Modality],
    status: ClusterStatus,
    created: int,
) -> Json:
    """Without `model`, it is a file that has yet to be asked for."""
    root = model.name if model else name
    context_tokens = status.longest_context(root) or None
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "caravan",
        "root": root,
        "task": model.task if model else None,
        "context_length": context_tokens,
        "max_model_len": context_tokens,
        # What llama-server's clients expect.
        "aliases": [root, *model.aliases] if model else [],
        "architecture": _architecture(modalities),
        "meta": {"n_ctx": context_tokens} | (_sizes(model) if model else {}),
        # What Anthropic's clients expect of the same route.
        "type": "model",
        "display_name": name,
        "lifecycle": "active",
        "max_input_tokens": context_tokens,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created)),
    }


def _architecture(modalities: frozenset[Modality]) -> Json:
    files = [kind for kind in ("image", "audio") if kind in modalities]
    return {"input_modalities": ["text", *files], "output_modalities": ["text"]}


def _sizes(model: ServedModel) -> Json:
    prefix = model.metadata.get("general.architecture")
    keys = {"n_ctx_train": f"{prefix}.context_length", "n_embd": f"{prefix}.embedding_length"}
    sizes = {name: int(model.metadata[key]) for name, key in keys.items() if key in model.metadata}
    return sizes | {"n_vocab": model.vocabulary.size}
