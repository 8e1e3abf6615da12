"""A hub that is busy or away. The `hub` fixture notes each wait, and takes none."""

from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from caravan.errors import HubOutageError, UserError
from caravan.store import hub as hub_module
from caravan.store.resolve import resolve_model
from tests.store.checkpoints import gguf_files

[WEIGHTS] = gguf_files().values()


@pytest.fixture(autouse=True)
def _published(hub):
    hub.publish("org/m", {"m.gguf": WEIGHTS})


@pytest.mark.parametrize("status", [429, 500, 503])
@pytest.mark.parametrize("answered", range(4))  # the listing, a look, the size and the file
def test_any_request_is_tried_again_after_longer_and_longer_waits(hub, status, answered):
    hub.troubles = [None] * answered + [(status, {})] * 3
    assert resolve_model("org/m").read_bytes() == WEIGHTS
    assert hub.waits_s == [1, 2, 4]


def test_retry_after_is_honoured_in_seconds_and_as_a_date(hub):
    later = format_datetime(datetime.now(UTC) + timedelta(seconds=200), usegmt=True)
    hub.troubles = [(429, {"Retry-After": text}) for text in ("30", later, "soon")]
    assert resolve_model("org/m").read_bytes() == WEIGHTS
    assert hub.waits_s == [30, pytest.approx(170, abs=30), 4]


def test_a_long_outage_is_told_from_a_refusal(hub):
    hub.is_down = True
    with pytest.raises(HubOutageError, match="cannot get org/m"):
        resolve_model("org/m")
    assert hub.waits_s == [1, 2, 4, 8]
    hub.is_down, hub.troubles = False, [(400, {})]
    with pytest.raises(UserError, match="HTTP 400") as refusal:
        resolve_model("org/m")
    assert not isinstance(refusal.value, HubOutageError)
    assert len(hub.waits_s) == 4


def test_a_large_file_is_asked_for_in_bounded_ranges(hub, monkeypatch):
    monkeypatch.setattr(hub_module, "_RANGE_BYTES", 1500)
    hub.longest_range = 1500
    assert resolve_model("org/m").read_bytes() == WEIGHTS
    assert [transfer.start for transfer in hub.transfers] == [0, 1500, 3000]
