"""Progress bars on standard error."""

import sys
from functools import partial
from typing import Any

from tqdm import tqdm

from caravan.terminal import one_line


def progress_bar(
    action: str, total: int, done: int = 0, *, hidden: bool = False, **options: Any
) -> "tqdm[Any]":
    interval_s = 0.1 if sys.stderr.isatty() else 10  # a log keeps every redraw
    shown = one_line(action)  # a file's name comes from the hub
    return tqdm(
        desc=shown, total=total, initial=done, disable=hidden, mininterval=interval_s, **options
    )


byte_bar = partial(progress_bar, unit="B", unit_scale=True)
