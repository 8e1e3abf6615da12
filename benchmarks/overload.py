"""Goodput as the load rises to ten times capacity, and a stream's pause when its target is killed.

The engines are scripted and their steps sleep, so the cores are left to what is measured: the
ingress, the router, Ray and the client.
"""

import argparse
import asyncio
import os
import random
import signal
import statistics
import time
from collections import Counter

from benchmarks.command import run_main
from tests.support.scripted_cluster import ScriptedCluster, scripted_cluster
from tests.support.streams import Stream, all_go_on, open_session

_TARGETS, _SEATS, _QUEUE = 2, 8, 16
_STEP_MS, _REPLY_TOKENS = 25.0, 40
_CAPACITY_PER_S = _TARGETS * _SEATS * 1000 / (_STEP_MS * _REPLY_TOKENS)
_LOADS = 1, 2, 10  # times that capacity
_GOOD_WITHIN_S = 4.0  # a reply takes 1 s at best
_WARM_UP_S = 3.0
_LEAST_SHARE_OF_PEAK = 0.9
_LONGEST_PAUSE_S = 2.0


async def goodput_per_s(url: str, load: int, seconds: float) -> float:
    """Poisson arrivals that never retry. Counts good replies that end after the warm-up."""
    rng = random.Random(load)
    async with open_session() as session:
        tasks = []
        opens_s = time.monotonic() + _WARM_UP_S
        due_s, closes_s = time.monotonic(), opens_s + seconds
        while (due_s := due_s + rng.expovariate(load * _CAPACITY_PER_S)) < closes_s:
            await asyncio.sleep(due_s - time.monotonic())
            prompt = [rng.randrange(40, 120) for _ in range(64)]
            stream = Stream(prompt=prompt, max_tokens=_REPLY_TOKENS)
            tasks.append(asyncio.create_task(stream.read(session, url)))
        streams = await asyncio.gather(*tasks)
    refused = [s for s in streams if s.status in (429, 503) and "retry-after" in s.headers]
    if broken := Counter(str(s.error) for s in set(streams) - set(refused) if not s.done):
        raise SystemExit(f"Neither answered nor refused: {dict(broken)}")
    served = [s for s in streams if s.done and opens_s <= s.ended_s < closes_s]
    if not served:
        raise SystemExit(f"No reply ended within {seconds:g} s at {load}x; is the machine busy?")
    good = sum(s.ended_s - s.started_s <= _GOOD_WITHIN_S for s in served)
    reply_s = statistics.median(s.ended_s - s.started_s for s in served)
    refusal_ms = 1000 * statistics.median([s.ended_s - s.started_s for s in refused] or [0])
    print(
        f"{load:2d}x: {len(streams) / (_WARM_UP_S + seconds):5.1f} offered/s, "
        f"{good / seconds:4.1f} good/s (median {reply_s:.2f} s), "
        f"{len(refused)} refused (median {refusal_ms:.0f} ms)"
    )
    return good / seconds


def pause_s(cluster: ScriptedCluster, kill_all: bool) -> float:
    """The longest gap between tokens in any of the streams, with one kill among them."""
    cluster.at_rest(_TARGETS).cues.pace(_STEP_MS)
    streams = all_go_on([cluster.stream(max_tokens=2000) for _ in range(_SEATS)])
    for target in cluster.ready():
        if kill_all or target["id"] == streams[0].replica:
            os.kill(target["pid"], signal.SIGKILL)
    all_go_on(streams, 5)
    for stream in streams:
        stream.disconnect()
    return float(max(stream.longest_pause_s for stream in streams))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overload", description=__doc__)
    parser.add_argument("--seconds", type=float, default=15.0, help="at each load")
    parser.add_argument("--kills", type=int, default=5, help="of each kind")
    options = parser.parse_args()
    router = {"max_queued": _QUEUE}
    with scripted_cluster(replicas=_TARGETS, parallel=_SEATS, router=router) as cluster:
        cluster.cues.pace(_STEP_MS)
        url = cluster.server.url
        rates = [asyncio.run(goodput_per_s(url, load, options.seconds)) for load in _LOADS]
        share = rates[-1] / max(rates)
        print(f"Goodput at {_LOADS[-1]}x is {share:.0%} of the peak")
        longest_s = 0.0
        for kill_all, case in ((False, "another target has room"), (True, "no target is left")):
            pauses_s = [pause_s(cluster, kill_all) for _ in range(options.kills)]
            median_s, longest_s = statistics.median(pauses_s), max(longest_s, *pauses_s)
            print(f"Pause when {case}: median {median_s:.2f} s, longest {max(pauses_s):.2f} s")
    return 0 if share >= _LEAST_SHARE_OF_PEAK and longest_s < _LONGEST_PAUSE_S else 1


if __name__ == "__main__":
    run_main(main)
