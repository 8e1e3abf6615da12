"""/metrics, and the rules and panels that read it."""

import asyncio
import json
import re
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
import yaml

from caravan.cluster.gateway import OverloadedError, Placement, UnavailableError
from caravan.cluster.monitoring.monitor import Monitor
from caravan.cluster.status import ClusterStatus, PoolStatus, ReplicaStatus, StartFailure
from caravan.config.schema import Config
from caravan.server.app import create_app
from caravan.server.monitoring import recorder
from caravan.server.monitoring.health import health_of
from tests.support.api import GENERATING, HI, listening
from tests.support.metrics import Scrape
from tests.support.programs import find_program
from tests.support.server import wait_until
from tests.support.staged_status import line_status, prefill_status

CHAT = "/v1/chat/completions"
ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "k8s/monitoring/alerts.yaml"
SCALED = {"replicas": {"min": 0, "max": 2}}
ODD_NAME = 'a "b"\\\n{é}'


@pytest.fixture(scope="module")
def models(served):
    return [served, replace(served, name=ODD_NAME, task="embed")]


def target(**fields):
    return ReplicaStatus("small-0", "target", "small", "node", 1, "cpu", **fields)


def encoder(id="encoder-0", **fields):
    return ReplicaStatus(id, "encoder", "small", "node", 2, "cpu", **fields)


def chat(http, **fields):
    return http.post(CHAT, json={"messages": HI} | fields)


@pytest.fixture
def scrape(http):
    return lambda: Scrape(http.get("/metrics"))


@pytest.fixture(autouse=True)
def no_earlier_requests(http, gateway, scrape):
    scrape()
    gateway.reset()


@pytest.fixture
def every_series(http, gateway, scrape):
    gateway.cluster = ClusterStatus([target(kv_total_cells=100), encoder()], {})
    chat(http)
    return scrape()


