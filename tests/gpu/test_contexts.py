"""A model on GPUs computes what it does on the CPU, in the memory that was planned for it."""

import numpy as np
import pytest

from caravan import Context, Model
from caravan.cluster.specs import EngineSpec
from caravan.llama.backend import LlamaBackend, find_room
from caravan.llama.fitting import DRIVER_BYTES, fit
from tests.support.tiny_models import KINDS, write_tiny_model

pytestmark = pytest.mark.gpu

PROMPT = np.random.default_rng(0).integers(3, 250, 100).tolist()


def logits_of(model, **options):
    with Context(model, n_ctx=256, n_threads=1, **options) as context:
        return np.stack([context.decode(PROMPT[:-1]), context.decode(PROMPT[-1:])])


def assert_close(found, expected):
    """A GPU rounds differently. Another prompt's logits would differ by their whole spread."""
    assert np.std(found - expected) < 0.05 * np.std(expected)


def on_the_cpu(path):
    with Model(path, devices=[], kernels="stock") as model:
        return logits_of(model)


@pytest.mark.parametrize("kind", [*KINDS, "experts"])
@pytest.mark.parametrize("n_gpu_layers", [-1, 2])
def test_a_gpu_agrees_with_the_cpu(gpus, tmp_path, kind, n_gpu_layers):
    path = write_tiny_model(tmp_path / "m.gguf", kind)
    with Model(path, devices=[gpus[0].name], n_gpu_layers=n_gpu_layers) as model:
        assert_close(logits_of(model), on_the_cpu(path))


def test_experts_on_the_host_change_nothing(gpus, tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf", "experts")
    with Model(path, devices=[gpus[0].name], n_cpu_moe=1) as model:
        assert_close(logits_of(model), on_the_cpu(path))


@pytest.mark.parametrize("split_mode", ["layer", "tensor"])
def test_two_gpus_agree_with_the_cpu(two_gpus, taken, random_model, split_mode):
    with Model(random_model, devices=[g.name for g in two_gpus], split_mode=split_mode) as model:
        assert min(taken()[:2]) > 5e6
        assert_close(logits_of(model), on_the_cpu(random_model))


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_moves_from_gpus_to_the_cpu_and_back(gpus, tmp_path, kind):
    path = write_tiny_model(tmp_path / "m.gguf", kind)
    options = {"n_ctx": 256, "n_threads": 1, "flash_attn": "enabled"}
    with Model(path) as on_gpus, Model(path, devices=[], kernels="stock") as on_cpu:
        first, between, last = (Context(m, **options) for m in (on_gpus, on_cpu, on_gpus))
        first.decode(PROMPT[:-1])
        between.restore(0, first.save(0))
        last.restore(0, between.save(0))
        assert_close(last.decode(PROMPT[-1:]), first.decode(PROMPT[-1:]))


@pytest.mark.parametrize(
    ("name", "count", "settings"),
    [
        ("qwen3-0.6b", 1, {}),
        ("qwen3-0.6b", 2, {}),
        ("qwen3-0.6b", 1, {"model_options": {"n_gpu_layers": 10}}),
        ("qwen3.5-2b", 1, {}),
        ("gpt-oss-20b", 1, {"model_options": {"n_cpu_moe": 23}, "kv_cells": 8192}),
    ],
)
def test_what_is_allocated_is_what_was_planned(gpus, taken, large_model, name, count, settings):
    if len(gpus) < count:
        pytest.skip("needs two GPUs")
    path = str(large_model(name))
    spec = EngineSpec(id="", router="", model="m", path=path, threads=1, gpus=count, **settings)
    planned = fit(spec, "generate", "target", find_room(spec)).footprint.gpus
    replica = LlamaBackend(spec)
    with replica.model:
        sizes = taken()[:count]
    slack_bytes = 1 << 20 if gpus[0].backend == "RPC" else DRIVER_BYTES
    for size, use in zip(sizes, planned, strict=True):
        assert 0.99 * sum(use) < size < sum(use) + slack_bytes
    assert min(sizes) > 500e6
