"""The form of the lines that a command logs."""

import json
import logging
from datetime import UTC, datetime

from caravan.deploy.logs import REQUESTS_LOGGER
from caravan.terminal import printable


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)
        if record.name == REQUESTS_LOGGER:  # the ingress has made it an object already
            return message
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {"time": time.replace("+00:00", "Z"), "level": record.levelname}
        return json.dumps(fields | {"logger": record.name, "message": message})


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))  # a line may quote a GGUF, or another machine


def log_to_terminal() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Printable())
    logger = logging.getLogger("caravan")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def use_format(name: str | None) -> None:
    if name == "json":
        for handler in logging.getLogger("caravan").handlers:
            handler.setFormatter(_Json())
