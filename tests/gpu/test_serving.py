"""`caravan serve` on GPUs."""

import json
import subprocess

import pytest

from tests.support.server import CARAVAN, say_hello, serve, wait_until

pytestmark = pytest.mark.gpu

NOISE_BYTES = 100e6


def config_of(folder, model, **settings):
    (folder / "c.yaml").write_text(json.dumps({"models": [{"model": str(model), **settings}]}))
    return "--config", folder / "c.yaml"


def test_by_default_each_gpu_has_a_target_and_the_plan_holds(gpus, taken, random_model):
    arguments = random_model, "--draft", random_model
    planned = subprocess.check_output([CARAVAN, "plan", *arguments, "--json"])
    target, draft = json.loads(planned)["pools"]
    with serve(*arguments) as server:
        wait_until(lambda: len(server.replicas()) == len(gpus) + 1)
        assert len({r["device"] for r in server.replicas("target")} - {"cpu"}) == len(gpus)
        assert server.replicas("draft")[0]["device"] != "cpu"
        assert say_hello(server)
        sizes = taken()
    assert f"{target['ctx_size']:,} tokens, with parallel {target['parallel']}" in server.output
    assert min(sizes) > target["kv_bytes"]
    assert sum(sizes) <= len(gpus) * target["gpu_bytes"] + draft["gpu_bytes"]


def test_a_fraction_keeps_to_its_share_of_one_card(gpus, taken, random_model):
    with serve(random_model, "--gpus", 0.5, "--replicas", 1) as server:
        assert say_hello(server)
        *others, most = sorted(taken())
    assert NOISE_BYTES < most <= max(gpu.memory().total_bytes for gpu in gpus) / 2
    assert all(size < NOISE_BYTES for size in others)


def test_halves_are_spread_over_the_cards(two_gpus, taken, random_model):
    with serve(random_model, "--gpus", 0.5, "--replicas", 2, "--kv-cells", 16_384) as server:
        assert say_hello(server)
        assert sum(size > NOISE_BYTES for size in taken()) == 2


@pytest.mark.parametrize("split_mode", ["layer", "tensor"])
def test_a_target_splits_over_two_cards(two_gpus, taken, random_model, split_mode, tmp_path):
    settings = {"gpus": 2, "replicas": 1, "split_mode": split_mode, "kv_cells": 32_768}
    with serve(*config_of(tmp_path, random_model, **settings)) as server:
        assert say_hello(server)
        assert sum(size > NOISE_BYTES for size in taken()) == 2


def test_a_split_by_rows_is_refused_at_once(two_gpus, random_model, tmp_path):
    if two_gpus[0].splits_rows:
        pytest.skip("this backend can")
    config = config_of(tmp_path, random_model, gpus=2, split_mode="row")
    with serve(*config, wait=False) as server:
        assert server.wait_exit() == 1
    assert "tensor" in server.output
    assert "Loading" not in server.output


def test_an_idle_model_frees_its_card(taken, random_model, tmp_path):
    replicas = {"min": 0, "max": 1, "down_delay_s": 5}
    with serve(*config_of(tmp_path, random_model, replicas=replicas, kv_cells=32_768)) as server:
        assert say_hello(server)
        assert max(taken()) > NOISE_BYTES
        wait_until(lambda: max(taken()) < NOISE_BYTES)
