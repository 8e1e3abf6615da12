"""`caravan batch`: a file of requests, against a running server."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from caravan.cli import options
from caravan.errors import UserError
from caravan.terminal import count, one_line, print_json

if TYPE_CHECKING:
    from caravan.cli.batch.batch_run import BatchRun

SUMMARY = "run a file of requests"
DESCRIPTION = """Run a file of requests in OpenAI's batch format against a running server.
After an interruption, the same command does what is left. A line of INPUT is like:

  {"custom_id": "1", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hi"}}"""
EXAMPLES = """
  caravan batch requests.jsonl results.jsonl
  zcat requests.jsonl.gz | caravan batch - results.jsonl --url http://gpu-box:8000
"""
_MAX_CONCURRENCY = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="INPUT", help="a JSONL file, or - for standard input")
    add("output", metavar="OUTPUT", type=Path, help="a JSONL file, to which results are added")
    add(
        "--concurrency",
        type=options.number(
            int, lambda value: 0 < value <= _MAX_CONCURRENCY, f"from 1 to {_MAX_CONCURRENCY}"
        ),
        metavar="N",
        help="requests at once (default: twice what the cluster runs)",
    )
    add("--json", action="store_true", help="print the totals, and every bad line")
    options.add_server_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from caravan.cli.batch.batch_run import BatchRun
    from caravan.cli.batch.results import errors_path

    if arguments.output.name in ("", "-", ".."):
        raise UserError("OUTPUT should name a file: a run resumes from it")
    batch = BatchRun(options.connect(arguments), arguments.input, arguments.output)
    try:
        batch.run(arguments.concurrency)
    finally:
        if batch.started or batch.bad_lines:
            _summarize(batch, arguments)
    faults = [f"{count(len(batch.bad_lines), 'bad line')} skipped"] if batch.bad_lines else []
    if batch.totals.failed:
        listed = errors_path(arguments.output)
        faults.append(f"{count(batch.totals.failed, 'request')} failed, as {listed} lists")
    if faults:
        raise UserError(f"{'; '.join(faults)}. The same command tries only those again")


def _summarize(batch: "BatchRun", arguments: argparse.Namespace) -> None:
    from dataclasses import asdict

    totals = batch.totals
    if arguments.json:
        bad_lines = [{"line": line, "message": message} for line, message in batch.bad_lines]
        print_json(asdict(totals) | {"bad_lines": bad_lines})
    elif batch.started:
        earlier = f", {totals.resumed:,} from an earlier run" if totals.resumed else ""
        done = totals.resumed + totals.succeeded
        summary = (
            f"{arguments.output} has {done:,} of {count(totals.requests, 'result')}{earlier}."
            f" This run generated {count(totals.completion_tokens, 'token')}"
            f" in {totals.elapsed_s:.1f} s."
        )
        print(one_line(summary))
    if totals.resumed + totals.succeeded + totals.failed < totals.requests:
        print("The same command resumes the run.", file=sys.stderr)
