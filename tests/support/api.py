"""The HTTP API on a real loopback socket, and ways to read its streams."""

import json
import socket
import threading
from contextlib import contextmanager

import uvicorn

from caravan.deploy.serve.connection import HttpConnection
from tests.support.server import wait_until

HI = [{"role": "user", "content": "Hi"}]
# The smallest valid request to each route that generates.
GENERATING = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 64},
    "/completion": {"prompt": "Hi"},
}
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def call_text(name, **arguments):
    """A call as the generic format and Qwen3 write it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@contextmanager
def listening(app):
    """Yields the URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(
            app, http=HttpConnection, log_config=None, ws="none", timeout_graceful_shutdown=1
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def events_of(response):
    """The JSON of each server-sent event, which must be strict JSON in valid UTF-8."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = response.content.decode().split("\n")
    data = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    return [json.loads(item, parse_constant=refuse) for item in data if item != "[DONE]"]
