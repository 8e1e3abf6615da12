"""Sends the `caravan` logger's records to the log of the Serve replica that this process is."""

import logging
import sys


class _ToServe(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        record.log_to_stderr = False  # Serve's prefix would spoil a line of JSON there
        logging.getLogger("ray.serve").handle(record)


def log_to_replica() -> None:
    """Does nothing where the records already have somewhere to go, as in `caravan serve`."""
    logger = logging.getLogger("caravan")
    if not logger.handlers:
        logger.setLevel(logging.INFO)
        # The real stream: Serve may have turned `sys.stderr` into a way to its own log.
        logger.addHandler(logging.StreamHandler(sys.__stderr__))
        logger.addHandler(_ToServe())
        logger.propagate = False
