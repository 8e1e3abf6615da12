"""The dashboard's chat in Chromium, on a scripted cluster."""

import re

import pytest
from playwright.sync_api import expect

from caravan.cluster.gateway import OverloadedError, Placement
from caravan.server.app import create_app
from tests.server.dashboard.pages import HOSTILE, LAPTOP, PHONE, poll_now, say
from tests.support.api import listening
from tests.support.server import wait_until


def said(prompt):
    """The role and text of each message of a ChatML prompt, after the system's."""
    return re.findall(r"<\|im_start\|>(user|assistant)\n(.*?)<\|im_end\|>", prompt, re.DOTALL)


def button(page, name):
    return page.get_by_role("button", name=name)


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


def test_a_double_click_sends_once_and_stop_needs_no_valid_form(visit, url, gateway, prompt_text):
    page, gateway.hold_after = visit(url), 0
    page.get_by_label("Message").fill("First")
    button(page, "Send").dblclick()
    expect(page.locator(".why")).to_have_text("Served by small-0")
    assert [run.closed for run in gateway.runs] == [False]
    page.get_by_label("Tokens").fill("")
    button(page, "Stop").dblclick()
    expect(page.locator(".why")).to_contain_text("Stopped.")
    wait_until(lambda: gateway.runs[0].closed)
    expect(page.get_by_label("Message")).to_have_value("First")

    gateway.release()
    page.get_by_label("Tokens").fill("9")
    say(page, " ")
    say(page, "Second")
    expect(page.locator(".why").last).to_contain_text("decode")
    assert len(gateway.runs) == 2
    assert said(prompt_text()) == [("user", "Second")]  # no turn for the reply that never began


def test_a_failover_shows_while_the_reply_runs_and_after_it_is_stopped(visit, url, gateway):
    page, gateway.hold_after = visit(url), 1
    say(page, "Hi")
    why = page.locator(".why")
    expect(why).to_have_text("Served by small-0: the only target with room.")
    del gateway.cluster.replicas[0]
    poll_now(page)
    expect(why).to_contain_text("small-0 has gone. Waiting for another target.")

    moved = Placement(replica="small-1", cause="lost", previous="small-0", position=1, at_s=0)
    gateway.runs[0].placements.append(moved)
    gateway.hold_after = 2
    lines = [
        "Served by small-0: the only target with room.",
        "After 1 token small-0 was lost. Continued by small-1: the only target with room.",
    ]
    expect(why.locator("p")).to_have_text(lines)
    poll_now(page)  # which has yet to list small-1
    button(page, "Stop").click()
    expect(why.locator("p")).to_have_text([*lines, "Stopped."])


def test_only_a_reply_that_a_limit_cut_is_marked(visit, url, gateway):
    page = visit(url)
    say(page, "Whole")
    expect(page.locator(".why")).to_contain_text("decode")
    expect(page.locator(".warning")).to_have_count(0)
    page.get_by_label("Tokens").fill("2")
    say(page, "Cut")
    expect(page.locator(".warning")).to_have_text("Cut off at the limit, after 2 tokens.")
    gateway.context, gateway.reply = 100, "word " * 100
    page.get_by_label("Tokens").fill("200")
    say(page, "Long")
    expect(page.locator(".warning").nth(1)).to_contain_text("the end of the context")


def test_a_reload_keeps_the_chat_and_clear_ends_it(visit, url, gateway, prompt_text):
    page, gateway.reply, gateway.tokens_per_step = visit(url), HOSTILE, 2
    page.get_by_label("Temperature").fill("0.25")
    page.get_by_label("Colour by origin").check()
    say(page, "First")
    expect(page.locator(".why")).to_contain_text("decode")
    shown = page.locator("#turns").inner_html()
    page.get_by_label("Message").fill("Half a thou")
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("Half a thou")
    expect(page.locator(".tokens")).to_be_visible()
    assert page.locator("#turns").inner_html() == shown

    gateway.reply, gateway.hold_after = "Hello there.", 1
    say(page, "Second")
    expect(page.locator(".text").last).to_have_text("Hello there")
    page.reload()
    expect(page.locator(".why").last).to_contain_text("Stopped.")
    gateway.release()
    say(page, "Third")
    expect(page.locator(".why").nth(2)).to_contain_text("decode")
    texts = [text for _, text in said(prompt_text())]
    assert texts == ["First", HOSTILE, "Second", "Hello there", "Third"]
    assert gateway.sequence.sampling.temperature == 0.25

    button(page, "Clear").click()
    page.locator("#model").select_option(HOSTILE)
    page.reload()
    expect(page.locator("#model")).to_have_value(HOSTILE)
    expect(page.locator(".turn")).to_have_count(0)


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_a_lost_connection_shows_beside_the_chat(visit, models, gateway, viewport):
    gateway.hold_after = 1
    with listening(create_app(models, gateway)) as url:
        page = visit(url, viewport=viewport)
        say(page, "Hi")
        expect(page.locator(".text")).to_have_text("Hello")
    expect(page.locator(".failure")).to_have_text("The connection to the server was lost.")
    expect(page.locator("#health .verdict")).to_have_text("No data")
    button(page, "Send").scroll_into_view_if_needed()
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    expect(page.get_by_label("Message")).to_have_value("Hi")
