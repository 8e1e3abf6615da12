import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caravan.config.schema import Config
from caravan.deploy.placement.across_nodes import place_on_cluster
from caravan.deploy.placement.machine import Machine
from caravan.deploy.placement.one_machine import check_fit, place
from caravan.deploy.placement.per_node import DEVICE_LABEL, Node
from caravan.deploy.placement.placement import pools
from caravan.errors import UserError

DRAFT = {"model": "d.gguf"}
SEES = {"mmproj": "p.gguf"}


def placed(cpus, gpus, *models):
    config = Config(models=[{"model": f"{n}.gguf", **model} for n, model in enumerate(models)])
    machine = Machine(cpus, gpus)
    placements = place(config, machine)
    check_fit(placements, machine)
    return placements


def shapes(placements):
    return [(pool.replicas, pool.threads, pool.cpus, pool.gpus) for pool in pools(placements)]


@pytest.mark.parametrize(
    ("cpus", "gpus", "models", "expected"),
    [
        (8, 0, [{}], [(1, 8, 8, 0)]),
        (8, 0, [{"replicas": 3, "draft": DRAFT}], [(3, 2, 2, 0), (1, 2, 0, 0)]),
        (8, 0, [{"threads": 6}, {}], [(1, 6, 6, 0), (1, 2, 2, 0)]),
        (2, 0, [{"replicas": 4}], [(4, 1, 0.5, 0)]),
        (8, 0, [SEES], [(1, 8, 8, 0), (1, 8, 0, 0)]),
        (8, 0, [SEES | {"encoder": {"threads": 1, "replicas": 2}}], [(1, 6, 6, 0), (2, 1, 1, 0)]),
        (8, 2, [SEES], [(2, 4, 4, 0.8), (1, 4, 0, 0.2)]),
        (8, 1, [SEES | {"draft": DRAFT}], [(1, 8, 8, 0.6), (1, 8, 0, 0.2), (1, 8, 0, 0.2)]),
        (8, 1, [SEES | {"gpus": 1}], [(1, 8, 8, 1), (1, 8, 0, 0)]),
        (8, 1, [SEES | {"encoder": {"gpus": 0}}], [(1, 8, 8, 1), (1, 8, 0, 0)]),
        (8, 4, [{}], [(4, 2, 2, 1)]),
        (8, 4, [{}, {}], [(2, 2, 2, 1), (2, 2, 2, 1)]),
        (8, 4, [{"gpus": 2}], [(2, 4, 4, 2)]),
        (8, 1, [{"gpus": 1, "tensor_split": [1, 0]}], [(1, 8, 8, 1)]),
        (8, 4, [{"tensor_split": [3, 1, 0]}], [(2, 4, 4, 2)]),
        (8, 2, [{"draft": DRAFT}], [(2, 4, 4, 0.8), (1, 4, 0, 0.2)]),
        (8, 1, [{"replicas": 2}], [(2, 4, 4, 0.5)]),
        (8, 1, [{"gpus": 1, "draft": DRAFT}], [(1, 8, 8, 1), (1, 8, 0, 0)]),
        (8, 2, [{"n_gpu_layers": 0, "draft": DRAFT}], [(1, 8, 8, 0), (1, 8, 0, 0)]),
        (8, 1, [{"draft": DRAFT | {"gpus": 0.25}}], [(1, 8, 8, 0.75), (1, 8, 0, 0.25)]),
        (8, 1, [{"gpus": 0.8, "draft": DRAFT}], [(1, 8, 8, 0.8), (1, 8, 0, 0.2)]),
        (6, 4, [{"draft": DRAFT | {"gpus": 1}}], [(3, 2, 2, 1), (1, 2, 0, 1)]),
        (8, 4, [{"replicas": 1}, {}], [(1, 2, 2, 1), (3, 2, 2, 1)]),
        (6, 2, [{"extra_pools": [{"gpus": 0}]}], [(2, 2, 2, 1), (1, 2, 2, 0)]),
        (8, 0, [{"replicas": {"min": 0, "max": 2}}], [(2, 4, 4, 0)]),
        (8, 1, [{"gpus": 1, "replicas": {"min": 0, "max": 1}}] * 2, [(1, 4, 4, 1)] * 2),
    ],
)
def test_defaults(cpus, gpus, models, expected):
    assert shapes(placed(cpus, gpus, *models)) == expected


@pytest.mark.parametrize(
    "model",
    [{"gpus": 1}, {"n_gpu_layers": 99}, {"accelerator_type": "T4"}, {"draft": DRAFT | {"gpus": 1}}],
)
def test_a_gpu_that_is_not_there_gets_the_install_line(model):
    with pytest.raises(UserError, match=r"CMAKE_ARGS=.*llama-cpp-python"):
        placed(8, 0, model)


@pytest.mark.parametrize(
    "model", [{"gpus": 3}, {"gpus": 0.6, "replicas": 3}, {"gpus": 1, "replicas": {"max": 3}}]
)
def test_replicas_that_would_wait_for_ever_are_refused(model):
    with pytest.raises(UserError, match="do not fit"):
        placed(8, 2, model)


def test_labels_are_refused_where_there_are_no_nodes_to_choose_from():
    with pytest.raises(UserError, match="needs a cluster"):
        placed(8, 0, {"node_labels": {"zone": "a"}})


def test_a_draft_sleeps_with_its_targets():
    sleepy = {"replicas": {"min": 0, "max": 3}, "draft": DRAFT}
    alone, beside_others = placed(8, 0, sleepy, sleepy | {"extra_pools": [{}]})
    assert (alone.draft.fewest_replicas, alone.draft.replicas) == (0, 1)
    assert beside_others.draft.fewest_replicas == 1


