"""Sends legal requests that combine the documented limits, beside one ordinary stream.

No request may get a 5xx, no sequence may fail over, the server's memory must stay under a cap, and
the stream may pause for at most a second longer than it does beside a full batch of plain requests.
"""

import argparse
import asyncio
import contextlib
import json
import random
import time
from dataclasses import dataclass
from typing import Any

import aiohttp
import psutil

from benchmarks.command import run_main
from caravan.server import limits
from tests.support.metrics import Scrape
from tests.support.server import Server, serve
from tests.support.streams import Stream, open_session

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
_VOCABULARY_TOKENS = 49_152
_CONTEXT_TOKENS = 4096
_PAUSE_S = 1.0
_SHAPES = (1, 1), (1, 16), (1, 128), (8, 128), (16, 128), (128, 16), (2048, 1)  # prompts, and n
# A request is limited in the model's work, which any server would have to do, and in nothing else.
_READ_TOKENS, _WRITTEN_TOKENS = 3000, 2048

Json = dict[str, Any]


def _digits(rng: random.Random, count: int) -> str:
    """Each is a token."""
    return "".join(rng.choices("0123456789", k=count))


def _options(rng: random.Random, vocabulary_tokens: int) -> list[Json]:
    biased = rng.sample(range(vocabulary_tokens), min(limits.LOGIT_BIASES, vocabulary_tokens))
    words = [f"w{_digits(rng, 8)}" for _ in range(1000)]
    fields = {word: {"type": "string", "maxLength": 20} for word in words[:200]}
    constraints: list[Json] = [
        {"guided_choice": words},
        {"guided_regex": "x{4000}[a-z]+"},
        {"guided_regex": "1{4000}"},  # so that every stop string below keeps beginning
        {"json_schema": {"type": "object", "properties": fields, "required": list(fields)}},
    ]
    stops = [("1" * (n * 16 + 8)).ljust(limits.STOP_CHARS, "~") for n in range(limits.STOPS)]
    return [
        {"logit_bias": {str(token): rng.uniform(-1, 1) for token in biased}},
        {"stop": stops},
        rng.choice(constraints),
        {"prediction": {"type": "content", "content": _digits(rng, 100_000)}},
        {"repeat_penalty": 1.2, "repeat_last_n": -1, "frequency_penalty": 0.5},
        {"top_k": 2**31 - 1, "top_p": 0.999, "temperature": 100},
        {"cache_salt": _digits(rng, 1024)},
        {"ignore_eos": True},
        {"stream": True},
        {"unknown_field": [{}] * (limits.JSON_VALUES // 3)},
    ]


def make_request(rng: random.Random, vocabulary_tokens: int) -> tuple[str, Json]:
    body: Json = {"seed": 1}
    for option in _options(rng, vocabulary_tokens):
        body |= option if rng.random() < 0.5 else {}
    prompts, n = rng.choice(_SHAPES)
    length, scores = rng.choice([8, 200, _READ_TOKENS]), rng.random() < 0.4
    if is_chat := rng.random() < 0.25:
        prompts = 1
    elif scores and rng.random() < 0.7:  # every prompt is then read whole
        length, body["echo"] = max(5, min(length, _READ_TOKENS // prompts)), True
    longest = min(_WRITTEN_TOKENS // (prompts * n), 1000 if prompts * n < 16 else 100)
    body |= {"n": n, "max_tokens": rng.choice([1, longest])}
    start = _digits(rng, length - 4)
    if not is_chat:
        body["prompt"] = [f"{start}{index:04}" for index in range(prompts)]
        return "/v1/completions", body | ({"logprobs": limits.TOP_LOGPROBS} if scores else {})
    body["messages"] = [{"role": "user", "content": start}]
    too_long = rng.random()  # for the context, which the ingress has to find out
    if too_long < 0.2:
        body["messages"] = [{"role": "user", "content": _digits(rng, 100)}] * limits.MESSAGES
    elif too_long < 0.4:
        names = (f"f{index}".ljust(256, "x") for index in range(limits.TOOLS))
        body["tools"] = [{"type": "function", "function": {"name": name}} for name in names]
    scoring = {"logprobs": True, "top_logprobs": limits.TOP_LOGPROBS} if scores else {}
    return "/v1/chat/completions", body | scoring


@dataclass
class Outcome:
    status: int = 0
    reply_bytes: int = 0
    pause_s: float = 0.0  # the bystander's longest
    memory_bytes: int = 0  # the server's most
    failed: bool = False  # the request, the bystander or /health


def memory_bytes(server: Server) -> int:
    total = 0
    for process in server.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def failovers(server: Server) -> float:
    return float(Scrape(server.get("/metrics"))("failovers_total"))


async def beside_a_stream(server: Server, path: str, body: Json, cap_bytes: float) -> Outcome:
    """The server is killed if it passes the cap."""
    outcome, data = Outcome(), json.dumps(body, separators=(",", ":")).encode()
    stream = Stream(max_tokens=_CONTEXT_TOKENS - 100, ignore_eos=True)

    async def watch(session: aiohttp.ClientSession) -> None:
        while True:
            outcome.memory_bytes = max(outcome.memory_bytes, memory_bytes(server))
            if outcome.memory_bytes > cap_bytes:
                server.process.kill()
            async with session.get(f"{server.url}/health") as health:
                outcome.failed |= not health.ok
            await asyncio.sleep(0.25)

    async with open_session() as session:
        reading = asyncio.create_task(stream.read(session, server.url))
        while not (stream.arrivals_s or reading.done()):
            await asyncio.sleep(0.01)
        watching = asyncio.create_task(watch(session))
        async with session.post(server.url + path, data=data) as reply:
            outcome.status, last = reply.status, b""
            async for chunk in reply.content.iter_any():
                outcome.reply_bytes, last = outcome.reply_bytes + len(chunk), last[-999:] + chunk
        seen = len(stream.arrivals_s)
        while len(stream.arrivals_s) == seen and not reading.done():  # to end a last pause
            await asyncio.sleep(0.01)
        outcome.pause_s = stream.longest_pause_s
        outcome.failed |= bool(stream.error) or reply.status >= 500 or b'"server_error"' in last
        outcome.failed |= not reply.ok and b"context_length_exceeded" not in last
        if outcome.failed:
            print(stream.error or last[-300:].decode(errors="replace"))
        reading.cancel()
        watching.cancel()
    return outcome


def _describe(path: str, body: Json) -> str:
    prompts = body.get("prompt") or [body["messages"][0]["content"]]
    usual = "seed", "n", "max_tokens", "prompt", "messages"
    sizes = f"{len(prompts)} x {len(prompts[0])} tokens, n {body['n']}, {body['max_tokens']} out"
    return f"{path.rpartition('v1/')[2]} {sizes}: {' '.join(k for k in body if k not in usual)}"


def measure(server: Server, count: int, seed: int, cap_mb: int) -> bool:
    rng = random.Random(seed)
    plain = {"prompt": _digits(rng, _READ_TOKENS), "n": 32, "max_tokens": 16, "ignore_eos": True}
    fair = asyncio.run(beside_a_stream(server, "/v1/completions", plain, float("inf")))
    print(f"Beside a plain full batch the stream pauses for {fair.pause_s:.2f} s")
    outcomes = []
    for _ in range(count):
        path, body = make_request(rng, _VOCABULARY_TOKENS)
        started_s, cap_bytes = time.monotonic(), fair.memory_bytes + cap_mb * 1e6
        outcomes.append(found := asyncio.run(beside_a_stream(server, path, body, cap_bytes)))
        print(
            f"{found.status} in {time.monotonic() - started_s:4.0f} s, "
            f"{found.reply_bytes / 1e6:5.1f} MB; pause {found.pause_s:.2f} s, memory "
            f"{(found.memory_bytes - fair.memory_bytes) / 1e6:+4.0f} MB; {_describe(path, body)}",
            flush=True,
        )
    failed, moved = sum(outcome.failed for outcome in outcomes), failovers(server)
    excess_s = max(outcome.pause_s for outcome in outcomes) - fair.pause_s
    print(f"{failed} failed, {moved:g} failovers; the longest pause is {excess_s:.2f} s longer")
    return not failed and not moved and excess_s <= _PAUSE_S


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costly", description=__doc__)
    parser.add_argument("--requests", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cap-mb", type=int, default=1000, help="beyond a plain batch's memory")
    options = parser.parse_args()
    # The RAM cache would fill with prompts, which is its job and no request's cost.
    with serve(MODEL, "--ctx-size", _CONTEXT_TOKENS, "--cache-ram", 0) as server:
        return 0 if measure(server, options.requests, options.seed, options.cap_mb) else 1


if __name__ == "__main__":
    run_main(main)