def promtool(*arguments, text=None):
    command = [find_program("promtool"), *map(str, arguments)]
    ended = subprocess.run(command, input=text, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr


def test_promtool_finds_no_fault(every_series):
    promtool("check", "metrics", text=every_series.text)


def test_requests_are_counted_by_how_they_end(http, gateway, scrape):
    gateway.reply = [100] * 5
    for path, body in GENERATING.items():
        http.post(path, json=body | {"stream": True})
    chat(http, max_tokens=2)
    http.post("/v1/embeddings", json={"input": ["a", "b"]})
    gateway.fail_after = 0
    chat(http, stream=True)
    for gateway.refusal in OverloadedError("full"), UnavailableError("late"):
        chat(http)
    value, routes = scrape(), len(GENERATING)
    endings = {"stop": routes, "length": 1, "error": 1, "abort": 0}
    for reason, count in endings.items():
        assert value("request_success_total", model_name="small", finished_reason=reason) == count
    assert value("request_success_total", model_name=ODD_NAME) == 1
    for reason in ("overloaded", "unavailable"):
        assert value("request_refusals_total", reason=reason) == 1
    assert value("request_generation_tokens_sum") == 6 * routes + 2
    assert value("request_generation_tokens_bucket", le="2.0") == 1
    assert value("inter_token_latency_seconds_count") == 5 * routes + 1
    assert value("time_to_first_token_seconds_count") == routes + 1
    assert value("e2e_request_latency_seconds_count") == routes + 2
    assert value("http_requests_total", route=CHAT, status="429") == 1


def test_only_a_request_that_was_cut_is_counted_and_logged_as_that(http, scrape, caplog):
    caplog.set_level("INFO", "caravan.requests")
    for tokens in 4, 100:
        body = {"prompt": list(range(100, 110)), "truncate_prompt_tokens": tokens}
        assert http.post("/v1/completions", json=body).status_code == 200
    assert scrape()("truncated_requests_total", model_name="small") == 1
    wait_until(lambda: len(caplog.records) >= 2)
    assert re.findall(r"truncated=(\S+)", caplog.text) == ['"prompts=1"']


def test_a_stream_counts_while_it_runs_and_as_aborted_when_left(http, gateway, scrape):
    gateway.hold_after = 2
    with http.stream("POST", CHAT, json={"messages": HI, "stream": True}):
        wait_until(lambda: scrape()("inter_token_latency_seconds_count") == 1)
        again = Placement(replica="b", previous="a", cause="lost", sequences=2, at_s=0)
        gateway.runs[0].placements.append(again)
        assert scrape()("failovers_total", cause="lost") == 2
    wait_until(lambda: scrape()("request_success_total", finished_reason="abort") == 1)
    assert scrape()("failovers_total") == 2
    assert scrape()("time_to_first_token_seconds_count") == 1


def test_no_client_can_add_a_label_value(http, scrape):
    for number in range(5):
        http.post(f"/path-{number}", json={})
        chat(http, model=f"model-{number}")
    value = scrape()
    assert value("http_requests_total", route="other", status="404") == 5
    assert not re.search(r"(path|model)-\d", value.text)


def test_gauges_and_token_counts_come_from_the_replicas(gateway, scrape):
    gateway.router_monitor.observe(target())
    cells = {"kv_used_cells": 40, "kv_shared_cells": 15, "kv_cached_cells": 50}
    drafts = {"accepted_prediction_tokens": 6, "rejected_prediction_tokens": 3, "decode_ms": 1500}
    busy = target(kv_total_cells=100, running=2, waiting=1, **cells, **drafts)
    gateway.cluster = ClusterStatus([busy], {"small": 4}, queue_wait_ms={"small": 2500})
    gateway.router_monitor.observe(busy)
    value = scrape()
    states = [value("kv_cache_cells", state=s) for s in ("running", "shared", "cached", "free")]
    assert (states, value("kv_cache_usage_perc")) == ([25, 15, 50, 10], 0.4)
    assert (value("num_requests_running"), value("num_requests_waiting")) == (2, 5)
    assert (value("queue_wait_seconds"), value("spec_decode_step_seconds_total")) == (2.5, 1.5)
    assert value("spec_decode_num_draft_tokens_total") == 9
    assert value("replicas_ready", model_name=ODD_NAME) == 0


def test_only_a_model_with_encoders_has_their_series(gateway, scrape):
    assert "encoder" not in scrape().text
    replicas = [target(awaiting_media=5), encoder(running=1, waiting=3, ram_cache_bytes=9)]
    gateway.cluster = ClusterStatus(replicas, {})
    value = scrape()
    gauges = "files_running", "files_waiting", "cache_bytes", "sequences_waiting"
    assert [value(f"encoder_{name}") for name in gauges] == [1, 3, 9, 5]
    assert (value("num_requests_running"), value("num_requests_waiting")) == (0, 0)
    ours = (s for s in value.samples if "encoder" in s.name or s.labels.get("role") == "encoder")
    assert {sample.labels["model_name"] for sample in ours} == {"small"}


def test_a_line_and_a_prefill_pool_have_their_series(gateway, scrape):
    assert not re.search("stage_|handover|prefill_prompts", scrape().text)
    gateway.router_monitor.observe(ReplicaStatus("line-0", "target", "small", "near", 1, "cpu"))
    gateway.router_monitor.observe(line_status())
    gateway.cluster = ClusterStatus([line_status(), prefill_status()], {})
    value = scrape()
    assert value("stage_info", stage="1", node="far", device="CUDA0", layers="0-19") == 1
    assert value("stage_weight_bytes", stage="2") == 10**8
    assert [value("stage_busy_seconds_total", stage=n) for n in "12"] == [6, 3]
    assert value("stage_link_seconds_total") == 1
    totals = "handovers", "handover_failures", "handover_tokens"
    assert [value(f"{name}_total") for name in totals] == [4, 1, 9000]
    assert [value(f"prefill_prompts_{name}") for name in ("running", "waiting")] == [1, 3]
    assert [value(f"num_requests_{name}") for name in ("running", "waiting")] == [2, 0]
    assert [value("replicas_ready", role=role) for role in ("target", "prefill")] == [1, 1]


def test_a_missing_prefill_replica_only_degrades_a_model():
    model = {"model": "m.gguf", "name": "small", "extra_pools": [{"role": "prefill"}]}
    config = Config.model_validate({"models": [model]})
    both = [target(), prefill_status()]
    states = [
        health_of("small", ClusterStatus(replicas, {}), config).state
        for replicas in (both, both[:1], both[1:])
    ]
    assert states == ["healthy", "degraded", "down"]


def test_an_encoders_totals_outlast_it(served, gateway):
    app = create_app([replace(served, modalities=frozenset(["image"]))], gateway)
    gateway.cluster = ClusterStatus([target()], {})
    with listening(app) as url:
        for lives in 1, 2:
            name = f"encoder-{lives}"
            gateway.router_monitor.observe(encoder(name))
            work = {"encoded_files": 4, "cached_files": 3, "encode_ms": 1500}
            gateway.router_monitor.observe(encoder(name, **work))
            value = Scrape(httpx.get(f"{url}/metrics", trust_env=False))
            totals = [value(f"encoder_{n}_total") for n in ("files", "cache_hits", "seconds")]
            assert totals == [4 * lives, 3 * lives, 1.5 * lives]
            assert value("replica_losses_total", role="encoder") == lives
    assert [value(f"replicas_{n}", role="encoder") for n in ("ready", "wanted")] == [0, 1]


def test_any_ingress_has_all_requests_even_of_one_that_has_gone(models, http, gateway, scrape):
    chat(http)
    before = scrape()
    app = create_app(models, gateway)
    with listening(app) as url, httpx.Client(base_url=url, trust_env=False) as other:
        assert Scrape(other.get("/metrics")).counters() == before.counters()
        chat(other)
    assert scrape()("request_success_total") == 2


def test_without_a_router_there_are_no_counters_and_the_next_gets_them(http, gateway, scrape):
    gateway.router_monitor = None
    for _ in range(2):
        chat(http)
        assert [(s.name, s.value) for s in scrape().samples] == [("caravan_router_up", 0)]
    gateway.router_monitor = Monitor(time.time())
    scrape()
    assert scrape()("request_success_total") == 2


def test_a_lost_answer_counts_nothing_twice(http, gateway, scrape, monkeypatch):
    async def lose_answer(call):
        gateway.router_monitor.answer(call, gateway._status(), time.time())
        raise UnavailableError("the router does not answer")

    chat(http)
    with monkeypatch.context() as patch:
        patch.setattr(gateway, "monitor", lose_answer)
        scrape()
    assert scrape()("request_success_total") == 1


def test_an_ingress_sends_unasked_and_then_falls_silent(models, gateway, monkeypatch):
    monkeypatch.setattr(recorder, "PERIOD_S", 0.01)
    transport = httpx.ASGITransport(create_app(models, gateway))

    async def request_and_wait():
        await chat(httpx.AsyncClient(transport=transport, base_url="http://test"))
        async with asyncio.timeout(30):
            while len(asyncio.all_tasks()) > 1:
                await asyncio.sleep(0.01)

    asyncio.run(request_and_wait())
    with listening(create_app(models, gateway)) as url:
        assert Scrape(httpx.get(f"{url}/metrics", trust_env=False))("request_success_total") == 1


@pytest.mark.parametrize(
    ("settings", "targets", "more", "state"),
    [
        ({}, 1, {}, "healthy"),
        ({}, 0, {}, "down"),
        ({"replicas": 2}, 1, {}, "degraded"),
        ({"draft": {"model": "d.gguf"}}, 1, {}, "degraded"),
        ({}, 1, {"failures": [StartFailure("target", "small", "no memory")]}, "degraded"),
        (SCALED, 0, {"scaling": [PoolStatus("p", "target", "small", 0, 2, 0)]}, "asleep"),
        (SCALED, 0, {"scaling": [PoolStatus("p", "target", "small", 0, 2, 1)]}, "down"),
        ({"extra_pools": [{"replicas": 2}]}, 2, {}, "degraded"),
    ],
)
def test_health_sets_the_replicas_against_those_wanted(settings, targets, more, state):
    config = Config.model_validate({"models": [{"model": "m.gguf", "name": "small"} | settings]})
    status = ClusterStatus([target()] * targets + [target(state="draining")], {}, **more)
    assert health_of("small", status, config).state == state


@pytest.mark.parametrize(
    ("settings", "has_projector", "ready", "more", "wanted", "state"),
    [
        ({}, False, 0, {}, None, "healthy"),
        ({"replicas": 2}, False, 0, {}, None, "healthy"),
        ({}, True, 1, {}, 1, "healthy"),
        ({}, True, 0, {}, 1, "degraded"),
        ({"replicas": 2}, True, 1, {}, 2, "degraded"),
        ({}, True, 1, {"failures": [StartFailure("encoder", "small", "no memory")]}, 1, "degraded"),
        (
            SCALED,
            True,
            0,
            {"scaling": [PoolStatus("p", "encoder", "small", 0, 2, 0)]},
            0,
            "healthy",
        ),
        ({}, True, 1, {"scaling": [PoolStatus("p", "encoder", "small", 0, 2, 2)]}, 2, "degraded"),
    ],
)
def test_missing_encoders_only_degrade(settings, has_projector, ready, more, wanted, state):
    model = {"model": "m.gguf", "name": "small"} | ({"encoder": settings} if settings else {})
    config = Config.model_validate({"models": [model]})
    status = ClusterStatus([target()] + [encoder()] * ready, {}, **more)
    health = health_of("small", status, config, has_projector=has_projector)
    pool = health.pools.get("encoder")
    assert (pool and pool.wanted, health.state) == (wanted, state)


def panel_queries():
    board = json.loads((ROOT / "k8s/monitoring/grafana.json").read_text())
    return [query["expr"] for panel in board["panels"] for query in panel["targets"]]


def alert_rules():
    return yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]


