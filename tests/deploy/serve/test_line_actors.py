from caravan.cluster.stages.division import StageDevice
from caravan.deploy.placement.lines import LineDevice
from caravan.deploy.serve.line_actors import with_shared_timings


def test_only_equal_parts_of_one_machines_cores_share_a_timing():
    parts = [("a", 2, 0), ("a", 2, 0), ("a", 1, 0), ("b", 2, 0), ("a", 2, 1), ("a", 2, 1)]
    places = [
        LineDevice(node, slot, threads, threads, gpus, gpus, 1.0)
        for slot, (node, threads, gpus) in enumerate(parts)
    ]
    found = list(map(StageDevice, range(6), [9.0, 5.0, 12.0, 7.0, 1.0, 2.0]))
    assert with_shared_timings(places, found) == [StageDevice(0, 5.0), *found[1:]]
