"""OpenTelemetry spans. They are made when a request has ended, so no token pays for them."""

import os
import time
from importlib.metadata import entry_points
from typing import Any

from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from caravan.errors import UserError
from caravan.server.monitoring.record import RequestRecord
from caravan.server.monitoring.request_log import fields_of

_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
# The log's fields that OpenTelemetry has names for. The others get the prefix "caravan.".
_ATTRIBUTES = {
    "id": "caravan.request_id",
    "path": "url.path",
    "status": "http.response.status_code",
    "error": "error.type",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "generated_tokens": "gen_ai.usage.output_tokens",
}


def wanted_exporters() -> list[str]:
    """The exporters that OpenTelemetry's variables name. With none of them set, there is none."""
    if _setting("SDK_DISABLED") == "true":
        return []
    has_endpoint = _setting("EXPORTER_OTLP_TRACES_ENDPOINT") or _setting("EXPORTER_OTLP_ENDPOINT")
    listed = _setting("TRACES_EXPORTER") or ("otlp" if has_endpoint else "")
    return [name for part in listed.split(",") if (name := part.strip()) not in ("", "none")]


class Spans:
    def __init__(self, exporter_names: list[str], routes: set[str]) -> None:
        exporters = [_exporter(name) for name in exporter_names]
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        named = {"service.name": "caravan", **OTELResourceDetector().detect().attributes}
        # Not the global provider, which would set off every library's own spans.
        self._provider = TracerProvider(resource=Resource.create(named))
        for exporter in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("caravan")
        self._routes = routes

    def add(self, record: RequestRecord) -> None:
        epoch_ns = time.time_ns() - time.monotonic_ns()

        def ns(moment_s: float) -> int:
            return epoch_ns + int(1e9 * moment_s)

        fields = fields_of(record)
        attributes = {_ATTRIBUTES.get(name, f"caravan.{name}"): fields[name] for name in fields}
        request = self._tracer.start_span(
            f"POST {record.path}" if record.path in self._routes else "POST",
            TraceContextTextMapPropagator().extract(record.trace_headers),
            SpanKind.SERVER,
            attributes | {"http.request.method": "POST"},
            start_time=ns(record.started_s),
        )
        if max(record.status, record.error_status) >= 500:
            request.set_status(StatusCode.ERROR)
        for placement in record.placements:
            facts = {"caravan.replica": placement.replica, "caravan.cause": placement.cause}
            request.add_event("placed", facts, ns(placement.at_s))
        if phases := record.phases():
            parent = set_span_in_context(request)
            from_s = record.first_s - phases.prefill_s - phases.queue_s
            names = ("queue", "prefill", "decode") if record.generates else ("queue", "prefill")
            for name, length_s in zip(names, phases, strict=False):
                span = self._tracer.start_span(name, parent, start_time=ns(from_s))
                from_s += length_s
                span.end(ns(from_s))
        request.end(ns(record.ended_s))

    def close(self) -> None:
        self._provider.shutdown()


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()


def _exporter(name: str) -> Any:
    entry = name
    if name == "otlp":
        protocol = _setting("EXPORTER_OTLP_TRACES_PROTOCOL") or _setting("EXPORTER_OTLP_PROTOCOL")
        if not (entry := _OTLP_EXPORTERS.get(protocol or "http/protobuf", "")):
            raise UserError(f"OTEL_EXPORTER_OTLP_PROTOCOL is http/protobuf or grpc, not {protocol}")
    for found in entry_points(group="opentelemetry_traces_exporter", name=entry):
        return found.load()()
    raise UserError(
        f"OTEL_* variables ask for the trace exporter {name}, which is not installed. Caravan's "
        "`otel` extra has otlp; OTEL_TRACES_EXPORTER=none turns tracing off"
    )
