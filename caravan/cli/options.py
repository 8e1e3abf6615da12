"""What the commands' parsers share."""

import argparse
import contextlib
import ctypes
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from caravan.config.keys import ADMIN_KEYS_VARIABLE, KEYS_VARIABLE, keys_in_list
from caravan.deploy.sdk.connection import Connection
from caravan.terminal import one_line

_DEFAULT_URL = "http://127.0.0.1:8000"


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    server = parser.add_argument_group("the server")
    server.add_argument("--url", type=url, default=_DEFAULT_URL, help=f"default: {_DEFAULT_URL}")
    server.add_argument("--api-key", metavar="KEY", help=f"default: the first in {KEYS_VARIABLE}")


def connect(arguments: argparse.Namespace) -> Connection:
    if arguments.api_key is None:
        return Connection(arguments.url, _first_key(os.environ.get(KEYS_VARIABLE), KEYS_VARIABLE))
    hide_values("--api-key")
    return Connection(arguments.url, _first_key(arguments.api_key, "--api-key"))


def add_admin_flags(parser: argparse.ArgumentParser) -> None:
    server = parser.add_argument_group("the server")
    server.add_argument("--url", type=url, default=_DEFAULT_URL, help=f"default: {_DEFAULT_URL}")
    description = f"default: the first in {ADMIN_KEYS_VARIABLE}"
    server.add_argument("--admin-key", metavar="KEY", help=description)


def change_server(arguments: argparse.Namespace, path: str, body: dict[str, Any]) -> None:
    """Shows the change's progress, and waits for its end."""
    hide_values("--admin-key")
    source = "--admin-key" if arguments.admin_key else ADMIN_KEYS_VARIABLE
    key = _first_key(arguments.admin_key or os.environ.get(ADMIN_KEYS_VARIABLE), source)
    shown = None
    for event in Connection(arguments.url, key).events(path, body | {"stream": True}):
        if "progress" not in event:
            print(one_line(event["message"]))
        elif event["progress"] != shown:
            print(one_line(shown := event["progress"]), file=sys.stderr)


def _first_key(keys: str | None, source: str) -> str | None:
    if not keys:
        return None
    keys_in_list(keys, source)  # refuses what a header cannot carry
    return next(filter(None, map(str.strip, keys.split(","))))


def number(
    kind: Callable[[str], float], is_allowed: Callable[[float], bool], wanted: str
) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            if math.isfinite(value := kind(text)) and is_allowed(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"should be {wanted}, not {text!r}")

    return read


counting_number = number(int, lambda value: value > 0, "a whole number above 0")
non_negative = number(float, lambda value: value >= 0, "a number, 0 or more")


def url(text: str) -> str:
    address = text.strip() if "://" in text else f"http://{text.strip()}"
    try:
        parts = urlsplit(address)
        if parts.username is not None:  # URLs are printed, and written to the reports
            raise argparse.ArgumentTypeError("give a key with --api-key, not in the URL")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not an HTTP address")


def hide_values(flag: str) -> None:
    """Takes a secret out of this process's command line, which `ps` shows and Ray records.

    Only Linux lets the line be found and rewritten; elsewhere it stays.
    """
    with contextlib.suppress(OSError, ValueError):
        line = Path("/proc/self/cmdline").read_bytes()
        address = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "program_invocation_name").value
        if not address or ctypes.string_at(address, len(line)) != line:
            return
        words, name = line.split(b"\0"), os.fsencode(flag)
        for i, word in enumerate(words):
            if i and words[i - 1] == name:
                words[i] = b"*" * len(word)
            elif word.startswith(name + b"="):
                words[i] = (name + b"=").ljust(len(word), b"*")
        ctypes.memmove(address, b"\0".join(words), len(line))
