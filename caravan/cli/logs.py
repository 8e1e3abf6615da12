"""The form of the lines that a command logs."""

import json
import logging
from datetime import UTC, datetime

from caravan.deploy.logs import REQUESTS_LOGGER


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)
        if record.name == REQUESTS_LOGGER:  # the ingress has made it an object already
            return message
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {"time": time.replace("+00:00", "Z"), "level": record.levelname}
        return json.dumps(fields | {"logger": record.name, "message": message})


def use_format(name: str | None) -> None:
    if name == "json":
        for handler in logging.getLogger("caravan").handlers:
            handler.setFormatter(_Json())
