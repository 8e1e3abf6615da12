"""The output file, which is also the record of what has been done, and the error file beside it.

A result is one appended line. A kill can therefore tear only the last, which the next run cuts off.
"""

import codecs
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Self

import msgspec

from caravan.cli.batch.requests import ID_PREFIX, Request
from caravan.errors import UserError

_LINE_START = b'{"id":"' + ID_PREFIX.encode()
_SYNC_PERIOD_S = 1.0  # bounds what a power cut makes the next run repeat


class _Response(msgspec.Struct):
    status_code: int


class _Result(msgspec.Struct):
    id: str
    custom_id: str | int
    response: _Response


_decode_result = msgspec.json.Decoder(_Result).decode


def errors_path(output: Path) -> Path:
    return output.with_name(f"{output.name.removesuffix('.jsonl')}.errors.jsonl")


class Results:
    """Successes are kept for good. Failures are tried again, so each run lists its own."""

    def __init__(self, output: Path) -> None:
        self._path = output
        self._done: dict[str, tuple[str, int]] = {}  # by custom_id: its id, and its line
        self._errors: IO[bytes] | None = None
        self._synced_s = time.monotonic()

    def __enter__(self) -> Self:
        with ExitStack() as stack, _explained(self._path):
            if self._path.exists() and not stat.S_ISREG(self._path.stat().st_mode):
                raise UserError(f"{self._path} should be a plain file: a run resumes from it")
            self._file = stack.enter_context(self._path.open("a+b", buffering=0))
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"another `caravan batch` is writing {self._path}") from None
            self._recover()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup, _explained(self._path):
            os.fsync(self._file.fileno())

    def remaining(self, requests: list[Request]) -> list[Request]:
        left = []
        for request in requests:
            id, line = self._done.get(str(request.custom_id), (None, 0))
            if id is None:
                left.append(request)
            elif id != request.id:
                raise UserError(
                    f"{self._path}:{line} answers another request than the one now on line"
                    f" {request.line}, with the same custom_id; delete that result, or name"
                    " another output file"
                )
        return left

    def forget_failures(self) -> None:
        path = errors_path(self._path)
        with _explained(path):
            if path.exists():
                with path.open("rb") as old:
                    if not _LINE_START.startswith(old.read(len(_LINE_START)).rstrip(b"\0")):
                        raise UserError(f"{path} is in the way: failed requests are listed there")
                path.unlink()

    def add(self, request: Request, status: int, request_id: str, body: Any) -> None:
        response = {"status_code": status, "request_id": request_id, "body": body}
        result = {"id": request.id, "custom_id": request.custom_id, "response": response}
        line = msgspec.json.encode(result | {"error": None})
        # Python's splitlines(), and some editors, would end a line at these.
        for separator in "\x85\u2028\u2029":
            line = line.replace(separator.encode(), b"\\u%04x" % ord(separator))
        if status == 200:
            with _explained(self._path):
                _append(self._file, line + b"\n")
                if time.monotonic() - self._synced_s > _SYNC_PERIOD_S:
                    os.fsync(self._file.fileno())
                    self._synced_s = time.monotonic()
            return
        with _explained(path := errors_path(self._path)):
            self._errors = self._errors or self._cleanup.enter_context(path.open("ab", buffering=0))
            _append(self._errors, line + b"\n")

    def _recover(self) -> None:
        line = b"\n"
        with self._path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if not (text := line.removeprefix(codecs.BOM_UTF8).strip()):
                    continue
                try:
                    result = _decode_result(text)
                except (ValueError, msgspec.DecodeError, RecursionError):
                    if line.endswith(b"\n") or not _is_torn(text):
                        raise UserError(
                            f"{self._path}:{number} is not a result of `caravan batch`;"
                            " delete that line, or name another output file"
                        ) from None
                    self._file.truncate(lines.tell() - len(line))
                    return
                self._done[str(result.custom_id)] = result.id, number
        if not line.endswith(b"\n"):
            _append(self._file, b"\n")


def _is_torn(text: bytes) -> bool:
    # After a power cut, a file may end in zeros.
    return _LINE_START.startswith(text.rstrip(b"\0")[: len(_LINE_START)])


def _append(file: IO[bytes], data: bytes) -> None:
    while data:  # a disk that fills up takes a part, and raises at the next
        data = data[file.write(data) :]


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
