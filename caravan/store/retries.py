"""Tries again while the hub is away or busy, waiting longer each time."""

import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import TypeVar

T = TypeVar("T")

WAITS_S = (1.0, 2.0, 4.0, 8.0)
LONGEST_RETRY_AFTER_S = 300.0  # the hub counts requests over five minutes
_TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504, *range(520, 530))

logger = logging.getLogger(__name__)


def with_retries(attempt: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
    """An attempt that fails after it has moved `progress` on is followed by another at once."""
    waits_s = iter(WAITS_S)
    while True:
        before = progress()
        try:
            return attempt()
        except Exception as error:
            if not is_transient(error):
                raise
            if progress() > before:
                waits_s = iter((0.0, *WAITS_S))
            wait_s, asked_s = next(waits_s, None), _retry_after_s(error)
            if wait_s is None or asked_s > LONGEST_RETRY_AFTER_S:
                raise
            if wait_s := max(wait_s, asked_s):
                logger.info(
                    "The hub failed (%s); next try in %g s", describe(error), round(wait_s, 1)
                )
                time.sleep(wait_s)


def is_transient(error: BaseException) -> bool:
    if (status := _status(error)) is not None:
        return status in _TRANSIENT_STATUSES
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return False
    # Which HTTP library raises these depends on the version of huggingface_hub.
    of_http = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    return of_http or isinstance(error, ConnectionError | TimeoutError)


def describe(error: BaseException) -> str:
    if status := _status(error):
        return f"it answered HTTP {status}"
    return " ".join(str(error).split()) or type(error).__name__


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _retry_after_s(error: Exception) -> float:
    """The header holds seconds, or a date."""
    text = getattr(getattr(error, "response", None), "headers", {}).get("retry-after", "").strip()
    try:
        if text.isdecimal():
            return float(text)
        return (parsedate_to_datetime(text) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError):
        return 0.0
