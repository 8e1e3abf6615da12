"""The thread that owns a device. It never waits for a client."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_IDLE_TURN_S = 1.0

logger = logging.getLogger(__name__)


class RestartError(Exception):
    """Ends a worker for a cause that is no fault in the code, and so needs no traceback."""


def clock_ms() -> float:
    return time.perf_counter() * 1000


class Worker:
    """Runs what others post, then one turn, and again. A turn returns whether it has more to do.

    A failure leaves the device in an unknown state, so it ends the worker for good.
    """

    def __init__(
        self, turn: Callable[[], bool], on_failure: Callable[[], None], stall_s: float
    ) -> None:
        self._turn = turn
        self._on_failure = on_failure
        self._posted: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._busy_since_s: float | None = None
        self._stall_s = stall_s

    def start(self) -> None:
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    def expect_turns_of(self, longest_s: float) -> None:
        """Raises the time after which `check` takes a turn for a stall."""
        self._stall_s = max(self._stall_s, longest_s)

    def post(self, task: Callable[[], object]) -> None:
        self._posted.put(task)

    def wake(self) -> None:
        """Have it take a turn soon."""
        self.post(lambda: None)

    async def call(self, task: Callable[[], T]) -> T:
        """Like `post`, but the result, or the failure, is the caller's."""
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(task())
                except Exception as error:
                    future.set_exception(error)

        self.post(run)
        return await asyncio.wrap_future(future)

    def check(self, least_stall_s: float = 0.0) -> None:
        """Prefill comes in chunks, so even the longest prompt never makes one turn long."""
        since_s, stall_s = self._busy_since_s, max(self._stall_s, least_stall_s)
        if since_s is not None and time.monotonic() - since_s > stall_s:
            raise RuntimeError(f"a step has taken more than {stall_s:.0f} s")

    def _run(self) -> None:
        try:
            more = False
            while True:
                first = None
                if not more:
                    self._busy_since_s = None
                    with contextlib.suppress(queue.Empty):
                        first = self._posted.get(timeout=_IDLE_TURN_S)
                started_s = self._busy_since_s = time.monotonic()
                if first is not None:
                    first()
                for _ in range(self._posted.qsize()):
                    self._posted.get()()
                more = self._turn()
                self.expect_turns_of(5 * (time.monotonic() - started_s))
        except RestartError as error:
            logger.warning("Warning: %s", error)
            self._on_failure()
        except BaseException:
            logger.exception("the engine has failed")
            self._on_failure()
