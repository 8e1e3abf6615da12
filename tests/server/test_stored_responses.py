"""Responses with state."""

import openai
import pytest
from starlette.testclient import TestClient

from caravan.config.access import AccessConfig
from caravan.config.keys import keys_in_list
from caravan.config.schema import Config
from caravan.server.app import create_app
from tests.support.api import WEATHER, call_text

PATH = "/v1/responses"
TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER}]
THOUGHT_AND_CALL = "<think>\nLook.\n</think>\n\nOne moment.\n" + call_text("weather", city="Oslo")


@pytest.fixture(scope="module")
def models(thinker):
    return [thinker]


def create(client, stream=False, **fields):
    reply = client.responses.create(model="small", stream=stream, **fields)
    return list(reply)[-1].response if stream else reply


@pytest.mark.parametrize("stream", [False, True])
def test_stored_equals_sent_whole(client, gateway, stream):
    gateway.reply, asked = THOUGHT_AND_CALL, {"role": "user", "content": "Weather?"}
    first = create(client, stream, input="Weather?", instructions="Old rule", tools=TOOLS)
    assert client.responses.retrieve(first.id) == first
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Rain"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    references[0].pop("type")
    gateway.reply = "It rains."
    create(client, input=[asked, *first.output, result], tools=TOOLS)
    by_reference = create(client, input=[asked, *references, result], tools=TOOLS)
    second = create(client, input=[result], previous_response_id=first.id, tools=TOOLS)
    assert second.previous_response_id == first.id
    assert len({tuple(run.sequences[0].prompt) for run in gateway.runs[1:]}) == 1

    more = {"role": "user", "content": "Thanks"}
    client.responses.delete(first.id)
    create(client, input=[asked, *first.output, result, *second.output, more])
    for previous in (second, by_reference):
        create(client, input=[more], previous_response_id=previous.id)
    assert len({tuple(run.sequences[0].prompt) for run in gateway.runs[4:]}) == 1
    counted = client.responses.input_tokens.count(input=[more], previous_response_id=second.id)
    assert counted.input_tokens == len(gateway.sequence.prompt)


def test_what_is_deleted_or_never_stored_is_refused_by_name(client, http, gateway):
    unstored = create(client, input="Hi", store=False)
    assert (unstored.store, gateway.responses.size_bytes) == (False, 0)
    deleted = create(client, input="Hi")
    assert http.delete(f"{PATH}/{deleted.id}").json()["deleted"]
    assert gateway.responses.size_bytes == 0
    for gone in (unstored, deleted):
        for call in (client.responses.retrieve, client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                call(gone.id)
        with pytest.raises(openai.BadRequestError) as raised:
            create(client, input="Hi", previous_response_id=gone.id)
        assert raised.value.code == "previous_response_not_found"
        with pytest.raises(openai.BadRequestError) as raised:
            create(client, input=[{"role": "user", "content": "Hi"}, {"id": gone.output[0].id}])
        assert raised.value.param == "input[1].id"


@pytest.mark.parametrize("share_cache", [False, True])
def test_ingresses_share_them_and_keys_do_not(models, gateway, share_cache):
    def ingress(keys):
        access = AccessConfig(share_cache=share_cache)
        access.add_keys(keys_in_list(keys, "keys"))
        return TestClient(create_app(models, gateway, access))

    ann, bob, other = {"x-api-key": "ann"}, {"x-api-key": "bob"}, ingress("ann,bob")
    made = ingress("ann").post(PATH, json={"input": "Secret"}, headers=ann).json()
    bodies = (
        {"input": "Hi", "previous_response_id": made["id"]},
        {"input": [{"id": made["output"][0]["id"]}]},
    )
    for headers, statuses in ((bob, [400, 400, 404, 404]), (ann, [200] * 4)):
        replies = [other.post(PATH, json=body, headers=headers) for body in bodies]
        replies += [
            ask(f"{PATH}/{made['id']}", headers=headers) for ask in (other.get, other.delete)
        ]
        assert [reply.status_code for reply in replies] == statuses


def test_the_setting_turns_it_off(models, gateway):
    config = Config(models=[], router={"stored_responses_mb": 0})
    client = TestClient(create_app(models, gateway, config=config))
    made = client.post(PATH, json={"input": "Hi"}).json()
    assert (made["store"], gateway.responses.size_bytes) == (False, 0)
    assert "stored_responses_mb" in client.get(f"{PATH}/{made['id']}").json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_outlives_the_router_and_says_that_it_was_not_stored(client, gateway, stream):
    gateway.router_monitor = None
    reply = create(client, stream, input="Hi")
    assert (reply.output_text, reply.store) == ("Hello there.", False)


def test_references_cannot_multiply_past_the_limit_of_a_body(client, gateway):
    gateway.reply = "word " * 1000
    item = create(client, input="Hi").output[0]
    with pytest.raises(openai.BadRequestError, match="over the limit"):
        create(client, input=[{"id": item.id}] * 5000)
