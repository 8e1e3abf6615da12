"""Summaries as a text table and as an SVG plot."""

from collections.abc import Mapping, Sequence
from html import escape

from caravan.cli.bench.summary import Summary

# A field of Summary: its label and its format.
FIGURES = {
    "requests": ("requests", ".0f"),
    "failures": ("failures", ".0f"),
    "duration_s": ("duration, s", ".1f"),
    "prompt_tokens": ("prompt tokens", ".0f"),
    "completion_tokens": ("completion tokens", ".0f"),
    "tokens_per_s": ("tokens/s", ".1f"),
    "decode_tokens_per_s": ("tokens/s after the first", ".1f"),
    "requests_per_s": ("requests/s", ".3f"),
    "goodput_per_s": ("goodput, requests/s", ".3f"),
    "first_token_median_ms": ("first token median, ms", ".0f"),
    "first_token_p99_ms": ("first token p99, ms", ".0f"),
    "inter_token_median_ms": ("inter-token median, ms", ".1f"),
    "inter_token_p99_ms": ("inter-token p99, ms", ".1f"),
    "cached_share": ("cached, of prompt", ".1%"),
    "reusable_cached_share": ("cached, of reusable", ".1%"),
    "drafted_tokens": ("drafted tokens", ".0f"),
    "accepted_tokens": ("accepted tokens", ".0f"),
}
_PLOTTED = ("tokens_per_s", "first_token_median_ms", "inter_token_p99_ms", "goodput_per_s")
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_LINE_PX, _CHARACTER_PX, _BAR_PX, _VALUE_PX = 22, 8, 360, 80


def format_figure(name: str, value: float | None) -> str:
    return "-" if value is None else format(value, FIGURES[name][1])


def align(rows: Sequence[Sequence[str]]) -> str:
    """The first column to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def table(summaries: Mapping[str, Summary]) -> str:
    """A column for each summary, and under them the causes of any failures."""
    rows = [["", *summaries]]
    for name, (label, _) in FIGURES.items():
        rows.append([label, *(format_figure(name, getattr(s, name)) for s in summaries.values())])
    failures = [
        f"{title}: {times} failed: {error!r}"
        for title, summary in summaries.items()
        for error, times in summary.errors.items()
    ]
    return "\n".join([align(rows), *failures])


def plot(groups: Mapping[str, Mapping[str, Summary]]) -> str:
    """For each group and main figure, a panel with a bar for each of the group's summaries."""
    left_px = _CHARACTER_PX * (3 + max(len(title) for group in groups.values() for title in group))
    shapes, y_px = [], 0
    for heading, summaries in groups.items():
        for name in _PLOTTED:
            y_px += _LINE_PX * 3 // 2
            caption = escape(f"{heading}: {FIGURES[name][0]}")
            shapes.append(f'<text x="8" y="{y_px}" font-weight="bold">{caption}</text>')
            values = {title: getattr(summary, name) for title, summary in summaries.items()}
            largest = max(value or 0 for value in values.values()) or 1
            for index, (title, value) in enumerate(values.items()):
                y_px += _LINE_PX
                bar_px = round(_BAR_PX * (value or 0) / largest)
                shapes += [
                    f'<text x="16" y="{y_px}">{escape(title)}</text>',
                    f'<rect x="{left_px}" y="{y_px - 13}" width="{bar_px}" height="16" '
                    f'fill="{_COLOURS[index % len(_COLOURS)]}"/>',
                    f'<text x="{left_px + bar_px + 6}" y="{y_px}">'
                    f"{format_figure(name, value)}</text>",
                ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{left_px + _BAR_PX + _VALUE_PX}" '
            f'height="{y_px + _LINE_PX}" font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )
