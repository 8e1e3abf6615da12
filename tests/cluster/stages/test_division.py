from itertools import combinations, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caravan.cluster.stages.division import LayerTable, StageDevice, divide

GIB = 1 << 30
EVEN = LayerTable([GIB] * 12, [GIB] * 12, [1024] * 12, 2 * GIB, 2 * GIB, list(range(1, 12)), 0)


def lengths(*devices, cells=0, previous=None):
    sized = [StageDevice(int(gib * GIB), speed) for gib, speed in devices]
    return [len(layers) for layers in divide(EVEN, sized, cells, previous)]


def test_the_output_layer_speed_and_memory_all_move_the_cut():
    assert lengths((99, 1), (99, 1)) == [7, 5]
    assert lengths((99, 6), (99, 1)) == [2, 10]
    assert lengths((99, 6), (8, 1)) == [6, 6]
    assert lengths((99, 6), (8, 1), cells=1 << 20) == [10, 2]


def test_stages_that_are_not_the_slowest_share_the_rest_evenly():
    assert lengths((99, 50), (99, 1), (99, 1), (99, 1))[:2] in ([1, 4], [1, 5])


@given(st.lists(st.floats(1, 1.19), min_size=4, max_size=4))
@settings(max_examples=20)
def test_noise_in_the_timings_moves_no_cut(timings):
    assert lengths(*((99, timing) for timing in timings)) == lengths(*[(99, 1)] * 4)


def test_only_like_devices_share_their_least_disturbed_timing():
    def cut(*hardware):
        devices = map(StageDevice, [99 * GIB] * 2, [6.0, 1.0], hardware)
        return divide(EVEN, list(devices), 0)[0].stop

    assert cut("a", "a") == 7
    assert cut("a", "b") == cut("", "") == 2


def test_the_previous_cuts_stand_while_they_fit():
    previous = [range(3), range(3, 12)]
    assert lengths((99, 1), (99, 1), previous=previous) == [3, 9]
    assert lengths((99, 1), (10, 1), previous=previous) == [7, 5]


def test_a_shortfall_is_named():
    with pytest.raises(ValueError, match=r"2 stages with 6\.00 \+ 5\.00 GiB are 3\.00 GiB short"):
        lengths((6, 1), (5, 1))
    with pytest.raises(ValueError, match="at most 12 stages, not 13"):
        lengths(*[(99, 1)] * 13)


@given(st.data())
@settings(max_examples=150, derandomize=True)
def test_no_division_that_fits_is_faster(data):
    sizes = st.lists(st.integers(0, 9), min_size=7, max_size=7)
    cuts = sorted(data.draw(st.sets(st.integers(1, 6), min_size=3)))
    table = LayerTable(data.draw(sizes), data.draw(sizes), data.draw(sizes), 5, 4, cuts, 0)
    device = st.builds(
        StageDevice,
        st.integers(10, 90).map(table.buffer_bytes(2).__add__),
        st.sampled_from([1, 1.2**2, 1.2**9]),
    )
    devices = data.draw(st.lists(device, min_size=1, max_size=4))

    def slowest(slices):
        work = [sum(table.work_bytes[n] for n in layers) for layers in slices]
        work[-1] += table.output_work_bytes
        return max(w * d.ms_per_gb for w, d in zip(work, devices, strict=True))

    every = ([0, *inner, 7] for inner in combinations(cuts, len(devices) - 1))
    divisions = ([range(*ends) for ends in pairwise(bounds)] for bounds in every)
    fitting = [
        slices
        for slices in divisions
        if all(
            table.needed_bytes(r, 2) <= d.memory_bytes for r, d in zip(slices, devices, strict=True)
        )
    ]
    if fitting:
        assert (found := divide(table, devices, 2)) in fitting
        assert slowest(found) == pytest.approx(min(map(slowest, fitting)))
    else:
        with pytest.raises(ValueError, match="short"):
            divide(table, devices, 2)
