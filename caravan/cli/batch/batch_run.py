"""One run of a batch: what is left to do, its progress, and its totals."""

import asyncio
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from caravan.cli.batch.requests import Request, Requests
from caravan.cli.batch.results import Results, errors_path
from caravan.cli.batch.runner import Answer, Runner
from caravan.deploy.sdk.connection import Connection
from caravan.errors import ClusterError, UserError
from caravan.store.progress import progress_bar
from caravan.terminal import one_line

_MAX_SHOWN = 50  # of the bad lines, and of the failures
_NOTICE_PERIOD_S = 30.0


@dataclass
class BatchTotals:
    requests: int = 0
    resumed: int = 0  # answered by an earlier run
    succeeded: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    elapsed_s: float = 0.0


class BatchRun:
    """`totals` and `bad_lines` hold what was done, however `run` ends."""

    def __init__(self, server: Connection, file: str, output: Path) -> None:
        self.totals = BatchTotals()
        self.bad_lines: list[tuple[int, str]] = []
        self.started = False
        self._server, self._file, self._output = server, file, output
        self._noticed_s: float | None = None

    def run(self, concurrency: int | None) -> None:
        for path in (self._output, errors_path(self._output)):
            if os.path.exists(self._file) and path.exists() and path.samefile(self._file):
                raise UserError(f"{path} is the input; name another output file")
        with tempfile.TemporaryFile() as spool:
            try:
                self._requests = Requests(self._file, spool)
                spool.flush()
            except OSError as error:
                folder = tempfile.gettempdir()
                raise UserError(f"cannot copy the requests to {folder}: {error.strerror}") from None
            self._report_bad_lines()
            with Results(self._output) as self._results:
                todo = self._results.remaining(self._requests.good)
                if todo:
                    self._check_server()
                self._results.forget_failures()
                self.totals.requests = len(self._requests.good)
                self.totals.resumed = self.totals.requests - len(todo)
                self.started = True
                self._send(todo, concurrency)

    def _report_bad_lines(self) -> None:
        name, self.bad_lines = self._requests.name, self._requests.bad
        for number, fault in self.bad_lines[:_MAX_SHOWN]:
            print(one_line(f"{name}:{number}: {fault}"), file=sys.stderr)
        if len(self.bad_lines) > _MAX_SHOWN:
            more = len(self.bad_lines) - _MAX_SHOWN
            print(f"... and {more:,} more, which --json lists", file=sys.stderr)
        if not self._requests.good:
            raise UserError(f"{name} holds no request that can be run")

    def _check_server(self) -> None:
        """A wrong address or key should fail at once, and not after the patience with a restart."""
        try:
            self._server.get("/v1/models")
        except ClusterError as error:
            if error.status is None or error.status < 500:
                raise

    def _send(self, todo: list[Request], concurrency: int | None) -> None:
        totals, self._started_s = self.totals, time.monotonic()
        runner = Runner(self._server, self._requests, self._on_answer, self._on_wait)
        with progress_bar(
            "Requests", totals.requests, totals.resumed, hidden=not todo
        ) as self._bar:
            try:
                asyncio.run(runner.run(todo, concurrency))
            finally:
                totals.elapsed_s = time.monotonic() - self._started_s

    def _on_answer(self, request: Request, answer: Answer) -> None:
        self._results.add(request, answer.status, answer.request_id, answer.body)
        totals = self.totals
        if answer.status == 200:
            totals.succeeded += 1
            totals.prompt_tokens += _tokens(answer, "prompt_tokens", "input_tokens")
            totals.completion_tokens += _tokens(answer, "completion_tokens", "output_tokens")
        else:
            totals.failed += 1
            if totals.failed <= _MAX_SHOWN:
                error = answer.body.get("error")
                message = error.get("message") if isinstance(error, dict) else error
                self._say(f"{self._requests.name}:{request.line}: HTTP {answer.status}: {message}")
        rate = totals.completion_tokens / (time.monotonic() - self._started_s)
        failed = f", {totals.failed:,} failed" if totals.failed else ""
        self._bar.set_postfix_str(f"{rate:,.0f} tokens/s{failed}", refresh=False)
        self._bar.update()

    def _on_wait(self, cause: str) -> None:
        if self._noticed_s is None or time.monotonic() - self._noticed_s > _NOTICE_PERIOD_S:
            self._noticed_s = time.monotonic()
            self._say(f"Waiting for {self._server.url}: {cause}")

    def _say(self, text: str) -> None:
        self._bar.write(one_line(text), file=sys.stderr)


def _tokens(answer: Answer, *names: str) -> int:
    usage = answer.body.get("usage")
    counts = [usage.get(name) for name in names] if isinstance(usage, dict) else []
    return next((count for count in counts if isinstance(count, int)), 0)
