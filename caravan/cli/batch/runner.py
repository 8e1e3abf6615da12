"""Keeps every replica's batch full, and waits out a server that is busy or restarting."""

import asyncio
import contextlib
import random
import resource
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from caravan.cli.batch.requests import Request, Requests
from caravan.deploy.sdk import calls
from caravan.deploy.sdk.connection import Connection, notice_dead_peer
from caravan.errors import UserError

PATIENCE_S = 120.0  # with a server that is away, is silent or has no replica
FIRST_BACKOFF_S = 0.25

_MAX_BACKOFF_S = 10.0
_ATTEMPTS_AFTER_500 = 3
_LEAST_CLIENTS = 32  # also for a server that does not say how many it can run
_MOST_CLIENTS = 1024  # the router's queue, by default
_SPARE_FILES = 64
_PROBE_PERIOD_S = 10.0
_PROBE_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class Answer:
    status: int
    request_id: str
    body: Any


class _Connector(aiohttp.TCPConnector):
    async def connect(self, *args: Any, **kwargs: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(*args, **kwargs)
        if connection.transport and (held := connection.transport.get_extra_info("socket")):
            notice_dead_peer(held)
        return connection


@dataclass
class Runner:
    _server: Connection
    _requests: Requests
    _on_answer: Callable[[Request, Answer], None]
    _on_wait: Callable[[str], None]
    _served_s: float = 0.0  # when a request last succeeded
    _heard_s: float = field(default_factory=time.monotonic)  # when the server last answered

    async def run(self, todo: list[Request], concurrency: int | None) -> None:
        """Without `concurrency`, follows the cluster's size as it grows."""
        queue = deque(todo)
        most = _allow_sockets(concurrency or _MOST_CLIENTS)
        connector = _Connector(limit=0)
        # A request may queue and generate for any time, so the probes watch for silence instead.
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=10)
        clients: list[asyncio.Task[None]] = []
        async with aiohttp.ClientSession(
            connector=connector, timeout=timeout, headers=self._server.headers
        ) as session:
            try:
                while queue or not all(client.done() for client in clients):
                    status = await self._probe(session)
                    wanted = min(concurrency or _capacity(status), most)
                    for _ in range(min(wanted - len(clients), len(queue))):
                        clients.append(asyncio.create_task(self._client(session, queue)))
                    ended, _ = await asyncio.wait(
                        clients, timeout=_PROBE_PERIOD_S, return_when=asyncio.FIRST_EXCEPTION
                    )
                    for client in ended:
                        client.result()
            finally:
                for client in clients:
                    client.cancel()
                await asyncio.gather(*clients, return_exceptions=True)

    async def _probe(self, session: aiohttp.ClientSession) -> bytes:
        """The body of /cluster. Any answer, even another server's 404, is a sign of life."""
        try:
            async with (
                asyncio.timeout(_PROBE_TIMEOUT_S),
                session.get(f"{self._server.url}/cluster", allow_redirects=False) as response,
            ):
                self._heard_s = time.monotonic()
                return await response.read()
        except (aiohttp.ClientError, OSError) as error:
            self._wait_or_give_up(str(error) or "it does not answer", self._heard_s)
            return b""

    def _wait_or_give_up(self, absence: str, since_s: float) -> None:
        if time.monotonic() - since_s > PATIENCE_S:
            raise UserError(f"{self._server.url} has not served for {PATIENCE_S:g} s: {absence}")
        self._on_wait(absence)

    async def _client(self, session: aiohttp.ClientSession, queue: deque[Request]) -> None:
        while queue:
            request = queue.popleft()
            self._on_answer(request, await self._answer(session, request))

    async def _answer(self, session: aiohttp.ClientSession, request: Request) -> Answer:
        url, body = self._server.url + request.path, self._requests.body(request)
        backoff_s, away_since_s, failures = FIRST_BACKOFF_S, None, 0
        while True:
            wait_s = backoff_s
            try:
                async with session.post(url, data=body, allow_redirects=False) as response:
                    status, data = response.status, await response.read()
            except (aiohttp.ClientError, OSError) as error:
                absence = str(error) or type(error).__name__
            else:
                self._heard_s = time.monotonic()
                if status == 401:
                    raise self._server.refusal(status, data)
                failures += status == 500
                if status not in (429, 500, 502, 503, 504) or failures == _ATTEMPTS_AFTER_500:
                    if status == 200:
                        self._served_s = time.monotonic()
                    request_id = response.headers.get("x-request-id", "")
                    return _read(status, request_id.encode(errors="replace").decode(), data)
                absence = calls.error_message(status, data) if status > 500 else ""
                if (asked := response.headers.get("retry-after", "")).isdecimal():
                    wait_s = max(wait_s, min(float(asked), PATIENCE_S))
            if not absence:
                away_since_s = None
            else:
                # If others were served meanwhile, this is a long queue or a second restart.
                if away_since_s is None or away_since_s < self._served_s:
                    away_since_s = time.monotonic()
                self._wait_or_give_up(absence, away_since_s)
            await asyncio.sleep(wait_s * random.uniform(1, 1.25))
            backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)


def _capacity(status: bytes) -> int:
    """Twice what can run: the next request is then waiting when one ends."""
    with contextlib.suppress(ValueError, msgspec.DecodeError, KeyError, TypeError):
        replicas = msgspec.json.decode(status)["replicas"]
        targets = [r for r in replicas if r["role"] == "target" and not r.get("prefills_only")]
        return max(_LEAST_CLIENTS, 2 * sum(int(target["parallel"]) for target in targets))
    return _LEAST_CLIENTS


def _read(status: int, request_id: str, data: bytes) -> Answer:
    with contextlib.suppress(ValueError, msgspec.DecodeError, RecursionError):
        if isinstance(body := msgspec.json.decode(data), dict):
            return Answer(status, request_id, body)
    # A page from some proxy is no result, even with a status of 200.
    error = {"message": calls.error_message(status, data), "type": "server_error"}
    return Answer(502 if status == 200 else status, request_id, {"error": error})


def _allow_sockets(wanted: int) -> int:
    """Raises this process's limit on open files as far as needed and allowed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + _SPARE_FILES
    if soft != resource.RLIM_INFINITY and soft < needed:
        with contextlib.suppress(ValueError, OSError):
            raised = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            soft = raised
        return max(1, soft - _SPARE_FILES)
    return wanted
