"""Clients that send too much, too little or too slowly, beside a stream that must not notice."""

import contextlib
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import pytest

from caravan.deploy.serve.connection import HttpConnection
from caravan.server import limits
from caravan.server.app import create_app
from caravan.server.http import bodies
from tests.support.api import listening
from tests.support.server import wait_until

MIB = 1 << 20


def head(size_bytes=None, path="/tokenize"):
    length = "transfer-encoding: chunked" if size_bytes is None else f"content-length: {size_bytes}"
    return f"POST {path} HTTP/1.1\r\nhost: a\r\n{length}\r\n\r\n".encode()


def body(size_bytes):
    return json.dumps({"content": "a"}).encode().ljust(size_bytes)


@pytest.fixture
def url(models, gateway, monkeypatch):
    monkeypatch.setattr(limits, "CLIENT_SILENCE_S", 1.0)
    monkeypatch.setattr(limits, "READING_BYTES", 32 * MIB)
    gateway.hold_after = 1
    request = {"prompt": "Hi", "stream": True}
    with (
        listening(create_app(models, gateway)) as url,
        httpx.stream("POST", f"{url}/v1/completions", json=request, trust_env=False) as bystander,
    ):
        yield url
        gateway.release()
        assert bystander.read().endswith(b"data: [DONE]\n\n")


@pytest.fixture
def send(url):
    with contextlib.ExitStack() as stack:

        def send(data):
            address = urlsplit(url).hostname, urlsplit(url).port
            connection = stack.enter_context(socket.create_connection(address, 60))
            connection.sendall(data)
            return connection

        yield send


def answer(connection):
    """All that comes before the server closes it."""
    received = b""
    with contextlib.suppress(ConnectionError):
        while more := connection.recv(MIB):
            received += more
    return received


@pytest.mark.parametrize(
    "data",
    [
        b"GET /health HTTP/1.1\r\nx: " + b"a" * (20 * MIB),
        b"GET /health HTTP/1.1\r\n" + b"x: a\r\n" * 20_000,
        b"GET /" + b"a" * 70_000,
    ],
    ids=["one", "many", "path"],
)
def test_large_headers_are_refused_before_they_end(send, data):
    reply = answer(send(data))
    assert reply.startswith(b"HTTP/1.1 431")
    assert b"limit of 65536 bytes" in reply


def test_headers_within_the_limit_pass_however_many_requests_a_connection_has(send):
    request = b"GET /health HTTP/1.1\r\nx: " + b"a" * 65_000 + b"\r\n\r\n"
    last = b"GET /health HTTP/1.1\r\nconnection: close\r\n\r\n"
    assert answer(send(request * 3 + last)).count(b"HTTP/1.1 200") == 4


def test_endless_trailers_end_the_connection(send):
    with contextlib.suppress(ConnectionError):
        assert b"200 OK" not in answer(send(head() + b"0\r\nx: " + b"a" * MIB + b"\r\n\r\n"))


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"", b""),
        (b"GET /health HT", b"408"),
        (head(100) + b"{", b"408"),
        (head(MIB) + body(MIB - 1), b"408"),
        (head() + b"1\r\n{\r\n", b"408"),
    ],
    ids=["idle", "headers", "small", "large", "chunked"],
)
def test_a_request_that_stops_coming_is_ended(send, data, status):
    assert answer(send(data))[9:12] == status


@pytest.mark.parametrize(
    "start",
    [b"GET /health HTTP/1.1\r\nx: ", head(9999), head(9999, "/absent")],
    ids=["headers", "body", "a body that nobody reads"],
)
def test_a_trickle_does_not_keep_a_connection_open(send, start):
    def trickle():
        for _ in range(600):
            connection.sendall(b" ")
            time.sleep(0.1)

    connection = send(start)
    with pytest.raises(ConnectionError):
        trickle()


def test_a_kept_connection_outlasts_the_deadline_for_headers(send):
    connection = send(head(20) + body(20))
    time.sleep(1.5)
    connection.sendall(b"GET /health HTTP/1.1\r\nconnection: close\r\n\r\n")
    assert answer(connection).count(b"HTTP/1.1 200") == 2


def test_stalled_bodies_hold_little_memory_and_give_way(url, send, monkeypatch):
    monkeypatch.setattr(limits, "CLIENT_SILENCE_S", 50.0)
    monkeypatch.setattr(bodies, "_CONTENDED_SILENCE_S", 0.5)
    reading, most = set(), []
    add = bodies._Upload.add

    def count(upload, size_bytes):
        add(upload, size_bytes)
        reading.add(upload)
        most.append(sum(u.size_bytes for u in reading if not u._timeout.expired()))

    monkeypatch.setattr(bodies._Upload, "add", count)
    with ThreadPoolExecutor(6) as threads:
        stalled = list(threads.map(send, [head(16 * MIB) + body(16 * MIB - 1)] * 6))
    assert 31 * MIB < max(most) <= 32 * MIB
    chunks = (body(MIB)[:100], body(MIB)[100:])
    for content in (body(MIB), iter(chunks)):
        assert httpx.post(
            f"{url}/tokenize", content=content, trust_env=False, timeout=30
        ).is_success
    for connection in stalled:
        connection.close()


def test_idle_connections_make_way_for_a_new_one(url, send, monkeypatch):
    monkeypatch.setattr(limits, "CLIENT_SILENCE_S", 100.0)
    monkeypatch.setattr(HttpConnection, "most", 20)
    idle = [send(b"") for _ in range(40)]
    assert httpx.get(f"{url}/health", trust_env=False).is_success
    assert answer(idle[0]) == b""
    wait_until(lambda: len(HttpConnection._idle) < 20)


def test_a_flood_of_pipelined_requests_ends_its_connection(send):
    health = b"GET /health HTTP/1.1\r\n\r\n"
    last = b"GET /health HTTP/1.1\r\nconnection: close\r\n\r\n"
    assert answer(send(health * 9 + last)).count(b"HTTP/1.1 200") == 10
    assert answer(send(health * 2000 + last)).count(b"HTTP/1.1 200") < 20


def test_a_client_that_leaves_with_a_request_in_line_ends_its_stream(send, gateway):
    request = json.dumps({"prompt": "Hi", "stream": True}).encode()
    connection = send(head(len(request), "/v1/completions") + request + head(20) + body(20))
    assert connection.recv(12) == b"HTTP/1.1 200"
    connection.close()
    wait_until(lambda: gateway.runs[-1].closed, 10)


def test_bodies_that_wait_for_a_model_give_way(url, send, gateway):
    context, gateway.context = gateway.context, None
    request = json.dumps({"prompt": "Hi"}).encode().ljust(16 * MIB)
    for _ in range(2):
        send(head(len(request), "/v1/completions") + request)
    assert httpx.post(f"{url}/tokenize", content=body(MIB), trust_env=False).status_code == 200
    gateway.context = context
