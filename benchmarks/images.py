"""Pictures, against `llama-server` on the same files: whether greedy replies agree, how much of a
second question is cached, and how long a text stream pauses while pictures arrive."""

import argparse
import asyncio
import base64
import io
import json
import time
from collections.abc import AsyncIterator
from itertools import pairwise
from statistics import mean, median
from typing import Any, NamedTuple

import aiohttp
from PIL import Image, ImageDraw, ImageFont

from benchmarks.command import run_main
from benchmarks.peers import LOGS, Budget, Caravan, LlamaServer, Server, serving
from caravan.cli.bench.report import align
from caravan.errors import UserError
from caravan.store.projectors import find_projector
from caravan.store.resolve import resolve_model

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_WORDS = ("CAMEL", "RIVER", "STONE", "PLANET", "GARDEN", "WINDOW")
_COLOURS = ("red", "blue", "green", "orange", "purple", "black")
_QUESTIONS = ("What word is written here?", "What colour is the text?", "Describe the picture.")
_CONTEXT_TOKENS = 8192
_REPLY_TOKENS = 48
_STREAM_TOKENS = 512


class Reply(NamedTuple):
    tokens: list[str]
    margins: list[float]  # of each token's logprob over the runner-up's
    prompt_tokens: int
    cached_tokens: int
    first_token_s: float


class Run(NamedTuple):
    replies: list[list[Reply]]  # by picture and question
    longest_pause_s: float
    stream_tokens_per_s: float


def picture(number: int) -> str:
    image = Image.new("RGB", (640, 240), "white")
    word, colour = _WORDS[number % len(_WORDS)], _COLOURS[number % len(_COLOURS)]
    ImageDraw.Draw(image).text((320, 120), word, colour, ImageFont.load_default(120), anchor="mm")
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def shared_tokens(ours: Reply, theirs: Reply) -> int:
    pairs = zip(ours.tokens, theirs.tokens, strict=False)
    return [*(a == b for a, b in pairs), False].index(False)


