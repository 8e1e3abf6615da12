"""`caravan plan`, and the sizes that it shares with the replicas."""

import json

import pytest

from caravan.cli import main
from caravan.cluster.specs import EngineSpec
from caravan.llama.backend import LlamaBackend
from caravan.llama.fitting import DRIVER_BYTES

GIB = 1 << 30
CELL_BYTES = 30 * 3 * 64 * 2 * 2  # SmolLM2-135M: layers, KV heads, their size, K and V, f16


@pytest.fixture
def plan(small_model, tmp_path, capsys):
    def plan(*flags, **settings):
        config = tmp_path / "c.yaml"
        config.write_text(json.dumps({"models": [{"model": str(small_model), **settings}]}))
        status = main(["plan", "--config", str(config), "--json", *flags])
        found = json.loads(capsys.readouterr().out)
        assert status == bool(found["problems"])
        return found

    return plan


def test_it_says_what_a_replica_then_takes(plan, small_model):
    [pool] = plan(gpus=0, ctx_size=300, parallel=4)["pools"]
    names = {"id": "", "router": "", "model": "", "path": str(small_model)}
    limits = LlamaBackend(EngineSpec(**names, threads=1, ctx_size=300, parallel=4)).limits
    assert (pool["kv_cells"], pool["ctx_size"]) == (limits.cells, limits.ctx_size)
    assert pool["kv_bytes"] == limits.cells * CELL_BYTES
    buffer_bytes = pool["host_bytes"] - pool["weight_bytes"] - pool["kv_bytes"]
    assert 64 * limits.vocabulary_size * 4 < buffer_bytes < 50e6  # they hold 64 rows of logits


def test_the_cache_fills_each_replicas_share_of_its_card(plan, small_model):
    found = plan("--vram", "8,8", draft={"model": str(small_model)})
    shares = [(p["role"], p["max_replicas"], p["gpus"]) for p in found["pools"]]
    assert (shares, found["problems"]) == ([("target", 2, 0.8), ("draft", 1, 0.2)], [])
    for pool in found["pools"]:
        assert 0.93 < pool["gpu_bytes"] / (pool["gpus"] * 8 * GIB) < 1


def test_the_tightest_card_of_a_split_decides(plan):
    even, uneven = (
        plan("--vram", "4,4", gpus=2, tensor_split=split)["pools"][0] for split in ([1, 1], [3, 1])
    )
    assert uneven["kv_cells"] < 0.7 * even["kv_cells"]
    assert 3.7 * GIB < 0.75 * (uneven["gpu_bytes"] - 2 * DRIVER_BYTES) + DRIVER_BYTES < 4 * GIB


def test_layers_left_on_the_host_keep_their_cache_there(plan):
    [pool] = plan("--vram", "8", n_gpu_layers=11, kv_cells=3072)["pools"]
    assert pool["kv_bytes"] * 2 / 3 + pool["weight_bytes"] * 0.6 < pool["host_bytes"]
    assert pool["gpu_bytes"] - DRIVER_BYTES > pool["kv_bytes"] / 3 + pool["weight_bytes"] / 3


def test_experts_that_stay_on_the_cpu_are_not_counted_on_the_gpu(plan, large_model):
    settings = {"model": str(large_model("gpt-oss-20b")), "kv_cells": 4096, "parallel": 1}
    fewer, more = (plan("--vram", "24", n_cpu_moe=n, **settings)["pools"][0] for n in (3, 5))
    layer_bytes = 32 * 3 * 2880 * (2880 * 18 // 32 + 4)  # Q4_0 matrices, and their biases
    assert fewer["gpu_bytes"] - more["gpu_bytes"] == pytest.approx(2 * layer_bytes, rel=0.01)
    assert more["host_bytes"] - fewer["host_bytes"] == pytest.approx(2 * layer_bytes, rel=0.01)


def test_a_draft_gets_what_its_target_leaves(plan, large_model):
    draft = {"model": str(large_model("qwen3-0.6b"))}
    found = plan("--vram", "22.5", model=str(large_model("qwen3-32b")), draft=draft)
    target, draft = found["pools"]
    assert target["ctx_size"] == draft["ctx_size"] >= 4096
    assert 0.95 < (target["gpu_bytes"] + draft["gpu_bytes"]) / (22.5 * GIB) < 1
    [warning] = found["warnings"]
    assert f"only {target['ctx_size']:,} tokens, of the 40,960" in warning


def test_it_says_what_moves_to_the_host(plan):
    found = plan("--vram", "2", kv_cells=100_000)
    assert found["pools"][0]["offload"].endswith("of 31 layers on the GPU")
    assert found["pools"][0]["offload"] in found["warnings"][0]


@pytest.mark.parametrize(
    ("flags", "settings", "problem"),
    [
        (
            ["--vram", "2"],
            {"kv_cells": 100_000, "n_gpu_layers": -1},
            "needs 3.2 GB on a GPU where it has 2.1 GB",
        ),
        (["--vram", "8,8"], {"gpus": 2, "split_mode": "row"}, "does not work on CUDA: use tensor"),
        (["--vram", "8"], {"gpus": 1, "replicas": 2}, "ask for 2 GPUs"),
        ([], {"gpus": 0, "kv_cells": 1 << 24, "replicas": 64}, "of host memory"),
        ([], {"gpus": 0, "ctx_size": 100_000}, "tokens that the model was trained on"),
    ],
)
def test_it_says_what_does_not_fit(plan, flags, settings, problem):
    [found] = plan(*flags, **settings)["problems"]
    assert problem in found


def test_the_table_has_a_row_for_each_pool(small_model, embedding_model, tmp_path, capsys):
    scaled = {"name": "chat", "replicas": {"min": 0, "max": 2}, "extra_pools": [{"gpus": 0}]}
    models = [{"model": str(small_model), **scaled}, {"model": str(embedding_model), "name": "e"}]
    (tmp_path / "c.yaml").write_text(json.dumps({"models": models}))
    assert main(["plan", "--config", str(tmp_path / "c.yaml"), "--vram", "4,4,4"]) == 0
    rows = [line.split()[:4] for line in capsys.readouterr().out.splitlines() if " target " in line]
    assert rows == [
        ["chat", "target", "0-2", "1"],
        ["chat", "target", "1", "0"],
        ["e", "target", "1", "1"],
    ]


def test_a_line_divides_the_layers_by_its_cards(plan):
    [whole], [line] = (plan(gpus=0, kv_cells=2048, stages=n)["pools"] for n in (1, 2))
    first, last = line["stages"]
    assert (first["first_layer"], last["last_layer"], whole["stages"]) == (0, 29, [])
    assert 15 < last["first_layer"] == first["last_layer"] + 1  # the output layer is work too
    for name in ("weight_bytes", "kv_bytes"):
        assert first[name] + last[name] == pytest.approx(whole[name], rel=0.01)
    [uneven] = plan("--vram", "1,8", stages=2, kv_cells=100_000)["pools"]
    assert uneven["stages"][0]["last_layer"] < 8
    assert uneven["stages"][0]["device_bytes"] < GIB
    [problem] = plan("--vram", "1,1", stages=2, kv_cells=100_000)["problems"]
    assert "GiB short" in problem
    [problem] = plan("--vram", "0.3,0.3", stages=2)["problems"]
    assert "with 0.00 + 0.00 GiB" in problem
