"""Streams requests while a random target, draft or router is killed every few seconds.

The engines are scripted, so each text must equal that of an undisturbed run of the same request.
The seed fixes the requests, the times between kills and each victim's role.
"""

import argparse
import asyncio
import contextlib
import random
import sys
import time
from collections import Counter
from typing import Any

import psutil

from tests.support.scripted_cluster import ScriptedCluster, scripted_cluster
from tests.support.streams import Stream, open_session

_CLIENTS = 32
_STEP_MS, _TOKEN_MS = 40.0, 0.05
_KILL_EVERY_S = 1.0, 4.0
_ROLES = "Target", "Target", "Draft", "Router"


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


async def kill_for_ever(cluster: ScriptedCluster, rng: random.Random, kills: Counter[str]) -> None:
    while True:
        await asyncio.sleep(rng.uniform(*_KILL_EVERY_S))
        role, which = rng.choice(_ROLES), rng.random()
        if actors := cluster.actors(role):
            with contextlib.suppress(psutil.NoSuchProcess):
                actors[int(which * len(actors))].kill()
                kills[role.lower()] += 1


async def measure(cluster: ScriptedCluster, count: int, seed: int) -> bool:
    rng = random.Random(seed)
    requests = [make_request(rng) for _ in range(count)]
    expected = [stream.outcome for stream in await run_all(cluster.server.url, requests)]

    cluster.cues.pace(_STEP_MS, _TOKEN_MS)
    kills: Counter[str] = Counter()
    killer = asyncio.create_task(kill_for_ever(cluster, rng, kills))
    started_s = time.monotonic()
    streams = await run_all(cluster.server.url, requests)
    if killer.done():
        killer.result()
    killer.cancel()

    failed = [stream for stream in streams if not stream.done]
    changed = sum(s.done and s.outcome != e for s, e in zip(streams, expected, strict=True))
    victims = ", ".join(f"{number} {role}s" for role, number in sorted(kills.items()))
    print(f"{count} streams in {time.monotonic() - started_s:.0f} s; killed {victims or 'nothing'}")
    print(f"{len(failed)} failed, {changed} differ from the undisturbed run")
    for cause, number in Counter(str(stream.error) for stream in failed).items():
        print(f"  {number} x {cause}")
    return bool(kills) and not failed and not changed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with scripted_cluster(replicas=3, draft=True) as cluster:
        passed = asyncio.run(measure(cluster, options.requests, options.seed))
        cluster.at_rest(targets=3, drafts=1)
        print("Every replica is back, and no target holds a cell")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
