"""From the bytes of a request to its typed fields."""

import codecs
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import msgspec
import numpy as np

from caravan.cluster.media import Attachment
from caravan.server import limits
from caravan.server.errors import ApiError, Json, unsupported

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1
_SLICE_BYTES = 1 << 20
_KEY = re.compile(rb'"(\w{1,64})"\s*:')


class Body(msgspec.Struct, kw_only=True, dict=True):
    """Unknown fields are ignored, and `null` is the same as leaving a field out."""

    # Other servers' fields that would change the answer, each with its harmless values. One that a
    # body declares is no longer refused.
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Other routes' names for one of this route's fields.
    synonyms: ClassVar[dict[str, str]] = {}
    # Fields that hold a body of their own, to which all of this applies too.
    nested: ClassVar[dict[str, type["Body"]]] = {}

    model: str = ""

    @property
    def streams(self) -> bool:
        return bool(getattr(self, "stream", False))

    @property
    def truncates(self) -> bool:
        """Whether its prompt may be cut to fit the context."""
        return False

    @cached_property
    def salt(self) -> str:
        """The request's own part of the salt of all that is cached for it."""
        return ""

    @cached_property
    def attachments(self) -> list[Attachment]:
        """Its files in the order of their marks, which the service sets before it is planned."""
        return []

    @property
    def stored_file_chars(self) -> int:
        """How much of its files' base64 came from the store of responses, and not with it."""
        return 0


B = TypeVar("B", bound=Body)


def check_size(size_bytes: int, most_bytes: int = limits.BODY_BYTES, what: str = "body") -> None:
    if size_bytes > most_bytes:
        raise ApiError(f"The {what} is over the limit of {most_bytes} bytes", status=413)


def parse(data: bytes, kind: type[B]) -> B:
    document = _decode(data.removeprefix(codecs.BOM_UTF8))
    if not isinstance(document, dict):
        raise ApiError("The body must be a JSON object")
    try:
        return msgspec.convert(_own_fields(document, kind), kind, strict=False)
    except msgspec.ValidationError as error:
        raise _naming_the_field(error) from None


def json_object(text: str) -> Json | None:
    """None unless the text is one whole JSON object."""
    try:
        return msgspec.json.decode(text, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return None


def _own_fields(given: dict[str, Any], kind: type[Body], prefix: str = "") -> dict[str, Any]:
    fields = {name: value for name, value in given.items() if value is not None}
    for name in kind.refused.keys() & fields.keys():
        if fields[name] not in kind.refused[name] and name not in kind.__struct_fields__:
            raise unsupported(prefix + name)
    for synonym, name in kind.synonyms.items():
        is_unset = fields.get(name, "") == ""  # clients in Go send both, and leave one empty
        if is_unset and synonym in fields and synonym not in kind.__struct_fields__:
            fields[name] = fields[synonym]
    for name, inner in kind.nested.items():
        if isinstance(fields.get(name), dict):
            fields[name] = _own_fields(fields[name], inner, f"{name}.")
    return fields


def _naming_the_field(error: msgspec.ValidationError) -> ApiError:
    problem, _, place = str(error).partition(" - at `")
    path = place.rpartition("$")[2].rstrip("`").replace("[...]", "")
    if missing := re.fullmatch(r"Object missing required field `(.+)`", problem):
        path, problem = f"{path}.{missing[1]}", "this field is required"
    field = path.lstrip(".")
    return ApiError(f"{field}: {problem}" if field else problem, field)


def _decode(data: bytes) -> object:
    _check_structure(data)
    try:
        return msgspec.json.decode(data)
    except msgspec.ValidationError as error:
        huge = re.search(rb"\d[eE]\+?\d{3}|(?<!\d)\d{309}", data)
        field = _last_key(data, huge.start()) if huge else None
        raise ApiError(str(error).partition(" - at")[0], field) from None
    except msgspec.DecodeError as error:
        offset = re.search(r"\(byte (\d+)\)", str(error))
        field = _last_key(data, int(offset[1])) if offset else None
        raise ApiError(f"The body is not valid JSON: {error}", field) from None
    except UnicodeDecodeError:
        raise ApiError("The body is not valid UTF-8") from None


def _last_key(data: bytes, offset: int) -> str | None:
    """The field in which a NaN or a broken escape most likely stands."""
    keys = _KEY.findall(data, max(0, offset - 4096), offset)
    return keys[-1].decode() if keys else None


def _structure(data: bytes) -> Iterator[bytes]:
    """Its brackets, commas and unescaped quotes, in slices between which other threads may run."""
    escape = b""
    for at in range(0, len(data), _SLICE_BYTES):
        unescaped = (escape + data[at : at + _SLICE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if unescaped.endswith(b"\\") else b""
        yield unescaped.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)


def _check_structure(data: bytes) -> None:
    """Decoding holds the interpreter's lock, so what would make it slow is refused before."""
    if len(data) < limits.JSON_VALUES and data.count(b"[") + data.count(b"{") <= limits.JSON_DEPTH:
        return
    marks = np.frombuffer(b"".join(_structure(data)), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    changes = _DEPTH_CHANGE[marks]
    if np.count_nonzero(changes >= 0) > limits.JSON_VALUES:
        raise ApiError(f"The body is over the limit of {limits.JSON_VALUES} JSON values")
    if changes.cumsum().max(initial=0) > limits.JSON_DEPTH:
        raise ApiError(f"The body is nested deeper than the limit of {limits.JSON_DEPTH} levels")
