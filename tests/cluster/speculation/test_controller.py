"""What speculation gains, on the scripted backend's own clock."""

import numpy as np
import pytest

from caravan import DraftModel, SimpleDraftModel
from caravan.cluster.costs import warm_up
from caravan.cluster.messages import Sequence
from caravan.cluster.sampling.settings import Sampling
from caravan.cluster.speculation.lookup import Lookup
from caravan.cluster.speculation.messages import DraftItem, DraftRequest, SequenceStart
from tests.support.drafting import draft_engine, link_engine, link_plugin
from tests.support.scripted import MEMORIES, Harness, Script, ScriptedBackend

TARGET = Script(vocabulary=512, habit=0)
GOOD, USELESS = Script(vocabulary=512, habit=0, blur=0.5), Script(vocabulary=512, blur=50)


def staircase(shape):
    """llama.cpp's CPU kernels on four-bit weights: four rows cost less than two or three."""
    return 9 + 46 * (shape.tokens // 4) + 24 * (shape.tokens % 4)


def ramp(shape):
    """Caravan's: a few tokens hide behind the reading of the weights."""
    return max(31 + shape.tokens, 14 + 6 * shape.tokens)


def flat(shape):
    return 10 + 0.03 * shape.tokens


def compute_bound(shape):
    return 2 + 10 * shape.tokens


def target(cost, speculation="auto", drafter=GOOD, memory="attention", **link):
    backend = ScriptedBackend(TARGET, cost=cost, memory=MEMORIES[memory])
    harness = Harness(backend, speculation=speculation)
    if speculation != "off":
        engine = draft_engine(drafter, lambda shape: 0.1 * cost(shape))
        harness.link = link_engine(harness, *engine, **link)
    return harness


def time_ms(harness, streams=1, tokens=200, rounds=3):
    started_ms = harness.clock()
    for turn in range(rounds):
        names = [f"{started_ms}-{turn}-{n}" for n in range(streams)]
        prompts = [[1 + int(started_ms) % 500, turn + 1, n + 1] for n in range(streams)]
        greedy = Sampling(temperature=0)
        harness.run(*(Sequence(n, p, tokens, greedy) for n, p in zip(names, prompts, strict=True)))
    return harness.clock() - started_ms


def warmed(harness):
    warm_up(harness.backend, harness.engine.costs, harness.clock)
    return harness


def longest_pause_ms(harness):
    return max(np.diff(times).max() for times in harness.times_ms.values())


@pytest.mark.parametrize("cost", [staircase, ramp, flat])
def test_auto_is_as_good_as_the_best_fixed_gamma(cost):
    fixed = min(time_ms(warmed(target(cost, gamma))) for gamma in (1, 2, 3, 5, 7))
    assert time_ms(warmed(target(cost))) < 1.03 * fixed
    assert fixed < time_ms(warmed(target(cost, "off"))) / 1.1


@pytest.mark.parametrize("cost", [ramp, flat])
@pytest.mark.parametrize("memory", ["state", "snapshots"])
@pytest.mark.parametrize("streams", [1, 2, 8])
def test_auto_prices_what_a_state_takes_to_go_back(cost, memory, streams):
    def run(speculation):
        return time_ms(warmed(target(cost, speculation, memory=memory)), streams, tokens=120)

    auto, off = run("auto"), run("off")
    assert auto < 1.05 * min(off, *map(run, (1, 3, 7)))
    assert streams > 1 or auto < off / 1.2


@pytest.mark.parametrize(("inter_token_ms", "longest_ms"), [(None, 100), (50, 50), (400, 400)])
def test_sure_guesses_do_not_stretch_a_step_past_the_inter_token_target(inter_token_ms, longest_ms):
    request = Sequence("r", [1, 2, 3], 300, Sampling(seed=1))
    request.prediction = TARGET.continuation(request)
    harness = warmed(Harness(ScriptedBackend(TARGET, cost=ramp), inter_token_ms=inter_token_ms))
    harness.run(request)
    assert longest_ms / 2 < longest_pause_ms(harness) < 1.15 * longest_ms


def test_an_inter_token_target_below_a_plain_step_still_allows_cheap_guesses():
    request = Sequence("r", [1, 2, 3], 300, Sampling(seed=1))
    request.prediction = TARGET.continuation(request)
    harness = warmed(Harness(ScriptedBackend(TARGET, cost=ramp), inter_token_ms=10))
    harness.run(request)
    assert harness.engine.totals.accepted_prediction_tokens > 150
    assert longest_pause_ms(harness) < 55


@pytest.mark.parametrize("speculation", ["auto", 3])
def test_a_drafter_on_our_cores_reads_a_prompt_in_slices(speculation):
    harness = warmed(target(ramp, speculation))
    harness.run(Sequence("r", list(range(1, 400)), 300, Sampling(temperature=0)))
    assert longest_pause_ms(harness) < 115
    assert harness.engine.totals.accepted_prediction_tokens > 150


@pytest.mark.parametrize(
    ("cost", "drafter", "streams"),
    [(staircase, USELESS, 1), (flat, USELESS, 1), (staircase, GOOD, 16), (compute_bound, GOOD, 1)],
)
def test_auto_does_not_lose_where_drafts_cannot_pay(cost, drafter, streams):
    work = {"streams": streams, "rounds": 5 if streams == 1 else 1}
    assert 0.97 * time_ms(target(cost, "auto", drafter), **work) < time_ms(
        target(cost, "off"), **work
    )


@pytest.mark.parametrize("slowed", [{1: 5}, {1: 3, 3: 2, 4: 2}, {1: 4, 3: 4, 4: 4, 16: 4}])
def test_a_start_on_busy_cores_does_not_make_guesses_look_free(slowed):
    harness = target(compute_bound)
    harness.backend.cost = lambda shape: compute_bound(shape) * slowed.get(shape.tokens, 1)
    warm_up(harness.backend, harness.engine.costs, harness.clock)
    harness.backend.cost = compute_bound
    assert 0.97 * time_ms(harness, rounds=5) < time_ms(target(compute_bound, "off"), rounds=5)


def test_a_drafter_that_started_on_busy_cores_is_used_from_its_first_reply():
    def first_reply_ms(slowdown):
        harness = warmed(Harness(ScriptedBackend(TARGET, cost=ramp)))
        engine, backend = draft_engine(GOOD, lambda shape: slowdown * 0.1 * ramp(shape))
        warm_up(backend, engine.costs, backend.clock)
        backend.cost = lambda shape: 0.1 * ramp(shape)
        link_engine(harness, engine, backend)
        return time_ms(harness, tokens=80, rounds=1)

    assert first_reply_ms(40) < 1.05 * first_reply_ms(1)


def test_a_confident_drafter_that_is_always_wrong_is_found_out():
    harness = target(staircase)
    link_plugin(harness, SimpleDraftModel([5], 0.99))
    assert 0.97 * time_ms(harness) < time_ms(target(staircase, "off"))


def test_searching_pauses_while_it_does_not_repay_its_own_time(monkeypatch):
    def run(speculation, prediction=()):
        harness = Harness(ScriptedBackend(TARGET, cost=flat), speculation=speculation)

        def slow_find(lookup, tokens):
            harness.clock.now_ms += 1.5
            return find(lookup, tokens)

        monkeypatch.setattr(Lookup, "find", slow_find)
        request = Sequence("a", [1, 2, 3], 300, Sampling(seed=1), prediction=list(prediction))
        return harness.run(request)[0], harness.clock()

    find = Lookup.find
    output, off_ms = run("off")
    assert 0.97 * run("auto")[1] < off_ms
    late_output, late_ms = run("auto", prediction=output[150:])
    assert late_output == output
    assert late_ms < 0.65 * off_ms


def test_pauses_do_not_keep_a_drafter_on_its_own_device_from_starting(monkeypatch):
    def run(search_ms):
        limits = {"cells": 40_000, "ctx_size": 500, "sequence_ids": 64, "parallel": 64}
        limits |= {"batch_tokens": 2048, "output_rows": 512}
        harness = Harness(ScriptedBackend(TARGET, cost=flat, **limits))
        drafter = draft_engine(GOOD, lambda shape: 0.05 * flat(shape), **limits)
        link_engine(harness, *drafter, shares_device=False)

        def slow_find(lookup, tokens):
            harness.clock.now_ms += search_ms

        monkeypatch.setattr(Lookup, "find", slow_find)
        prompts = [[1 + (7 * n + i * i) % 500 for i in range(300)] for n in range(64)]
        greedy = Sampling(temperature=0)
        harness.run(*(Sequence(str(n), p, 120, greedy) for n, p in enumerate(prompts)))
        return harness.engine.totals.accepted_prediction_tokens

    assert run(search_ms=0.03) > 0.8 * run(search_ms=0.0) > 1000


def test_drafting_on_another_device_overlaps_verification():
    assert time_ms(target(flat, shares_device=False)) < 0.97 * time_ms(target(flat))


def test_a_first_token_never_waits_for_the_drafter():
    harness = target(flat)
    harness.add(Sequence("r", list(range(1, 400)), 10))
    while not harness.outputs["r"]:
        harness.engine.step()
    assert not harness.link.requests


def test_a_slow_drafter_costs_one_deadline_and_is_used_when_it_is_back():
    harness, plain_ms = target(flat), time_ms(target(flat, "off"), rounds=1)
    harness.link.round_trip_ms = 1.5 * plain_ms
    assert plain_ms < time_ms(harness, rounds=1) < plain_ms + 200
    assert len(harness.link.requests) == 1
    harness.link.round_trip_ms = 1.0
    time_ms(harness, rounds=2)
    assert time_ms(harness, rounds=1) < plain_ms / 1.5


def test_a_drafter_that_dies_and_restarts_empty_is_told_everything_again():
    harness = target(flat)
    request = Sequence("r", [1, 2, 3], 900, Sampling(seed=1))
    harness.add(request)
    for dead in (False, True):
        harness.link.dead = dead
        for _ in range(30):
            harness.engine.step()
    accepted = harness.engine.totals.accepted_prediction_tokens
    fresh, _ = draft_engine(GOOD)
    harness.link.dead, harness.link._draft = False, lambda r: fresh.draft([r])[0]
    harness.run()
    assert harness.outputs["r"] == TARGET.continuation(request)
    assert harness.engine.totals.accepted_prediction_tokens > accepted + 200


def asking(target_name, tokens, min_acceptance_by_depth, salt=""):
    item = DraftItem("s", 0, tokens, SequenceStart(Sampling(temperature=0), salt, len(tokens)))
    return DraftRequest(target_name, [item], [], min_acceptance_by_depth, [0.5] * 10, 1000)


def test_one_drafter_batches_targets_and_shares_their_prefixes():
    engine, backend = draft_engine()
    prefix = [1 + n % 60 for n in range(200)]
    replies = engine.draft(
        [asking(name, [*prefix, 61 + n], [0] * 4) for n, name in enumerate("ab")]
    )
    assert [len(reply.drafts[0].guesses) for reply in replies] == [4, 4]
    assert (backend.decoded_tokens, engine.steps) == (200 + 2 * 4, 1 + 4)
    engine.draft([asking("c", [*prefix, 61], [0], salt="another tenant")])
    assert backend.decoded_tokens == 208 + 201


def test_a_draft_stops_when_its_chance_falls_below_the_floor():
    engine, _ = draft_engine()
    (reply,) = engine.draft([asking("a", [1, 2], [0.2] * 10)])
    assert len(reply.drafts[0].guesses) == 3  # 0.5 and 0.25 go on, and 0.125 does not


@pytest.mark.parametrize("speculation", ["auto", 3])
def test_a_drafter_that_is_always_slow_costs_little(speculation):
    harness = target(flat, speculation, round_trip_ms=300)
    assert time_ms(harness) < 1.1 * time_ms(target(flat, "off"))


def test_a_drafter_that_takes_its_time_to_say_nothing_is_left_alone():
    class Silent(DraftModel):
        def draft_tokens(self, prefix, gamma):
            link.drafter_clock.now_ms += 50
            return []

    harness = target(flat)
    link = link_plugin(harness, Silent())
    time_ms(harness)
    assert sum(bool(request.items) for request in link.requests) < 30


@pytest.mark.parametrize("shares_device", [True, False])
def test_a_sequence_too_long_for_the_drafter_leaves_its_neighbour_drafted(shares_device):
    harness = Harness(ScriptedBackend(TARGET, cost=flat))
    link = link_engine(harness, *draft_engine(GOOD, cells=512), shares_device=shares_device)
    harness.run(Sequence("long", list(range(1, 500)) * 6, 300), Sequence("short", [5], 300))
    assert len(harness.events["short"]) < 150
    assert max(request.prefill_tokens for request in link.requests) <= 1024


def test_a_full_drafter_refuses_a_sequence_and_serves_the_others():
    engine, _ = draft_engine(cells=256)
    prefix = [1 + n % 60 for n in range(199)]
    engine.draft([asking("old", prefix, [0])])
    engine.draft([DraftRequest("old", [], ["s"], [], [], 0)])
    first, second = engine.draft(
        [asking("a", [62] * 53, [0] * 8), asking("b", [*prefix, 1, 2], [0] * 8)]
    )
    assert len(first.drafts[0].guesses) == 8
    assert second.drafts[0].refused


def test_a_sequence_that_comes_twice_in_a_turn_is_drafted_once():
    engine, _ = draft_engine()
    first, second = engine.draft([asking("a", [1, 2], [0, 0])] * 2)
    assert (len(first.drafts[0].guesses), second.drafts[0].lost) == (2, True)
