"""How much sooner a long conversation's first token comes after a restart with a disk cache."""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
import urllib.request
from http.client import HTTPResponse
from pathlib import Path
from typing import NamedTuple

from benchmarks.command import run_main
from benchmarks.peers import LOGS, Budget, Caravan, serving
from caravan.errors import UserError
from caravan.llama.host import physical_cpus
from caravan.store.resolve import resolve_model

_WORDS = "the a river stone garden window letter morning found kept near under old small".split()  # noqa: SIM905
_MESSAGE_WORDS, _TEMPLATE_TOKENS = 95, 5  # Each of those words is one token.
_WANTED_RATIO = 10

Messages = list[dict[str, str]]


class FirstToken(NamedTuple):
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    reply: str

    def __str__(self) -> str:
        return f"{self.seconds:.3f} s ({self.cached_tokens} of {self.prompt_tokens} tokens cached)"


def _conversation(n_tokens: int, seed: int) -> Messages:
    rng = random.Random(seed)
    n_messages = n_tokens // (_MESSAGE_WORDS + _TEMPLATE_TOKENS) | 1
    texts = (" ".join(rng.choices(_WORDS, k=_MESSAGE_WORDS)) for _ in range(n_messages))
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def _post(url: str, body: dict[str, object]) -> HTTPResponse:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    response: HTTPResponse = opener.open(request, timeout=600)
    return response


def _ask(url: str, messages: Messages) -> FirstToken:
    body: dict[str, object] = {"messages": messages, "max_tokens": 8, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    started_s, first_s, reply, usage = time.perf_counter(), None, "", None
    with _post(f"{url}/v1/chat/completions", body) as response:
        for event in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
            usage = event.get("usage") or usage
            for choice in event.get("choices", []):
                if text := choice["delta"].get("content"):
                    first_s, reply = first_s or time.perf_counter() - started_s, reply + text
    if first_s is None or usage is None:
        raise UserError("a reply had no text or did not end")
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return FirstToken(first_s, usage["prompt_tokens"], cached, reply)


def _wait_for_entries(folder: Path, count: int) -> None:
    deadline_s = time.monotonic() + 30
    while len(list(folder.glob("*.caravan-kv"))) < count:
        if time.monotonic() > deadline_s:
            raise UserError("the server did not write every conversation to disk")
        time.sleep(0.1)


def _leave_page_cache(folder: Path) -> None:
    """The entries then come from the disk itself, as after a reboot."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file)
            if sys.platform == "linux":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _measure(options: argparse.Namespace, folder: Path) -> list[float]:
    model, cells = resolve_model(options.model), options.tokens + 1024
    budget = Budget(model, model, 1, options.threads, cells, ctx_size=cells, parallel=4)
    server = Caravan(f"--disk-cache {folder}", drafts=False)
    talks = [_conversation(options.tokens, seed) for seed in range(options.repeats)]
    # A greeting comes first, so that neither side pays for a server's first request.
    greeting = [{"role": "user", "content": "Hello! " * 32}]
    with serving(server, budget, LOGS / "disk_cache.cold.log") as (url,):
        _ask(url, greeting)
        colds = []
        for talk in talks:
            colds.append(_ask(url, talk))
            _wait_for_entries(folder, 1 + len(colds))  # The greeting has one too.
    if options.drop_page_cache:
        _leave_page_cache(folder)
    ratios = []
    with serving(server, budget, LOGS / "disk_cache.restarted.log") as (url,):
        _ask(url, greeting)
        for talk, cold in zip(talks, colds, strict=True):
            said = {"role": "assistant", "content": cold.reply}
            warm = _ask(url, [*talk, said, {"role": "user", "content": "And what came next?"}])
            ratios.append(cold.seconds / warm.seconds)
            print(f"cold {cold}; next turn after a restart {warm}: {ratios[-1]:.1f}x", flush=True)
    return ratios


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.disk_cache", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0")
    add("--tokens", type=int, default=4000, help="about how long each conversation is")
    add("--repeats", type=int, default=3, help="how many conversations")
    add("--threads", type=int, default=physical_cpus())
    add("--folder", type=Path, default=LOGS, help="on the disk to measure; it is left as it was")
    add("--drop-page-cache", action="store_true", help="read the disk itself, as after a reboot")
    options = parser.parse_args()
    if min(options.tokens, options.repeats, options.threads) <= 0:
        parser.error("--tokens, --repeats and --threads must be above zero")
    LOGS.mkdir(parents=True, exist_ok=True)
    if not options.folder.is_dir():
        parser.error(f"--folder: {options.folder} is not a folder")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        ratio = statistics.median(_measure(options, Path(folder)))
    print(f"The median first token comes {ratio:.1f}x sooner; the goal is {_WANTED_RATIO}x.")
    return int(ratio < _WANTED_RATIO)


if __name__ == "__main__":
    run_main(main)
