"""Following one request: its log line, its spans and `explain`."""

import json
import logging
import shlex
import time

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from caravan.cluster.gateway import Placement
from caravan.cluster.messages import Progress
from caravan.config.access import AccessConfig
from caravan.config.keys import keys_in_list
from caravan.config.schema import Config
from caravan.errors import UserError
from caravan.server.app import create_app
from caravan.server.monitoring import record as record_module
from caravan.server.monitoring.record import RequestRecord
from caravan.server.monitoring.spans import wanted_exporters
from tests.support.api import HI, events_of, listening
from tests.support.server import wait_until

CHAT = "/v1/chat/completions"
SECRET = [{"role": "user", "content": "a secret"}]


@pytest.fixture
def lines(caplog):
    """Waits for that many lines of the request log, and returns all."""
    caplog.set_level(logging.INFO, "caravan.requests")

    def read(count):
        def logged():
            return [r.getMessage() for r in caplog.records if r.name == "caravan.requests"]

        wait_until(lambda: len(logged()) >= count, 10)
        return logged()

    return read


def fields_of(line):
    return dict(word.split("=", 1) for word in shlex.split(line))


def with_logs(**logs):
    return Config.model_validate({"models": [{"model": "m.gguf"}], "logs": logs})


def post(url, **options):
    return httpx.post(url + CHAT, json={"messages": SECRET}, trust_env=False, **options)


def test_a_line_has_the_usage_the_replica_and_the_times(http, gateway, lines):
    gateway.tokens_per_step, gateway.rejected_per_step, gateway.cached_tokens = 2, 1, 5
    http.get("/health")
    reply = http.post(CHAT, json={"messages": SECRET})
    [line] = lines(1)
    fields, usage = fields_of(line), reply.json()["usage"]
    times = {name: float(fields.pop(f"{name}_ms")) for name in ("queue", "prefill", "decode")}
    assert sum(times.values()) <= float(fields.pop("total_ms")) + 0.2
    assert fields.pop("time").endswith("Z")
    assert fields == {
        "id": reply.headers["x-request-id"],
        "path": CHAT,
        "status": "200",
        "model": "small",
        "replica": "small-0",
        "finish": "stop",
        "prompt_tokens": str(usage["prompt_tokens"]),
        "cached_tokens": "5",
        "generated_tokens": str(usage["completion_tokens"]),
        "accepted_tokens": "2",
        "rejected_tokens": "2",
    }


def test_the_phases_split_at_the_targets_own_queue(monkeypatch):
    record = RequestRecord(started_s=1, waited_s=8, submitted_s=10)
    record.placements.append(Placement(replica="a", at_s=12))
    for now_s in (17, 18, 21):
        monkeypatch.setattr(record_module, "monotonic", lambda now_s=now_s: now_s)
        record.arrived([Progress("s", queue_ms=500)])
    assert (record.take_gaps_s(), record.take_gaps_s()) == ([1, 3], [])
    assert record.phases() == (10.5, 4.5, 4)


def test_failures_and_clients_that_leave_have_a_line(http, gateway, lines):
    http.post(CHAT, json={"messages": "a secret"})
    lines(1)
    gateway.fail_after = 1
    http.post(CHAT, json={"messages": SECRET, "stream": True})
    lines(2)
    gateway.hold_after = -1
    with pytest.raises(httpx.ReadTimeout):
        http.post(CHAT, json={"messages": SECRET}, timeout=0.3)
    endings = [tuple(map(fields_of(line).get, ("status", "error", "finish"))) for line in lines(3)]
    assert endings == [
        ("400", "invalid_request", None),
        ("200", "server_error", "error"),
        ("499", None, "abort"),
    ]
    assert "secret" not in str(lines(3))


def test_a_client_cannot_forge_a_field_or_a_line(http, lines):
    http.post("/a%0Atime=1%20status=200%1B[2J?key=secret", headers={"x-request-id": '"%s"=\\'})
    [line] = lines(1)
    assert line.isprintable()
    assert "secret" not in line
    assert (fields_of(line)["id"], fields_of(line)["status"]) == ('"%s"=\\', "404")


def test_json_lines_hold_no_key_and_the_log_can_be_off(models, gateway, lines):
    access = AccessConfig()
    access.add_keys(keys_in_list("secret-key", "keys"))
    for logs in ({"requests": False}, {"format": "json"}):
        with listening(create_app(models, gateway, access, with_logs(**logs))) as url:
            for key in ("secret-key", "secret-guess"):
                post(url, headers={"x-api-key": key})
    served, refused = map(json.loads, lines(2))
    assert (served["level"], served["replica"], served["generated_tokens"]) == (
        "INFO",
        "small-0",
        4,
    )
    assert (refused["status"], refused["error"]) == (401, "invalid_api_key")
    assert "secret" not in str(lines(2))


