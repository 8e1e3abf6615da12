"""The router: its own speed, and its policies over real engines on a simulated clock."""

import argparse
import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import get_args

import numpy as np
from msgspec import msgpack

from benchmarks import curves
from benchmarks.rows import TARGET
from caravan.cluster.costs import warm_up
from caravan.cluster.engine.engine import Engine
from caravan.cluster.kv.prefixes import BLOCK_TOKENS, Prefix
from caravan.cluster.messages import Progress, Sequence
from caravan.cluster.routing.messages import Assignment, Policy, Report, RouteRequest
from caravan.cluster.routing.router import Router
from caravan.cluster.sampling.settings import Sampling
from caravan.cluster.status import ReplicaStatus
from tests.support.scripted import Script, ScriptedBackend

_CELLS = 8192
_BYTES_PER_CELL = 196_608  # SmolLM2-1.7B
_NETWORK_BYTES_PER_MS = 200_000
_CHATS_PER_REPLICA = 4
_TURNS = 4
_REPLY_TOKENS = 24


def _identity(number: int, cells: int = _CELLS) -> ReplicaStatus:
    sizes = {"ctx_size": cells, "parallel": 16, "kv_total_cells": cells}
    return ReplicaStatus(str(number), "target", "m", "", 0, "cpu", **sizes)


class _Replica:
    def __init__(self, number: int, script: Script, emit: Callable[[list[Progress]], None]) -> None:
        cost = curves.measured(f"{TARGET}:Q4_0")
        backend = ScriptedBackend(script, cost=cost, cells=_CELLS, bytes_per_cell=_BYTES_PER_CELL)
        self.clock = backend.clock
        self.engine = Engine(backend, emit, self.clock, speculation="off")
        warm_up(backend, self.engine.costs, self.clock)
        self.clock.now_ms = 0.0
        self.identity = _identity(number)
        self.reports = 0
        self.received: list[str] = []
        self.stepping = False


