"""Speculated equals plain, whatever the drafter does."""

import numpy as np
import pytest
from msgspec.structs import replace

from caravan import DraftModel, SimpleDraftModel
from caravan.cluster.messages import Origin, Sequence
from caravan.cluster.sampling.settings import LogitBias, Sampling
from tests.support.drafting import draft_engine, link_engine, link_plugin
from tests.support.scripted import END, MEMORIES, Harness, Script, ScriptedBackend
from tests.support.statistics import assert_follows, distribution

SETTINGS = [
    Sampling(temperature=0),
    Sampling(),
    Sampling(temperature=0.7, top_k=5),
    Sampling(temperature=1.5, top_p=0.9, min_p=0.01),
    Sampling(
        repeat_penalty=1.3,
        presence_penalty=0.5,
        frequency_penalty=0.2,
        logit_bias=LogitBias.of({5: 4.0}),
    ),
]


class Hostile(DraftModel):
    def __init__(self):
        self._rng = np.random.default_rng(0)

    def draft_tokens(self, prefix, gamma):
        prefix.clear()
        tokens = self._rng.choice([END, -5, 10**9, 3, 63], 3 * gamma)
        return list(zip(tokens, self._rng.choice([1, np.nan, -1, 7], 3 * gamma), strict=True))


DRAFTERS = {
    "lookup": lambda harness: None,
    "good": lambda harness: link_engine(harness, *draft_engine()),
    "overlapped": lambda harness: link_engine(harness, *draft_engine(), shares_device=False),
    "full": lambda harness: link_engine(harness, *draft_engine(cells=40, sequence_ids=2)),
    "unpadded": lambda harness: link_engine(harness, *draft_engine(Script(vocabulary=60))),
    "padded": lambda harness: link_engine(harness, *draft_engine(Script(vocabulary=70))),
    "simple": lambda harness: link_plugin(harness, SimpleDraftModel([5, 9, 2], 0.9)),
    "hostile": lambda harness: link_plugin(harness, Hostile()),
}


def flat_cost(shape):
    return 20 + 0.05 * shape.tokens


def speculating(drafter, speculation="auto", script=None, **limits):
    harness = Harness(ScriptedBackend(script, cost=flat_cost, **limits), speculation=speculation)
    DRAFTERS[drafter](harness)
    return harness


def origins(harness):
    return [o for events in harness.events.values() for event in events for o in event.origins]


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("speculation", ["auto", 4])
def test_a_seed_gives_the_same_tokens(drafter, speculation):
    harness = speculating(drafter, speculation)
    requests = [
        Sequence(str(n), [n + 1, 2, 3], 60, replace(settings, seed=n))
        for n, settings in enumerate(SETTINGS)
    ]
    expected = [harness.backend.script.continuation(request) for request in requests]
    assert [harness.run(request)[0] for request in requests] == expected
    assert harness.engine.totals.rejected_prediction_tokens > 0
    if drafter in ("good", "overlapped"):
        assert origins(harness).count(Origin.DRAFT) > 100
    assert harness.run(*requests) == expected


@pytest.mark.parametrize("drafter", ["lookup", "good", "overlapped", "simple", "hostile"])
@pytest.mark.parametrize("memory", ["window", "state", "snapshots"])
@pytest.mark.parametrize("speculation", ["auto", 4])
def test_memory_without_history_speculates_with_every_drafter(drafter, memory, speculation):
    harness = speculating(drafter, speculation, memory=MEMORIES[memory])
    requests = [
        Sequence(str(n), [n + 1, 2], 60, replace(s, seed=n)) for n, s in enumerate(SETTINGS)
    ]
    expected = [harness.backend.script.continuation(request) for request in requests]
    assert [harness.run(request)[0] for request in requests] == expected
    assert harness.engine.totals.rejected_prediction_tokens > 0
    assert harness.run(*requests) == expected


def test_second_branches_are_taken_and_change_nothing():
    harness, request = speculating("good"), Sequence("r", [1], 300, Sampling(seed=1))
    assert harness.run(request) == [harness.backend.script.continuation(request)]
    assert harness.backend.grafts > 5


def test_verified_tokens_follow_the_targets_distribution():
    script = Script(habit=1.0)  # a Markov chain, so the second token's law is a matrix product
    settings = Sampling(temperature=1.4, top_p=0.95)
    chain = np.array([distribution(row, settings) for row in script.logits(list(range(64)))])
    harness = speculating("lookup", 3, script)
    link_engine(harness, *draft_engine(Script(habit=1.0, blur=2.0)))
    requests = [Sequence(str(n), [7], 3, replace(settings, seed=n)) for n in range(800)]
    seconds = [output[1] for output in harness.run(*requests)]
    assert_follows(seconds, chain[7] @ chain)
    assert 200 < harness.engine.totals.accepted_prediction_tokens < 700