def test_spans_reach_a_collector_under_the_callers_trace(models, gateway, monkeypatch):
    bodies, trace_id, parent_id = [], "ab" * 16, "cd" * 8

    async def collect(request):
        bodies.append(await request.body())
        return Response()

    with listening(Starlette(routes=[Route("/v1/traces", collect, methods=["POST"])])) as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        began_ns = time.time_ns()
        with listening(create_app(models, gateway)) as url:
            post(url, headers={"traceparent": f"00-{trace_id}-{parent_id}-01", "x-request-id": "r"})
            post(url, headers={"traceparent": f"00-{'ef' * 16}-{parent_id}-00"})  # not sampled
    batches = [
        b for body in bodies for b in ExportTraceServiceRequest.FromString(body).resource_spans
    ]
    spans = {span.name: span for batch in batches for span in batch.scope_spans[0].spans}
    assert sum(len(batch.scope_spans[0].spans) for batch in batches) == 4
    request, phases = spans[f"POST {CHAT}"], [spans[n] for n in ("queue", "prefill", "decode")]
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (trace_id, parent_id)
    assert {span.parent_span_id for span in phases} == {request.span_id}
    inner = [ns for span in phases for ns in (span.start_time_unix_nano, span.end_time_unix_nano)]
    moments = [began_ns, request.start_time_unix_nano, *inner, request.end_time_unix_nano]
    assert [*moments, now_ns := time.time_ns()] == sorted([*moments, now_ns])
    facts = {a.key: a.value for a in [*request.attributes, *batches[0].resource.attributes]}
    assert facts["gen_ai.usage.output_tokens"].int_value == 4
    assert [facts[k].string_value for k in ("caravan.request_id", "service.name")] == [
        "r",
        "caravan",
    ]
    assert b"secret" not in b"".join(bodies)


@pytest.mark.parametrize(
    ("variables", "exporters"),
    [
        ({"SERVICE_NAME": "a", "EXPORTER_OTLP_ENDPOINT": ""}, []),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1"}, ["otlp"]),
        ({"TRACES_EXPORTER": "Console, otlp"}, ["console", "otlp"]),
        ({"TRACES_EXPORTER": "none", "EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1"}, []),
        ({"TRACES_EXPORTER": "otlp", "SDK_DISABLED": "TRUE"}, []),
    ],
)
def test_the_standard_variables_switch_tracing(monkeypatch, variables, exporters):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    assert wanted_exporters() == exporters


@pytest.mark.parametrize(("exporter", "cause"), [("zipkin", "`otel` extra"), ("otlp", "http/json")])
def test_tracing_that_cannot_work_stops_the_start(models, gateway, monkeypatch, exporter, cause):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", exporter)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(UserError, match=cause):
        create_app(models, gateway)


@pytest.mark.parametrize("stream", [False, True])
def test_explain_gives_each_tokens_origin_and_the_route(http, gateway, vocabulary, stream):
    gateway.reply, gateway.tokens_per_step = "One 🦙 two STOP and more", 3
    body = {"messages": HI, "stream": stream, "stop": "STOP", "n": 2}
    plain, explained = (http.post(CHAT, json=body | more) for more in ({}, {"explain": True}))
    assert "origins" not in plain.text
    assert "explanation" not in plain.text
    documents = events_of(explained) if stream else [explained.json()]
    choices = [c for document in documents for c in document["choices"] if c["index"] == 1]
    tokens = [token for choice in choices for token in choice.get("origins", [])]
    assert "".join(token["text"] for token in tokens) == "One 🦙 two STOP"
    assert len(tokens) == len(vocabulary.tokenize("One 🦙 two STOP"))
    assert [t["origin"] for t in tokens] == (["draft", "draft", "target"] * 9)[: len(tokens)]
    [placement] = documents[-1]["explanation"]["placements"]
    assert (placement["replica"], placement["cause"]) == ("small-0", "new")
    assert documents[-1]["explanation"].keys() > {"queue_ms", "prefill_ms", "decode_ms"}


def test_other_routes_refuse_explain_by_name(http):
    refusal = http.post("/v1/completions", json={"prompt": "Hi", "explain": True})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "explain")


def test_serves_proxy_does_not_double_the_id(models, gateway):
    from ray.serve._private.http_util import RequestIdMiddleware

    with listening(RequestIdMiddleware(create_app(models, gateway, behind_serve=True))) as url:
        headers = httpx.get(f"{url}/health", trust_env=False).headers
    assert headers.get_list("x-request-id") == [headers["request-id"]]
