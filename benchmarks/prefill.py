"""Inter-token time while long prompts arrive: one core for each role, against two mixed replicas.

Both servers get `caravan bench`'s `stall` workload with the same seeds, and take turns going first.
"""

import argparse
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.command import run_main
from benchmarks.interleave import Session, play_interleaved
from benchmarks.peers import LOGS, Budget, Caravan, replicas_of, serving
from benchmarks.ratios import Runs, paired_ratios, spread, values_of
from caravan.cli.bench.report import FIGURES, align
from caravan.cli.bench.summary import Summary, summarize
from caravan.cli.bench.workloads import Objective, RunSettings, build_workload
from caravan.errors import UserError
from caravan.store.resolve import resolve_model
from tests.support.server import wait_until

_AIM = 0.5  # of the mixed replicas' p99 inter-token time
# Each has two replicas. The later flag overrides the budget's number.
_FLAGS = {"mixed": "", "apart": "--replicas 1 --prefill-replicas 1"}
_FIGURES = (
    *("inter_token_p99_ms", "inter_token_median_ms"),
    *("first_token_median_ms", "first_token_p99_ms", "tokens_per_s"),
)


@contextmanager
def _serving(name: str, model: Path, speculation: str) -> Iterator[list[str]]:
    budget = Budget(model, model, replicas=2, threads=1, kv_cells=8192)
    server = Caravan(f"{_FLAGS[name]} --gpus 0 --speculation {speculation}", drafts=False)
    with serving(server, budget, LOGS / f"prefill.{name}.log") as urls:
        yield urls
        # The router lists no replica until it has heard from it since the server was suspended.
        wait_until(lambda: len(replicas_of(urls[0])) == budget.replicas)
        replicas = replicas_of(urls[0])
        done, failed = (sum(r[f"handovers_{n}"] for r in replicas) for n in ("received", "failed"))
        if name == "apart":
            print(f"{done} prompts were handed over, and {failed} hand-overs failed")
            if not done:
                raise UserError("every prompt was read in place, so the figures compare nothing")


def _fail(name: str, error: UserError) -> None:
    raise UserError(f"{name}: {error}")


def _measure(options: argparse.Namespace) -> Runs:
    model = resolve_model(options.model)
    summaries: dict[str, dict[int, Summary]] = {name: {} for name in _FLAGS}
    for seed in range(options.repeats):
        sessions = {
            name: Session(_serving(name, model, options.speculation), RunSettings(seed=seed))
            for name in list(_FLAGS)[:: -1 if seed % 2 else 1]
        }
        workload = build_workload("stall", scale=options.scale, seed=seed)
        for name, replies in play_interleaved(sessions, workload, _fail).items():
            summary = summarize(replies, Objective())
            if summary.failures:
                raise UserError(f"{name}: requests failed: {summary.errors}")
            summaries[name][seed] = summary
            print(f"{name}: p99 inter-token time {summary.inter_token_p99_ms:.0f} ms", flush=True)
    return summaries


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.prefill", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_0")
    add("--scale", type=float, default=1.0, help="at 1, four streams and three long prompts")
    add("--speculation", default="off", help="as for `caravan serve`, on both servers")
    add("--repeats", type=int, default=3)
    options = parser.parse_args()
    if min(options.scale, options.repeats) <= 0:
        parser.error("--scale and --repeats must be above zero")
    summaries = _measure(options)
    ratios = {f: paired_ratios(summaries["apart"], summaries["mixed"], f) for f in _FIGURES}
    rows = [["", *_FLAGS, "ratio"]]
    for figure, each in ratios.items():
        sides = (spread(values_of(summaries[name], figure), figure) for name in _FLAGS)
        rows.append([FIGURES[figure][0], *sides, spread(each)])
    print(f"\n{align(rows)}")
    print(f"The goal for the first ratio is at most {_AIM}.")
    return int(statistics.median(ratios["inter_token_p99_ms"]) > _AIM)


if __name__ == "__main__":
    run_main(main)
