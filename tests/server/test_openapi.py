from dataclasses import replace

import pytest
import schemathesis
from hypothesis import HealthCheck, given, seed, settings
from schemathesis import GenerationMode

from caravan.chat.model import ChatModel
from caravan.server.dialects.endpoints import ENDPOINTS
from caravan.server.pairs import PairEncoder
from tests.support.templates import real_vocabulary

EXAMPLES = 10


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


@pytest.mark.parametrize("endpoint", ENDPOINTS, ids=lambda endpoint: endpoint.path)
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
