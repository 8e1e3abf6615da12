"""An engine with the sampling kernel says all that it says without."""

import numpy as np
import pytest
from msgspec.structs import replace

from caravan.cluster.messages import Sequence
from caravan.cluster.sampling.settings import LLAMA_ORDER, LogitBias, Sampling
from caravan.llama.batch_sampler import KernelSampler
from tests.cluster.speculation.test_exactness import Pattern
from tests.support.drafting import draft_engine, link_engine
from tests.support.scripted import END, Harness, Script, ScriptedBackend
from tests.support.scripted_line import LineHarness

pytestmark = pytest.mark.usefixtures("kernels")

SETTINGS = [
    Sampling(temperature=0),
    Sampling(temperature=0.7, top_p=0.9),
    Sampling(top_k=5, top_p=0.95, min_p=0.05),
    Sampling(repeat_penalty=1.3, frequency_penalty=0.4, dry_multiplier=0.8),
    Sampling(logit_bias=LogitBias.of({END: 60, 3: 4, 5: -np.inf}), min_tokens=9),
    Sampling(top_k=4, post_sampling_probs=True),
    Sampling(logit_bias=LogitBias.of(dict.fromkeys(range(64), -np.inf))),
    Sampling(typical_p=0.7),
    Sampling(top_p=0.8, temperature=2, samplers=LLAMA_ORDER),
]


class Watched:
    """It leaves every `doubts`th row undecided."""

    def __init__(self, doubts=1 << 30):
        self.calls, self._doubts, self._sampler = [], doubts, KernelSampler(2)

    def sample(self, draws):
        tokens, before = self._sampler.sample(draws), sum(self.calls)
        self.calls.append(len(draws))
        return [t if n % self._doubts else None for n, t in enumerate(tokens, before + 1)]


def events_of(stages):
    harness = LineHarness(stages, speculation=3) if stages > 1 else Harness(speculation=3)
    link_engine(harness, *draft_engine(Script(blur=0.5)))
    for n in range(4 * len(SETTINGS)):
        settings = replace(SETTINGS[n % len(SETTINGS)], seed=n)
        request = Sequence(str(n), [1 + n, 2], 24, settings, logprobs=2 if n % 2 else None)
        harness.add(request, grammar=Pattern([None, 2, 4, None] * 5) if n % 4 > 1 else None)
    harness.run()
    assert set(harness.finished.values()) == {"stop", "length", "error"}
    assert harness.engine.totals.accepted_prediction_tokens > 50
    return harness.events


@pytest.mark.parametrize("stages", [1, 3])
def test_every_event_is_the_same(stages, monkeypatch):
    expected = events_of(stages)
    for sampler in Watched(), Watched(doubts=3):
        monkeypatch.setattr(ScriptedBackend, "sampler", sampler)
        assert events_of(stages) == expected
        assert max(sampler.calls) > 1


def test_a_step_takes_one_call_for_each_depth_that_it_reaches(monkeypatch):
    monkeypatch.setattr(ScriptedBackend, "sampler", sampler := Watched())
    harness = Harness(speculation=3)
    link_engine(harness, *draft_engine(Script(blur=0.5)))
    harness.run(*(Sequence(str(n), [1 + n], 30, Sampling(seed=n)) for n in range(8)))
    assert sampler.calls[0] == 8
    assert sum(sampler.calls) == 8 * 30  # no row after a miss
    assert len(sampler.calls) <= 4 * harness.engine.totals.steps
