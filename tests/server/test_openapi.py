import re
from dataclasses import replace
from typing import Annotated

import msgspec
import pytest
import schemathesis
from hypothesis import HealthCheck, given, seed, settings
from schemathesis import GenerationMode

from caravan.chat.model import ChatModel
from caravan.server.dialects.endpoints import ENDPOINTS
from caravan.server.http.admin_spec import ADMIN_BODIES
from caravan.server.http.descriptions import describe_fields, descriptions
from caravan.server.pairs import PairEncoder
from tests.support.templates import real_vocabulary

EXAMPLES = 10
# Many routes are a second path to the same endpoint.
DISTINCT = list({repr(replace(e, path="")): e for e in reversed(ENDPOINTS)}.values())


@pytest.fixture(scope="module")
def models(served):
    coder = real_vocabulary("refact")
    return [
        replace(served, vocabulary=coder, chat=ChatModel(coder, None)),
        replace(served, name="embedder", task="embed"),
        replace(served, name="ranker", task="rerank", pairs=PairEncoder(served.vocabulary, {})),
    ]


@pytest.fixture(scope="module")
def spec(http):
    return schemathesis.openapi.from_dict(http.get("/openapi.json").json())


def test_the_spec_is_valid_and_its_examples_work(spec, http):
    spec.validate()
    for endpoint in ENDPOINTS:
        content = spec.raw_schema["paths"][endpoint.path]["post"]["requestBody"]["content"]
        response = http.post(endpoint.path, json=content["application/json"]["example"])
        assert response.status_code == 200, response.text


def operations(spec):
    return {(p, m): one for p, all in spec.raw_schema["paths"].items() for m, one in all.items()}


def request_fields(spec):
    """Each parameter, and each field at any depth of a body, by its owner and name."""
    fields, seen, schemas = {}, set(), spec.raw_schema["components"]["schemas"]

    def walk(node, owner):
        if isinstance(node, dict):
            if (name := node.get("$ref", "").rpartition("/")[2]) and name not in seen:
                seen.add(name)
                walk(schemas[name], name)
            fields.update({(owner, key): one for key, one in node.get("properties", {}).items()})
        if isinstance(node, dict | list):
            for inner in node.values() if isinstance(node, dict) else node:
                walk(inner, owner)

    for (path, method), operation in operations(spec).items():
        fields |= {(path, one["name"]): one for one in operation.get("parameters", ())}
        if method == "post" or "requestBody" in operation:
            walk(operation["requestBody"], path)
    return fields


def test_every_request_field_has_a_line_of_description(spec):
    lines = {place: field.get("description", "") for place, field in request_fields(spec).items()}
    assert {("ChatBody", "top_p"), ("CalledFunction", "name"), ("/slots", "model")} < lines.keys()
    lacking = [place for place, line in lines.items() if not re.fullmatch(r".{10,130}", line)]
    assert lacking == [], "add a line for each to caravan/server/http/descriptions.toml"


def test_every_line_of_description_is_used(spec):
    fields, tables = request_fields(spec), descriptions()
    shown = {(owner, name, field.get("description")) for (owner, name), field in fields.items()}
    own = {(struct, *line) for struct, lines in tables["structs"].items() for line in lines.items()}
    assert own - shown == set()
    common = {*tables["fields"].items(), *tables["parameters"].items()}
    assert common - {(name, line) for _, name, line in shown} == set()


def test_a_field_says_its_own_words_or_else_its_structs_or_else_the_common_ones():
    class ChatBody(msgspec.Struct):
        seed: Annotated[int, msgspec.Meta(description="Mine.")]
        thinking: Annotated[int, msgspec.Meta(description="Mine too.")] | None
        truncate_prompt_tokens: int
        top_p: float

    _, schemas = msgspec.json.schema_components([ChatBody])
    describe_fields(schemas)
    lines = [field["description"] for field in schemas["ChatBody"]["properties"].values()]
    tables = descriptions()
    of_struct = tables["structs"]["ChatBody"]["truncate_prompt_tokens"]
    assert lines == ["Mine.", "Mine too.", of_struct, tables["fields"]["top_p"]]


def test_the_routes_that_change_models_take_what_the_spec_says(http):
    for (path, method), (body, example) in ADMIN_BODIES.items():
        every_field = msgspec.to_builtins(msgspec.convert(example, body))
        # This server cannot change its models, which it finds only once the body has passed.
        assert http.request(method, path, json=every_field).status_code == 501
        needs_model = "model" in example
        assert http.request(method, path, json={}).status_code == (400 if needs_model else 501)


def test_a_route_streams_in_the_type_that_the_spec_gives(spec, http):
    for endpoint in ENDPOINTS:
        listed = list(operations(spec)[endpoint.path, "post"]["responses"]["200"]["content"])
        response = http.post(endpoint.path, json=endpoint.example | {"stream": True})
        assert response.headers["content-type"].partition(";")[0] == listed[-1], endpoint.path


@pytest.mark.parametrize("endpoint", DISTINCT, ids=lambda endpoint: endpoint.path)
def test_no_generated_request_is_a_server_error(spec, http, endpoint):
    operation = spec[endpoint.path]["POST"]
    statuses = set()

    @seed(0)
    @settings(
        max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(operation.as_strategy(GenerationMode.POSITIVE))
    def check(case):
        # A random body nearly always fails on its first field, so each is also tried alone.
        alone = [endpoint.example | {name: value} for name, value in case.body.items()]
        for body in (case.body, *alone):
            response = http.post(endpoint.path, json=body)
            statuses.add(response.status_code)
            assert response.status_code < 500, body
            assert "Internal error" not in response.text, body

    check()
    assert 200 in statuses
