"""Models that take turns, sized on weightless files and stand-in cards."""

from dataclasses import replace

import pytest

from caravan.config.entry import read_settings
from caravan.deploy.placement.hardware import Hardware
from caravan.deploy.placement.machine import Machine
from caravan.deploy.placement.needs import need_of, place_in_turns
from caravan.deploy.placement.planning import make_plan
from caravan.llama.backend import LlamaBackend
from caravan.llama.fitting import Room
from tests.llama.test_fitting import spec_of
from tests.support.simulated_gpu import GIB, SimulatedGpu, install

SLEEPS = {"replicas": {"min": 0, "max": 1}, "task": "generate"}
ONE_CARD = Hardware(Machine(8, 1, True, card_bytes=24 * GIB), 64 * GIB, alone=True)


@pytest.fixture
def config(large_model):
    def config(pinned=(), **sleeping):
        models = [{"model": str(large_model(m)), "name": n, **SLEEPS} for n, m in sleeping.items()]
        models += [{"model": str(large_model(m)), "name": "p", "task": "generate"} for m in pinned]
        return read_settings({"models": models})

    return config


def test_a_sleeping_model_gets_what_it_needs_and_takes_no_more(config, monkeypatch):
    sleeping = config(big="gemma3-27b", a="qwen3-0.6b", b="qwen3-0.6b", c="qwen3-0.6b")
    big, small, *_ = placements = place_in_turns(sleeping, ONE_CARD)
    assert need_of(big).gpus > 0.75 > 0.25 > need_of(small).gpus > 0
    assert [model.targets[0].cpus for model in placements] == [0] * 4
    for model in (big, small):
        [gpu], [pool] = install(monkeypatch, SimulatedGpu(gib=24)), model.targets
        replica = LlamaBackend(replace(spec_of(model.config.model), **pool.engine_sizes()))
        assert (replica.limits.offload, replica.limits.ctx_size) == ("", 32_768)
        assert 0.8 < gpu.used_bytes / (pool.gpus * 24 * GIB) < 1


def test_any_number_of_sleeping_models_cost_a_pinned_one_a_single_part(config):
    sleeping = dict.fromkeys("abcd", "qwen3-0.6b")
    *_, pinned = place_in_turns(config(pinned=["qwen3-0.6b"], **sleeping), ONE_CARD)
    assert pinned.targets[0].gpus == 0.5


def test_the_plan_says_which_models_can_be_awake_together(config):
    sleeping = config(a="qwen3-32b", b="qwen3-32b", c="qwen3-0.6b")
    plan = make_plan(sleeping, 8, Room(36 * GIB))
    assert (plan.together, plan.problems) == ([["a", "c"], ["b", "c"]], [])
