"""A blocking client of the HTTP API, on the standard library so that a command starts at once.

It uses no proxy and follows no redirect, so a key goes only to the server that was named.
"""

import http.client
import json
import socket
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlsplit

from caravan.config.keys import KEYS_VARIABLE
from caravan.deploy.sdk import calls
from caravan.deploy.sdk.calls import Json
from caravan.deploy.sockets import keep_alive
from caravan.errors import ClusterError

_CONNECT_TIMEOUT_S = 10.0
_GET_TIMEOUT_S = 15.0  # a POST has none: it may queue and generate for as long as it needs


def notice_dead_peer(connection: socket.socket) -> None:
    """Ends the wait for a machine that has vanished, in a minute."""
    keep_alive(connection, idle_s=30, interval_s=10, probes=3)


class Connection:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = url
        self.headers = {"Content-Type": "application/json"}
        if api_key:
            self.headers["Authorization"] = f"Bearer {api_key}"

    def get(self, path: str) -> Json:
        with self._response(path, None) as response:
            document: Json = calls.read_reply(response.read())
            return document

    def post(self, path: str, body: Json, *, may_be_list: bool = False) -> Any:
        with self._response(path, body) as response:
            return calls.read_reply(response.read(), may_be_list=may_be_list)

    def events(self, path: str, body: Json) -> Generator[Json]:
        """The chunks of an OpenAI stream. Closing this ends the request."""
        with self._response(path, body) as response:
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if event := calls.read_event(line):
                    yield event
        raise ClusterError(f"{self.url} ended the reply before it was finished")

    def refusal(self, status: int, data: bytes) -> ClusterError:
        if status == 401:
            problem = "refuses the API key" if "Authorization" in self.headers else "needs a key"
            return ClusterError(f"{self.url} {problem}: give --api-key or set {KEYS_VARIABLE}", 401)
        return ClusterError(calls.error_message(status, data), status)

    @contextmanager
    def _response(self, path: str, body: Json | None) -> Iterator[http.client.HTTPResponse]:
        parts = urlsplit(self.url)
        secure = parts.scheme == "https"
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        data = None if body is None else json.dumps(body).encode()
        try:
            with closing(kind(parts.netloc, timeout=_CONNECT_TIMEOUT_S)) as connection:
                connection.connect()
                notice_dead_peer(connection.sock)
                connection.sock.settimeout(None if data else _GET_TIMEOUT_S)
                connection.request("POST" if data else "GET", parts.path + path, data, self.headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise self.refusal(response.status, response.read())
                    yield response
        except ConnectionRefusedError:
            raise ClusterError(f"nothing is serving at {self.url}") from None
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise ClusterError(f"the request to {self.url} failed: {cause}") from None
