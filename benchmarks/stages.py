"""A model in two stages, against one node and against `llama-server --rpc`.

Each node is a network namespace whose processes are all pinned to one core. It exits with status 1
if a figure misses its aim.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import re
import secrets
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.command import run_main
from benchmarks.llama_source import llama_server, rpc_backend, rpc_server
from benchmarks.machines import two_cores
from benchmarks.ratios import spread
from benchmarks.rows import DRAFT, TARGET
from caravan.cli.bench.load import run_workload, warm_up
from caravan.cli.bench.report import align
from caravan.cli.bench.summary import Summary, summarize
from caravan.cli.bench.workloads import Objective, RunSettings, Workload, build_workload
from caravan.config.keys import TOKEN_VARIABLE
from caravan.deploy.ports import DEFAULT_PORT
from caravan.llama.slicing import layer_table
from caravan.store.resolve import resolve_model
from tests.support.nodes import Network, Node
from tests.support.server import CARAVAN, Server, wait_until

_PORT, _RPC_PORT = 8000, 50052
_CELLS, _STREAMS = 4096, 32
_DELAY_MS = 5
_WHOLE, _STAGED, _PEER = "one node", "two stages", "llama-server --rpc"
_STREAMED, _READ = f"{_STREAMS} streams, tokens/s", "a long prompt, tokens/s"
_DELAYED, _PEAK = f"one stream, {_DELAY_MS} ms links, tokens/s", "peak memory, MB"

Figures = dict[str, float]


class Aim(NamedTuple):
    figure: str
    against: str
    ratio: float

    def is_met(self, ratio: float) -> bool:
        return ratio <= self.ratio if self.figure == _PEAK else ratio >= self.ratio


_AIMS = [
    Aim(_STREAMED, _WHOLE, 1.7),
    Aim(_READ, _WHOLE, 1.7),
    Aim(_STREAMED, _PEER, 3),
    Aim(_READ, _PEER, 3),
    Aim(_DELAYED, _WHOLE, 0.85),
    Aim(_PEAK, _WHOLE, 0.6),
]


class Bench:
    def __init__(self, network: Network, options: argparse.Namespace) -> None:
        self._network, self._options = network, options
        self._model, self._draft = resolve_model(options.model), resolve_model(DRAFT)
        network.environment[TOKEN_VARIABLE] = secrets.token_hex(16)
        self._head, self._other = network.add_node(own_disk=True), network.add_node(own_disk=True)
        self._cores = dict(zip((self._head, self._other), two_cores(), strict=True))

    def measure(self, contender: str, seed: int) -> Figures:
        with self._peer() if contender == _PEER else self._caravan(contender) as server:
            asyncio.run(warm_up([server.url], RunSettings(seed=seed), _STREAMS // 8))
            figures = {_STREAMED: _play(server, self._streams(seed)).tokens_per_s}
            read = _play(server, self._prompt(seed))
            figures[_READ] = read.prompt_tokens / read.duration_s
            if contender != _PEER:
                with self._slow_wire():
                    chat = build_workload("chat", scale=0.5, seed=seed)
                    figures[_DELAYED] = _play(server, chat).tokens_per_s
                [target] = server.replicas("target")
                if stages := target["stages"]:
                    print("Layers:", *(one["end_layer"] - one["first_layer"] for one in stages))
                figures[_PEAK] = max(_peak_mb(one["pid"]) for one in stages or [target])
            return figures

    def _streams(self, seed: int) -> Workload:
        asked = build_workload("streams", scale=_STREAMS / 16, seed=seed).conversations
        length = {"max_tokens": self._options.tokens, "ignore_eos": True}
        return Workload(tuple(dataclasses.replace(one, **length) for one in asked), _STREAMS)

    def _prompt(self, seed: int) -> Workload:
        [chat] = build_workload("long", seed=seed).conversations
        text = "\n\n".join(chat.questions[0].split("\n\n")[-self._options.paragraphs :])
        return Workload((dataclasses.replace(chat, questions=(text,), max_tokens=1),), 1)

    def _pinned(self, node: Node, *command: object) -> list[object]:
        return ["taskset", "-c", self._cores[node], *command]

    @contextlib.contextmanager
    def _serving(self, *command: object, env: dict[str, str] | None = None) -> Iterator[Server]:
        server = self._head.serve(self._pinned(self._head, *command), _PORT, env)
        try:
            yield server
        except BaseException:
            print(server.output, self._other.output, file=sys.stderr)
            raise
        finally:
            server.stop()
            self._head.kill()
            self._other.kill()

    @contextlib.contextmanager
    def _caravan(self, contender: str) -> Iterator[Server]:
        stages = 2 if contender == _STAGED else 1
        flags = f"--cluster --gpus 0 --stages {stages} --kv-cells {_CELLS} --parallel {_STREAMS}"
        command = CARAVAN, "serve", self._model, "--draft", self._draft, *flags.split()
        with self._serving(*command) as server:
            if stages == 2:
                wait_until(lambda: server.healthy() or "caravan join" in server.output)
                head = f"{self._head.address}:{DEFAULT_PORT}"
                self._other.start(*self._pinned(self._other, CARAVAN, "join", head))
            server.wait_ready()
            wait_until(lambda: server.replicas("target") and server.replicas("draft"))
            yield server

    @contextlib.contextmanager
    def _peer(self) -> Iterator[Server]:
        env, address = {"GGML_BACKEND_PATH": str(rpc_backend())}, self._other.address
        command = rpc_server(), "-H", address, "-p", _RPC_PORT, "-t", 1
        self._other.start(*self._pinned(self._other, *command), env=env)
        wait_until(lambda: str(_RPC_PORT) in self._other.run("ss", "-ltn").stdout)
        # The output matrix counts as a layer. Both caches are as Caravan's is.
        remote_layers = len(layer_table(self._model).weight_bytes) // 2
        flags = f"--offline -fa on -t 1 -c {_CELLS} -np {_STREAMS} -kvu -cram 0 --port {_PORT}"
        # `-ot` matches no tensor. It has the server load its backends, which `--rpc` needs first.
        flags += f" -ot ^$=CPU --rpc {address}:{_RPC_PORT} -ngl {remote_layers}"
        with self._serving(llama_server(), "-m", self._model, *flags.split(), env=env) as server:
            wait_until(server.healthy, 600)
            yield server

    @contextlib.contextmanager
    def _slow_wire(self) -> Iterator[None]:
        """Every packet between the two nodes is late, Ray's too."""
        nodes = self._head, self._other
        command = sys.executable, "-m", "benchmarks.delay", *(n.port for n in nodes), _DELAY_MS
        with subprocess.Popen(
            self._network.switch.inside(*command), stdout=subprocess.PIPE
        ) as wire:
            try:
                if not (wire.stdout and wire.stdout.readline()):
                    raise SystemExit("The slow wire did not start.")
                for node in nodes:
                    node.cut_off()  # from the bridge, which leaves only the wire
                yield
            finally:
                for node in nodes:
                    node.reconnect()
                wire.kill()


