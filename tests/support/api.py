"""The HTTP API on a real loopback socket, and ways to read its streams."""

import json
import socket
import threading
import time
from contextlib import contextmanager

import uvicorn

HI = [{"role": "user", "content": "Hi"}]
# The smallest valid request to each route that generates.
GENERATING = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/completions": {"prompt": "Hi"},
}


@contextmanager
def listening(app):
    """Yields the URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def events_of(response):
    """The JSON of each server-sent event, which must be strict JSON in valid UTF-8."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = response.content.decode().split("\n")
    data = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    return [json.loads(item, parse_constant=refuse) for item in data if item != "[DONE]"]
