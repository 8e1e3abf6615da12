"""The dashboard in Chromium, on a scripted cluster."""

import re
import time

import httpx
import pytest
from msgspec import structs
from playwright.sync_api import expect

from caravan.cluster.monitoring.monitor import Monitor
from caravan.cluster.status import PoolStatus, ReplicaStatus, StartFailure
from tests.server.dashboard.pages import HOSTILE, KEY, LAPTOP, keyed_server, poll_now, say
from tests.support.staged_status import line_status, prefill_status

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
SELECT = """(root, text) => {
  const nodes = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  while (nodes.nextNode() && !nodes.currentNode.data.includes(text));
  const [node, start] = [nodes.currentNode, nodes.currentNode.data.indexOf(text)];
  getSelection().setBaseAndExtent(node, start, node, start + text.length);
}"""
MARKUP = "all => all.map((node) => node.innerHTML)"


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


def test_a_start_is_no_alarm_but_a_loss_or_a_failed_start_is(visit, url, gateway):
    cluster, gateway.router_monitor = gateway.cluster, Monitor(time.time())
    replicas, cluster.replicas = cluster.replicas, []
    page = visit(url)

    def shows(verdict, tone):
        poll_now(page)
        expect(page.locator("#health .verdict")).to_have_text(verdict)
        expect(page.locator("#health")).to_have_class(f"card answer {tone}")

    shows("Starting", "")
    cluster.failures = [StartFailure("target", "small", "no memory")]
    shows("Down", "bad")
    cluster.failures, cluster.replicas = [], replicas[:1]
    shows("Starting", "")
    cluster.replicas = replicas
    shows("Healthy", "good")
    cluster.replicas = replicas[1:]
    shows("Degraded", "bad")
    cluster.replicas = []
    shows("Down", "bad")


def test_an_encoder_has_a_card_and_events(visit, url, gateway):
    work = {"encoded_files": 4, "cached_files": 9, "encode_ms": 1000, "ram_cache_bytes": 3 << 20}
    encoder = ReplicaStatus("enc-0", "encoder", "small", "node-a", 5, "cpu", waiting=2, **work)
    gateway.cluster.replicas.append(encoder)
    gateway.cluster.replicas[0].awaiting_media = 1
    gateway.router_monitor.observe(encoder)
    page = visit(url)
    expect(page.locator(".replica", has_text="small-0")).to_contain_text("1 waiting for an encoder")
    expect(page.locator("#health")).to_contain_text("2 targets, 1 draft and 1 encoder on 2 nodes")
    row = page.locator(".replica", has_text="enc-0")
    expect(row).to_contain_text("0 encoding, 2 waiting")
    expect(row).to_contain_text("4 files encoded, 250 ms each · 9 from its cache · 3 MiB cached")
    gateway.cluster.replicas.pop()
    gateway.cluster.scaling = [PoolStatus("p", "encoder", "small", 1, 2, 1)]
    poll_now(page)
    expect(page.locator("#health p")).to_have_text(["Degraded", "small: 0 of 1 encoder ready"])
    expect(page.locator("#health")).to_have_class("card answer warn")
    expect(page.locator("#events li").first).to_contain_text("enc-0 of small died")


def test_a_line_shows_its_stages_and_a_prefill_replica_is_marked(visit, url, gateway):
    gateway.cluster.replicas += [line_status(), prefill_status()]
    page = visit(url)
    expect(page.locator("#health")).to_contain_text("3 targets, 1 prefill replica and 1 draft on 4")
    expect(page.locator(".stages li")).to_have_text(
        [
            "Stage 1Node far, CUDA0layers 0\u201319, 191 MiB60% of the time",
            "Stage 2Node near, cpu, 2 threadslayers 20\u201329, 95 MiB30% of the time",
            "Links10% of the time",
        ]
    )
    reader = page.locator(".replica", has_text="prefill only")
    expect(reader).to_contain_text("1 reading, 3 waiting")
    expect(reader).to_contain_text("5 prompts handed over")


def test_there_is_no_speed_up_while_nothing_is_drafted(visit, url, gateway):
    cluster, began_s = gateway.cluster, time.time()
    monitor = gateway.router_monitor = Monitor(began_s)
    for second in range(9):
        times = {"decode_ms": 1000 * second, "plain_decode_ms": 810 * second}
        target = structs.replace(cluster.replicas[0], generated_tokens=42 * second, **times)
        monitor.observe(target)
        monitor.tick(cluster, began_s + second)
    page = visit(url)
    expect(page.locator("#speculation .verdict")).to_have_text("Not drafting")
    chart = page.locator(".chart", has_text="speed-up")
    expect(chart.locator(".value")).to_have_text("–")  # noqa: RUF001
    expect(chart.locator(".line")).to_have_attribute("d", "")


def test_a_selection_outlasts_polls_that_change_what_is_around_it(visit, url, gateway):
    page, replicas = visit(url), gateway.cluster.replicas
    places = {
        ".replica:has-text('draft-0')": "draft-0",
        ".replica:has-text('small-0')": "500 cached",
        "#events": "The router started",
        "#health": "2 nodes",
    }
    for number, (place, text) in enumerate(places.items(), 1):
        page.locator(place, has_text=text).evaluate(SELECT, text)
        replicas[-3] = structs.replace(replicas[-3], kv_shared_cells=number, running=10 * number)
        replicas.insert(0, ReplicaStatus(f"new-{number}", "target", "small", "node-a", 4, "cpu"))
        gateway.router_monitor.observe(replicas[0])
        poll_now(page)
        expect(page.locator("#events li").first).to_contain_text(f"new-{number}")
        assert page.evaluate("getSelection().toString()") == text
    # What was changed in place equals what is drawn anew.
    changed = page.locator("#replicas, #events").evaluate_all(MARKUP)
    page.reload()
    expect(page.locator(".replica")).to_have_count(len(replicas))
    assert page.locator("#replicas, #events").evaluate_all(MARKUP) == changed


def test_send_is_in_view_on_a_laptop_however_much_else_there_is(visit, url, gateway):
    first = gateway.cluster.replicas[0]
    gateway.cluster.replicas += [structs.replace(first, id=f"more-{n}") for n in range(12)]
    gateway.reply = "line\n" * 80
    page = visit(url, viewport=LAPTOP)
    send = page.get_by_role("button", name="Send")
    expect(send).to_be_in_viewport(ratio=1)
    say(page, "Hi")
    expect(page.locator(".why")).to_contain_text("decode")
    page.locator("#events").scroll_into_view_if_needed()
    for part in send, page.locator("#health"), page.locator(".why p").last:
        expect(part).to_be_in_viewport(ratio=0.95)
    page.reload()
    expect(page.locator(".why p").last).to_be_in_viewport(ratio=0.95)
    gateway.router_monitor = None
    poll_now(page)
    for part in page.get_by_role("alert"), send, page.locator(".why p").last:
        expect(part).to_be_in_viewport(ratio=0.95)


def test_by_keyboard_with_a_key_under_a_prefix(visit, models, gateway):
    with keyed_server(models, gateway) as url:
        shell = httpx.get(f"{url}/", trust_env=False)
        assert "default-src 'none'" in shell.headers["content-security-policy"]
        page = visit(url)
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
