"""One stream against several servers, prompt by prompt, for a machine whose speed drifts.

Every server stays loaded, but only the one that is being measured runs: the processes of the
others are suspended, so that nobody bears another's idling.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import psutil

from caravan.cli.bench.client import TimedReply
from caravan.cli.bench.load import run_workload, warm_up
from caravan.cli.bench.workloads import RunSettings, Workload
from caravan.errors import UserError

_WAKING_S = 1.0  # for the timers that fell due while a server was suspended

Player = Callable[[Workload], list[TimedReply]]


class Session(NamedTuple):
    server: AbstractContextManager[list[str]]  # starts it, and gives its URLs
    settings: RunSettings
    rewrite: Callable[[Workload], Workload] = lambda same: same  # into what this server gets


def play_interleaved(
    sessions: Mapping[str, Session],
    workload: Workload,
    failed: Callable[[str, UserError], None],
    serverless: Mapping[str, Player] | None = None,
) -> dict[str, list[TimedReply]]:
    """The replies of each server that starts, on a clock that stands still between its turns.

    The `serverless` players take their turns in this process. A workload of several clients is
    one turn.
    """
    replies: dict[str, list[TimedReply]] = defaultdict(list)
    with ExitStack() as stack:
        players = dict(serverless or {})
        for name, (server, settings, rewrite) in sessions.items():
            others = set(psutil.Process().children(recursive=True))
            try:
                with ExitStack() as own:
                    urls = own.enter_context(server)
                    asyncio.run(warm_up(urls, settings))
                    stack.push(own.pop_all())
            except UserError as error:
                failed(name, error)
                continue
            processes = set(psutil.Process().children(recursive=True)) - others
            stack.callback(_resume, processes)
            _suspend(processes)
            players[name] = partial(_play_awake, processes, urls, settings, rewrite)
        singly = [replace(workload, conversations=(one,)) for one in workload.conversations]
        for turn, one in enumerate(singly if workload.clients == 1 else [workload]):
            for name, play in list(players.items())[:: -1 if turn % 2 else 1]:
                _append_without_gap(replies[name], play(one))
    return replies


def _append_without_gap(earlier: list[TimedReply], later: list[TimedReply]) -> None:
    gap_s = later[0].sent_s - earlier[-1].ended_s if earlier else 0.0
    earlier += [
        replace(
            reply,
            sent_s=reply.sent_s - gap_s,
            arrivals_s=[arrival_s - gap_s for arrival_s in reply.arrivals_s],
            ended_s=reply.ended_s - gap_s,
        )
        for reply in later
    ]


def _play_awake(
    processes: set[psutil.Process],
    urls: list[str],
    settings: RunSettings,
    rewrite: Callable[[Workload], Workload],
    workload: Workload,
) -> list[TimedReply]:
    _resume(processes)
    time.sleep(_WAKING_S)
    replies = asyncio.run(run_workload(urls, rewrite(workload), settings))
    _suspend(processes)
    return replies


def _suspend(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.suspend()
            while process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING):
                time.sleep(0.001)  # a signal takes effect only when its process next runs


def _resume(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.resume()
