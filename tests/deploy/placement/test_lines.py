"""Which devices a line gets, how many lines there are, and when a model is divided unasked."""

import pytest

from caravan.cluster.stages.division import LayerTable
from caravan.config.schema import Config
from caravan.deploy.placement.across_nodes import place_on_cluster
from caravan.deploy.placement.lines import choose_devices
from caravan.deploy.placement.machine import Machine, node_labels
from caravan.deploy.placement.needs import need_of
from caravan.deploy.placement.one_machine import check_fit, place
from caravan.deploy.placement.oversized import as_asked, better_shape, fewest_stages, with_stages
from caravan.deploy.placement.per_node import Node
from caravan.errors import UserError

GIB = 1 << 30
TABLE = LayerTable([GIB] * 30, [GIB] * 30, [1024] * 30, GIB, GIB, list(range(1, 30)), 64)


def config_of(**settings):
    return Config(models=[{"model": "m.gguf", **settings}])


def machines(**sizes):
    """Each has cores and GiB of memory, and perhaps a number of GPUs and their GiB."""

    def node(name, cores, gib, gpus=0, card_gib=0):
        labels = node_labels(Machine(cores, gpus, card_bytes=card_gib * GIB), gib * GIB)
        return Node(cores, gpus, labels | {"name": name}, address=name)

    return {name: node(name, *size) for name, size in sizes.items()}


def cluster_pool(gpus_at_start=0, **settings):
    [model] = place_on_cluster(config_of(**settings), Machine(4, gpus_at_start))
    [pool] = model.targets
    return pool


def chosen(pool, nodes, taken=()):
    return [(d.node, d.threads, d.gpus) for d in choose_devices(pool, nodes, taken, TABLE)]


@pytest.mark.parametrize(
    ("gpus", "settings", "expected"),
    [
        (0, {}, (1, 4, 0)),
        (0, {"replicas": 2}, (2, 2, 0)),
        (1, {}, (1, 4, 0.5)),
        (3, {}, (1, 4, 1)),
        (4, {}, (2, 2, 1)),
        (4, {"gpus": 2}, (1, 4, 2)),
    ],
)
def test_one_machine_divides_its_gpus_or_its_cores(gpus, settings, expected):
    [model] = placed = place(config_of(stages=2, **settings), Machine(8, gpus))
    check_fit(placed, Machine(8, gpus))
    [pool], (lines, threads, share) = model.targets, expected
    assert (pool.replicas, need_of(model).gpus) == (lines, 2 * lines * share)
    assert chosen(pool, machines(a=(8, 64))) == [("a", threads, share)] * 2


def test_stages_count_against_a_machines_gpus():
    with pytest.raises(UserError, match="ask for 3 GPUs"):
        check_fit(place(config_of(stages=3, gpus=1), Machine(8, 2)), Machine(8, 2))


MIXED = machines(a=(4, 64), b=(16, 64), c=(8, 64, 2, 24), d=(8, 64))


@pytest.mark.parametrize("gpus_at_start", [0, 1, 2])
def test_a_cluster_gives_gpus_first_and_then_whole_machines(gpus_at_start):
    pool = cluster_pool(gpus_at_start, stages=3)
    assert chosen(pool, MIXED) == [("b", 16, 0), ("c", 4, 1), ("c", 4, 1)]
    assert chosen(pool, dict(reversed(MIXED.items()))) == chosen(pool, MIXED)


def test_settings_narrow_the_devices():
    assert chosen(cluster_pool(stages=2, gpus=0), MIXED) == [("c", 8, 0), ("b", 16, 0)]
    labelled = cluster_pool(stages=2, node_labels={"name": "in(a,d)"})
    assert chosen(labelled, MIXED) == [("a", 4, 0), ("d", 8, 0)]
    with pytest.raises(ValueError, match="waiting for 1 more GPU, to have 3 stages"):
        chosen(cluster_pool(stages=3, gpus=1), MIXED)


