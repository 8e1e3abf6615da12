"""Streamed completions that go on in the background, while their cluster is being damaged."""

import asyncio
import json
import threading
import time
import uuid
from collections import defaultdict
from itertools import pairwise

import aiohttp

from tests.support.server import wait_until


class Stream:
    """What a client has seen so far. Each has a salt of its own, so none helps another."""

    def __init__(self, **body):
        self._path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        prompt = {} if "messages" in body else {"prompt": "Once"}
        self.body = prompt | {"max_tokens": 100, "seed": 1, "stream": True} | body
        self.status = self.headers = self.usage = self.error = None
        self.texts = defaultdict(str)  # by choice
        self.finishes = {}
        self.heartbeats = 0
        self.done = False  # ended as a whole reply does
        self.started_s = self.ended_s = None
        self.arrivals_s = []

    @property
    def outcome(self):
        """What no fault may change."""
        assert self.done, self.error
        counts = self.usage["prompt_tokens"], self.usage["completion_tokens"]
        return dict(self.texts), self.finishes, counts

    @property
    def replica(self):
        return self.headers["x-caravan-replica"]

    @property
    def longest_pause_s(self):
        return max((b - a for a, b in pairwise(self.arrivals_s)), default=0.0)

    async def read(self, session, url):
        body = {"cache_salt": uuid.uuid4().hex} | self.body
        if body["stream"]:
            body["stream_options"] = {"include_usage": True}
        self.started_s = time.monotonic()
        try:
            async with session.post(url + self._path, json=body) as reply:
                self.status, self.headers = reply.status, reply.headers
                if reply.content_type == "application/json":
                    self._take(await reply.json())
                    self.done = reply.ok
                else:
                    async for line in reply.content:
                        self.take_line(line)
        except aiohttp.ClientError as error:
            self.error = {"message": repr(error)}
        self.ended_s = time.monotonic()
        return self

    def take_line(self, line):
        if line.startswith(b":"):
            self.heartbeats += 1
        elif line.startswith(b"data: [DONE]"):
            self.done = self.error is None
        elif line.startswith(b"data: "):
            self._take(json.loads(line[6:]))

    def _take(self, event):
        self.error = event.get("error") or self.error
        self.usage = event.get("usage") or self.usage
        for choice in event.get("choices", []):
            message = choice.get("delta") or choice.get("message") or {}
            self.texts[choice["index"]] += choice.get("text") or message.get("content") or ""
            self.arrivals_s.append(time.monotonic())
            if choice["finish_reason"]:
                self.finishes[choice["index"]] = choice["finish_reason"]


def open_session():
    """With no limit on connections or time."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
    )


class BackgroundStream(Stream):
    def start(self, session, url, loop):
        self._future = asyncio.run_coroutine_threadsafe(self.read(session, url), loop)
        return self

    def wait(self):
        return self._future.result(120)

    def disconnect(self):
        self._future.cancel()


def all_go_on(streams, events=3):
    """Returns them once each has had that many more events, and is still under way."""
    wanted = {stream: len(stream.arrivals_s) + events for stream in streams}
    wait_until(lambda: all(len(s.arrivals_s) >= n or s.ended_s for s, n in wanted.items()))
    for stream in streams:
        assert not stream.ended_s, stream.error or "it has finished already"
    return streams


class Clients:
    """Runs streams on a thread, for callers that are not async."""

    def __init__(self, url):
        self._url = url
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        async def start():
            return open_session()

        self._thread.start()
        self._session = asyncio.run_coroutine_threadsafe(start(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._session.close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def stream(self, **body):
        return BackgroundStream(**body).start(self._session, self._url, self._loop)
