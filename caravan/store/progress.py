"""Progress bars on standard error."""

import sys
from typing import Any

from tqdm import tqdm

from caravan.terminal import one_line


def progress_bar(
    action: str, total: int, done: int = 0, *, hidden: bool = False, **options: Any
) -> "tqdm[Any]":
    on_terminal = sys.stderr.isatty()
    return tqdm(
        desc=action,
        total=total,
        initial=done,
        disable=hidden,
        # A log keeps every redraw.
        mininterval=0.1 if on_terminal else 10,
        **options,
    )


def byte_bar(
    action: str, total_bytes: int, done_bytes: int = 0, *, hidden: bool = False
) -> "tqdm[Any]":
    # A file's name comes from the hub.
    action = one_line(action)
    return progress_bar(action, total_bytes, done_bytes, hidden=hidden, unit="B", unit_scale=True)
