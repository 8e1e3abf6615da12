"""Images in the dashboard's chat, in Chromium on a scripted cluster."""

import base64
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from caravan.cluster.media import BadMediaError
from caravan.server.http import monitoring_routes as routes
from tests.server.dashboard.pages import HOSTILE, LAPTOP, say
from tests.support.pictures import colour_picture

RED, GREEN, BLUE = (
    colour_picture(colour, format=format)
    for colour, format in (("red", "PNG"), ("green", "JPEG"), ("blue", "WEBP"))
)
BRING = """(target, [how, files]) => {
  const data = new DataTransfer();
  for (const [name, encoded] of Object.entries(files)) {
    data.items.add(new File([Uint8Array.from(atob(encoded), (c) => c.charCodeAt(0))], name));
  }
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  target.dispatchEvent(new (how === "paste" ? ClipboardEvent : DragEvent)(how, options));
}"""


@pytest.fixture(scope="module")
def models(served):
    return [replace(served, modalities=frozenset(["image"])), replace(served, name=HOSTILE)]


def bring(page, how, files):
    encoded = {name: base64.b64encode(data).decode() for name, data in files.items()}
    page.get_by_label("Message").evaluate(BRING, [how, encoded])


def pick(page, files):
    with page.expect_file_chooser() as choosing:
        page.get_by_role("button", name="Add image").press("Enter")
    named = [{"name": name, "mimeType": "image/png", "buffer": files[name]} for name in files]
    choosing.value.set_files(named)


def sent(page, gateway, turns):
    """The files of the request that ends this many turns."""
    expect(page.locator(".why").nth(turns - 1)).to_contain_text("decode")
    return [attachment.file.data for attachment in gateway.runs[-1].attachments]


def test_images_are_pasted_dropped_picked_and_removed(visit, url, gateway, monkeypatch):
    monkeypatch.setattr(routes, "MAX_FILE_BYTES", 2**20)
    page = visit(url, viewport=LAPTOP)
    pick(page, {"red.png": RED, "notes.png": b"text", "huge.png": RED + bytes(2**20)})
    expect(page.locator("#image-note")).to_have_text(
        "notes.png is not a JPEG, PNG, WebP or GIF image. huge.png is over the limit of 1 MiB."
    )
    bring(page, "paste", {HOSTILE: GREEN})
    bring(page, "drop", {"spare.png": RED, "blue": BLUE})
    page.get_by_role("button", name="Remove spare.png").press("Enter")
    expect(page.get_by_role("button", name="Remove blue")).to_be_focused()
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    say(page, "")
    assert sent(page, gateway, 1) == [RED, GREEN, BLUE]
    expect(page.locator("#tray li")).to_have_count(0)
    expect(page.locator(".user img").last).to_have_js_property("naturalWidth", 256)
    page.reload()
    say(page, "Which is darkest?")
    assert sent(page, gateway, 2) == [RED, GREEN, BLUE]

    bring(page, "paste", {"red.png": RED})
    page.locator("#model").select_option(HOSTILE)
    expect(page.locator("#image-note")).to_contain_text("takes no images. Remove them")
    say(page, "Not sent")
    page.get_by_role("button", name="Remove red.png").click()
    bring(page, "drop", {"red.png": RED})
    expect(page.locator("#image-note")).to_have_text("This model takes no images.")
    expect(page.locator("#chat-note")).to_contain_text("the earlier ones are left out")
    say(page, "And now?")
    assert (sent(page, gateway, 3), len(gateway.runs)) == ([], 3)


def test_a_refused_image_is_never_sent_again(visit, url, gateway):
    lay_out, damaged = gateway.projector.lay_out, {GREEN}

    def check(file):
        if file.data in damaged:
            raise BadMediaError("it is damaged")
        return lay_out(file)

    gateway.projector.lay_out = check
    page = visit(url, viewport={"width": 320, "height": 700})
    pick(page, {"red.png": RED, f"{'green' * 30}.jpg": GREEN})
    say(page, "Compare")
    expect(page.locator(".failure")).to_contain_text("it is damaged")
    expect(page.locator(".refused")).to_contain_text("green.jpg was refused")
    expect(page.get_by_label("Message")).to_have_value("Compare")
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    page.keyboard.press("Enter")
    assert sent(page, gateway, 2) == [RED]

    damaged.add(RED)  # in the history, as for a model with other limits
    say(page, "Again")
    expect(page.locator(".refused").last).to_have_text("red.png was refused")
    page.keyboard.press("Enter")
    assert sent(page, gateway, 4) == []


def test_an_image_that_the_tab_cannot_keep_costs_only_itself(visit, url, gateway, served):
    page, large = visit(url), GREEN + bytes(40_000)
    page.evaluate("sessionStorage.filler = 'x'.repeat(5 * 2 ** 20 - 30_000)")  # Chromium's quota
    pick(page, {"red.png": RED, "large.jpg": large})
    say(page, "First")
    assert sent(page, gateway, 1) == [RED, large]
    bring(page, "paste", {"unsent.webp": BLUE})
    expect(page.locator("#tray li")).to_have_count(1)
    page.reload()
    expect(page.locator(".absent")).to_contain_text("large.jpg was too large to keep")
    say(page, "Second")
    assert sent(page, gateway, 2) == [RED, BLUE]
    assert "First" in served.text_of(gateway.sequence.prompt)
    page.get_by_role("button", name="Clear").click()
    assert page.evaluate("Object.keys(sessionStorage)") == ["filler"]
