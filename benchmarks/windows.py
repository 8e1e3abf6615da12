"""What prefix sharing and speculation gain a sliding-window model, beside what they gain the
same weights with plain attention."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from benchmarks.command import run_main
from benchmarks.compare import describe_run
from benchmarks.interleave import Session, play_interleaved
from benchmarks.peers import LOGS, Budget, Caravan, serving
from benchmarks.ratios import Runs, paired_ratios, spread, values_of
from benchmarks.rows import DRAFT, ROWS, TARGET
from benchmarks.window_model import window_model
from caravan.cli.bench.report import align
from caravan.cli.bench.summary import Summary, summarize
from caravan.cli.bench.workloads import Objective, RunSettings, Workload, build_workload
from caravan.errors import UserError
from caravan.llama.host import physical_cpus
from caravan.llama.options import ContextOptions
from caravan.store.resolve import resolve_model

_FEATURES = {"shared": "prefix sharing", "edit": "speculation"}  # by row
_MEMORIES = ("plain", "window")
_RATE = "tokens_per_s"


def compare_gains(runs: Runs) -> str:
    """Of runs named like `plain-on` and `window-off`. Ratios are taken within each repeat."""
    rows, gains = [["", "on, tokens/s", "off, tokens/s", "speed-up"]], []
    for memory in _MEMORIES:
        on, off = runs[f"{memory}-on"], runs[f"{memory}-off"]
        gains.append(paired_ratios(on, off, _RATE))
        rates = (spread(values_of(side, _RATE), _RATE) for side in (on, off))
        rows.append([memory, *rates, spread(gains[-1])])
    ratios = [window / plain for plain, window in zip(*gains, strict=True)]
    return align([*rows, ["window / plain", "", "", spread(ratios)]])


def without_common_prefixes(workload: Workload) -> Workload:
    """Each system prompt's leading tag becomes one of its own."""
    conversations = (
        replace(one, system=f"{number:06x}{one.system[6:]}")
        for number, one in enumerate(workload.conversations)
    )
    return replace(workload, conversations=tuple(conversations))


def _sessions(
    row: str, plain: Budget, options: argparse.Namespace
) -> Iterator[tuple[str, Session]]:
    window = replace(plain, model=window_model(plain.model, options.window))
    for (memory, budget), side in product(
        zip(_MEMORIES, (plain, window), strict=True), ("on", "off")
    ):
        name, server = f"{memory}-{side}", Caravan(drafts=not options.no_draft)
        if (row, side) == ("edit", "off"):
            server = Caravan("--speculation off", drafts=False)
        session = Session(serving(server, budget, LOGS / f"{row}.{name}.log"), RunSettings())
        if (row, side) == ("shared", "off"):
            session = session._replace(rewrite=without_common_prefixes)
        yield name, session


def _measure(row: str, options: argparse.Namespace) -> Runs:
    model, draft = resolve_model(options.model), resolve_model(options.draft)
    budget = Budget(model, draft, 1, options.threads, ROWS[row].kv_cells, parallel=options.parallel)
    runs: dict[str, dict[int, Summary]] = {}

    def failed(name: str, error: UserError) -> None:
        raise UserError(f"{row} {name}: {error}")

    for repeat in range(options.repeats):
        workload = build_workload(row, scale=options.scale, seed=options.seed + repeat)
        if row == "shared":  # prompts take most of the time, so the replies must be of one length
            full = tuple(replace(one, ignore_eos=True) for one in workload.conversations)
            workload = replace(workload, conversations=full)
        sessions = dict(list(_sessions(row, budget, options))[:: -1 if repeat % 2 else 1])
        for name, replies in play_interleaved(sessions, workload, failed).items():
            summary = runs.setdefault(name, {})[repeat] = summarize(replies, Objective())
            print(f"{row} {name} #{repeat + 1}: {describe_run(summary, ROWS[row])}", flush=True)
            if summary.failures:
                failed(name, UserError("requests failed"))
    return runs


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.windows", description=__doc__)
    add = parser.add_argument
    add("--row", choices=_FEATURES, help="only this row")
    add("--model", default=f"{TARGET}:Q4_0", help="a Llama; SmolLM2's 360M or 135M is quicker")
    add("--draft", default=DRAFT, help="the draft model, which keeps its plain attention")
    add("--no-draft", action="store_true", help="speculate by lookup alone")
    add("--window", type=int, default=256, metavar="TOKENS")
    add("--parallel", type=int, default=8)
    add("--threads", type=int, default=physical_cpus())
    add("--repeats", type=int, default=3, help="each on other prompts and new servers")
    add("--scale", type=float, default=1.0, help="multiplies the number of requests")
    add("--seed", type=int, default=0, help="of the first repeat's prompts")
    options = parser.parse_args()
    if min(options.window, options.parallel, options.threads, options.repeats, options.scale) <= 0:
        parser.error("--window, --parallel, --threads, --repeats and --scale must be above zero")
    window_cells = options.window * options.parallel + ContextOptions().n_ubatch
    if window_cells >= min(ROWS[row].kv_cells for row in _FEATURES):
        parser.error("the window cache would hold the whole history: lower --window or --parallel")
    return options


def main() -> None:
    options = _parse_options()
    for row in [options.row] if options.row else _FEATURES:
        table = compare_gains(_measure(row, options))
        print(f"\n{row}: {_FEATURES[row]}\n{table}\n", flush=True)


if __name__ == "__main__":
    run_main(main)
