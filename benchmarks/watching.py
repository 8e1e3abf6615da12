"""What an open dashboard and a scrape each second cost in throughput, on one running cluster.

Each round plays the same streams once for each way of watching, in rotating order. "remote" makes
the calls of a scraper and of a dashboard on another machine. "browser" has Chromium draw the page
on these cores; during the other turns it is suspended.
"""

import argparse
import asyncio
import contextlib
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from math import exp, log, sqrt
from random import uniform
from statistics import fmean, stdev
from typing import NamedTuple

import aiohttp
import psutil

from benchmarks.command import run_main
from benchmarks.rows import DRAFT
from caravan.cli.bench.load import run_workload
from caravan.cli.bench.workloads import Conversation, RunSettings, Workload
from caravan.store.resolve import resolve_model
from tests.support.browser import chromium
from tests.support.server import Server, serve

_TURN_S = 4.0
_BROWSER_START_S = 12.0  # it goes on starting up well after the page is drawn
_PERIODS_S = {
    "quiet": {},
    "remote": {"/metrics": 1.0, "/dashboard/data": 2.0},
    "browser": {"/metrics": 1.0},
}


class Turn(NamedTuple):
    tokens_per_s: float
    other_cores: float  # used by the server apart from its engines, and by the browser


async def poll(session: aiohttp.ClientSession, url: str, period_s: float) -> None:
    await asyncio.sleep(uniform(0, period_s))
    while True:
        due_s = time.monotonic() + period_s
        async with session.get(url, raise_for_status=True) as response:
            await response.read()
        await asyncio.sleep(due_s - time.monotonic())


async def play(url: str, way: str, streams: int, tokens: int) -> float:
    """Tokens a second. After the first turn the prompts are cached, so this is decoding."""
    stories = tuple(
        Conversation("Be brief.", (f"Tell story number {i}.",), tokens, ignore_eos=True)
        for i in range(streams)
    )
    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
        polls = [tasks.create_task(poll(session, url + p, s)) for p, s in _PERIODS_S[way].items()]
        replies = await run_workload([url], Workload(stories, streams), RunSettings())
        for task in polls:
            task.cancel()
    if errors := [reply.error for reply in replies if reply.error]:
        raise SystemExit(f"a request failed: {errors[0]}")
    elapsed_s = max(reply.ended_s for reply in replies) - min(reply.sent_s for reply in replies)
    return sum(reply.completion_tokens for reply in replies) / elapsed_s


@contextlib.contextmanager
def open_dashboard(server: Server, program: str) -> Iterator[list[psutil.Process]]:
    """Yields the browser's processes."""
    ours = {server.process.pid, *(process.pid for process in server.processes())}
    with chromium(program) as browser:
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.goto(server.url)
        page.get_by_text("Healthy").wait_for()
        time.sleep(_BROWSER_START_S)
        processes = [p for p in psutil.Process().children(recursive=True) if p.pid not in ours]
        try:
            yield processes
        finally:
            set_running(processes, True)


def set_running(processes: list[psutil.Process], running: bool) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume() if running else process.suspend()


def cpu_s(processes: list[psutil.Process]) -> dict[int, float]:
    used = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            used[process.pid] = sum(process.cpu_times()[:2])
    return used


def measure(
    server: Server, browser: list[psutil.Process], streams: int, seconds: float
) -> dict[str, list[Turn]]:
    engines = {replica["pid"] for replica in server.replicas()}
    others = browser + [process for process in server.processes() if process.pid not in engines]

    def turn(way: str, tokens: int) -> Turn:
        set_running(browser, way == "browser")
        before, began_s = cpu_s(others), time.monotonic()
        tokens_per_s = asyncio.run(play(server.url, way, streams, tokens))
        used_s = sum(after - before[pid] for pid, after in cpu_s(others).items())
        return Turn(tokens_per_s, used_s / (time.monotonic() - began_s))

    turn("quiet", 4)
    tokens = max(8, round(turn("quiet", 32).tokens_per_s * _TURN_S / streams))
    ways = [way for way in _PERIODS_S if browser or way != "browser"]
    turns: dict[str, list[Turn]] = {way: [] for way in ways}
    deadline_s = time.monotonic() + seconds
    while len(turns["quiet"]) < 2 or time.monotonic() < deadline_s:
        for way in ways:
            turns[way].append(turn(way, tokens))
        ways.append(ways.pop(0))
    return turns


def report(turns: dict[str, list[Turn]]) -> None:
    quiet = turns.pop("quiet")
    print(f"quiet: {fmean(t.tokens_per_s for t in quiet):.1f} tokens/s over {len(quiet)} rounds")
    for way, watched in turns.items():
        pairs = list(zip(watched, quiet, strict=True))
        logs = [log(ours.tokens_per_s / base.tokens_per_s) for ours, base in pairs]
        cores = fmean(ours.other_cores - base.other_cores for ours, base in pairs)
        print(
            f"{way} / quiet: {exp(fmean(logs)):.3f}x (standard error "
            f"{stdev(logs) / sqrt(len(logs)):.3f}), with {cores:+.1%} of a core outside the engines"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.watching", description=__doc__)
    parser.add_argument("--model", default=DRAFT)
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=160, help="of measuring")
    parser.add_argument(
        "--no-browser", action="store_true", help="so that the rest gets more rounds"
    )
    options = parser.parse_args()
    program = None if options.no_browser else shutil.which("chromium")
    if not (program or options.no_browser):
        parser.error("chromium is not on the PATH: install it, or give --no-browser")
    # Speculation learns from earlier replies, so it would make each turn unlike the last.
    flags = "--speculation", "off", "--kv-cells", 8192
    with serve(resolve_model(options.model), *flags) as server, contextlib.ExitStack() as stack:
        browser = stack.enter_context(open_dashboard(server, program)) if program else []
        with ThreadPoolExecutor(1) as thread:  # Playwright keeps an event loop on this one
            report(
                thread.submit(measure, server, browser, options.streams, options.seconds).result()
            )


if __name__ == "__main__":
    run_main(main)