def _play(server: Server, workload: Workload) -> Summary:
    replies = asyncio.run(run_workload([server.url], workload, RunSettings(timeout_s=1800)))
    if (summary := summarize(replies, Objective())).failures:
        raise SystemExit(f"Requests failed: {summary.errors}")
    return summary


def _peak_mb(pid: int) -> float:
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kilobytes) * 1024 / 1e6


def _report(runs: dict[str, list[Figures]]) -> bool:
    rows, is_met = [["", _STAGED, "against", "", "ratio", "aim"]], True
    for aim in (aim for aim in _AIMS if aim.against in runs):
        ours, theirs = ([run[aim.figure] for run in runs[name]] for name in (_STAGED, aim.against))
        ratios = [over / under for over, under in zip(ours, theirs, strict=True)]
        figures = f"{median(ours):.1f}", aim.against, f"{median(theirs):.1f}"
        rows.append([aim.figure, *figures, spread(ratios), f"{aim.ratio:g}"])
        is_met &= aim.is_met(median(ratios))
    print(align(rows))
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stages", description=__doc__)
    parser.add_argument("--model", default=f"{TARGET}:Q4_0")
    parser.add_argument("--tokens", type=int, default=32, help="in each stream's reply")
    parser.add_argument("--paragraphs", type=int, default=16, help="of the long prompt")
    parser.add_argument("--repeats", type=int, default=3, help="each on new servers")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    runs: dict[str, list[Figures]] = {_WHOLE: [], _STAGED: []}
    if not options.no_peer:
        runs[_PEER] = []
    with Network() as network:
        bench = Bench(network, options)
        for repeat in range(options.repeats):
            for name in list(runs)[:: -1 if repeat % 2 else 1]:
                runs[name].append(figures := bench.measure(name, repeat))
                told = "; ".join(f"{figure} {value:.1f}" for figure, value in figures.items())
                print(f"{name} #{repeat + 1}: {told}", flush=True)
    return 0 if _report(runs) else 1


if __name__ == "__main__":
    run_main(main)
