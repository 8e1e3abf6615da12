"""Plays a workload against a server, in a closed loop or with Poisson arrivals."""

import asyncio
import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from random import Random
from typing import Any

import aiohttp

from caravan.cli.bench.client import TimedReply, stream_chat
from caravan.cli.bench.workloads import Conversation, RunSettings, Workload
from caravan.errors import UserError

# Servers differ in their defaults, so nothing is left to them.
_SAMPLING = {
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.0,
    "repeat_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_WARM_UP = Conversation("Warm-up.", ("Name some colours.",), max_tokens=16)


async def run_workload(
    urls: Sequence[str], workload: Workload, settings: RunSettings
) -> list[TimedReply]:
    """Requests go to `urls` in turn, as a round-robin balancer would send them."""
    async with _open_session(settings) as session:
        models = [settings.model or await _first_model(session, f"{u}/v1/models") for u in urls]
        return await _Run(session, cycle(zip(urls, models, strict=True)), settings).play(workload)


async def warm_up(urls: Sequence[str], settings: RunSettings, clients: int = 1) -> None:
    """Sends small requests unlike any workload's. Raises UserError if a server fails one."""
    for url in urls:
        for reply in await run_workload([url], Workload((_WARM_UP,) * clients, clients), settings):
            if reply.error:
                raise UserError(f"{url} failed a first request: {reply.error}")


def arrival_times_s(arrivals_per_s: float, seed: int) -> Iterator[float]:
    """A Poisson process whose first arrival starts the clock."""
    random, time_s = Random(seed), 0.0
    while True:
        yield time_s
        time_s += random.expovariate(arrivals_per_s)


def _open_session(settings: RunSettings) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # No pool: a limit would queue requests here, and reusing a connection races with servers
        # that close theirs after a stream.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=settings.timeout_s),
        headers={"Authorization": f"Bearer {settings.api_key}"} if settings.api_key else None,
    )


async def _first_model(session: aiohttp.ClientSession, url: str) -> str:
    try:
        async with session.get(url) as response:
            if response.status != 200:
                raise UserError(f"{url} answered HTTP {response.status}")
            return str(json.loads(await response.read())["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError) as error:
        raise UserError(f"cannot reach {url}: {str(error) or 'timed out'}") from None
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{url} lists no model; name one with --model") from None


@dataclass
class _Run:
    _session: aiohttp.ClientSession
    _endpoints: Iterator[tuple[str, str]]  # a server, and the model to ask it for
    _settings: RunSettings
    _replies: list[TimedReply] = field(default_factory=list)
    _characters: int = 0
    _waiting: deque[tuple[int, asyncio.Event]] = field(default_factory=deque)

    async def play(self, workload: Workload) -> list[TimedReply]:
        async with asyncio.TaskGroup() as tasks:
            for interruption in sorted(workload.interruptions, key=lambda i: i.after_characters):
                due = asyncio.Event()
                self._waiting.append((interruption.after_characters, due))
                tasks.create_task(self._interrupt(due, interruption.conversation))
            if workload.arrivals_per_s is None:
                queue = iter(workload.conversations)
                clients = min(workload.clients, len(workload.conversations))
                await asyncio.gather(*(self._work_through(queue) for _ in range(clients)))
            else:
                await self._arrive(workload.conversations, workload.arrivals_per_s)
            for _, due in self._waiting:  # the replies were too short to bring these on
                due.set()
        return self._replies

    async def _work_through(self, queue: Iterator[Conversation]) -> None:
        for conversation in queue:
            await self._converse(conversation)

    async def _arrive(self, conversations: Sequence[Conversation], arrivals_per_s: float) -> None:
        clock = asyncio.get_running_loop().time
        start_s = clock()
        times_s = arrival_times_s(arrivals_per_s, self._settings.seed)
        async with asyncio.TaskGroup() as tasks:
            for conversation in conversations:
                await asyncio.sleep(start_s + next(times_s) - clock())
                tasks.create_task(self._converse(conversation))

    async def _interrupt(self, due: asyncio.Event, conversation: Conversation) -> None:
        await due.wait()
        await self._converse(conversation)

    def _note_text(self, text: str) -> None:
        self._characters += len(text)
        while self._waiting and self._waiting[0][0] <= self._characters:
            self._waiting.popleft()[1].set()

    async def _converse(self, conversation: Conversation) -> None:
        messages = [{"role": "system", "content": conversation.system}]
        computed_tokens = 0
        for question in conversation.questions:
            messages.append({"role": "user", "content": question})
            server, model = next(self._endpoints)
            url = f"{server}/v1/chat/completions"
            body = {"model": model, "messages": messages, **self._options(conversation, question)}
            reply = await stream_chat(
                self._session, url, body, self._note_text, self._settings.chunks_are_tokens
            )
            self._replies.append(reply)
            if conversation.schema and not reply.error:
                reply.error = _check_json(reply.text, conversation.schema)
            if reply.error:
                return
            reply.reusable_tokens = min(computed_tokens, reply.prompt_tokens)
            # A reply's last token is sampled but never decoded, so no cache holds it.
            computed_tokens = reply.prompt_tokens + max(0, reply.completion_tokens - 1)
            messages.append({"role": "assistant", "content": reply.text})

    def _options(self, conversation: Conversation, question: str) -> dict[str, Any]:
        options: dict[str, Any] = {
            "stream": True,
            "stream_options": {"include_usage": True},
            "max_tokens": conversation.max_tokens,
            "temperature": self._settings.temperature,
            # From the text, so that it does not depend on the order in which replies end.
            "seed": Random(conversation.system + question).getrandbits(31),
            **_SAMPLING,
        }
        if conversation.ignore_eos:
            options["ignore_eos"] = True
        if conversation.grammar:
            options["grammar"] = conversation.grammar
        elif conversation.schema:
            schema = {"name": "record", "strict": True, "schema": conversation.schema}
            options["response_format"] = {"type": "json_schema", "json_schema": schema}
        return options


def _check_json(text: str, schema: dict[str, Any]) -> str | None:
    """A server that ignores the schema, or is cut short, must not score for being quick."""
    try:
        value = json.loads(text)
    except ValueError:
        return "the reply is not JSON"
    if not isinstance(value, dict) or not value.keys() >= set(schema["required"]):
        return "the reply lacks fields that the schema requires"
    return None