def joined(cpus, gpus, **labels):
    return Node(cpus, gpus, {DEVICE_LABEL: "gpu" if gpus else "cpu", **labels})


def on_cluster(nodes, *models, gpu_build=True):
    """Each pool's replicas and GPUs, for an application that a head without a GPU has built."""
    config = Config(models=[{"model": f"{n}.gguf", **model} for n, model in enumerate(models)])
    found = pools(place_on_cluster(config, Machine(2, 0, gpu_build)))
    return [(p.per_node.replicas(nodes) if p.per_node else p.replicas, p.gpus) for p in found]


HEAD = Node(0, 0, {})
DESKTOPS = [joined(2, 0), joined(16, 0, zone="a"), joined(8, 3, zone="a"), joined(8, 1)]


@pytest.mark.parametrize(
    ("nodes", "models", "expected"),
    [
        (DESKTOPS, [{}], [(2, 0), (4, 1)]),
        (DESKTOPS, [{"gpus": 2}], [(1, 2)]),
        (DESKTOPS, [{"gpus": 0}], [(4, 0)]),
        (DESKTOPS, [{"n_gpu_layers": 9}], [(4, 1)]),
        (DESKTOPS, [{"node_labels": {"zone": "in(a, b)"}}], [(1, 0), (3, 1)]),
        (DESKTOPS, [{"node_labels": {"zone": "!a"}}], [(1, 0), (1, 1)]),
        (DESKTOPS, [{}, {}], [(2, 0), (4, 0.5)] * 2),
        (DESKTOPS, [{"gpus": 1, "replicas": 1}, {"gpus": 1}], [(1, 1), (3, 1)]),
        (DESKTOPS, [{"draft": DRAFT}], [(2, 0), (4, 1), (1, 0)]),
        ([HEAD, Node(8, 2, {})], [{}], [(0, 0), (2, 1)]),
        ([HEAD, Node(8, 0, {}), Node(8, 0, {})], [{}], [(2, 0), (0, 1)]),
        ([HEAD], [{}], [(1, 0), (0, 1)]),
        ([HEAD], [{"gpus": 1}], [(1, 1)]),
        ([HEAD], [{"gpus": 2, "replicas": 3, "draft": DRAFT | {"gpus": 1}}], [(3, 2), (1, 1)]),
    ],
)
def test_defaults_follow_the_nodes_of_a_cluster(nodes, models, expected):
    assert on_cluster(nodes, *models) == expected


@pytest.mark.parametrize("first", [{"gpus": 1}, {"gpus": 1, "replicas": 1}])
def test_a_model_that_no_gpu_is_left_for_runs_on_the_cpu_of_a_cluster_too(first):
    config = Config(models=[{"model": "a.gguf", **first}, {"model": "b.gguf"}])
    _, second = place_on_cluster(config, Machine(8, 1, gpu_build=True))
    [pool] = second.targets
    assert (pool.gpus, pool.per_node.label_selector) == (0, {})
    assert pool.per_node.replicas([joined(8, 1)]) == 1


def test_ray_gets_a_list_of_labels_without_spaces():
    config = Config(models=[{"model": "a.gguf", "node_labels": {"zone": "!in(a, b)"}}])
    assert config.models[0].label_selector == {"zone": "!in(a,b)"}


def test_a_build_for_the_cpu_leaves_alone_the_gpus_that_nobody_asked_for():
    assert on_cluster([Node(8, 1, {})], {}, gpu_build=False) == [(1, 0), (0, 1)]
    assert on_cluster([joined(8, 1)], {}, gpu_build=False) == [(0, 0), (1, 1)]


def test_on_a_cluster_a_replica_takes_its_threads_from_its_own_node():
    [model] = place_on_cluster(Config(models=[{"model": "a.gguf"}]), Machine(2, 0))
    on_cpu, on_gpu = model.targets
    assert on_cpu.on_node(Machine(16, 0)).threads == 16
    shared = on_gpu.on_node(Machine(16, 4))
    assert (shared.threads, shared.cpus, shared.memory_share) == (4, 0, 0.25)


_replicas = st.none() | st.integers(1, 9)
_draft = st.none() | st.fixed_dictionaries({"model": st.just("d.gguf"), "replicas": _replicas})
_mmproj = st.sampled_from(["off", "p.gguf"])
_model = st.fixed_dictionaries({"replicas": _replicas, "draft": _draft, "mmproj": _mmproj})


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 64), st.integers(0, 8), st.lists(_model, min_size=1, max_size=4))
def test_defaults_never_ask_for_more_than_there_is(cpus, gpus, models):
    found = pools(placed(cpus, gpus, *models))
    assert sum(pool.cpus * pool.replicas for pool in found) <= cpus + 1e-9
    assert sum(pool.memory_share * pool.replicas for pool in found) == pytest.approx(1)
    assert all(pool.threads >= 1 and bool(pool.gpus) == bool(gpus) for pool in found)


@pytest.mark.parametrize(
    ("gpus", "replicas", "share", "most_on_a_card"),
    [
        (2, 2, 0.5, 1),
        (2, 4, 0.5, 2),
        (2, 4, 0.25, 2),
        (4, 3, 0.1, 1),
        (3, 5, 0.2, 2),
        (1, 2, 0.3, 3),
    ],
)
def test_fractions_reserve_enough_to_be_spread(gpus, replicas, share, most_on_a_card):
    [pool] = pools(placed(8, gpus, {"gpus": share, "replicas": replicas}))
    assert pool.gpus == share  # of the card's memory
    assert int(1 / pool.reserved_gpus) == most_on_a_card