def test_the_panels_and_alerts_name_only_series_that_exist(every_series):
    text = (ROOT / "k8s/monitoring/grafana.json").read_text() + ALERTS.read_text()
    assert set(re.findall(r"caravan_\w+", text)) <= {s.name for s in every_series.samples}
    for query in panel_queries() + [rule["expr"] for rule in alert_rules()]:
        names = re.findall(r"caravan_\w+", query)
        labels = {
            pair for s in every_series.samples if s.name in names for pair in s.labels.items()
        }
        assert set(re.findall(r'(\w+)="(\w+)"', query)) <= labels, query
        grouped = re.findall(r"\w+", " ".join(re.findall(r"(?:by|without) \((.*?)\)", query)))
        assert set(grouped) <= {"namespace", "job", *dict(labels)}, query


def test_the_manual_lists_every_metric_and_alert(every_series):
    manual = (ROOT / "docs/operations.md").read_text()
    for family in every_series.families:
        name = family.name.removeprefix("caravan_") + "_total" * (family.type == "counter")
        assert f"`{name}`" in manual
    assert all(f"`{rule['alert']}`" in manual for rule in alert_rules())


def test_the_panels_queries_are_promql(tmp_path):
    queries = [query.replace("$__rate_interval", "1m") for query in panel_queries()]
    rules = [{"record": f"panel:{i}", "expr": query} for i, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(yaml.dump({"groups": [{"name": "a", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yaml")


# A sample a minute of a healthy cluster, and what changes in each kind of trouble.
HEALTHY = {
    "router_up": "1+0x60",
    'replicas_ready{role="target"}': "2+0x60",
    'replicas_wanted{role="target"}': "2+0x60",
    "replicas_failing": "0+0x60",
    "replica_losses_total": "0+0x50 1+0x9",
    'request_success_total{finished_reason="stop"}': "0+100x60",
    'request_success_total{finished_reason="error"}': "0+1x60",
    "request_refusals_total": "0+0x56 9+0x3",
    'time_to_first_token_seconds_bucket{le="1.0"}': "0+99x60",
    'time_to_first_token_seconds_bucket{le="30.0"}': "0+100x60",
    'time_to_first_token_seconds_bucket{le="+Inf"}': "0+100x60",
    "num_preemptions_total": "0+1x60",
    "spec_decode_step_seconds_total": "0+50x60",
    "spec_decode_plain_step_seconds_total": "0+49x60",
    "spec_decode_num_draft_tokens_total": "0+500x60",
}
TROUBLES = [
    (None, {}),
    (None, {f'replicas_{n}{{role="target"}}': "0+0x60" for n in ("ready", "wanted")}),
    ("Unreachable", {"router_up": "1+0x40"}),
    ("Unreachable", {"router_up": "1+0x40 0+0x19"}),
    ("ModelDown", {'replicas_ready{role="target"}': "2+0x50 0+0x9"}),
    ("ReplicasMissing", {'replicas_ready{role="target"}': "1+0x60"}),
    ("ReplicaCannotStart", {"replicas_failing": "1+0x60"}),
    ("ReplicasDying", {"replica_losses_total": "0+0x50 1 2 3+0x7"}),
    ("RequestsFailing", {'request_success_total{finished_reason="error"}': "0+10x60"}),
    ("RefusingRequests", {"request_refusals_total": "0+1x60"}),
    ("SlowFirstToken", {'time_to_first_token_seconds_bucket{le="1.0"}': "0+50x60"}),
    ("CacheTooSmall", {"num_preemptions_total": "0+30x60"}),
    ("SpeculationCosts", {"spec_decode_plain_step_seconds_total": "0+35x60"}),
    (
        None,
        {
            "spec_decode_plain_step_seconds_total": "0+35x60",
            "spec_decode_num_draft_tokens_total": "0+0x60",
        },
    ),
]


def test_each_alert_fires_in_its_trouble_and_in_no_other(tmp_path):
    assert {f"Caravan{name}" for name, _ in TROUBLES if name} == {r["alert"] for r in alert_rules()}
    cases = [
        {
            "interval": "1m",
            "input_series": [
                {"series": f"caravan_{series}", "values": values}
                for series, values in (HEALTHY | changes).items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "60m",
                    "exp_samples": [{"labels": f'{{alertname="Caravan{name}"}}', "value": 1}]
                    * bool(name),
                }
            ],
        }
        for name, changes in TROUBLES
    ]
    (tmp_path / "cases.yaml").write_text(yaml.dump({"rule_files": [str(ALERTS)], "tests": cases}))
    promtool("test", "rules", tmp_path / "cases.yaml")
