"""llama-server's routes that describe a model and its slots."""

import asyncio
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query
from starlette.requests import Request
from starlette.responses import Response

from caravan.chat.files import MEDIA_MARKER
from caravan.cluster.gateway import Gateway, UnavailableError
from caravan.cluster.sampling.settings import Sampling
from caravan.server.catalog import Catalog
from caravan.server.dialects.llama_fields import sampling_settings
from caravan.server.dialects.openai.common import FINGERPRINT
from caravan.server.errors import ApiError
from caravan.server.http.transport import json_response
from caravan.server.model_file import read_model_file

ModelName = Annotated[str, Query(description="Left out, it is the first model.")]

_NOT_SETTABLE = {
    "/lora-adapters": "give `lora` in each request, or ask for an adapter by its name",
    "/props": "change a model's settings with POST /models/load",
    "/slots/{slot}": "prefixes are kept by themselves, and the disk cache keeps them over restarts",
}


def llama_server_routes(catalog: Catalog, gateway: Gateway) -> APIRouter:
    router = APIRouter()

    @router.get("/props", summary="A model's defaults, template and size")
    async def props(model: ModelName = "") -> Response:
        served, status = await catalog.load_and_find(model), await gateway.status()
        targets, vocabulary = status.ready_targets(served.name), served.vocabulary
        defaults = {
            "params": sampling_settings(Sampling(**served.sampling), None, served.max_tokens),
            "n_ctx": status.longest_context(served.name) or served.expected_context_tokens,
        }
        tokens = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos}
        spelled = {name: "" if t is None else served.text_of([t]) for name, t in tokens.items()}
        fields = {
            "default_generation_settings": defaults,
            "total_slots": sum(target.parallel for target in targets),
            "model_alias": served.reply_name,
            "model_path": served.path.name,  # the server's folders are not a client's business
            "model_ftype": (await asyncio.to_thread(read_model_file, served.path)).quantization,
            "modalities": {
                "vision": "image" in served.modalities,
                "video": False,
                "audio": "audio" in served.modalities,
            },
            "media_marker": MEDIA_MARKER,
            "endpoint_slots": True,
            "endpoint_props": False,
            "endpoint_metrics": True,
            "chat_template": served.chat_template,
            "build_info": FINGERPRINT,
            "is_sleeping": not targets,
        }
        return json_response(fields | spelled)

    @router.get("/slots", summary="One entry for each sequence that a model can run at once")
    async def slots(model: ModelName = "", fail_on_no_slot: str = "") -> Response:
        """A sequence has no fixed slot, so the busy ones of each replica are simply its first."""
        served, status = await catalog.load_and_find(model), await gateway.status()
        seats = [(t, i) for t in status.ready_targets(served.name) for i in range(t.parallel)]
        entries = [
            {
                "id": number,
                "replica": target.id,
                "n_ctx": target.ctx_size,
                "is_processing": seat < target.running,
            }
            for number, (target, seat) in enumerate(seats)
        ]
        if fail_on_no_slot and all(entry["is_processing"] for entry in entries):
            raise UnavailableError("no slot is available")
        return json_response(entries)

    @router.get("/lora-adapters", summary="A model's adapters, by their ids in `lora`")
    async def adapters(model: ModelName = "") -> Response:
        served = await catalog.load_and_find(model)
        aliases = catalog.find(served.name).aliases.values()
        names = [alias.adapter_name for alias in aliases if alias.adapter_name]
        scales = dict(served.adapters)
        pairs = enumerate(zip(names, served.adapter_fingerprints, strict=True))
        return json_response(
            [{"id": i, "path": name, "scale": scales.get(mark, 0.0)} for i, (name, mark) in pairs]
        )

    for path, instead in _NOT_SETTABLE.items():
        router.add_route(path, partial(_refuse, instead), ["POST"], include_in_schema=False)
    return router


async def _refuse(instead: str, request: Request) -> Response:
    raise ApiError(f"This route is not supported: {instead}", code="unsupported_parameter")
