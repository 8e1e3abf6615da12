"""/docs in Chromium."""

import httpx
from playwright.sync_api import expect

from tests.server.dashboard.pages import KEY, PHONE, keyed_server


def try_out(page, path):
    """Sends the route's example, and returns the part of the page that shows the answer."""
    operation = page.locator(".opblock", has=page.locator(f'[data-path="{path}"]'))
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()
    operation.get_by_role("button", name="Execute").click()
    return operation.locator(".live-responses-table")


def test_it_asks_for_the_key_and_then_uses_it(visit, models, gateway):
    with keyed_server(models, gateway) as url:
        assert httpx.get(f"{url}/openapi.json", trust_env=False).status_code == 401
        page = visit(url, "/docs")
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.locator("#key-note")).to_contain_text("does not accept")
        assert "completions" not in page.content()
        page.keyboard.type(KEY + "\n")
        expect(try_out(page, "/v1/completions")).to_contain_text("Hello there.")
        expect(page.locator("#unlock")).to_be_hidden()
        page.get_by_role("link", name="Dashboard").click()
        expect(page.locator("#health")).to_contain_text("Healthy")  # with the same key


def test_the_dashboard_links_to_it_and_it_fits_a_phone(visit, url):
    page = visit(url, viewport=PHONE, color_scheme="dark")
    page.get_by_role("link", name="API docs").click()
    page.locator('[data-path="/tokenize"]').click()
    page.get_by_role("tab", name="Schema").first.click()
    expect(page.locator(".opblock.is-open")).to_contain_text("The text to tokenize.")
    expect(try_out(page, "/health")).to_contain_text('"ok"')
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
