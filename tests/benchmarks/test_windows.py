from types import SimpleNamespace

from benchmarks.windows import compare_gains, without_common_prefixes
from caravan.cli.bench.workloads import build_workload


def test_speed_ups_are_compared_within_each_repeat():
    rates = {"plain-on": (40, 10), "plain-off": (10, 5), "window-on": (24, 8), "window-off": (8, 4)}
    runs = {
        name: {repeat: SimpleNamespace(tokens_per_s=rate) for repeat, rate in enumerate(own)}
        for name, own in rates.items()
    }
    _, plain, window, ratio = compare_gains(runs).splitlines()
    assert "3.00x (2.00x to 4.00x)" in plain
    assert "2.50x (2.00x to 3.00x)" in window
    assert "(0.75x to 1.00x)" in ratio


def test_the_baseline_of_sharing_has_as_much_to_read_and_nothing_to_share():
    shared = build_workload("shared")
    systems = [one.system for one in without_common_prefixes(shared).conversations]
    assert list(map(len, systems)) == [len(one.system) for one in shared.conversations]
    assert len({system[:6] for system in systems}) == len(systems)
