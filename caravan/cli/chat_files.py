"""The images and sounds of `caravan chat`: from a path as it was typed to a part of a message."""

import base64
import os
import shlex
from urllib.parse import unquote

from caravan.deploy.sdk.calls import Json
from caravan.errors import UserError
from caravan.media.limits import MAX_FILE_BYTES


def paths_in(typed: str) -> list[str]:
    """One path as it stands, or several as a terminal writes them when files are dropped on it."""
    if os.path.exists(_local(typed)):
        return [typed]
    try:
        words = shlex.split(typed)
    except ValueError:  # a quote that is not closed belongs to the name
        return [typed]
    is_one_name = len(words) > 1 and words == typed.split() and not os.path.exists(_local(words[0]))
    return [typed] if is_one_name else words


def file_part(path: str) -> Json:
    from caravan.media.formats import format_of, sniff  # it loads numpy

    try:
        with open(_local(path), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if not (name := format_of(data)):
        raise UserError(
            f"{path} is neither an image (JPEG, PNG, WebP, GIF) nor a sound (WAV, MP3, FLAC)"
        )
    if len(data) > MAX_FILE_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    encoded, subtype = base64.b64encode(data).decode(), name.lower()
    if sniff(data) == "audio":
        return {"type": "input_audio", "input_audio": {"data": encoded, "format": subtype}}
    return {"type": "image_url", "image_url": {"url": f"data:image/{subtype};base64,{encoded}"}}


def _local(path: str) -> str:
    if path.startswith("file:///"):
        return unquote(path.removeprefix("file://"), errors="surrogateescape")
    return os.path.expanduser(path)
