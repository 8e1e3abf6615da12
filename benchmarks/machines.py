"""Tokens per second of two one-core replicas on separate Ray nodes, against one.

The nodes are `caravan serve --cluster` and `caravan join` on loopback, each pinned to a core with
all its processes. The second joins and leaves between runs. Each replica gets as many streams.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import os
import secrets
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.command import run_main
from caravan.cli.bench.load import run_workload, warm_up
from caravan.cli.bench.summary import summarize
from caravan.cli.bench.workloads import Objective, RunSettings, Workload, build_workload
from caravan.config.keys import TOKEN_VARIABLE
from caravan.deploy.ports import NodeAddress
from caravan.store.resolve import resolve_model
from tests.support.server import CARAVAN, Server, free_block, free_port, wait_until

_AIM = 1.8
_STREAMS = 8  # for each replica
_ROUNDS = 2  # requests of each stream


def two_cores() -> list[int]:
    """Not two hardware threads of one."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    if len(cores) < 2:
        raise SystemExit("This needs two cores.")
    return list(cores.values())[:2]


@contextlib.contextmanager
def node(core: int, address: NodeAddress, port: int, *arguments: object) -> Iterator[Server]:
    command = ["taskset", "-c", core, CARAVAN, *arguments, "--node-address", address]
    server = Server(command, port)
    try:
        yield server
    finally:
        server.stop()


def tokens_per_s(server: Server, replicas: int, tokens: int, seed: int) -> float:
    wait_until(lambda: server.healthy() and len(server.replicas("target")) == replicas)
    clients, settings = _STREAMS * replicas, RunSettings(seed=seed)
    asyncio.run(warm_up([server.url], settings, clients))
    asked = build_workload("streams", scale=_ROUNDS * clients / 16, seed=seed).conversations
    equal = tuple(dataclasses.replace(c, max_tokens=tokens, ignore_eos=True) for c in asked)
    replies = asyncio.run(run_workload([server.url], Workload(equal, clients), settings))
    summary = summarize(replies, Objective())
    if summary.failures:
        raise SystemExit(f"Requests failed: {summary.errors}")
    print(f"{replicas} of 2 nodes: {summary.tokens_per_s:6.1f} tokens/s", flush=True)
    return summary.tokens_per_s


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.machines", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0")
    parser.add_argument("--tokens", type=int, default=48, help="in each reply")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    (first, second), head, port = two_cores(), free_block(), free_port()
    os.environ[TOKEN_VARIABLE] = secrets.token_hex(16)
    flags = f"--cluster --port {port} --gpus 0 --kv-cells 4096 --speculation off".split()
    ratios = []
    with node(first, head, port, "serve", resolve_model(options.model), *flags) as server:
        server.wait_ready()
        for repeat in range(options.repeats):
            one = tokens_per_s(server, 1, options.tokens, 2 * repeat)
            with node(second, free_block(), port, "join", head) as member:
                wait_until(lambda: member.healthy() and "Joined" in member.output)
                ratios.append(tokens_per_s(server, 2, options.tokens, 2 * repeat + 1) / one)
    ratio = statistics.median(ratios)
    print(f"Two nodes give {ratio:.2f} times one ({min(ratios):.2f} to {max(ratios):.2f})")
    return 0 if ratio >= _AIM else 1


if __name__ == "__main__":
    run_main(main)
