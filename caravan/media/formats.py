"""Tells a file's format by its first bytes."""

import re

from caravan.cluster.media import BadMediaError, MediaFile, Modality
from caravan.media.limits import MAX_FILE_BYTES

_SIGNATURES: dict[str, tuple[Modality, bytes]] = {
    "JPEG": ("image", rb"\xff\xd8\xff"),
    "PNG": ("image", rb"\x89PNG\r\n\x1a\n"),
    "WebP": ("image", rb"RIFF....WEBP"),
    "GIF": ("image", rb"GIF8[79]a"),
    "WAV": ("audio", rb"RIFF....WAVE"),
    "MP3": ("audio", rb"ID3|\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff]"),  # a tag, or a frame's header
    "FLAC": ("audio", rb"fLaC"),
}


def format_of(data: bytes) -> str | None:
    matches = (name for name, (_, start) in _SIGNATURES.items() if re.match(start, data, re.DOTALL))
    return next(matches, None)


def sniff(data: bytes) -> Modality | None:
    """None for a format that Caravan does not read."""
    name = format_of(data)
    return _SIGNATURES[name][0] if name else None


def check_file(file: MediaFile) -> str:
    """Returns the name of its format, if it is of its kind and not too large."""
    if len(file.data) > MAX_FILE_BYTES:
        raise BadMediaError(f"the file is larger than {MAX_FILE_BYTES // 2**20} MiB")
    *others, last = names = [name for name, (kind, _) in _SIGNATURES.items() if kind == file.kind]
    if (name := format_of(file.data)) is None or name not in names:
        raise BadMediaError(f"the file is not {', '.join(others)} or {last}")
    return name
