"""The dashboard in Chromium, on a scripted cluster."""

import contextlib
import re
import time
from dataclasses import replace

import httpx
import pytest
from msgspec import structs
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from caravan.cluster.gateway import OverloadedError
from caravan.cluster.status import ClusterStatus, ReplicaStatus, StartFailure
from caravan.config.keys import keys_in_list
from caravan.config.schema import AccessConfig
from caravan.server.app import create_app
from caravan.server.http import status_routes as routes
from tests.support.api import listening
from tests.support.browser import chromium
from tests.support.programs import find_program

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script> [a](javascript:alert(3)) &amp;"
KEY = "open-sesame"
# The lowest contrast of any visible text with what is behind it, as WCAG defines it.
LOWEST_CONTRAST = """() => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((c) => c / 255)
    .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4))
    .reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0.05);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour.startsWith("rgb(") ? colour : behind(node.parentElement);
  };
  const ratios = [...document.querySelectorAll("body *")]
    .filter((n) => n.checkVisibility() && [...n.childNodes].some((c) => c.data?.trim()))
    .map((n) => light(getComputedStyle(n).color) / light(behind(n)));
  return Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)));
}"""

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
    monkeypatch.setattr(routes, "_FRESH_S", -1)
    target = ReplicaStatus("small-0", "target", "small", "node-a", 1, "gpu:0", parallel=8)
    others = [
        ReplicaStatus("draft-0", "draft", "small", "node-a", 2, "cpu", threads=2),
        ReplicaStatus("embedder-0", "target", HOSTILE, "node-b", 3, "cpu", threads=1),
    ]
    gateway.cluster = ClusterStatus([target, *others], {"small": 3})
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

    def open_page(url, **options):
        page = stack.enter_context(browser.new_context(**options)).new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda m: "Failed to load" in m.text or faults.append(m.text))
        page.on("request", lambda r: r.url.startswith(url) or faults.append(r.url))
        page.goto(url)
        return page

    with contextlib.ExitStack() as stack:
        yield open_page
    assert faults == []


def poll_now(page):
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_it_answers_the_three_questions_and_follows_trouble(visit, url, gateway):
    page = visit(url)
    verdicts = ["Healthy", "40% in use, 50% cached", "Pays: 1.50×"]  # noqa: RUF001
    expect(page.locator(".verdict")).to_have_text(verdicts)
    expect(page.locator("#replicas h3")).to_have_text(["Node node-a", "Node node-b"])
    row = page.locator(".replica", has_text="small-0")
    expect(row).to_contain_text("250 running · 150 shared · 500 cached · 100 free")
    widths = row.locator(".bar span").evaluate_all("all => all.map((s) => s.offsetWidth)")
    assert [w / sum(widths) for w in widths] == pytest.approx([0.25, 0.15, 0.5, 0.1], abs=0.01)
    for title, value in ("Tokens per", "42"), ("Queue", "3"), ("acceptance", "70%"):
        chart = page.locator(".chart", has_text=title)
        expect(chart.locator(".value")).to_have_text(value)
        assert chart.locator(".line").bounding_box()["width"] > 20

    del gateway.cluster.replicas[0]
    gateway.cluster.failures = [StartFailure("target", "small", HOSTILE)]
    expect(page.locator("#health")).to_contain_text("small: 0 of 1 target ready")  # by itself
    expect(page.locator("#events li").first).to_contain_text("small-0 of small died")
    expect(page.locator("#replicas .failure")).to_contain_text(HOSTILE)

    router_monitor, gateway.router_monitor = gateway.router_monitor, None
    poll_now(page)
    expect(page.get_by_role("alert")).to_contain_text("the router is not running")
    gateway.router_monitor = router_monitor
    poll_now(page)
    expect(page.get_by_role("alert")).to_be_hidden()
    page.locator("#model").select_option(HOSTILE)
    expect(page.get_by_label("Message")).to_be_disabled()


@pytest.mark.parametrize(("scheme", "width"), [("light", 320), ("dark", 1280)])
def test_hostile_output_stays_text_and_the_page_fits_and_reads(visit, url, gateway, scheme, width):
    gateway.reply, gateway.tokens_per_step = f"{HOSTILE}\n\ndata: [DONE]\n🦙{'w' * 300}", 2
    page = visit(url, color_scheme=scheme, viewport={"width": width, "height": 800})
    say(page, HOSTILE)
    expect(page.locator(".why")).to_contain_text("Served by small-0: the only target with room")
    assert page.locator(".turn .text").inner_text() == gateway.reply
    page.get_by_label("Colour by origin").check()
    assert page.locator(".turn .tokens").inner_text() == gateway.reply + "<|im_end|>"
    paint = "all => all.slice(0, 2).map((span) => getComputedStyle(span).backgroundColor)"
    drafted, sampled = page.locator(".tokens span").evaluate_all(paint)
    assert drafted != sampled
    expect(page.locator("main :is(img, script, a)")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate(LOWEST_CONTRAST) >= 4.5
    red = int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).color"))[0])
    assert (red > 128) == (scheme == "dark")


def test_a_chat_can_be_refused_stopped_and_continued(visit, url, gateway, prompt_text):
    page, gateway.refusal = visit(url), OverloadedError("the queue is full")
    say(page, "First")
    expect(page.locator(".why")).to_have_text("the queue is full")
    expect(page.get_by_label("Message")).to_have_value("First")
    gateway.refusal, gateway.hold_after = None, 1
    page.keyboard.press("Enter")
    expect(page.locator(".text").last).to_have_text("Hello")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".why").last).to_contain_text("Stopped.")
    gateway.release()
    say(page, "Second")
    expect(page.locator(".why").last).to_contain_text("decode")
    assert re.findall("First|Hello|Second", prompt_text()) == ["First", "Hello", "Second"]


def test_by_keyboard_with_a_key_under_a_prefix(visit, models, gateway):
    access = AccessConfig()
    access.add_keys(keys_in_list(KEY, "keys"))
    with listening(Starlette(routes=[Mount("/llm", create_app(models, gateway, access))])) as url:
        shell = httpx.get(f"{url}/llm/", trust_env=False)
        assert "default-src 'none'" in shell.headers["content-security-policy"]
        page = visit(f"{url}/llm")
        keys = page.keyboard
        expect(page.get_by_label("API key")).to_be_focused()
        for wrong in ("wrong", "ключ"):
            keys.type(wrong + "\n")
            expect(page.locator("#key-note")).to_contain_text("does not accept")
        assert "small" not in page.content()
        keys.type(KEY + "\n")
        expect(page.locator("#health")).to_contain_text("Healthy")
        page.reload()
        expect(page.locator("#health")).to_contain_text("Healthy")

        def tab_to(locator):
            for _ in range(20):
                keys.press("Tab")
                if locator.evaluate("node => node === document.activeElement"):
                    break
            expect(locator).to_have_css("outline-style", "solid")

        tab_to(gamma := page.locator(".chart", has_text="Gamma"))
        keys.press("ArrowLeft")
        expect(gamma.locator(".value, .when")).to_have_text(["2.8", "2 s ago"])
        tab_to(page.get_by_label("Colour by origin"))
        keys.press("Space")
        tab_to(page.get_by_label("Message"))
        keys.type("Hi\n")
        expect(page.locator(".tokens")).to_contain_text("Hello there.", use_inner_text=True)
        assert KEY not in page.url + page.content()
        page.get_by_role("button", name="Forget key").press("Enter")
        expect(page.get_by_label("API key")).to_be_focused()
        assert page.evaluate("sessionStorage.length + localStorage.length") == 0
