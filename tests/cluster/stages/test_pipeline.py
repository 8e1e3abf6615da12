"""Staged equals whole, and every stage works at once."""

import random
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from caravan.cluster.costs import warm_up
from caravan.cluster.kv.prefixes import Prefix
from caravan.cluster.media import MediaFile
from caravan.cluster.messages import Sequence
from caravan.cluster.sampling.settings import Sampling
from caravan.cluster.stages.line import Line
from caravan.cluster.state_parts import join_states, split_states
from tests.support.drafting import draft_engine, link_engine
from tests.support.scripted import BETWEEN_MESSAGES, MEMORIES, Harness, Script, ScriptedBackend
from tests.support.scripted_line import LineHarness, ScriptedRing, ScriptedSlice
from tests.support.scripted_projector import ScriptedProjector

# Each of several flights may take as many bookmarks as a step can, and a real slice allows that.
STATE = replace(MEMORIES["state"], bookmarks=16)


def prompt(seed, length):
    return np.random.default_rng(seed).integers(1, 60, length).tolist()


@pytest.mark.parametrize("memory", [MEMORIES["attention"], STATE], ids=["attention", "state"])
@pytest.mark.parametrize("stages", [2, 3, 5])
def test_whatever_happens_to_a_sequence_its_reply_is_the_whole_models(stages, memory):
    seen, picture = Counter(), ScriptedProjector().lay_out(MediaFile.of("image", b"cat"))
    for seed in range(6):
        rng = random.Random(seed)
        limits = {"cells": 300, "parallel": 5, "sequence_ids": 7, "batch_tokens": 64}
        harness = LineHarness(
            stages,
            link=(rng.choice([0, 1, 20]),),
            limits=limits | {"memory": memory},
            speculation=rng.choice([3, "auto"]),
            inter_token_ms=rng.choice([None, 25]),
            ram_bytes=seed % 2 << 20,
        )
        link_engine(harness, *draft_engine(), shares_device=seed % 3 > 0)
        parts = [picture.tokens(), [1, 2, BETWEEN_MESSAGES], [3] * 40, [4, 5], prompt(seed, 50)]
        requests = [Sequence("", [])]
        for number in range(16):
            earlier = rng.choice(requests).prompt
            tokens = (earlier if len(earlier) < 120 else []) + rng.choice(parts) + [7]
            new = Sequence(str(number), tokens, rng.choice([1, 40, 90]), Sampling(seed=number))
            requests.append(replace(new, media=picture.chunks))
            harness.add(requests[-1])
            for _ in range(rng.choice([0, 1, 3, 30])):
                harness.supply()
                harness.engine.step()
            if harness.engine.sequences and rng.random() < 0.3:
                harness.engine.cancel(rng.choice(list(harness.engine.sequences)))
            if rng.random() < 0.2:
                harness.engine.export(Prefix("", tokens))
        harness.run()
        for one in requests[1:]:
            expected, output = Script().continuation(one, 300), harness.outputs[one.id]
            assert output == (expected if one.id in harness.finished else expected[: len(output)])
        assert harness.engine.cache.ledger.pinned_cells == 0
        seen["preempted"] += harness.engine.scheduler.preemptions
        seen["restored"] += harness.backend.restores
        seen["cached"] += harness.engine.totals.cached_tokens
        seen["accepted"] += harness.engine.totals.accepted_prediction_tokens
        seen["rejected"] += harness.engine.totals.rejected_prediction_tokens
        seen["overlapped"] += harness.ring.most_in_flight >= stages
    assert min(seen.values()) > 0, seen


def test_logprobs_of_a_prompt_are_the_whole_models():
    request = Sequence("r", prompt(0, 300), 5, logprobs=2, prompt_logprobs=True)
    staged, whole = LineHarness(3), Harness()
    assert staged.run(request) == whole.run(request)
    assert staged.events["r"][0].prompt_logprobs == whole.events["r"][0].prompt_logprobs


def test_a_common_prefix_is_computed_once_though_it_is_still_in_flight():
    harness, common = LineHarness(4, speculation="off"), prompt(0, 600)
    harness.run(*(Sequence(str(n), [*common, n + 1], 1) for n in range(6)))
    assert [stage.decoded_tokens for stage in harness.stages] == [606] * 4


