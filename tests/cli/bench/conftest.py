import asyncio
import json
import threading

import pytest
from aiohttp import web


def event(**fields):
    return f"data: {json.dumps(fields, ensure_ascii=False)}\n\n".encode()


class FakeServer:
    """Streams `pieces`, and counts a token for each word of the prompt and of the reply."""

    def __init__(self):
        self.pieces = ["one two ", "three"]
        self.usage = {}
        self.beside_usage = {}
        self.raw = None  # the whole stream, instead of a well-formed one
        self.status = 200
        self.gather = 1  # no reply starts until so many requests have come
        self.hold_first = False  # the first reply does not end until a second request has come
        self.bodies = []
        self.keys = set()
        self.running = self.most_running = 0

    async def start(self):
        self._arrival = asyncio.Condition()
        app = web.Application()
        app.add_routes(
            [web.get("/v1/models", self._models), web.post("/v1/chat/completions", self._chat)]
        )
        self.runner = web.AppRunner(app, handler_cancellation=True)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self.runner.addresses[0][1]}"
        return self

    async def _models(self, request):
        return web.json_response({"data": [{"id": "fake"}]})

    async def _wait_for(self, requests):
        async with self._arrival:
            self._arrival.notify_all()
            await self._arrival.wait_for(lambda: len(self.bodies) >= requests)

    async def _chat(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.keys.add(request.headers.get("Authorization"))
        if self.status != 200:
            return web.Response(status=self.status, text="no\nroom")
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        await self._wait_for(self.gather)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        if self.raw is not None:
            for byte in self.raw:
                await response.write(bytes([byte]))
        else:
            await self._reply(body, response)
        self.running -= 1
        return response

    async def _reply(self, body, response):
        await response.write(event(choices=[{"delta": {"role": "assistant", "content": None}}]))
        for piece in self.pieces:
            await response.write(event(choices=[{"delta": {"content": piece}}]))
        await self._wait_for(2 if self.hold_first else 1)
        await response.write(event(choices=[{"delta": {}, "finish_reason": "stop"}]))
        usage = {
            "prompt_tokens": sum(len(message["content"].split()) for message in body["messages"]),
            "completion_tokens": len("".join(self.pieces).split()),
            **self.usage,
        }
        await response.write(event(choices=[], usage=usage, **self.beside_usage))
        await response.write(b"data: [DONE]\n\n")


@pytest.fixture
def start_server():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    servers = []

    def start():
        servers.append(asyncio.run_coroutine_threadsafe(FakeServer().start(), loop).result())
        return servers[-1]

    yield start
    for started in servers:
        asyncio.run_coroutine_threadsafe(started.runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def server(start_server):
    return start_server()