async def _events(session: aiohttp.ClientSession, path: str, **body: Any) -> AsyncIterator[Any]:
    async with session.post(path, json=body | {"stream": True}) as response:
        if not response.ok:
            raise UserError(f"{path} answered {response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])


async def _ask(session: aiohttp.ClientSession, url: str, question: str) -> Reply:
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": _REPLY_TOKENS}
    settings = {"temperature": 0, "logprobs": True, "top_logprobs": 2}
    started_s, arrivals_s, scored, usage = time.monotonic(), [], [], {}
    async for event in _events(
        session, "/v1/chat/completions", **body, **settings, stream_options={"include_usage": True}
    ):
        usage = event.get("usage") or usage
        for choice in event["choices"]:
            if tokens := (choice.get("logprobs") or {}).get("content"):
                scored += [token for token in tokens if token["token"]]
                arrivals_s.append(time.monotonic())
    tops = (token["top_logprobs"] for token in scored)
    return Reply(
        [token["token"] for token in scored],
        [first["logprob"] - second["logprob"] for first, second in tops],
        usage["prompt_tokens"],
        usage["prompt_tokens_details"]["cached_tokens"],
        arrivals_s[0] - started_s,
    )


async def _stream(session: aiohttp.ClientSession, arrivals_s: list[float]) -> None:
    """One reply after another, until it is cancelled."""
    while True:
        body = {"prompt": "Once upon a time", "max_tokens": _STREAM_TOKENS, "ignore_eos": True}
        async for _ in _events(session, "/v1/completions", **body, seed=len(arrivals_s)):
            arrivals_s.append(time.monotonic())


async def _run(url: str, numbers: range) -> Run:
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as session:
        arrivals_s: list[float] = []
        streaming = asyncio.create_task(_stream(session, arrivals_s))
        while len(arrivals_s) < _REPLY_TOKENS and not streaming.done():
            await asyncio.sleep(0.05)
        del arrivals_s[:-1]
        replies = [[await _ask(session, picture(n), q) for q in _QUESTIONS] for n in numbers]
        if streaming.done():
            streaming.result()
        streaming.cancel()
        arrivals_s.append(time.monotonic())
    longest_s = max(later - earlier for earlier, later in pairwise(arrivals_s))
    return Run(replies, longest_s, len(arrivals_s) / (arrivals_s[-1] - arrivals_s[0]))


def _figures(run: Run) -> dict[str, float]:
    seconds = (replies[1] for replies in run.replies)
    return {
        "longest pause, s": run.longest_pause_s,
        "stream, events/s": run.stream_tokens_per_s,
        "first token, s": mean(replies[0].first_token_s for replies in run.replies),
        "second question, s": mean(replies[1].first_token_s for replies in run.replies),
        "of it cached": min(reply.cached_tokens / reply.prompt_tokens for reply in seconds),
    }


def _table(runs: dict[str, list[Run]]) -> str:
    figures = {name: list(map(_figures, own)) for name, own in runs.items()}
    peer = figures["llama-server"]
    rows = [["", *peer[0], "pause / llama-server's"]]
    for name, own in figures.items():
        pairs = zip(own, peer, strict=True)
        ratios = [ours["longest pause, s"] / theirs["longest pause, s"] for ours, theirs in pairs]
        rows.append([name, *(_range([run[key] for run in own]) for key in peer[0]), _range(ratios)])
    return align(rows)


def _range(values: list[float]) -> str:
    return f"{median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def _agreement(ours: list[Run], theirs: list[Run]) -> str:
    def replies(runs: list[Run]) -> list[Reply]:
        return [reply for run in runs for asked in run.replies for reply in asked]

    pairs = list(zip(replies(ours), replies(theirs), strict=True))
    equal_prompts = sum(a.prompt_tokens == b.prompt_tokens for a, b in pairs)
    lines = [
        f"{sum(a.tokens == b.tokens for a, b in pairs)} of {len(pairs)} replies are equal, "
        f"and {equal_prompts} prompts have equally many tokens."
    ]
    for a, b in pairs:
        if a.tokens != b.tokens:
            at = shared_tokens(a, b)
            margins = ", ".join(f"{one.margins[at]:.3f}" for one in (a, b) if at < len(one.margins))
            lines.append(f"  Apart from token {at}, won by {margins} nats: {''.join(a.tokens)!r}")
    return "\n".join(lines)


def _measure(options: argparse.Namespace) -> dict[str, list[Run]]:
    model = resolve_model(options.model)
    if (projector := find_projector(options.model, model, options.mmproj)) is None:
        raise UserError(f"{options.model} has no projector")
    seeing = f"--mmproj {projector}"
    contenders: dict[str, tuple[Server, int]] = {
        "own core": (Caravan(f"{seeing} --encoder-threads 1", drafts=False), 1),
        "shared cores": (Caravan(seeing, drafts=False), 2),
        "llama-server": (LlamaServer(f"{seeing} -np 2 -kvu"), 2),
    }
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for repeat in range(options.repeats):
        numbers = range(repeat * options.pictures, (repeat + 1) * options.pictures)
        for name, (server, threads) in list(contenders.items())[:: -1 if repeat % 2 else 1]:
            budget = Budget(model, model, 1, threads, _CONTEXT_TOKENS, _CONTEXT_TOKENS)
            with serving(server, budget, LOGS / f"images.{name}.log") as [url]:
                runs[name].append(asyncio.run(_run(url, numbers)))
            figures = (f"{key} {value:.3g}" for key, value in _figures(runs[name][-1]).items())
            print(f"{name} #{repeat + 1}: {'; '.join(figures)}", flush=True)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.images", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--mmproj", default="auto")
    parser.add_argument("--pictures", type=int, default=2, help="in each repeat")
    parser.add_argument("--repeats", type=int, default=3, help="each on new servers")
    options = parser.parse_args()
    if min(options.pictures, options.repeats) <= 0:
        parser.error("--pictures and --repeats must be above zero")
    runs = _measure(options)
    print(f"\n{_table(runs)}\n\n{_agreement(runs['own core'], runs['llama-server'])}")


if __name__ == "__main__":
    run_main(main)