def simulated_ms(harness, *requests):
    warm_up(getattr(harness, "line", harness.backend), harness.engine.costs, harness.clock)
    started_ms = harness.clock()
    harness.run(*requests)
    return harness.clock() - started_ms


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize(
    "requests",
    [
        [Sequence(str(n), prompt(n, 8), 100) for n in range(32)],
        [Sequence("long", prompt(0, 4000), 1)],
    ],
    ids=["streams", "prompt"],
)
def test_every_stage_works_at_once(stages, requests):
    def cost(shape):
        return max(30.0, 6.0 * shape.tokens)

    limits = {"parallel": 32, "cells": 8192}
    whole = Harness(ScriptedBackend(cost=cost, **limits), speculation="off")
    staged = LineHarness(stages, cost=cost, link=(1.0,), limits=limits, speculation="off")
    assert simulated_ms(whole, *requests) / simulated_ms(staged, *requests) > 0.9 * stages


def test_a_long_prompt_in_other_flights_keeps_to_a_streams_inter_token_target():
    harness = LineHarness(3, speculation="off", inter_token_ms=60)
    harness.run(Sequence("warm", prompt(0, 100), 20))
    harness.add(Sequence("stream", [1], 150))
    harness.engine.step()
    harness.run(Sequence("long", prompt(1, 3000), 1))
    assert max(np.diff(harness.times_ms["stream"])) <= 60 * 1.15


def test_the_wait_behind_other_decodes_is_not_taken_for_a_slow_copy():
    """Or the RAM tier would soon seem too slow to use, and never be timed again."""
    harness = LineHarness(3, speculation="off", ram_bytes=1 << 20)
    harness.run(Sequence("old", prompt(0, 100), 1))
    harness.add(Sequence("long", prompt(1, 3000), 1))
    before = harness.engine.cache.copy_bytes_per_ms
    for _ in range(5):
        harness.engine.step()
        assert harness.engine.export(Prefix("", prompt(0, 100)))
    assert harness.engine.cache.copy_bytes_per_ms == before  # scripted copies take no time


def refuse(*_):
    raise ValueError("no id is free")


@pytest.mark.parametrize("stage", [0, 2])
def test_a_save_that_one_stage_refuses_leaves_the_line_working(stage):
    harness, request = LineHarness(3), Sequence("r", prompt(0, 600), 5)
    harness.add(request)
    harness.engine.step()
    harness.stages[stage].save_tail = refuse
    with pytest.raises(ValueError, match="no id is free"):
        harness.line.save_tail(0, 10)
    harness.run()
    assert harness.outputs["r"] == Script().continuation(request, 4096)


def test_a_failed_decode_is_not_taken_for_the_failure_of_a_restore_behind_it():
    """Its caller would go on, and give each flight the logits of the next."""
    harness = LineHarness(2)
    harness.add(Sequence("r", prompt(0, 600), 5))
    harness.engine.step()
    harness.backend.forward = refuse
    with pytest.raises(RuntimeError, match="no id is free"):
        harness.line.restore(1, join_states([np.zeros(0, np.uint8)] * 2))


def test_the_line_can_do_what_all_its_stages_can():
    first = ScriptedSlice(False, cells=512, parallel=8, fingerprint="0-3")
    last = ScriptedSlice(True, cells=1024, parallel=4, fingerprint="3-5")
    limits = Line(last, ScriptedRing([first], last.clock), last.clock).limits
    assert (limits.cells, limits.ctx_size, limits.parallel, limits.branches) == (512, 512, 4, 0)
    assert (limits.bytes_per_cell, limits.fingerprint) == (16, "0-3 > 3-5")


def test_slices_of_two_versions_of_a_model_make_no_line():
    first, last = ScriptedSlice(False, weights="old"), ScriptedSlice(True, weights="new")
    with pytest.raises(ValueError, match="different versions"):
        Line(last, ScriptedRing([first], last.clock), last.clock)


def test_a_state_that_one_stage_cannot_use_leaves_the_sequence_empty_in_all():
    harness = LineHarness(3)
    harness.run(Sequence("r", prompt(0, 20), 1))
    first, second, third = split_states(harness.line.save(0))
    for parts in ([first, second[:-1], third], [first, second]):
        with pytest.raises(ValueError, match=r"size|another line"):
            harness.line.restore(1, join_states(parts))
        assert not any(map(len, split_states(harness.line.save(1))))
