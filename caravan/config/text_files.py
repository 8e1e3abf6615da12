"""Text as editors, shells and Windows save it."""

import codecs
import os
from pathlib import Path

from caravan.errors import UserError

_MAX_BYTES = 1 << 20


def read_small(file: Path, kind: str) -> bytes:
    """`kind` says what the file should be, such as "a config"."""
    try:
        with open(os.path.expanduser(file), "rb") as stream:
            data = stream.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise UserError(f"{file} is over {_MAX_BYTES >> 20} MB, too large for {kind}")
    return data


def encoding_of(head: bytes) -> str:
    """The codec for a file that begins so. It takes away a byte order mark."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
