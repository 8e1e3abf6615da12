import asyncio
import subprocess
import sys
from contextlib import contextmanager

import psutil

from benchmarks import interleave
from caravan.cli.bench.client import TimedReply
from caravan.cli.bench.summary import summarize
from caravan.cli.bench.workloads import Conversation, Objective, RunSettings, Workload
from caravan.errors import UserError


def test_only_the_measured_server_runs_and_its_clock_skips_the_others(monkeypatch):
    processes, turns, failures = {}, [], {}

    @contextmanager
    def server(name):
        if name == "x":
            raise UserError("no start")
        with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
            processes[name] = psutil.Process(child.pid)
            yield [name]
            child.communicate(b"\n", timeout=30)  # a suspended one would never end

    async def run_workload(urls, workload, settings):
        turns.append([n for n, p in processes.items() if p.status() != psutil.STATUS_STOPPED])
        assert turns[-1] == urls
        sent_s = 100.0 * len(turns)
        return [TimedReply(sent_s, sent_s + 2, [sent_s + 1, sent_s + 2], completion_tokens=2)]

    async def warm_up(urls, settings):
        pass

    monkeypatch.setattr(interleave, "run_workload", run_workload)
    monkeypatch.setattr(interleave, "warm_up", warm_up)
    monkeypatch.setattr(interleave, "_WAKING_S", 0.3)
    sessions = {name: interleave.Session(server(name), RunSettings()) for name in "axb"}
    workload = Workload((Conversation("", ("",), 2),) * 2, 1)
    loop = {"loop": lambda one: asyncio.run(run_workload([], one, None))}
    replies = interleave.play_interleaved(sessions, workload, failures.__setitem__, loop)

    assert (list(replies), list(failures)) == (["loop", "a", "b"], ["x"])
    assert turns == [[], ["a"], ["b"], ["b"], ["a"], []]
    for own in replies.values():
        summary = summarize(own, Objective())
        assert (summary.duration_s, summary.decode_tokens_per_s) == (4, 1)
