"""Reads and checks a batch file, and sets its bodies aside on disk until they are sent."""

import hashlib
import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import IO, Any
from urllib.parse import urlsplit

import msgspec

from caravan.config.text_files import encoding_of
from caravan.errors import UserError, did_you_mean
from caravan.server.limits import BODY_BYTES, BODY_WITH_FILES_BYTES

ID_PREFIX = "batch_req_"
PATHS = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/v1/embeddings", "/v1/rerank"),
)

_KEYS = ("custom_id", "method", "url", "body")
_PADDING = " \t\r\n\xa0\u200b\ufeff\x1a"  # what editors leave, and the marks of joined files
_MAX_LINE_CHARS = 2 * BODY_WITH_FILES_BYTES
# A body with one of these may have images or sounds. The server judges how much of it they are.
_FILE_WORD = re.compile(rb'"(?:images?|image_url|input_image|input_audio|multimodal_data)"')
_PROMPT_FIELDS = ("model", "tools", "system", "instructions", "messages", "prompt", "input")
_PREFIX_BYTES = (256, 1024, 4096)


@dataclass(frozen=True, slots=True)
class Request:
    line: int
    custom_id: str | int
    id: str  # a digest of all that is sent, so that a result is known to answer this very request
    path: str
    offset: int  # of its body, in the spool
    size: int


class _BadLine(Exception):
    pass


class Requests:
    """`good` has those that begin alike together, so that they find their prefix cached."""

    def __init__(self, file: str, spool: IO[bytes]) -> None:
        self.name = "standard input" if file == "-" else file
        self.bad: list[tuple[int, str]] = []  # each line's number, and what is wrong with it
        self._spool = spool
        self._lines_by_id: dict[str, int] = {}
        self._first_lines: dict[int, int] = {}  # by the hash of a prompt's beginning
        ranked = []
        for number, line in enumerate(self._lines(file), 1):
            try:
                if line is None:
                    raise _BadLine(f"is over the limit of {BODY_WITH_FILES_BYTES >> 20} MB")
                if text := line.strip(_PADDING):
                    ranked.append(self._read(number, text))
            except _BadLine as error:
                self.bad.append((number, str(error)))
        self.good = [request for _, request in sorted(ranked, key=lambda entry: entry[0])]

    def body(self, request: Request) -> bytes:
        self._spool.seek(request.offset)
        return self._spool.read(request.size)

    def _lines(self, file: str) -> Iterator[str | None]:
        """None stands for a line that is too long to hold."""
        try:
            with nullcontext(sys.stdin.buffer) if file == "-" else open(file, "rb") as stream:
                assert isinstance(stream, io.BufferedReader)
                head = stream.peek(4)
                if head.startswith((b"\x1f\x8b", b"PK\x03\x04")):
                    raise UserError(f"{self.name} is compressed; unpack it first")
                # A stray byte then spoils only its own line.
                text = io.TextIOWrapper(stream, encoding_of(head), errors="surrogateescape")
                while line := text.readline(_MAX_LINE_CHARS):
                    whole = len(line) < _MAX_LINE_CHARS
                    while not whole and line and not line.endswith("\n"):
                        line = text.readline(_MAX_LINE_CHARS)
                    yield line if whole else None
        except OSError as error:
            raise UserError(f"cannot read {self.name}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise UserError(f"{self.name} is cut short or damaged; save it as UTF-8") from None

    def _read(self, number: int, text: str) -> tuple[list[int], Request]:
        fields = _fields(text)
        custom_id, body = _custom_id(fields["custom_id"]), fields["body"]
        if str(fields.get("method", "POST")).strip().upper() != "POST":
            raise _BadLine(f"method should be POST, not {_shown(fields['method'])}")
        path = _path(fields["url"])
        if not isinstance(body, dict):
            raise _BadLine("body should be a JSON object")
        if body.get("stream"):
            raise _BadLine("body.stream cannot be true in a batch")
        if len(data := msgspec.json.encode(body)) > BODY_BYTES:
            most_bytes = BODY_WITH_FILES_BYTES if _FILE_WORD.search(data) else BODY_BYTES
            if len(data) > most_bytes:
                raise _BadLine(f"is over the limit of {most_bytes >> 20} MB")
        if (first := self._lines_by_id.setdefault(str(custom_id), number)) != number:
            raise _BadLine(f"custom_id {_shown(custom_id)} is also on line {first}")

        sent = msgspec.json.encode([str(custom_id), path, body], order="sorted")
        id = ID_PREFIX + hashlib.sha256(sent).hexdigest()[:32]
        request = Request(number, custom_id, id, path, self._spool.tell(), len(data))
        self._spool.write(data)
        prompt = msgspec.json.encode([body.get(name) for name in _PROMPT_FIELDS])
        rank = [self._first_lines.setdefault(hash(prompt[:n]), number) for n in _PREFIX_BYTES]
        return rank, request


def _fields(text: str) -> dict[str, Any]:
    value = _decode(text)
    if not isinstance(value, dict):
        raise _BadLine("should be one JSON object; `jq -c '.[]'` turns an array into lines")
    fields = {key.strip().lower().replace("-", "_"): item for key, item in value.items()}
    if len(fields) < len(value):
        raise _BadLine("has a key twice, in two spellings")
    for key in fields:
        if key not in _KEYS:
            hint = did_you_mean(key, _KEYS, f"a line holds {', '.join(_KEYS)}")
            raise _BadLine(f"unknown key {_shown(key)}{hint}")
    fields = {key: item for key, item in fields.items() if item is not None}
    if missing := [key for key in _KEYS if key not in fields and key != "method"]:
        raise _BadLine(f"{missing[0]} is required")
    return fields


def _decode(text: str) -> object:
    if re.search("[\0\udc80-\udcff]", text):
        raise _BadLine("is not UTF-8; save the file as UTF-8")
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        cause = str(error)
    try:  # the standard library's message is the plainer, and has the column
        json.loads(text, parse_constant=_refuse_constant)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError):
        pass
    if text in ("{", "["):
        cause = "each request should be on one line, and not in an array; `jq -c` can do that"
    elif text.startswith(("#", "//", "```")):
        cause = "a batch file has no comments or backticks"
    raise _BadLine(f"is not JSON: {cause}")


def _refuse_constant(name: str) -> None:
    raise _BadLine(f"is not JSON, which has no {name}")


def _custom_id(value: object) -> str | int:
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise _BadLine("custom_id should be a string that is not empty")
    return value


def _path(url: object) -> str:
    """Azure's files leave out /v1, and some people write the whole address."""
    try:
        path = urlsplit(str(url).strip().lower()).path.strip("/")
    except ValueError:
        path = ""
    if (path := f"/v1/{path.removeprefix('v1/')}") not in PATHS:
        hint = did_you_mean(path, PATHS, f"these can: {', '.join(PATHS)}")
        raise _BadLine(f"url {_shown(url)} cannot be batched{hint}")
    return path


def _shown(value: object) -> str:
    return repr(value)[:80]
