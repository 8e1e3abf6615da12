"""`pytest -m gpu`, on a machine whose llama.cpp has a GPU that nothing else is using."""

import json
import subprocess

import pytest

from caravan.deploy.placement.machine import find_machine
from caravan.llama.sizing import find_room
from tests.support.server import CARAVAN, say_hello, serve, wait_until

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpus():
    return find_machine().gpus or pytest.skip("llama.cpp was built without a GPU, or sees none")


def free_bytes():
    return [card.free_bytes for card in find_room().cards]


def taken_since(before):
    return [was - now for was, now in zip(before, free_bytes(), strict=True)]


def test_by_default_each_gpu_has_a_target_and_the_plan_holds(gpus, medium_model, small_model):
    arguments = medium_model, "--draft", small_model
    before = free_bytes()
    planned = subprocess.check_output([CARAVAN, "plan", *arguments, "--json"])
    target, draft = json.loads(planned)["pools"]
    with serve(*arguments) as server:
        wait_until(lambda: len(server.replicas()) == gpus + 1)
        assert len({replica["device"] for replica in server.replicas("target")} - {"cpu"}) == gpus
        assert server.replicas("draft")[0]["device"] != "cpu"
        assert say_hello(server)
        taken = taken_since(before)
    assert min(taken) > target["weight_bytes"]
    assert sum(taken) <= gpus * target["gpu_bytes"] + draft["gpu_bytes"]


def test_a_fraction_keeps_to_its_share_of_one_card(gpus, medium_model):
    cards = find_room().cards
    with serve(medium_model, "--gpus", 0.5, "--replicas", 1) as server:
        assert say_hello(server)
        *others, most = sorted(taken_since([card.free_bytes for card in cards]))
    assert medium_model.stat().st_size < most <= max(card.total_bytes for card in cards) / 2
    assert all(taken < 100e6 for taken in others)


@pytest.mark.parametrize("split_mode", ["layer", "row"])
def test_a_target_splits_over_two_cards(gpus, medium_model, split_mode, tmp_path):
    if gpus < 2:
        pytest.skip("needs two GPUs")
    model = {"model": str(medium_model), "gpus": 2, "replicas": 1, "split_mode": split_mode}
    (tmp_path / "c.yaml").write_text(json.dumps({"models": [model | {"kv_cells": 2048}]}))
    before = free_bytes()
    with serve("--config", tmp_path / "c.yaml") as server:
        assert say_hello(server)
        assert sum(taken > 100e6 for taken in taken_since(before)) == 2


def test_an_idle_model_frees_its_card(gpus, small_model, tmp_path):
    model = {"model": str(small_model), "replicas": {"min": 0, "max": 1, "down_delay_s": 5}}
    (tmp_path / "c.yaml").write_text(json.dumps({"models": [model]}))
    before = free_bytes()
    with serve("--config", tmp_path / "c.yaml") as server:
        assert say_hello(server)
        assert max(taken_since(before)) > 100e6
        wait_until(lambda: max(taken_since(before)) < 100e6)
