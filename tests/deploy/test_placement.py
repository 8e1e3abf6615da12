import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caravan.deploy.config import Config
from caravan.deploy.errors import UserError
from caravan.deploy.machine import Machine
from caravan.deploy.placement import check_fit, place, pools

DRAFT = {"model": "d.gguf"}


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
        (8, 4, [{}], [(4, 2, 2, 1)]),
        (8, 4, [{}, {}], [(2, 2, 2, 1), (2, 2, 2, 1)]),
        (8, 4, [{"gpus": 2}], [(2, 4, 4, 2)]),
        (8, 2, [{"draft": DRAFT}], [(2, 4, 4, 0.8), (1, 4, 0, 0.2)]),
        (8, 1, [{"replicas": 2}], [(2, 4, 4, 0.5)]),
        (8, 1, [{"gpus": 1, "draft": DRAFT}], [(1, 8, 8, 1), (1, 8, 0, 0)]),
        (8, 2, [{"n_gpu_layers": 0, "draft": DRAFT}], [(1, 8, 8, 0), (1, 8, 0, 0)]),
    ],
)
def test_defaults(cpus, gpus, models, expected):
    assert shapes(placed(cpus, gpus, *models)) == expected


@pytest.mark.parametrize(
    "model", [{"gpus": 1}, {"n_gpu_layers": 99}, {"draft": DRAFT | {"gpus": 1}}]
)
def test_a_gpu_that_is_not_there_gets_the_install_line(model):
    with pytest.raises(UserError, match=r"CMAKE_ARGS=.*llama-cpp-python"):
        placed(8, 0, model)


@pytest.mark.parametrize("model", [{"gpus": 3}, {"gpus": 0.6, "replicas": 3}])
def test_replicas_that_would_wait_for_ever_are_refused(model):
    with pytest.raises(UserError, match="do not fit"):
        placed(8, 2, model)


_replicas = st.none() | st.integers(1, 9)
_draft = st.none() | st.fixed_dictionaries({"model": st.just("d.gguf"), "replicas": _replicas})
_model = st.fixed_dictionaries({"replicas": _replicas, "draft": _draft})


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 64), st.integers(0, 8), st.lists(_model, min_size=1, max_size=4))
def test_defaults_never_ask_for_more_than_there_is(cpus, gpus, models):
    found = pools(placed(cpus, gpus, *models))
    assert sum(pool.cpus * pool.replicas for pool in found) <= cpus + 1e-9
    assert sum(pool.memory_share * pool.replicas for pool in found) == pytest.approx(1)
    assert all(pool.threads >= 1 and bool(pool.gpus) == bool(gpus) for pool in found)