@pytest.mark.parametrize("ctx_size", [4096, 21])
def test_nothing_runs_past_the_end_token_or_a_limit(ctx_size):
    script = Script(end_bias=3)
    harness = speculating("lookup", 8, script, ctx_size=ctx_size)
    link_engine(harness, *draft_engine(script))
    for n in range(40):
        request = Sequence(str(n), [n + 1], n, Sampling(seed=n))
        assert harness.run(request) == [script.continuation(request, ctx_size)]
    assert set(harness.finished.values()) == {"stop", "length"}


def test_logprobs_are_the_targets_own():
    request = Sequence("r", [1], 50, Sampling(top_k=3), logprobs=4)
    harnesses = speculating("good"), Harness(speculation="off")
    for harness in harnesses:
        harness.run(request)
    ours, plain = ([lp for e in harness.events["r"] for lp in e.logprobs] for harness in harnesses)
    assert ours == plain
    assert len(harnesses[0].events["r"]) < len(plain) == 50


class Pattern:
    """A grammar: None stands for any odd token."""

    def __init__(self, pattern):
        self.rest = list(pattern)

    @property
    def done(self):
        return not self.rest

    def mask(self, logits):
        tokens = np.arange(len(logits))
        logits[tokens % 2 == 0 if self.rest[0] is None else tokens != self.rest[0]] = -np.inf

    def advance(self, token):
        assert self.accepts([token])
        del self.rest[0]

    def forced(self):
        return self.rest[: [*self.rest, None].index(None)]

    def accepts(self, tokens):
        fits = [t % 2 if p is None else t == p for t, p in zip(tokens, self.rest, strict=False)]
        return [*fits, False].index(False)


@pytest.mark.parametrize("drafter", ["lookup", "good", "hostile"])
def test_forced_text_takes_no_step_of_its_own_and_agrees_with_masking(drafter):
    pattern = [2, 4, 6, None, None, None, 8, 8, 8, 8] * 6
    request = Sequence("r", [1], 100, Sampling(seed=3))
    masked, forced = Harness(speculation="off"), speculating(drafter)
    masked.add(replace(request, logprobs=0), grammar=Pattern(pattern))
    forced.add(request, grammar=Pattern(pattern))
    for harness in (masked, forced):
        harness.run()
    assert (forced.outputs, forced.finished) == (masked.outputs, {"r": "stop"})
    assert masked.engine.totals.steps == 60
    assert forced.engine.totals.steps <= 18
    assert origins(forced).count(Origin.GRAMMAR) == 42


def test_simple_draft_model_cycles():
    model = SimpleDraftModel([4, 5], 0.25)
    assert model.draft_tokens([1], 5) == [(token, 0.25) for token in (4, 5, 4, 5, 4)]
    assert model.draft_tokens([1], 0) == SimpleDraftModel([], 1).draft_tokens([1], 3) == []
    with pytest.raises(ValueError, match="probability"):
        SimpleDraftModel([1], 1.5)


def test_a_grammar_cannot_force_a_banned_token():
    harness = Harness()
    harness.add(
        Sequence("r", [1], 9, Sampling(logit_bias=LogitBias.of({4: -np.inf}))),
        grammar=Pattern([2, 4]),
    )
    harness.run()
    assert (harness.outputs, harness.finished) == ({"r": [2]}, {"r": "error"})


def test_grammars_and_prompt_logprobs_survive_preemption():
    def results(cells):
        harness = speculating("good", cells=cells, output_rows=16)
        for n in range(6):
            request = Sequence(str(n), [n + 1] * 30, 90, Sampling(seed=n), prompt_logprobs=n % 2)
            harness.add(request, grammar=Pattern([2, None, None, 4] * 22))
        harness.run()
        scores = [events[0].prompt_logprobs for events in harness.events.values()]
        return harness.engine.scheduler.preemptions, (harness.outputs, harness.finished, scores)

    (preemptions, tight), (_, roomy) = results(200), results(4096)
    assert preemptions > 0
    assert tight == roomy


def test_a_sequence_at_the_end_of_its_context_does_not_stop_the_others_guesses():
    harness = speculating("good", speculation=6, ctx_size=200)
    ending, fresh = Sequence("ending", [3] * 196, 50), Sequence("fresh", [4], 100)
    for request in (ending, fresh):
        harness.add(request)
    guessed = []
    while "ending" not in harness.finished:
        harness.engine.step()
        guessed.append(max(len(entry.input_tokens) for entry in harness.backend.last_batch) - 1)
    assert guessed[-1] == 6
    assert harness.outputs["ending"] == Script().continuation(ending, ctx_size=200)
