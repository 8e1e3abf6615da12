"""Serves a real model to clients that often leave, and checks that nothing is held or grows."""

import argparse
import asyncio
import contextlib
import random
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import psutil
import yaml

from benchmarks.command import run_main
from tests.support.server import Server, serve, title, wait_until
from tests.support.streams import Stream, open_session

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
_CLIENTS, _SEATS = 12, 8  # so that some leave from the queue
_SAMPLE_S = 2.0
_FLAT_MB, _FLAT_SHARE = 4.0, 0.02  # a process may grow by the larger of these
_WORDS = "rain bread chess bees ships glass maps salt owls clocks tea wool jazz coal ice kites"


def make_request(rng: random.Random) -> dict[str, Any]:
    words = _WORDS.split()
    shared = f"Notes on {rng.choice(words)}. " * 8
    request = {
        "prompt": shared + " ".join(rng.choices(words, k=rng.choice([2, 10, 60]))),
        "max_tokens": rng.randint(4, 48),
        "seed": rng.getrandbits(32),
        "stream": rng.random() < 0.8,
        "cache_salt": "",
    }
    extras: list[dict[str, Any]] = [
        {},
        {"n": 2},
        {"logprobs": 3},
        {"stop": [".", ","]},
        {"guided_regex": f"( [a-z]+){{{rng.randint(2, 60)}}}"},
    ]
    return request | rng.choice(extras)


async def load(url: str, seconds: float, seed: int) -> Counter[str]:
    rng, ends = random.Random(seed), Counter[str]()
    until_s = time.monotonic() + seconds
    async with open_session() as session:

        async def client() -> None:
            while time.monotonic() < until_s:
                stream = Stream(**make_request(rng))
                reading = asyncio.create_task(stream.read(session, url))
                leaves = rng.choice(["never", "never", "by the clock", "after some text"])
                if leaves == "by the clock":
                    await asyncio.wait([reading], timeout=rng.uniform(0, 3))
                elif leaves == "after some text":
                    while not (stream.texts or reading.done()):
                        await asyncio.wait([reading], timeout=0.05)
                else:
                    await reading
                if reading.cancel():
                    ends["left in mid-stream" if stream.texts else "left before any text"] += 1
                else:
                    ends["completed" if reading.result().done else "failed"] += 1

        await asyncio.gather(*(client() for _ in range(_CLIENTS)))
    return ends


def name_of(process: psutil.Process) -> str:
    label = title(process)
    name = label[5:].split(".")[0] if label.startswith("ray::") else process.name()
    return f"{name} ({process.pid})"


async def watch(server: Server, samples_mb: dict[str, list[float]]) -> None:
    names = {process: name_of(process) for process in server.processes()}
    while True:
        for process, name in names.items():
            samples_mb[name].append(process.memory_info().rss / 1e6)
        await asyncio.sleep(_SAMPLE_S)


async def soak(server: Server, seconds: float, seed: int) -> bool:
    samples_mb: dict[str, list[float]] = defaultdict(list)
    watcher = asyncio.create_task(watch(server, samples_mb))
    ends = await load(server.url, seconds, seed)
    if watcher.done():
        watcher.result()  # a process has died
    watcher.cancel()
    print(", ".join(f"{number} {end}" for end, number in sorted(ends.items())))

    print("Resident MB, as the median of each fifth of the run. Caches fill in the first two.")
    flat = True
    for name, series in sorted(samples_mb.items()):
        fifth = len(series) // 5
        medians = [statistics.median(series[i * fifth : (i + 1) * fifth]) for i in range(5)]
        grew = medians[4] - medians[2] > max(_FLAT_MB, _FLAT_SHARE * medians[2])
        flat &= not grew
        print(f"  {name:48}", *(f"{mb:7.1f}" for mb in medians), "GREW" * grew)
    return flat and not ends["failed"] and ends["left in mid-stream"] > 0


def held(server: Server) -> int:
    status = server.get("/cluster").json()
    fields = "kv_used_cells", "running", "waiting"
    in_replicas = sum(replica[field] for replica in status["replicas"] for field in fields)
    return int(in_replicas + sum(status["queued"].values()))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10.0)
    parser.add_argument("--model", default=_MODEL)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # Caches small enough to fill early, and to be evicted from for the rest of the run.
    sizes = {"threads": 1, "parallel": _SEATS, "kv_cells": 2048, "ram_cache_mb": 64}
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "soak.yaml")
        config.write_text(yaml.safe_dump({"models": [{"model": options.model} | sizes]}))
        with serve("--config", config) as server:
            passed = asyncio.run(soak(server, 60 * options.minutes, options.seed))
            with contextlib.suppress(AssertionError):
                wait_until(lambda: not held(server), 10)
            print(f"Cells, sequences and queued requests still held: {(left := held(server))}")
    return 0 if passed and not left else 1


if __name__ == "__main__":
    run_main(main)
