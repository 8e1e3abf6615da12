import contextlib
import time
from dataclasses import replace

import pytest
from msgspec import structs
from playwright.sync_api import expect

from caravan.cluster.status import ClusterStatus, ModelStatus, ReplicaStatus
from caravan.server.http import monitoring_routes as routes
from tests.server.dashboard.pages import HOSTILE
from tests.support.browser import chromium
from tests.support.programs import find_program

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def models(served):
    return [served, replace(served, name=HOSTILE, task="embed")]


@pytest.fixture(scope="module")
def browser():
    with chromium(find_program("chromium")) as browser:
        yield browser


@pytest.fixture(autouse=True)
def busy_cluster(gateway, monkeypatch):
    """Half a minute of two targets and a draft at work."""
    monkeypatch.setattr(routes, "_DASHBOARD_TTL_S", -1)
    target = ReplicaStatus("small-0", "target", "small", "node-a", 1, "gpu:0", parallel=8)
    others = [
        ReplicaStatus("draft-0", "draft", "small", "node-a", 2, "cpu", threads=2),
        ReplicaStatus("embedder-0", "target", HOSTILE, "node-b", 3, "cpu", threads=1),
    ]
    gateway.cluster = ClusterStatus([target, *others], {"small": 3})
    gateway.cluster.models = [ModelStatus(name, "ready", True) for name in gateway.models]
    router_monitor, began_s = gateway.router_monitor, time.time()
    cells = {"kv_used_cells": 400, "kv_shared_cells": 150, "kv_cached_cells": 500}
    for second in range(31):
        rates = {"generated_tokens": 42, "decode_ms": 1000, "plain_decode_ms": 1500}
        rates |= {"accepted_prediction_tokens": 7, "rejected_prediction_tokens": 3}
        totals = {name: second * rate for name, rate in rates.items()}
        gateway.cluster.replicas[0] = structs.replace(
            target, kv_total_cells=1000, running=2, gamma=second / 10, **cells, **totals
        )
        for replica in gateway.cluster.replicas:
            router_monitor.observe(replica)
        router_monitor.tick(gateway.cluster, began_s + second)


@pytest.fixture
def visit(browser):
    """Opens a page, which must break no policy, throw nothing and load from its server only."""
    faults = []

    def open_page(url, path="", **options):
        page = stack.enter_context(browser.new_context(**options)).new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda m: "Failed to load" in m.text or faults.append(m.text))
        page.on("request", lambda r: r.url.startswith((url, "data:")) or faults.append(r.url))
        page.goto(url + path)
        return page

    with contextlib.ExitStack() as stack:
        yield open_page
    assert faults == []
