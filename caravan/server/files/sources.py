"""Where a file's bytes are: in the request as base64, or behind a URL."""

import binascii
import re
from contextlib import suppress
from typing import NamedTuple, Self

from caravan.chat.files import unprocessed
from caravan.cluster.media import Modality
from caravan.media.formats import sniff
from caravan.media.limits import MAX_FILE_BYTES
from caravan.server.errors import ApiError

TOO_LARGE = f"it is over the limit of {MAX_FILE_BYTES} bytes"

_SCHEME = re.compile(r"\s{0,64}([A-Za-z][A-Za-z0-9+.-]{0,31}):")
_DATA_URL = re.compile(r"[^,]{0,256};base64,", re.IGNORECASE)
_URL_CHARS = 8192
_HEAD_CHARS = 32  # hold any format's signature
_SLICE_CHARS = 1 << 18  # decoding holds the interpreter's lock, so other streams run between these
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def file_error(kind: Modality, field: str, cause: str, code: str | None = None) -> ApiError:
    return ApiError(unprocessed(kind, field, cause), field, code=code or f"invalid_{kind}")


class FileSource(NamedTuple):
    kind: Modality
    field: str
    text: str
    base64_start: int | None  # None if the text is a URL to fetch

    @classmethod
    def read(cls, kind: Modality, field: str, text: object) -> Self:
        """Takes a data URL, bare base64 or an HTTP URL. It looks only at the beginning."""
        if not (text and isinstance(text, str)):
            raise file_error(kind, field, "it needs base64 data or a URL, as a string")
        start: int | None = 0
        if scheme := _SCHEME.match(text):
            if scheme[1].lower() in ("http", "https"):
                if len(text) > _URL_CHARS:
                    raise file_error(kind, field, f"its URL has over {_URL_CHARS} characters")
                return cls(kind, field, text.strip(), None)
            if scheme[1].lower() != "data":
                raise file_error(kind, field, "a URL must begin with data:, http: or https:")
            if not (head := _DATA_URL.match(text)):
                raise file_error(kind, field, "a data URL must have ;base64, before its data")
            start = head.end()
        return cls(kind, field, text, start)

    def sniffed(self) -> Self:
        """A copy of the kind that its first bytes show, for fields that take image or sound."""
        if self.base64_start is not None:
            with suppress(ApiError):
                head = self._replace(text=self.text[: self.base64_start + _HEAD_CHARS])
                return self._replace(kind=sniff(head.decode()) or self.kind)
        return self

    def error(self, cause: str) -> ApiError:
        return file_error(self.kind, self.field, cause)

    def check_size(self) -> None:
        chars = len(self.text) - (self.base64_start or 0)
        if chars * 3 // 4 > MAX_FILE_BYTES:
            chars -= sum(map(self.text.count, "\r\n")) + self.text[-4:].count("=")
            if chars * 3 // 4 > MAX_FILE_BYTES:
                raise self.error(TOO_LARGE)

    def decode(self) -> bytes:
        """Takes either alphabet, with or without line breaks and padding. This blocks."""
        pieces, rest = [], b""
        try:
            for at in range(self.base64_start or 0, len(self.text), _SLICE_CHARS):
                chars = self.text[at : at + _SLICE_CHARS].encode("ascii")
                rest += chars.translate(_FROM_URL_SAFE, b" \t\r\n")
                whole = max(0, len(rest) // 4 - 1) * 4  # only the last group may be padded
                pieces.append(binascii.a2b_base64(rest[:whole], strict_mode=True))
                rest = rest[whole:]
            rest = rest.rstrip(b"=")
            pieces.append(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
        except ValueError:
            raise self.error("its data is not valid base64") from None
        if not (data := b"".join(pieces)):
            raise self.error("it is empty")
        return data
