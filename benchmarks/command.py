"""Runs a benchmark's `main` as a command."""

import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from caravan.errors import UserError


def run_main(main: Callable[[], int | None]) -> NoReturn:
    """Exits with the status that `main` returns, 1 after a UserError, or 130 if interrupted."""
    # Servers run in sessions of their own, so only unwinding the stack stops them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
