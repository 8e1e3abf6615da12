"""The OpenAPI spec of the routes whose bodies FastAPI never sees."""

from collections.abc import Sequence
from typing import Any

import msgspec

from caravan.server.dialects.endpoints import Endpoint, JobEndpoint
from caravan.server.dialects.fields import GenerationBody
from caravan.server.errors import Json
from caravan.server.http.access import OPEN_PATH

_ERRORS = {
    "400": "The request is wrong. The message names the field.",
    "401": "The server has API keys, and the request has none of them.",
    "403": "The server has no API keys, and a web page from another site called it.",
    "404": "There is no such model.",
    "408": "The request came too slowly.",
    "413": "The body is too large.",
    "429": "The queue is full, or the key is over its limit. See Retry-After.",
    "431": "The headers are too large.",
    "503": "No replica took the request in time. See Retry-After.",
}


def with_endpoints(spec: Json, endpoints: Sequence[Endpoint[Any]]) -> Json:
    schemas, components = msgspec.json.schema_components(
        [endpoint.body for endpoint in endpoints], ref_template="#/components/schemas/{name}"
    )
    paths = {e.path: {"post": _operation(e, s)} for e, s in zip(endpoints, schemas, strict=True)}
    known = spec.get("components", {})
    return spec | {
        "paths": paths | spec["paths"],
        "components": known | {"schemas": known.get("schemas", {}) | components},
    }


def with_keys(spec: Json) -> Json:
    schemes = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    unguarded = {"get": spec["paths"][OPEN_PATH]["get"] | {"security": []}}
    return spec | {
        "security": [{name: []} for name in schemes],
        "paths": spec["paths"] | {OPEN_PATH: unguarded},
        "components": spec["components"] | {"securitySchemes": schemes},
    }


def _operation(endpoint: Endpoint[Any], schema: Json) -> Json:
    answer: Json = {"application/json": {}}
    if issubclass(endpoint.body, GenerationBody) and isinstance(endpoint, JobEndpoint):
        answer["text/event-stream"] = {}
    errors = {
        status: {"description": text, "content": {"application/json": {}}}
        for status, text in _ERRORS.items()
    }
    content = {"application/json": {"schema": schema, "example": endpoint.example}}
    return {
        "summary": endpoint.summary,
        "operationId": endpoint.path.strip("/").replace("/", "_"),
        "requestBody": {"required": True, "content": content},
        "responses": {"200": {"description": "The answer.", "content": answer}, **errors},
    }