def test_a_fast_device_is_passed_over_if_the_line_would_not_fit():
    nodes = machines(a=(4, 20), b=(4, 20), c=(8, 8, 1, 4))
    assert {name for name, *_ in chosen(cluster_pool(stages=2), nodes)} == {"a", "b"}


@pytest.mark.parametrize(
    ("sizes", "gpus"),
    [
        ({"a": (4, 20, 1, 4), "b": (4, 20, 2, 2)}, {"a": 0, "b": 0}),
        ({"a": (4, 24, 1, 4), "b": (4, 14, 1, 12)}, {"a": 0, "b": 1}),
    ],
)
def test_gpus_that_are_too_small_give_way_to_their_machines_memory(sizes, gpus):
    nodes, [model] = machines(**sizes), config_of().models
    shape = fewest_stages(model, TABLE, list(nodes.values()), True)
    [placed] = place_on_cluster(Config(models=[with_stages(model, shape)]), Machine(4, 1))
    placed = as_asked(placed, model, TABLE, shape)
    for pool in (*placed.targets, cluster_pool(1, stages=2)):
        assert {name: share for name, _, share in chosen(pool, nodes)} == gpus
    assert need_of(placed).gpus == sum(gpus.values())
    assert better_shape(placed, list(nodes.values()), True) is None
    assert all(share for *_, share in chosen(cluster_pool(stages=2, gpus=1), nodes))


def test_there_are_as_many_lines_as_get_devices_of_their_own():
    pool, taken = cluster_pool(stages=2), set()
    for _ in range(pool.per_node.replicas(list(MIXED.values()))):
        taken |= {device[:2] for device in choose_devices(pool, MIXED, taken, TABLE)}
    assert len(taken) == 4
    with pytest.raises(ValueError, match="waiting for 1 more machine"):
        choose_devices(pool, MIXED, taken, TABLE)


def test_a_mended_line_keeps_its_other_devices_in_their_positions():
    pool, nodes = cluster_pool(stages=3), machines(a=(4, 64), b=(4, 64), c=(4, 64))
    before = choose_devices(pool, nodes, (), TABLE)
    del nodes[before[1].node]
    after = choose_devices(pool, nodes | machines(z=(64, 64)), (), TABLE, before)
    assert [device.node for device in after] == [before[0].node, "z", before[2].node]


@pytest.mark.parametrize(
    ("sizes", "stages"),
    [
        ({"a": (4, 16), "b": (4, 40)}, 1),
        ({"a": (4, 16, 1, 24), "b": (4, 24)}, 1),  # with layers on its CPU
        ({"a": (4, 20), "b": (4, 20), "c": (4, 20)}, 2),
        ({"a": (4, 14), "b": (4, 14), "c": (4, 4, 1, 12), "d": (4, 2)}, 3),
        ({"a": (4, 14), "b": (4, 14)}, None),
    ],
)
def test_a_model_gets_the_fewest_stages_that_hold_it(sizes, stages):
    shape = fewest_stages(config_of().models[0], TABLE, list(machines(**sizes).values()), True)
    assert (shape and shape.stages) == stages


def test_a_model_is_divided_anew_only_when_it_cannot_run_as_it_is():
    [model], shape, history = config_of().models, None, []
    for gibs in ([14], [14, 14], [14] * 3, [14, 14, 14, 2, 2, 2], [14, 14, 24], [14, 14], [14, 24]):
        config = Config(models=[with_stages(model, shape)])
        placed = as_asked(place_on_cluster(config, Machine(4, 0))[0], model, TABLE, shape)
        nodes = list(machines(**{f"m{n}": (4, gib) for n, gib in enumerate(gibs)}).values())
        if shape:  # the small machines make no line of their own
            assert placed.targets[0].per_node.replicas(nodes) == 1
        shape = better_shape(placed, nodes, True) or shape
        history.append(shape and shape.stages)
    assert history == [None, None, 3, 3, 3, 3, 2]
