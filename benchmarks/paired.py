"""Two settings of Caravan on one stream, for a machine whose speed drifts from minute to minute.

Both servers stay up, and each prompt goes to one and then to the other. So each run also bears the
other server's idling, and the ratio leaves out what a draft pool costs at rest.
"""

import argparse
import asyncio
from contextlib import ExitStack
from dataclasses import replace
from math import log, sqrt
from statistics import stdev

from benchmarks.compare import LOGS, budget_of
from benchmarks.peers import serving
from benchmarks.rows import DRAFT, ROWS
from caravan.actors.host import physical_cpus
from caravan.deploy.bench.client import Reply
from caravan.deploy.bench.load import run_workload, warm_up
from caravan.deploy.bench.plan import Objective, Settings
from caravan.deploy.bench.summary import summarize
from caravan.deploy.bench.workloads import build_workload


def speed(replies: list[Reply]) -> float:
    summary = summarize(replies, Objective())
    if summary.failures or not summary.decode_tokens_per_s:
        raise SystemExit(f"A request failed or gave one token: {summary.errors}")
    return summary.decode_tokens_per_s


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paired", description=__doc__)
    parser.add_argument("row", choices=["chat", "chat-f16", "edit", "useless"])
    parser.add_argument("--against", default="caravan-off", help="or a gamma, as in caravan-3")
    parser.add_argument("--temperature", type=float, nargs="+", default=[0.0])
    parser.add_argument("--scale", type=float, default=1.0)
    options = parser.parse_args()
    row, names = ROWS[options.row], ["caravan", options.against]
    budget = budget_of(row, row.model, DRAFT, physical_cpus())
    LOGS.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        urls = {}
        for name in names:
            server = (row.contenders | row.alternatives)[name]
            urls[name] = stack.enter_context(serving(server, budget, LOGS / f"paired.{name}.log"))
            asyncio.run(warm_up(urls[name], Settings()))
        for seed, temperature in enumerate(options.temperature):
            settings = Settings(temperature=temperature, seed=seed)
            workload = build_workload(row.workload, scale=row.scale * options.scale, seed=seed)
            replies: dict[str, list[Reply]] = {name: [] for name in names}
            for turn, conversation in enumerate(workload.conversations):
                one = replace(workload, conversations=(conversation,))
                for name in names[:: -1 if turn % 2 else 1]:
                    replies[name] += asyncio.run(run_workload(urls[name], one, settings))
            ours, theirs = replies.values()
            logs = [log(speed([a]) / speed([b])) for a, b in zip(ours, theirs, strict=True)]
            error = stdev(logs) / sqrt(len(logs)) if len(logs) > 1 else float("nan")
            print(
                f"{options.row} at {temperature:g}: {speed(ours):.1f} against {speed(theirs):.1f} "
                f"tokens/s after the first, {speed(ours) / speed(theirs):.2f}x "
                f"(standard error {error:.0%} over {len(logs)} prompts)"
            )


if __name__ == "__main__":
    main()
