"""Lines of 4, 8 and 16 stages, simulated: the real engine and division, on scripted backends.

A stage takes its layers' share of the model's measured decode times. Links carry 1 Gb/s.
"""

import argparse

import numpy as np

from benchmarks import curves
from benchmarks.rows import TARGET
from caravan.cli.bench.report import align
from caravan.cluster.costs import warm_up
from caravan.cluster.messages import Sequence
from caravan.cluster.stages.division import LayerTable, StageDevice, divide
from caravan.llama.slicing import layer_table
from caravan.store.resolve import resolve_model
from tests.support.scripted import Harness, ScriptedBackend
from tests.support.scripted_line import LineHarness

_MODEL = f"{TARGET}:Q4_0"
_LINK_BYTES_PER_MS, _LINK_LATENCY_MS = 125_000, 0.25
_LIMITS = {"cells": 1 << 16, "parallel": 128, "sequence_ids": 256, "output_rows": 512}
# How many requests there are, and the tokens of each one's prompt and reply.
_WORK = {
    "one stream": (1, 16, 128),
    "32 streams": (32, 16, 128),
    "128 streams": (128, 16, 128),
    "a 4,000-token prompt": (1, 4000, 1),
}


def _shares(table: LayerTable, stages: int) -> list[float]:
    layers = divide(table, [StageDevice(1 << 40, 1.0)] * stages, _LIMITS["cells"])
    work = [sum(table.work_bytes[layer] for layer in own) for own in layers]
    work[-1] += table.output_work_bytes
    return [part / sum(work) for part in work]


def _time_ms(table: LayerTable, stages: int, work: tuple[int, int, int]) -> float:
    cost = curves.measured(_MODEL)
    if stages == 1:
        harness = Harness(ScriptedBackend(cost=cost, **_LIMITS), speculation="off")
        warm_up(harness.backend, harness.engine.costs, harness.clock)
    else:
        link = _LINK_LATENCY_MS, 4 * table.width / _LINK_BYTES_PER_MS
        harness = LineHarness(_shares(table, stages), None, cost, link, _LIMITS, speculation="off")
        warm_up(harness.line, harness.engine.costs, harness.clock)
    count, prompt_tokens, reply_tokens = work
    prompts = np.random.default_rng(0).integers(1, 64, (count, prompt_tokens)).tolist()
    started_ms = harness.clock()
    harness.run(*(Sequence(str(n), prompt, reply_tokens) for n, prompt in enumerate(prompts)))
    return float(harness.clock() - started_ms)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_lines", description=__doc__)
    parser.add_argument("--stages", type=int, nargs="+", default=[2, 4, 8, 16])
    options, table = parser.parse_args(), layer_table(resolve_model(_MODEL))
    whole_ms = [_time_ms(table, 1, work) for work in _WORK.values()]
    rows = [["Simulated speed over one node's", "at best", *_WORK]]
    for stages in options.stages:
        pairs = zip(whole_ms, _WORK.values(), strict=True)
        ratios = [1 / max(_shares(table, stages))]
        ratios += (ms / _time_ms(table, stages, work) for ms, work in pairs)
        rows.append([f"{stages} stages", *(f"{ratio:.2f}" for ratio in ratios)])
    print(align(rows))


if __name__ == "__main__":
    main()
