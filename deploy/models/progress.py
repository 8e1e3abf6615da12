"""Progress bars on standard error."""

import sys
from typing import Any

from tqdm import tqdm


def byte_bar(
    action: str, total_bytes: int, done_bytes: int = 0, *, hidden: bool = False
) -> "tqdm[Any]":
    on_terminal = sys.stderr.isatty()
    return tqdm(
        desc=action,
        total=total_bytes,
        initial=done_bytes,
        disable=hidden,
        unit="B",
        unit_scale=True,
        # A log keeps every redraw.
        mininterval=0.1 if on_terminal else 10,
    )
