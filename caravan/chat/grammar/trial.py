"""Tries a client's grammar in a process of its own, before any engine compiles it.

llguidance overflows its stack on a long chain of rules or references, and spends minutes on some
small patterns. Neither can be caught or stopped inside the process that it happens in.
"""

import hashlib
import json
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from caravan.llama.grammar import MAX_FORCED_BYTES, PARSER_LIMITS, describe_error

TRIAL_CPU_LIMIT_S = 0.5
BUDGET_CPU_S = 2.0
TOO_COMPLEX = "it is too complex to compile in the time allowed"
_MAX_WORKERS = 4
_REMEMBERED_GRAMMARS = 4096

_Worker = subprocess.Popen[str]


class CpuBudget:
    """The CPU time that one request's grammar may take: on this thread, and in its trials."""

    def __init__(self) -> None:
        self._deadline_s = time.thread_time() + BUDGET_CPU_S

    def spend(self, cpu_s: float) -> None:
        self._deadline_s -= cpu_s

    def check(self) -> None:
        if time.thread_time() > self._deadline_s:
            raise ValueError(f"{TOO_COMPLEX}; use fewer or smaller parts")


class _Pool:
    """Workers start on demand. One stays after a burst, so most trials cost a millisecond."""

    def __init__(self) -> None:
        self._idle: list[_Worker] = []
        self._slots = threading.Semaphore(_MAX_WORKERS)
        self._lock = threading.Lock()
        self._borrowers = 0  # those that wait included
        weakref.finalize(self, _close_all, self._idle)

    @contextmanager
    def worker(self) -> Iterator[_Worker]:
        with self._lock:
            self._borrowers += 1
        try:
            with self._slots:
                worker = self._take()
                try:
                    yield worker
                finally:
                    with self._lock:
                        self._idle.append(worker)
        finally:
            self._leave()

    def _take(self) -> _Worker:
        with self._lock:
            while self._idle:
                if (worker := self._idle.pop()).poll() is None:
                    return worker
                _close_all([worker])
        command = [sys.executable, "-P", str(Path(__file__).with_name("trial_worker.py"))]
        pipe = subprocess.PIPE
        # Its stderr would be a log, and a panic in llguidance may quote the grammar.
        return subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
        )

    def _leave(self) -> None:
        with self._lock:
            self._borrowers -= 1
            spare = [] if self._borrowers else self._idle[:-1]
            del self._idle[: len(spare)]
        _close_all(spare)


def _close_all(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.kill()
        with suppress(BrokenPipeError), worker:  # closes its pipes and waits for it
            pass


_POOL = _Pool()  # for all the models of a process


class GrammarTrials:
    """Thread-safe."""

    def __init__(self, vocabulary_size: int, control_tokens: dict[str, int]) -> None:
        self._setup = json.dumps([vocabulary_size, control_tokens])
        self._faults: dict[bytes, str] = {}  # by the grammar's hash

    def check(self, grammar: str, budget: CpuBudget) -> None:
        """Raises ValueError, with the cause, unless an engine can follow the grammar."""
        if fault := self.fault(grammar, budget):
            raise ValueError(fault)

    def fault(self, grammar: str, budget: CpuBudget) -> str:
        key = hashlib.sha256(grammar.encode()).digest()
        if (fault := self._faults.get(key)) is None:
            fault, cpu_s = self._try(grammar)
            budget.spend(cpu_s)
            if len(self._faults) >= _REMEMBERED_GRAMMARS:
                self._faults.clear()
            self._faults[key] = fault
        return fault

    def _try(self, grammar: str) -> tuple[str, float]:
        limits = [TRIAL_CPU_LIMIT_S, MAX_FORCED_BYTES, PARSER_LIMITS]
        trial = json.dumps([self._setup, grammar, *limits])
        with _POOL.worker() as worker:
            assert worker.stdin is not None
            assert worker.stdout is not None
            with suppress(BrokenPipeError):
                print(trial, file=worker.stdin, flush=True)
            if answer := worker.stdout.readline():
                error, cpu_s = json.loads(answer)
                return describe_error(error), cpu_s
            _close_all([worker])
        if worker.returncode == -signal.SIGPROF:
            return TOO_COMPLEX, TRIAL_CPU_LIMIT_S
        if -worker.returncode in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL):
            return "its rules or references are nested too deeply", TRIAL_CPU_LIMIT_S
        raise RuntimeError(f"the process that checks grammars ended with {worker.returncode}")
