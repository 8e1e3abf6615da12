"""A row's runs, set against each other."""

from collections.abc import Mapping, Sequence
from statistics import median

from caravan.cli.bench.report import FIGURES, align, format_figure
from caravan.cli.bench.summary import Summary

# By contender, then by repeat: the runs of one repeat had the same prompts.
Runs = Mapping[str, Mapping[int, Summary]]

PEER_PROGRAMS = ("llama", "ik", "python")  # with which their contenders' names begin


def compare_runs(runs: Runs, figures: Sequence[str]) -> str:
    """Each contender's figures, then Caravan's ratios, as `median (lowest to highest)`."""
    rows = [["", *(FIGURES[figure][0] for figure in figures)]]
    for name, repeats in runs.items():
        failures = sum(summary.failures for summary in repeats.values())
        title = f"{name} [{failures} failed]" if failures else name
        rows.append([title, *(spread(values_of(repeats, f), f) for f in figures)])
    peers = (best_peer(runs, figures[0], program) for program in PEER_PROGRAMS)
    for baseline in (*peers, "caravan-off", "bare-loop"):
        for name in runs:
            if baseline in runs and name.startswith("caravan") and name != baseline:
                cells = (spread(paired_ratios(runs[name], runs[baseline], f)) for f in figures)
                rows.append([f"{name} / {baseline}", *cells])
    return align(rows)


def best_peer(runs: Runs, figure: str, program: str) -> str | None:
    """The program's settings with the best median, of those that failed the fewest requests."""
    sign = 1 if figure.endswith("_ms") else -1
    ranks = {
        name: (max(summary.failures for summary in repeats.values()), sign * median(values))
        for name, repeats in runs.items()
        if name.startswith(program) and (values := values_of(repeats, figure))
    }
    return min(ranks, key=ranks.__getitem__, default=None)


def paired_ratios(
    ours: Mapping[int, Summary], theirs: Mapping[int, Summary], figure: str
) -> list[float]:
    """Ratios within each repeat, in which the prompts and the machine's drift cancel."""
    pairs = ((getattr(ours[r], figure), getattr(theirs[r], figure)) for r in ours if r in theirs)
    return [over / under for over, under in pairs if over is not None and under]


def values_of(repeats: Mapping[int, Summary], figure: str) -> list[float]:
    return [value for run in repeats.values() if (value := getattr(run, figure)) is not None]


def spread(values: Sequence[float], figure: str | None = None) -> str:
    if not values:
        return "-"
    middle, low, high = (
        format_figure(figure, value) if figure else f"{value:.2f}x"
        for value in (median(values), min(values), max(values))
    )
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"
