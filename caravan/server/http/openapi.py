"""The OpenAPI spec of the routes whose bodies FastAPI never sees."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, cast

import msgspec

from caravan.server.dialects.endpoint import Endpoint, JobEndpoint
from caravan.server.errors import Json
from caravan.server.generation.writers import Formatter
from caravan.server.http.access import OPEN_PATH
from caravan.server.http.admin_spec import ADMIN_BODIES
from caravan.server.http.descriptions import describe_fields, describe_parameters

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
    bodies = [endpoint.body for endpoint in endpoints] + [body for body, _ in ADMIN_BODIES.values()]
    schemas, components = msgspec.json.schema_components(
        bodies, ref_template="#/components/schemas/{name}"
    )
    schema_of = dict(zip(bodies, schemas, strict=True))
    paths = {e.path: {"post": _operation(e, schema_of[e.body])} for e in endpoints}
    paths |= deepcopy(spec["paths"])
    for (path, method), (body, example) in ADMIN_BODIES.items():
        paths[path][method]["requestBody"] = _request_body(schema_of[body], example)
    describe_fields(components)
    describe_parameters(paths)
    known = spec.get("components", {})
    return spec | {
        "paths": paths,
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


def _request_body(schema: Json, example: Json) -> Json:
    content = {"application/json": {"schema": schema, "example": example}}
    return {"required": True, "content": content}


def _operation(endpoint: Endpoint[Any], schema: Json) -> Json:
    answer: Json = {"application/json": {}}
    if isinstance(endpoint, JobEndpoint) and "stream" in endpoint.body.__struct_fields__:
        answer[cast(type[Formatter], endpoint.formatter).stream_type.partition(";")[0]] = {}
    errors = {
        status: {"description": text, "content": {"application/json": {}}}
        for status, text in _ERRORS.items()
    }
    return {
        "summary": endpoint.summary,
        "operationId": endpoint.path.strip("/").replace("/", "_"),
        "requestBody": _request_body(schema, endpoint.example),
        "responses": {"200": {"description": "The answer.", "content": answer}, **errors},
    }
