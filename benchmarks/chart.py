"""Draws Caravan's ratio to `llama-server` in each row, from the JSON of `benchmarks.compare`."""

import argparse
import json
from collections import defaultdict
from dataclasses import fields
from pathlib import Path
from statistics import median

from benchmarks.ratios import best_peer, compare_runs, paired_ratios
from benchmarks.rows import ROWS
from caravan.cli.bench.summary import Summary

_LEFT_PX, _UNIT_PX, _LINE_PX, _WIDTH_PX = 90, 110, 30, 760

RunsByRow = dict[str, dict[str, dict[int, Summary]]]


def read_runs(paths: list[Path]) -> RunsByRow:
    runs: RunsByRow = defaultdict(lambda: defaultdict(dict))
    for path in paths:
        for run in json.loads(path.read_text(encoding="utf-8"))["runs"]:
            summary = Summary(**{field.name: run[field.name] for field in fields(Summary)})
            runs[run["row"]][run["contender"]][run["seed"]] = summary
    return runs


def speedups(runs: RunsByRow) -> dict[str, list[float]]:
    """Above one is better, so a ratio of times is turned over."""
    found = {}
    for name, row in ROWS.items():
        figure = row.figures[0]
        if "caravan" in runs.get(name, ()) and (peer := best_peer(runs[name], figure, "llama")):
            ratios = paired_ratios(runs[name]["caravan"], runs[name][peer], figure)
            found[name] = [1 / r if figure.endswith("_ms") else r for r in ratios]
    return found


def draw(ratios: dict[str, list[float]]) -> str:
    def x(ratio: float) -> int:
        return _LEFT_PX + round(_UNIT_PX * ratio)

    shapes = ['<text x="8" y="20">Times better than llama-server; a dot for each run</text>']
    y = _LINE_PX
    for name, values in ratios.items():
        y, middle = y + _LINE_PX, median(values)
        colour = "#56b4e9" if middle >= 1 else "#e69f00"
        shapes += [
            f'<text x="8" y="{y}">{name}</text>',
            f'<path d="M{_LEFT_PX} {y - 5}H{x(middle)}" stroke="{colour}" stroke-width="18"/>',
            *(f'<circle cx="{x(value)}" cy="{y - 5}" r="3"/>' for value in values),
            f'<text x="{x(max(1, *values)) + 10}" y="{y}">{middle:.2f}</text>',
        ]
    shapes.append(f'<path d="M{x(1)} {_LINE_PX + 8}V{y + 12}" stroke="black"/>')
    size = f'width="{_WIDTH_PX}" height="{y + _LINE_PX}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--output", type=Path, required=True, metavar="SVG")
    options = parser.parse_args()
    runs = read_runs(options.runs)
    for name, contenders in runs.items():
        print(f"{name}\n{compare_runs(contenders, ROWS[name].figures)}\n")
    options.output.write_text(draw(speedups(runs)), encoding="utf-8")


if __name__ == "__main__":
    main()
