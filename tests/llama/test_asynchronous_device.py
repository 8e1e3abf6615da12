"""The engine on a GPU that returns from a decode before it has run it."""

from itertools import pairwise

import pytest

from caravan.cluster.costs import warm_up
from caravan.cluster.messages import Sequence
from caravan.cluster.specs import EngineSpec
from caravan.llama.backend import LlamaBackend
from tests.support.scripted import Harness
from tests.support.simulated_gpu import SimulatedGpu, install

STEP_MS, TOKEN_MS = 10.0, 0.47


class Backend(LlamaBackend):
    def __init__(self, path, gpu):
        names = {"id": "", "router": "", "model": "", "path": str(path)}
        super().__init__(EngineSpec(**names, threads=1, gpus=1, kv_cells=16_384))
        self.gpu, self.clock, self.batches = gpu, gpu.clock, []

    def decode(self, entries, meanwhile=None):
        self.batches.append(sum(entry.n_tokens for entry in entries))
        self.gpu.next_graph_ms = STEP_MS + TOKEN_MS * self.batches[-1]
        return super().decode(entries, meanwhile)


@pytest.fixture
def harness(tiny_path, monkeypatch):
    [gpu] = install(monkeypatch, SimulatedGpu())
    harness = Harness(Backend(tiny_path(), gpu), speculation="off")
    warm_up(harness.backend, harness.engine.costs, gpu.clock)
    return harness


def test_the_warm_up_has_a_full_micro_batch_and_learns_from_it(harness):
    assert max(harness.backend.batches) == harness.backend.context.n_ubatch
    assert harness.engine.costs.prefill_token_ms() == pytest.approx(TOKEN_MS, rel=0.2)


def test_the_cache_counts_a_steps_tokens_while_the_device_is_at_work(harness, monkeypatch):
    harness.add(Sequence("stream", [5], 200, ignore_eos=True))
    harness.engine.step()
    cache, gpu, times_ms = harness.engine.cache, harness.backend.gpu, []
    record = cache.record
    monkeypatch.setattr(cache, "record", lambda *a: (times_ms.append(gpu.clock()), record(*a)))
    started_ms = gpu.clock()
    harness.engine.step()
    assert times_ms == [started_ms]
    assert gpu.clock() >= started_ms + STEP_MS


def test_long_prompts_do_not_stall_a_stream(harness):
    harness.add(Sequence("stream", [5], 200, ignore_eos=True))
    for _ in range(10):
        harness.engine.step()
    harness.run(*(Sequence(f"long {n}", [10 + n] * 3000, 1) for n in range(3)))
    assert max(b - a for a, b in pairwise(harness.times_ms["stream"])) < 110
    assert harness.engine.costs.prefill_token_ms() == pytest.approx(TOKEN_MS, rel=0.2)
