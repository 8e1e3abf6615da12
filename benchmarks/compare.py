"""Runs Caravan and its peers in alternation, one server at a time, and compares them."""

import argparse
import asyncio
import fnmatch
import json
import platform
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.bare import BareLoop
from benchmarks.command import run_main
from benchmarks.compact_json import with_compact_json
from benchmarks.interleave import Player, Session, play_interleaved
from benchmarks.peers import LOGS, Budget, LlamaServer, PythonServer, Server, serving
from benchmarks.ratios import compare_runs
from benchmarks.rows import DRAFT, ROWS, Contender, Row
from benchmarks.useless_draft import useless_draft
from benchmarks.window_model import window_model
from caravan.cli.bench.client import TimedReply
from caravan.cli.bench.load import run_workload, warm_up
from caravan.cli.bench.report import FIGURES, format_figure, plot
from caravan.cli.bench.summary import Summary, summarize
from caravan.cli.bench.workloads import Objective, RunSettings, build_workload
from caravan.errors import UserError
from caravan.llama.host import physical_cpus
from caravan.store.resolve import resolve_model


class Comparison:
    """Keeps the JSON file current after every run, so that an interruption loses one at most."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.records: list[dict[str, Any]] = []
        self.plotted: dict[str, dict[str, Summary]] = {}
        self.complete = True

    def run_row(self, row_name: str) -> None:
        row = ROWS[row_name]
        options = self.options
        budget = self._budget(row)
        contenders = _choose_contenders(row, options.only)
        if options.ik_server and not options.only:
            contenders = contenders | row.ik_contenders
        runs: dict[str, dict[int, Summary]] = {name: {} for name in contenders}
        for repeat in range(options.repeats):
            # Every other repeat runs backwards, so that a drifting machine favours nobody.
            ordered = dict(list(contenders.items())[:: -1 if repeat % 2 else 1])
            for name, replies in self._play(row_name, ordered, budget, options.seed + repeat):
                summary = runs[name][repeat] = summarize(replies, Objective())
                print(f"{row_name} {name} #{repeat + 1}: {describe_run(summary, row)}", flush=True)
                self._record(row_name, name, contenders[name].commands(budget), repeat, summary)
        print(f"\n{row_name}\n{compare_runs(runs, row.figures)}\n", flush=True)
        if self.options.plot and any(runs.values()):
            self.plotted[row_name] = {
                name: _middle_run(list(repeats.values()), row.figures[0])
                for name, repeats in runs.items()
                if repeats
            }
            self.options.plot.write_text(plot(self.plotted), encoding="utf-8")

    def _budget(self, row: Row) -> Budget:
        draft = resolve_model(self.options.draft)
        growth = max(1, round(self.options.scale)) if row.cells_follow_scale else 1
        model, window = resolve_model(self.options.model or row.model), self.options.window
        return Budget(
            model=window_model(model, window) if window else model,
            draft=useless_draft(draft) if row.useless_draft else draft,
            replicas=row.replicas,
            threads=max(1, self.options.threads // row.replicas),
            kv_cells=row.kv_cells * growth,
            ctx_size=min(row.ctx_size, row.kv_cells * growth),
            ik_server=self.options.ik_server,
        )

    def _play(
        self, row_name: str, contenders: dict[str, Contender], budget: Budget, seed: int
    ) -> Iterator[tuple[str, list[TimedReply]]]:
        row = ROWS[row_name]
        workload = build_workload(row.workload, scale=row.scale * self.options.scale, seed=seed)
        settings = RunSettings(temperature=self.options.temperature, seed=seed)
        sessions = {
            name: _session(contender, budget, settings, LOGS / f"{row_name}.{name}.log")
            for name, contender in contenders.items()
            if not isinstance(contender, BareLoop)
        }

        def failed(name: str, error: UserError) -> None:
            print(f"{row_name} {name}: {error}", flush=True)
            self.complete = False

        if workload.clients == 1 and self.options.interleave:
            loops: dict[str, Player] = {
                name: partial(contender.play, budget=budget)
                for name, contender in contenders.items()
                if isinstance(contender, BareLoop)
            }
            yield from play_interleaved(sessions, workload, failed, loops).items()
            return
        for name, contender in contenders.items():
            if isinstance(contender, BareLoop):
                yield name, contender.play(workload, budget)
                continue
            server, own, rewrite = sessions[name]
            try:
                with server as urls:
                    asyncio.run(warm_up(urls, own, clients=budget.replicas // len(urls)))
                    replies = asyncio.run(run_workload(urls, rewrite(workload), own))
            except UserError as error:
                failed(name, error)
            else:
                yield name, replies

    def _record(
        self, row_name: str, name: str, commands: list[list[str]], repeat: int, summary: Summary
    ) -> None:
        self.records.append(
            {
                "row": row_name,
                "contender": name,
                "commands": commands,
                "scale": ROWS[row_name].scale * self.options.scale,
                "seed": self.options.seed + repeat,
                "temperature": self.options.temperature,
                **asdict(summary),
            }
        )
        if self.options.json:
            machine = {"platform": platform.platform(), "cores": physical_cpus()}
            document = json.dumps({"machine": machine, "runs": self.records}, indent=2)
            self.options.json.write_text(document + "\n", encoding="utf-8")


def _session(server: Server, budget: Budget, settings: RunSettings, log: Path) -> Session:
    own = replace(settings, chunks_are_tokens=isinstance(server, PythonServer))
    if isinstance(server, LlamaServer) and server.compact_json:
        return Session(serving(server, budget, log), own, with_compact_json)
    return Session(serving(server, budget, log), own)


def _choose_contenders(row: Row, patterns: list[str]) -> dict[str, Contender]:
    if not patterns:
        return row.contenders
    known = row.contenders | row.ik_contenders | row.alternatives
    return {name: known[name] for pattern in patterns for name in fnmatch.filter(known, pattern)}


def _middle_run(runs: list[Summary], figure: str) -> Summary:
    return sorted(runs, key=lambda run: getattr(run, figure) or 0)[len(runs) // 2]


def describe_run(summary: Summary, row: Row) -> str:
    shown = dict.fromkeys([*row.figures, "first_token_median_ms", "cached_share", "duration_s"])
    parts = [f"{FIGURES[name][0]} {format_figure(name, getattr(summary, name))}" for name in shown]
    if summary.drafted_tokens:
        parts.append(f"accepted {summary.accepted_tokens} of {summary.drafted_tokens}")
    parts += [f"{times} FAILED: {error}" for error, times in summary.errors.items()]
    return " | ".join(parts)


def _parse_options() -> argparse.Namespace:
    listing = [
        f"  {name}: {' '.join(row.contenders)}"
        f" [{' '.join(other for other in row.alternatives if other not in row.contenders)}]"
        for name, row in ROWS.items()
    ]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare",
        description=__doc__,
        epilog="\n".join(["rows, their contenders, [and those that need --only]:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="+", choices=[*ROWS, "all"], metavar="ROW", help="a row below, or all")
    add("--repeats", type=int, default=3, help="runs of each contender, each on other prompts")
    add("--only", type=lambda text: text.split(","), default=[], help="as in caravan,llama-*")
    add("--model", help="a target instead of the row's")
    add("--window", type=int, metavar="TOKENS", help="give the target a sliding window")
    add("--draft", default=DRAFT, help="the draft model")
    add("--ik-server", type=Path, metavar="PATH", help="also run ik_llama.cpp's llama-server")
    add("--threads", type=int, default=physical_cpus(), help="shared among the replicas")
    add("--temperature", type=float, default=0.0)
    add("--scale", type=float, default=1.0, help="multiplies the number of requests")
    add("--seed", type=int, default=0, help="of the first repeat's prompts")
    add("--interleave", action="store_true", help="on one stream, alternate after every prompt")
    add("--json", type=Path, metavar="FILE", help="write every run's figures")
    add("--plot", type=Path, metavar="FILE", help="draw each contender's median run as SVG")
    options = parser.parse_args()
    if min(options.repeats, options.threads, options.scale) <= 0:
        parser.error("--repeats, --threads and --scale must be above zero")
    if options.window is not None and options.window <= 0:
        parser.error("--window must be above zero")
    if "all" in options.rows:
        options.rows = list(ROWS)
    for pattern in options.only:
        if not any(_choose_contenders(ROWS[name], [pattern]) for name in options.rows):
            parser.error(f"no contender of these rows matches {pattern!r}; --help lists them")
    return options


def main() -> int:
    options = _parse_options()
    comparison = Comparison(options)
    for row_name in options.rows:
        comparison.run_row(row_name)
    return 0 if comparison.complete else 1


if __name__ == "__main__":
    run_main(main)
