"""What the cluster around the engines costs: streaming, the first token, and growth with the work.

The engines are scripted and their steps sleep, so the cores are left to what is measured.
"""

import argparse
import asyncio
import json
import statistics
import time
from typing import NamedTuple

from benchmarks.command import run_main
from tests.support.scripted_cluster import ScriptedCluster, scripted_cluster
from tests.support.server import title

_TARGETS, _SEATS = 2, 128
_STEP_MS = 10.0  # a GPU's


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    ingress_cpu_s: float
    events: int


class _Stream(asyncio.Protocol):
    """Shares the cores with the server, so it only counts the events that hold text."""

    def __init__(self, prompt: str, tokens: int) -> None:
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens}
        self._body = json.dumps(body | {"stream": True, "temperature": 0}).encode()
        self.done = asyncio.get_running_loop().create_future()
        self.events, self.first_ms = 0, 0.0
        self._tail = b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(self._body)}\r\n\r\n"
        self._sent_s = time.perf_counter()
        transport.write(head.encode() + self._body)

    def data_received(self, data: bytes) -> None:
        self.events += data.count(b'"content":"') - data.count(b'"content":""')
        if self.events and not self.first_ms:
            self.first_ms = 1000 * (time.perf_counter() - self._sent_s)
        self._tail = self._tail[-200:] + data

    def connection_lost(self, error: Exception | None) -> None:
        if b"[DONE]" in self._tail and b'"error"' not in self._tail:
            self.done.set_result(None)
        else:
            self.done.set_exception(RuntimeError(f"a stream failed: {self._tail!r}"))


def run(
    cluster: ScriptedCluster, clients: int, requests: int, prompt_words: int, tokens: int
) -> list[_Stream]:
    """Each client sends `requests`, one after another, with prompts that share nothing."""
    streams = []

    async def client() -> None:
        for _ in range(requests):
            streams.append(
                stream := _Stream(f"{time.time_ns():x}"[::-1] + " a" * prompt_words, tokens)
            )
            connect = asyncio.get_running_loop().create_connection
            await connect(lambda made=stream: made, "127.0.0.1", cluster.server.port)
            await stream.done

    async def all_clients() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(all_clients())
    return streams


def measure(cluster: ScriptedCluster, *work: int) -> Cost:
    processes = cluster.server.processes()
    ingress = [process for process in processes if "ingress" in title(process)]
    assert ingress

    def used_s() -> tuple[float, ...]:
        totals = (sum(sum(p.cpu_times()[:2]) for p in group) for group in (processes, ingress))
        return time.perf_counter(), *totals

    before = used_s()
    events = sum(stream.events for stream in run(cluster, *work))
    return Cost(*(now - then for now, then in zip(used_s(), before, strict=True)), events)


def memory_mb(cluster: ScriptedCluster) -> float:
    return sum(p.memory_full_info().pss for p in cluster.server.processes()) / 1e6


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.ingress", description=__doc__).parse_args()
    sizes = {"parallel": _SEATS, "kv_cells": 1 << 17, "ctx_size": 16_384}
    with scripted_cluster(replicas=_TARGETS, **sizes) as cluster:
        cluster.cues.pace(0.0)
        firsts_ms = [stream.first_ms for stream in run(cluster, 1, 200, 50, 2)[20:]]
        slowest_ms = statistics.quantiles(firsts_ms, n=100)[-1]
        print(
            f"First token, from an engine that takes no time: {statistics.median(firsts_ms):.1f} ms"
            f" (p99 {slowest_ms:.1f} ms)"
        )

        base = {"streams": 8, "requests": 8, "prompt": 200}
        for grown in (None, *base):
            work = [10 * size if name == grown else size for name, size in base.items()]
            cpu_s = measure(cluster, *work, 32).cpu_s
            label = f"10 times the {grown}" if grown else "8 streams of 8 requests"
            print(f"{label}: {cpu_s:.2f} s of CPU, {memory_mb(cluster):.0f} MB")

        cluster.cues.pace(_STEP_MS)
        cost = measure(cluster, _TARGETS * _SEATS, 1, 10, 600)
        print(
            f"{_TARGETS * _SEATS} connections: {cost.events / cost.wall_s:.0f} events/s, with the "
            f"ingress at {cost.ingress_cpu_s / cost.wall_s:.0%} of a core"
        )


if __name__ == "__main__":
    run_main(main)
