"""Refusals, heartbeats, failures and disconnects, on every route that generates."""

import asyncio
import json
import socket

import anthropic
import httpx
import openai
import pytest

from caravan.cluster.gateway import OverloadedError, UnavailableError
from caravan.server import service
from caravan.server.app import create_app
from caravan.server.http import transport
from tests.support.api import GENERATING, HI, events_of
from tests.support.server import wait_until

every_route = pytest.mark.parametrize("path", GENERATING)
both_ways = pytest.mark.parametrize("stream", [False, True])
HEARTBEATS = {"/v1/responses": "event: response.in_progress", "/v1/messages": "event: ping"}
ENDINGS = ("[DONE]", "message_stop", "response.completed", '"stop":true', '"finish_reason":"')


@pytest.fixture
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(transport, "KEEP_ALIVE_S", 0.01)


def read_heartbeats(lines, path):
    heartbeats = (line for line in lines if line == HEARTBEATS.get(path, ": keep-alive"))
    assert all(next(heartbeats) for _ in range(3))


@every_route
@both_ways
def test_a_reply_names_its_request_and_replica_and_closes_its_run(http, gateway, path, stream):
    body = GENERATING[path] | {"stream": stream}
    headers = http.post(path, json=body, headers={"x-request-id": "mine"}).headers
    assert (headers["x-request-id"], headers["x-caravan-replica"]) == ("mine", "small-0")
    wait_until(lambda: gateway.runs[0].closed)


def test_a_missing_or_odd_request_id_is_replaced(http):
    for headers in ({}, {"x-request-id": "x" * 201}):
        assert http.get("/nothing", headers=headers).headers["x-request-id"].startswith("req_")


@every_route
@both_ways
@pytest.mark.parametrize(("error", "status"), [(OverloadedError, 429), (UnavailableError, 503)])
def test_a_refusal_is_a_status(http, gateway, path, stream, error, status):
    gateway.refusal = error("no room", retry_after_s=7)
    response = http.post(path, json=GENERATING[path] | {"stream": stream})
    assert (response.status_code, response.headers["retry-after"]) == (status, "7")
    assert response.json()["error"]["message"] == "no room"
    wait_until(lambda: gateway.runs[0].closed)


@every_route
@pytest.mark.parametrize("hold_after", [-1, 0, 2], ids=["queued", "prefill", "failover"])
@pytest.mark.usefixtures("quick_heartbeats")
def test_a_waiting_stream_sends_heartbeats_and_goes_on(http, gateway, path, hold_after):
    gateway.hold_after, gateway.reply = hold_after, "one two three four"
    with http.stream("POST", path, json=GENERATING[path] | {"stream": True}) as response:
        lines = response.iter_lines()
        read_heartbeats(lines, path)
        gateway.release()
        rest = "\n".join(lines)
    assert " four" in rest
    assert any(ending in rest for ending in ENDINGS)


@every_route
@pytest.mark.usefixtures("quick_heartbeats")
def test_a_late_refusal_is_an_error_event(http, gateway, path):
    gateway.hold_after, gateway.refusal = -1, UnavailableError("waited too long")
    with http.stream("POST", path, json=GENERATING[path] | {"stream": True}) as response:
        lines = response.iter_lines()
        read_heartbeats(lines, path)
        gateway.release()
        assert '"message":"waited too long"' in "\n".join(lines)


@every_route
@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.usefixtures("quick_heartbeats")
def test_heartbeats_begin_before_the_first_replica_has_loaded(
    http, gateway, monkeypatch, path, fits
):
    monkeypatch.setattr(service, "_BRIEF_WAIT_S", 0.01)
    gateway.context = None
    with http.stream("POST", path, json=GENERATING[path] | {"stream": True}) as response:
        lines = response.iter_lines()
        read_heartbeats(lines, path)
        gateway.context = len(gateway.sequence.prompt) + fits
        rest = "\n".join(lines)
    assert any(ending in rest for ending in ENDINGS) == fits
    assert ("maximum" in rest) != fits


@every_route
def test_a_failure_is_never_a_normal_finish(http, gateway, path):
    gateway.fail_after = 2
    assert http.post(path, json=GENERATING[path]).status_code == 500
    response = http.post(path, json=GENERATING[path] | {"stream": True})
    errors = [event["error"]["message"] for event in events_of(response) if "error" in event]
    assert errors == ["the target broke"]
    assert " there" in response.text
    assert not any(ending in response.text for ending in ENDINGS)


def test_the_clients_raise_on_a_failure_in_the_stream(client, claude, gateway):
    gateway.fail_after = 2
    with pytest.raises(openai.APIError, match="the target broke"):
        list(client.chat.completions.create(model="any", messages=HI, stream=True))
    with pytest.raises(openai.APIError, match="the target broke"):
        list(client.responses.create(model="any", input="Hi", stream=True))
    with pytest.raises(anthropic.APIError, match="the target broke"):
        list(claude.messages.create(model="any", messages=HI, max_tokens=9, stream=True))


def test_an_unexpected_error_keeps_the_prompt_out_of_the_log(http, gateway, caplog):
    gateway.refusal = KeyError("the user's secret")
    response = http.post("/v1/completions", json={"prompt": "Hi"})
    assert response.status_code == 500
    assert "KeyError" in caplog.text
    assert "secret" not in caplog.text + response.text


@both_ways
@pytest.mark.parametrize("hold_after", [-1, 0, 2], ids=["queued", "prefill", "generating"])
def test_a_disconnect_closes_the_run(url, gateway, stream, hold_after):
    gateway.hold_after = hold_after
    body = json.dumps({"prompt": "Hi", "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nhost: test\r\ncontent-length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as connection:
        connection.sendall((head + body).encode())
        wait_until(lambda: gateway.runs)
        assert not gateway.runs[0].closed
    wait_until(lambda: gateway.runs[0].closed)


def call_directly(app, body, send):
    requests = asyncio.Queue()
    requests.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions"}
    return app(scope | {"headers": [], "query_string": b""}, requests.get, send)


def test_a_stream_is_one_write_for_each_step(models, gateway):
    gateway.reply, gateway.tokens_per_step, sent = "one two three four five", 2, []

    async def send(message):
        sent.append(message)

    body = {"messages": HI, "stream": True, "stream_options": {"include_usage": True}}
    asyncio.run(call_directly(create_app(models, gateway), body, send))
    assert [message.get("more_body") for message in sent] == [None, True, True, False]


def test_a_handler_that_its_server_cancels_closes_the_run(models, gateway):
    gateway.hold_after = 1

    async def scenario():
        sent = asyncio.Queue()
        call = call_directly(
            create_app(models, gateway), {"messages": HI, "stream": True}, sent.put
        )
        task = asyncio.create_task(call)
        await sent.get()
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(scenario())
    assert gateway.runs[0].closed
