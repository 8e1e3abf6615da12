"""Lines that hand prompts over to each other must cut their model alike."""

import pytest

from caravan.cluster.stages.division import StageDevice
from caravan.deploy.serve import shared_cuts
from tests.deploy.placement.test_lines import GIB, TABLE, config_of

EVEN = [StageDevice(64 * GIB, 1.0)] * 2
SLOW_FIRST = [StageDevice(64 * GIB, 3.0), EVEN[1]]
SMALL_FIRST = [StageDevice(6 * GIB, 1.0), EVEN[1]]


@pytest.mark.parametrize(("role", "cuts"), [("prefill", [15, 15, 5, 8]), ("mixed", [15, 8, 5, 8])])
def test_the_first_line_decides_for_those_with_room(role, cuts, monkeypatch):
    stored = {}
    monkeypatch.setattr(shared_cuts, "kv_setdefault", lambda k, v: stored.setdefault(str(k), v))
    pools = config_of(stages=2, extra_pools=[{"role": role, "stages": 2}]).models[0].target_pools()
    lines = ("a", 0, EVEN), ("a", 1, SLOW_FIRST), ("a", 0, SMALL_FIRST), ("b", 0, SLOW_FIRST)
    assert cuts == [
        shared_cuts.divide_alike(owner, pools[pool], TABLE, devices, None)[0].stop
        for owner, pool, devices in lines
    ]
