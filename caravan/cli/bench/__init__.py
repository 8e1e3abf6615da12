"""`caravan bench`: named workloads against any OpenAI-compatible server."""

import argparse
import json
import logging
import os
import random
from dataclasses import asdict, replace
from pathlib import Path

from caravan.cli.bench.workloads import WORKLOADS, Objective, RunSettings, build_workload
from caravan.cli.options import counting_number, hide_values, non_negative, number, url
from caravan.errors import UserError

SUMMARY = "measure OpenAI-compatible servers"
DESCRIPTION = "Measure OpenAI-compatible servers, one after another, on the same prompts."
EXAMPLES = """
  caravan bench http://127.0.0.1:8000
  caravan bench http://127.0.0.1:8000 http://127.0.0.1:8080 -w shared -w turns --plot both.svg
  caravan bench http://127.0.0.1:8000 -w streams --scale 20 --rate 5
"""
_DEFAULT_WORKLOADS = ("chat", "streams")
_MAX_SCALE = 1000

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    listing = "".join(f"  {name:10}{make.__doc__}\n" for name, make in WORKLOADS.items())
    parser.usage = "caravan bench URL... [options]"
    parser.epilog = f"workloads:\n{listing}\n{parser.epilog}"
    positive = number(float, lambda value: value > 0, "a number above 0")
    add = parser.add_argument
    add("urls", nargs="+", type=url, metavar="URL", help="a server, with or without /v1")
    add("--round-robin", action="store_true", help="treat the URLs as one server's replicas")
    add("--model", metavar="NAME", help="default: the first that the server lists")
    add("--api-key", metavar="KEY", help="sent to every URL as a bearer token")
    add("--json", type=Path, metavar="FILE", help="write the figures")
    add("--plot", type=Path, metavar="FILE", help="draw the main ones as SVG")

    load = parser.add_argument_group("the load")
    load.add_argument(
        "--workload",
        "-w",
        action="append",
        type=str.lower,
        choices=[*WORKLOADS, "all"],
        metavar="NAME",
        help=f"one from below, or all; may be repeated (default: {', '.join(_DEFAULT_WORKLOADS)})",
    )
    load.add_argument(
        "--scale",
        type=number(float, lambda value: 0 < value <= _MAX_SCALE, f"above 0, up to {_MAX_SCALE}"),
        default=1.0,
        metavar="X",
        help="multiplies the number of conversations",
    )
    loop = load.add_mutually_exclusive_group()
    loop.add_argument(
        "--clients",
        type=counting_number,
        metavar="N",
        help="conversations at once, in a closed loop (default: the workload's)",
    )
    loop.add_argument(
        "--rate", type=positive, metavar="N", help="conversations a second, as Poisson arrivals"
    )
    load.add_argument(
        "--temperature",
        type=non_negative,
        default=RunSettings.temperature,
        metavar="T",
        help="default: 0",
    )
    load.add_argument(
        "--seed", type=int, metavar="N", help="of the prompts (default: new, so caches are cold)"
    )

    limits = parser.add_argument_group("limits for each request")
    for flag, default, description in (
        ("--first-token-ms", Objective.first_token_ms, "to count towards goodput"),
        ("--inter-token-ms", Objective.inter_token_ms, "on average, to count towards goodput"),
        ("--timeout-s", RunSettings.timeout_s, "in all, before it counts as failed"),
    ):
        description += f" (default: {default:g})"
        limits.add_argument(flag, type=positive, default=default, metavar="N", help=description)


def run(arguments: argparse.Namespace) -> None:
    import asyncio

    from caravan.cli.bench.load import run_workload, warm_up
    from caravan.cli.bench.report import plot, table
    from caravan.cli.bench.summary import Summary, summarize

    if arguments.api_key:
        hide_values("--api-key")
    _check(arguments)
    seed = random.getrandbits(31) if arguments.seed is None else arguments.seed
    settings = RunSettings(
        arguments.model, arguments.temperature, seed, arguments.api_key, arguments.timeout_s
    )
    objective = Objective(arguments.first_token_ms, arguments.inter_token_ms)
    peers = [arguments.urls] if arguments.round_robin else [[url] for url in arguments.urls]
    names = arguments.workload or _DEFAULT_WORKLOADS
    asyncio.run(warm_up(arguments.urls, settings))

    results: dict[str, dict[str, Summary]] = {}
    records = []
    for name in WORKLOADS if "all" in names else dict.fromkeys(names):
        workload = build_workload(name, scale=arguments.scale, seed=seed)
        workload = replace(
            workload, clients=arguments.clients or workload.clients, arrivals_per_s=arguments.rate
        )
        results[name] = {}
        for urls in peers:
            title = " + ".join(urls)
            logger.info("Running %s on %s, with seed %d", name, title, seed)
            summary = summarize(asyncio.run(run_workload(urls, workload, settings)), objective)
            results[name][title] = summary
            clients = None if arguments.rate else workload.clients
            records.append({"workload": name, "urls": urls, "clients": clients, **asdict(summary)})
        print(f"\n{name}\n{table(results[name])}\n", flush=True)
        if arguments.json:
            options = {key: getattr(arguments, key) for key in ("scale", "rate", "temperature")}
            document = {"seed": seed, **options, "objective": asdict(objective), "runs": records}
            arguments.json.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
        if arguments.plot:
            arguments.plot.write_text(plot(results), encoding="utf-8")
    if failures := sum(record["failures"] for record in records):
        raise UserError(f"{failures} of {sum(r['requests'] for r in records)} requests failed")


def _check(arguments: argparse.Namespace) -> None:
    if len(set(arguments.urls)) < len(arguments.urls):
        raise UserError("a URL is given twice; its second run would find the prompts cached")
    if arguments.api_key and not arguments.api_key.isprintable():
        raise UserError("--api-key holds a control character")
    if arguments.plot and arguments.plot.suffix.lower() != ".svg":
        raise UserError("--plot draws SVG: name a file that ends in .svg")
    for path in filter(None, (arguments.json, arguments.plot)):
        if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise UserError(f"cannot write {path}")
