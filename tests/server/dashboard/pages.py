"""What the tests of the pages share."""

from contextlib import contextmanager

from starlette.applications import Starlette
from starlette.routing import Mount

from caravan.config.access import AccessConfig
from caravan.config.keys import keys_in_list
from caravan.server.app import create_app
from tests.support.api import listening

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script> [a](javascript:alert(3)) &amp;"
KEY = "open-sesame"
LAPTOP = {"width": 1280, "height": 800}
PHONE = {"width": 390, "height": 700}


@contextmanager
def keyed_server(models, gateway):
    """Yields the URL of a server that needs `KEY`, under a route prefix."""
    access = AccessConfig()
    access.add_keys(keys_in_list(KEY, "keys"))
    with listening(Starlette(routes=[Mount("/llm", create_app(models, gateway, access))])) as url:
        yield f"{url}/llm"


def poll_now(page):
    """Returns when the answer has come."""
    with page.expect_request_finished(lambda request: request.url.endswith("/dashboard/data")):
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