class Simulation:
    """Chats of four turns, each under one of a few 600-token system prompts."""

    def __init__(self, replicas: int, policy: Policy) -> None:
        self._rng = np.random.default_rng(0)
        self._event_queue: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._now_ms = 0.0
        self._router = Router(policy, max_queued=1 << 20)
        self._emitted: list[Progress] = []
        script = Script()
        self._replicas = [_Replica(n, script, self._emitted.extend) for n in range(replicas)]
        self._running: dict[str, tuple[Sequence, list[int], int, float]] = {}
        self.first_token_ms: list[float] = []
        self.moves = 0
        for replica in self._replicas:
            self._report(replica)
        systems = [self._text(600) for _ in range(max(2, replicas // 4))]
        for _ in range(_CHATS_PER_REPLICA * replicas):
            opening = systems[self._rng.integers(len(systems))] + self._text(150)
            self._at(self._rng.uniform(0, 10_000), partial(self._send, opening, 1))

    def run(self) -> str:
        while self._event_queue:
            self._now_ms, _, action = heapq.heappop(self._event_queue)
            action()
        assert not self._running
        totals = [replica.engine.totals for replica in self._replicas]
        speed = 1000 * sum(t.generated_tokens for t in totals) / self._now_ms / len(totals)
        cached = sum(t.cached_tokens for t in totals) / sum(t.prompt_tokens for t in totals)
        middle, slow = np.percentile(self.first_token_ms, [50, 99]) / 1000
        return (
            f"{speed:.2f} tokens/s a replica, {cached:.0%} of prompt tokens cached, "
            f"first token {middle:.1f} s (p99 {slow:.1f} s), {self.moves} KV moves"
        )

    def _text(self, n_tokens: int) -> list[int]:
        return self._rng.integers(1, 64, n_tokens).tolist()

    def _at(self, when_ms: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._event_queue, (when_ms, next(self._order), action))

    def _send(self, prompt: list[int], turn: int) -> None:
        sequence = Sequence(str(next(self._order)), prompt, _REPLY_TOKENS, Sampling(temperature=0))
        self._running[sequence.id] = sequence, [], turn, self._now_ms
        self._deliver(
            self._router.route(RouteRequest.of(sequence.id, "m", [sequence]), self._now_ms)
        )

    def _deliver(self, assignments: list[tuple[str, Assignment]]) -> None:
        for name, assignment in assignments:
            sequence, offered, delay_ms = self._running[name][0], None, 0.0
            if assignment.donor:
                cache = self._replicas[int(assignment.donor)].engine.cache
                if offered := cache.export(Prefix("", sequence.prompt)):
                    delay_ms = len(offered.tokens) * _BYTES_PER_CELL / _NETWORK_BYTES_PER_MS
                    self.moves += 1
            replica = self._replicas[int(assignment.target)]
            self._at(self._now_ms + delay_ms, partial(self._submit, replica, sequence, offered))

    def _submit(self, replica: _Replica, sequence: Sequence, offered: object) -> None:
        replica.engine.add(sequence, offered=offered)
        replica.received.append(sequence.id)
        if not replica.stepping:
            self._step(replica)

    def _step(self, replica: _Replica) -> None:
        replica.stepping = bool(replica.engine.sequences)
        if replica.stepping:
            replica.clock.now_ms = self._now_ms
            replica.engine.step()
            events = self._emitted.copy()
            self._emitted.clear()
            self._at(replica.clock.now_ms, partial(self._stepped, replica, events))

    def _stepped(self, replica: _Replica, events: list[Progress]) -> None:
        for event in events:
            sequence, output, turn, sent_ms = self._running[event.id]
            if not output:
                self.first_token_ms.append(self._now_ms - sent_ms)
            output += event.tokens
            if event.finish:
                del self._running[event.id]
                if turn < _TURNS:
                    again = partial(self._send, sequence.prompt + output + self._text(20), turn + 1)
                    self._at(self._now_ms + self._rng.uniform(0, 2000), again)
        self._report(replica)
        self._step(replica)

    def _report(self, replica: _Replica) -> None:
        report = replica.engine.report(replica.identity, snapshot=not replica.reports)
        replica.reports += 1
        report.number, report.received, replica.received = replica.reports, replica.received, []
        self._router.report(report, self._now_ms)
        self._deliver(self._router.dispatch("m", self._now_ms))


def _route_requests(count: int, prompt_tokens: int) -> Iterator[bytes]:
    """Half of each prompt is one of 500 shared prefixes."""
    rng, half = np.random.default_rng(0), prompt_tokens // BLOCK_TOKENS // 2
    shared = rng.integers(1 << 62, size=(500, half)).tolist()
    for n in range(count):
        hashes = shared[rng.integers(500)] + rng.integers(1 << 62, size=half + 1).tolist()
        yield msgpack.encode(RouteRequest(str(n), "m", hashes, prompt_tokens, 128))


def router_speed(replicas: int = 256, count: int = 20_000, prompt_tokens: int = 4000) -> str:
    """Each assignment is answered by the target's report of what it cached and evicted."""
    cells, router = 8 * prompt_tokens, Router()
    decode_request = msgpack.Decoder(RouteRequest).decode
    decode_report = msgpack.Decoder(Report).decode
    speeds = {"step_ms": 30.0, "token_ms": 5.0, "bytes_per_cell": _BYTES_PER_CELL}
    for n in range(replicas):
        router.report(Report(_identity(n, cells), snapshot=True, **speeds), 0)
    held: list[deque[list[int]]] = [deque() for _ in range(replicas)]
    numbers = [0] * replicas
    assign_s = report_s = 0.0
    most_blocks = 0
    for payload in list(_route_requests(count, prompt_tokens)):
        started_s = time.perf_counter()
        request = decode_request(payload)
        ((_, assignment),) = router.route(request, 0)
        assign_s += time.perf_counter() - started_s

        n = int(assignment.target)
        before = set().union(*held[n])
        held[n].append(request.hashes)
        if len(held[n]) > cells // prompt_tokens:
            held[n].popleft()
        after, status = set().union(*held[n]), _identity(n, cells)
        status.kv_cached_cells = len(after) * BLOCK_TOKENS
        numbers[n] += 1
        changes = {"added": list(after - before), "removed": list(before - after)}
        payload = msgpack.encode(
            Report(status, numbers[n], received=[request.id], **changes, **speeds)
        )
        started_s = time.perf_counter()
        router.report(decode_report(payload), 0)
        report_s += time.perf_counter() - started_s
        most_blocks = max(most_blocks, router.pools["m"].known_blocks)
    return (
        f"{count / assign_s:.0f} assignments/s, or {count / (assign_s + report_s):.0f} with their "
        f"reports; at most {most_blocks} blocks known, of {replicas * cells // BLOCK_TOKENS} "
        "that the caches hold"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.routing", description=__doc__)
    parser.add_argument("what", choices=["speed", "policies"])
    parser.add_argument("--replicas", type=int, nargs="+", default=[8, 64, 256])
    options = parser.parse_args()
    if options.what == "speed":
        print(router_speed(max(options.replicas)))
        return
    for replicas, policy in itertools.product(options.replicas, get_args(Policy)):
        print(f"simulated, {replicas} replicas, {policy}: {Simulation(replicas, policy).run()}")


if __name__ == "__main__":
    main()
