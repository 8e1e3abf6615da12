"""Streams requests while a target, a draft, the router or Serve's controller dies or hangs.

Each text must equal that of an undisturbed run of the same request. The engines are scripted,
unless `--real` is given. The seed fixes the requests, and each fault's time, kind and role.
"""

import argparse
import asyncio
import contextlib
import random
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from signal import SIGKILL, SIGSTOP
from typing import Any

import psutil

from benchmarks.command import run_main
from tests.support.scripted_cluster import scripted_cluster
from tests.support.server import Server, serve, title, wait_until
from tests.support.streams import Stream, open_session

_CLIENTS = 32
_STEP_MS, _TOKEN_MS = 40.0, 0.05
_ROLES = "Target", "Target", "Target", "Draft", "Router", "Controller"
_HANG_SHARE = 0.25
_REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_request(rng: random.Random) -> dict[str, Any]:
    request = {
        "prompt": [rng.randrange(40, 120) for _ in range(rng.choice([4, 60, 600]))],
        "max_tokens": rng.randint(8, 160),
        "seed": rng.getrandbits(32),
        "temperature": rng.choice([0, 0.7, 1]),
    }
    extras: list[dict[str, Any]] = [
        {},
        {"n": 3},
        {"stop": ["Q", "~"]},
        {"presence_penalty": 1, "repeat_penalty": 1.2},
        {"guided_regex": r"(<item>[a-z]{12}</item>){6}"},
    ]
    return request | rng.choice(extras)


async def run_all(url: str, requests: list[dict[str, Any]]) -> list[Stream]:
    streams = [Stream(**request) for request in requests]
    remaining = iter(streams)
    async with open_session() as session:

        async def client() -> None:
            for stream in remaining:
                await stream.read(session, url)

        await asyncio.gather(*(client() for _ in range(_CLIENTS)))
    return streams


def _processes(server: Server, role: str) -> list[psutil.Process]:
    """Even those that are still loading, or that hang."""
    name = "ServeController" if role == "Controller" else f"{role}Actor"
    return sorted((p for p in server.processes() if name in title(p)), key=lambda p: p.pid)


async def inject_faults(
    server: Server, rng: random.Random, mean_s: float, faults: Counter[str]
) -> None:
    while True:
        await asyncio.sleep(rng.uniform(0.4, 1.6) * mean_s)
        role, which, hangs = rng.choice(_ROLES), rng.random(), rng.random() < _HANG_SHARE
        if victims := _processes(server, role):
            with contextlib.suppress(psutil.NoSuchProcess):
                victims[int(which * len(victims))].send_signal(SIGSTOP if hangs else SIGKILL)
                faults[f"{role.lower()}s {'stopped' if hangs else 'killed'}"] += 1


async def measure(
    server: Server, options: argparse.Namespace, slow_down: Callable[[], None] = lambda: None
) -> bool:
    rng = random.Random(options.seed)
    requests = [make_request(rng) for _ in range(options.requests)]
    expected = [stream.outcome for stream in await run_all(server.url, requests)]
    slow_down()
    faults: Counter[str] = Counter()
    killer = asyncio.create_task(inject_faults(server, rng, options.every_s, faults))
    started_s = time.monotonic()
    streams = await run_all(server.url, requests)
    if killer.done():
        killer.result()
    killer.cancel()

    failed = [stream for stream in streams if not stream.done]
    changed = sum(s.done and s.outcome != e for s, e in zip(streams, expected, strict=True))
    victims = ", ".join(f"{number} {fault}" for fault, number in sorted(faults.items()))
    print(
        f"{len(streams)} streams in {time.monotonic() - started_s:.0f} s; {victims or 'no fault'}"
    )
    print(f"{len(failed)} failed, {changed} differ from the undisturbed run")
    for cause, number in Counter(str(stream.error) for stream in failed).items():
        print(f"  {number} x {cause}")
    return bool(faults) and not failed and not changed


def _wait_until_whole(server: Server, targets: int) -> None:
    def is_whole() -> bool:
        hung = any(process.status() == psutil.STATUS_STOPPED for process in server.processes())
        cells = [target["kv_used_cells"] for target in server.replicas("target")]
        return not hung and cells == [0] * targets and bool(server.replicas("draft"))

    wait_until(is_whole, 180)
    print("Every replica is back, nothing hangs, and no target holds a cell")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every-s", type=float, default=5.0, help="the mean time between faults")
    parser.add_argument("--real", action="store_true", help="SmolLM2-135M, and a draft")
    options = parser.parse_args()
    if options.real:
        models = f"{_REAL_MODEL}:Q8_0", "--draft", f"{_REAL_MODEL}:Q4_0"
        with serve(*models, "--replicas", 2, "--threads", 1, "--ctx-size", 2048) as server:
            passed = asyncio.run(measure(server, options))
            _wait_until_whole(server, targets=2)
    else:
        with scripted_cluster(replicas=3, draft=True) as cluster:
            slow_down = partial(cluster.cues.pace, _STEP_MS, _TOKEN_MS)
            passed = asyncio.run(measure(cluster.server, options, slow_down))
            _wait_until_whole(cluster.server, targets=3)
    return 0 if passed else 1


if __name__ == "__main__":
    run_main(main)
