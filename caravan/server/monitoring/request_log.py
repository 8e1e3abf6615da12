"""A request's line in the log, as logfmt or JSON."""

import json
import logging
import re
from datetime import UTC, datetime

from caravan.server.monitoring.record import RequestRecord

_BARE = re.compile(r"[\w./:@+-]+", re.ASCII)

logger = logging.getLogger("caravan.requests")


def fields_of(record: RequestRecord) -> dict[str, str | float]:
    fields: dict[str, str | float] = {
        "id": record.id,
        "path": record.path,
        "status": record.status,
    }
    names = {
        "error": record.error,
        "model": record.model,
        "replica": record.placements[-1].replica if record.placements else "",
        "finish": record.finish,
        "truncated": record.truncated,
    }
    fields |= {name: value for name, value in names.items() if value}
    if record.placements:
        fields["prompt_tokens"] = record.prompt_tokens
    if record.placements and record.generates:
        fields["cached_tokens"] = record.cached_tokens
        fields["generated_tokens"] = record.generated_tokens
        fields["accepted_tokens"] = record.accepted_tokens
        fields["rejected_tokens"] = record.rejected_tokens
    if failovers := sum(p.sequences for p in record.placements if p.cause in ("lost", "moved")):
        fields["failovers"] = failovers
    fields |= record.timings_ms()
    fields["total_ms"] = round(1000 * (record.ended_s - record.started_s), 1)
    return fields


def log_text(record: RequestRecord) -> None:
    """In logfmt. A value that could pass for another field or line is quoted."""
    if logger.isEnabledFor(logging.INFO):
        pairs = (
            f"{name}={value if _BARE.fullmatch(str(value)) else json.dumps(value)}"
            for name, value in ({"time": _now()} | fields_of(record)).items()
        )
        logger.info("%s", " ".join(pairs))


def log_json(record: RequestRecord) -> None:
    if logger.isEnabledFor(logging.INFO):
        head = {"time": _now(), "level": "INFO", "logger": logger.name, "message": "request"}
        logger.info("%s", json.dumps(head | fields_of(record)))


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
