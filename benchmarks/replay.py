"""Replays what the real models said through the real engine, on a simulated clock.

Only decodes take time there, so a replay on the measured cost curves gives the ideal speed-up
that a row can reach, free of noise and of the host's share.
"""

import argparse
import pickle
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from benchmarks import curves
from benchmarks.bare import first_prompt
from benchmarks.decodes import open_backend
from benchmarks.llama_source import TOOLS
from benchmarks.rows import DRAFT, ROWS
from caravan import Context, LlamaBatch
from caravan.actors.worker import clock_ms
from caravan.chat.model import ChatModel
from caravan.cli.bench.workloads import build_workload
from caravan.cluster.costs import warm_up
from caravan.cluster.messages import Sequence
from caravan.cluster.sampling.settings import Sampling
from caravan.llama.host import physical_cpus
from tests.support.drafting import draft_engine, link_engine
from tests.support.scripted import Harness, ScriptedBackend

_KEPT_LOGITS = 64
_POSITION_BITS = 20
_GAMMAS = (1, 2, 3, 5, 7, 15)


@dataclass
class Trace:
    request: Sequence
    output: list[int]
    # The draft model's largest logits before each token of the output.
    draft_tokens: np.ndarray
    draft_logits: np.ndarray


def record(row_name: str, temperature: float, seed: int, threads: int) -> tuple[int, list[Trace]]:
    """The vocabulary's size, and a trace for each request of the row's workload."""
    row = ROWS[row_name]
    target = open_backend(row.model, threads, cells=4096)
    chat = ChatModel(target.model.vocabulary, target.model.chat_template())
    requests = []
    for n, each in enumerate(
        build_workload(row.workload, scale=row.scale, seed=seed).conversations
    ):
        prompt = first_prompt(chat, each)
        sampling = Sampling(seed=n, temperature=temperature)
        requests.append(Sequence(f"{seed}-{n}", prompt, each.max_tokens, sampling))
    outputs = Harness(target, clock_ms, speculation="off").run(*requests)

    traces = []
    with Context(open_backend(DRAFT, threads, cells=512).model, n_threads=threads) as drafter:
        for request, output in zip(requests, outputs, strict=True):
            batch = LlamaBatch(len(request.prompt) + len(output))
            batch.extend(request.prompt + output[:-1], 0, 0, len(output))
            drafter.clear()
            logits = drafter.decode_batch(batch)
            tokens = np.argpartition(logits, -_KEPT_LOGITS)[:, -_KEPT_LOGITS:].copy()
            traces.append(Trace(request, output, tokens, np.take_along_axis(logits, tokens, 1)))
    return target.limits.vocabulary_size, traces


class _Script:
    """Logits by trace and position. A prompt's first token is replaced by its trace's number.

    Once a draft has left the text, its later tokens are rejected whatever they are, so it goes on
    with the logits recorded for their positions.
    """

    def __init__(self, vocabulary: int, traces: list[Trace], drafts: bool) -> None:
        self.vocabulary = vocabulary
        self._traces = traces
        self._drafts = drafts

    @staticmethod
    def digest(before: int, token: int) -> int:
        return (before or token << _POSITION_BITS) + 1

    def row(self, digest: int, token: int) -> int:
        return digest

    def logits(self, rows: list[int]) -> np.ndarray:
        logits = np.full((len(rows), self.vocabulary), -np.inf, np.float32)
        for row, digest in zip(logits, rows, strict=True):
            number, length = divmod(digest, 1 << _POSITION_BITS)
            trace = self._traces[number - 1]
            index = min(max(length - len(trace.request.prompt), 0), len(trace.output) - 1)
            if self._drafts:
                row[trace.draft_tokens[index]] = trace.draft_logits[index]
            else:
                row[trace.output[index]] = 0.0
        return logits


@dataclass(frozen=True)
class Device:
    target: curves.Cost
    draft: curves.Cost
    shares_device: bool = True
    round_trip_ms: float = 0.0


def replay(
    vocabulary: int, traces: list[Trace], device: Device, speculation: str | int, clients: int
) -> float:
    """Tokens per second after the first, for each stream."""
    limits = {"cells": 8192, "ctx_size": 2048, "sequence_ids": 64}
    backend = ScriptedBackend(_Script(vocabulary, traces, False), cost=device.target, **limits)
    harness = Harness(backend, speculation=speculation)
    warm_up(backend, harness.engine.costs, harness.clock)
    if speculation != "off":
        engine, drafter = draft_engine(_Script(vocabulary, traces, True), device.draft, **limits)
        warm_up(drafter, engine.costs, drafter.clock)
        link = {"shares_device": device.shares_device, "round_trip_ms": device.round_trip_ms}
        link_engine(harness, engine, drafter, **link)
    requests = [
        replace(trace.request, prompt=[n, *trace.request.prompt[1:]], max_tokens=len(trace.output))
        for n, trace in enumerate(traces, 1)
    ]
    for start in range(0, len(requests), clients):
        harness.run(*requests[start : start + clients])
    tokens = sum(len(output) - 1 for output in harness.outputs.values())
    return 1000 * tokens / sum(times[-1] - times[0] for times in harness.times_ms.values())


def recording(
    row_name: str, temperature: float, seed: int, threads: int
) -> tuple[int, list[Trace]]:
    path = TOOLS / "traces" / f"{row_name}-{temperature}-{seed}.pickle"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        size, traces = record(row_name, temperature, seed, threads)
        path.write_bytes(pickle.dumps((size, [vars(trace) for trace in traces])))
    size, fields = pickle.loads(path.read_bytes())
    return size, [Trace(**each) for each in fields]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("rows", nargs="+", choices=["chat", "chat-f16", "edit", "streams"])
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--repeats", type=int, default=3, help="as in benchmarks.compare")
    parser.add_argument("--scale", type=float, default=1.0, help="up to 1: the first requests only")
    parser.add_argument("--threads", type=int, default=physical_cpus(), help="for recording")
    parser.add_argument("--gpu", action="store_true", help="on an assumed, nearly flat cost curve")
    options = parser.parse_args()
    for name in options.rows:
        device = Device(curves.measured(ROWS[name].model), curves.measured(DRAFT))
        if options.gpu:
            device = Device(curves.nearly_flat(10.0), curves.nearly_flat(1.0), False, 2.0)
        clients = build_workload(ROWS[name].workload).clients
        runs = [
            recording(name, options.temperature, seed, options.threads)
            for seed in range(options.repeats)
        ]
        runs = [(size, traces[: round(len(traces) * options.scale)]) for size, traces in runs]
        plain = [replay(*run, device, "off", clients) for run in runs]
        print(f"{name}, simulated, over speculation off:", end="")
        for speculation in ("auto", *_GAMMAS):
            speeds = [replay(*run, device, speculation, clients) for run in runs]
            print(f"  {speculation} {np.mean(np.divide(speeds, plain)):.2f}", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
