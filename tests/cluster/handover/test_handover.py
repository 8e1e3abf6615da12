"""Handed over equals read in place, and neither side stalls or spins."""

import random
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from caravan.cluster.messages import Sequence, adapter_set
from caravan.cluster.sampling.settings import Sampling
from caravan.cluster.status import ReplicaStatus
from tests.support.handover import Pair
from tests.support.scripted import BETWEEN_MESSAGES, MEMORIES, Harness, Script, ScriptedBackend
from tests.support.scripted_line import LineHarness

SMALL_PIECES = {"bytes_per_cell": 250_000}  # which makes them 40 tokens long


def prompt(seed, length):
    return np.random.default_rng(seed).integers(1, 60, length).tolist()


def refuse(*_):
    raise ValueError("no")


def plain(**limits):
    return Harness(ScriptedBackend(**SMALL_PIECES | limits), speculation="off", ram_bytes=1 << 40)


@pytest.mark.parametrize(
    ("memory", "stages"), [*((name, 1) for name in MEMORIES), ("attention", 2), ("state", 3)]
)
def test_whatever_happens_to_either_side_a_reply_is_the_same(memory, stages):
    seen, policy = Counter(), replace(MEMORIES[memory], bookmarks=16)
    limits = SMALL_PIECES | {"memory": policy, "cells": 400, "parallel": 4, "batch_tokens": 64}
    limits["adapters"] = {"a": "tuned"} if stages == 1 else {}

    def harness(rng):
        own = limits | {"sequence_ids": rng.choice([4, 8])}
        settings = {"ram_bytes": rng.choice([0, 1 << 30]), "speculation": 2 if seed == 0 else "off"}
        if stages > 1:
            return LineHarness(stages, limits=own, **settings)
        return Harness(ScriptedBackend(**own), **settings)

    for seed in range(3):
        rng = random.Random(seed)
        pair = Pair(harness(rng), harness(rng), most_bytes=rng.choice([0, 1 << 20]))
        decoder, requests = pair.decoder, [Sequence("", [])]
        for number in range(14):
            earlier = rng.choice(requests)
            start = earlier.prompt[: rng.choice([0, 60, 150])]
            tokens = [*start, *prompt(number, rng.choice([5, 70, 130])), BETWEEN_MESSAGES, 7, 8]
            new = Sequence("", tokens, rng.choice([1, 5, 90]), cache_salt=rng.choice("aab"))
            if limits["adapters"] and rng.random() < 0.2:
                new.adapters = adapter_set([("a", 1.0)])
            group = [
                replace(new, id=f"{number}.{n}", sampling=Sampling(seed=n))
                for n in range(rng.choice([1, 1, 3]))
            ]
            requests += group
            pair.add(*group)
            for _ in range(rng.choice([0, 4, 12, 60])):
                rng.choice([pair.step_decoder, pair.step_decoder, pair.step_prefiller])()
            if decoder.engine.sequences and rng.random() < 0.2:
                decoder.engine.cancel(rng.choice(list(decoder.engine.sequences)))
            if rng.random() < 0.3:
                pair.sources[group[0].id].lose()
        pair.run()
        for one in requests[1:]:
            expected, output = Script().continuation(one, 400), decoder.outputs[one.id]
            assert output == (expected if one.id in decoder.finished else expected[: len(output)])
        for side in (decoder, pair.prefiller):
            ledger = side.engine.cache.ledger
            assert ledger.pinned_cells == 0
            if stages == 1:  # a line's edits wait for its next message
                assert ledger.total_cells - ledger.free_cells == side.backend.used_cells
        seen["received"] += decoder.engine.totals.handovers_received
        seen["failed"] += decoder.engine.totals.handovers_failed
        seen["sent"] += pair.prefiller.engine.totals.handovers_sent
        seen["preempted"] += decoder.engine.scheduler.preemptions
    assert min(seen.values()) > 0, seen


def test_only_what_each_side_lacks_is_read_and_sent():
    pair, common = Pair(plain(), plain()), prompt(0, 900)
    pair.decoder.run(Sequence("short", [*common[:300], 61], 1))
    pair.prefiller.run(Sequence("longer", [*common[:700], 61], 1))
    pair.run(Sequence("r", common, 1))
    assert pair.prefiller.backend.decoded_tokens == 701 + 199
    assert pair.decoder.backend.decoded_tokens == 301 + 1
    assert (pair.decoder.engine.totals.handover_tokens, pair.decoder.cached_tokens("r")) == (
        599,
        300,
    )
    assert pair.prefiller.engine.totals.handovers_sent == 1
    pair.run(Sequence("again", common, 1))
    assert pair.sources["again"].orders == 0
    pair.run(Sequence("salted", common, 1, cache_salt="other"))
    assert pair.prefiller.backend.decoded_tokens == 900 + 899


def test_cells_leave_while_the_prompt_is_read_and_a_stream_has_a_token_between_any_two_pieces():
    pair = Pair(plain(), plain())
    decoder = pair.decoder
    decoder.add(Sequence("stream", [1], 500))
    pair.add(Sequence("long", prompt(0, 2000), 1))
    progress = []
    while "long" not in decoder.finished:
        pair.step_decoder()
        pair.step_prefiller()
        received = decoder.engine.totals.handover_tokens
        progress.append((received, pair.prefiller.backend.decoded_tokens))
        assert len(decoder.outputs["stream"]) == len(progress)
    assert max(np.diff([received for received, _ in progress])) == 40
    assert any(received and read < 1000 for received, read in progress)


def test_sides_that_only_wait_rest_and_hold_no_more_than_the_bound():
    pair = Pair(plain(), plain(), most_bytes=1000)
    pair.add(Sequence("r", prompt(0, 2000), 1), Sequence("follower", prompt(0, 2000), 1))
    assert not pair.step_decoder()
    report = pair.decoder.engine.report(ReplicaStatus("d", "target", "m", "n", 1, "cpu"))
    assert report.incoming_tokens == 1999
    assert not all(pair.step_prefiller() for _ in range(50))
    assert 1000 <= pair.sources["r"].queue.held_bytes < 1000 + 40 * 8
    pair.decoder.add(Sequence("newcomer", [1], 1))
    assert pair.decoder.engine.busy
    pair.run()
    assert pair.decoder.backend.decoded_tokens == 3


def test_a_loss_costs_only_what_had_not_arrived():
    pair = Pair(plain(), plain())
    pair.add(Sequence("r", prompt(0, 2000), 1))
    pair.step_decoder()
    pair.step_prefiller()
    read = pair.prefiller.backend.decoded_tokens
    pair.sources["r"].lose()
    pair.run()
    assert 0 < read == 2000 - pair.decoder.backend.decoded_tokens


@pytest.mark.parametrize("fault", ["fingerprint", "context", "save_tail", "restore_tail"])
def test_an_order_that_cannot_be_filled_is_read_in_place(fault):
    limits = {"fingerprint": {"fingerprint": "other"}, "context": {"ctx_size": 100}}
    pair, request = Pair(plain(), plain(**limits.get(fault, {}))), Sequence("r", prompt(0, 300), 5)
    for side in (pair.decoder, pair.prefiller):
        setattr(side.backend, fault, refuse)
    pair.prefiller.engine._emit = lambda events: None
    assert pair.run(request) == [Script().continuation(request)]
    assert pair.decoder.engine.totals.handovers_failed == 1


def test_a_state_arrives_at_the_checkpoint_that_choices_and_the_next_turn_go_on_from():
    pair = Pair(*(plain(memory=MEMORIES["state"], bytes_per_cell=8) for _ in range(2)))
    asked = [*prompt(0, 500), BETWEEN_MESSAGES]
    pair.add(*(Sequence(name, [*asked, 1, 2, 3], 1) for name in "abc"))
    pair.run()
    assert pair.decoder.backend.decoded_tokens == 4 + 2
    pair.decoder.run(Sequence("next", [*asked, 9, 9], 1))
    assert pair.decoder.cached_tokens("next") == 500


def test_a_preempted_prompt_gives_way_on_the_prefill_replica_too():
    """Or the more urgent one would wait there for as long as it stays preempted."""
    pair = Pair(plain(cells=1100), plain(cells=600), most_bytes=0)
    late, urgent = Sequence("late", prompt(0, 500), 1), Sequence("urgent", prompt(1, 500), 1)
    pair.decoder.add(Sequence("stream", [1], 200, priority=-9))
    pair.add(late)
    pair.step_decoder()
    pair.step_prefiller()
    pair.add(replace(urgent, priority=-5))
    while not pair.decoder.engine.scheduler.preemptions:
        pair.step_decoder()
    while "urgent" not in pair.decoder.finished:
        pair.step_decoder()
        pair.step_prefiller()
    assert "stream" not in pair.decoder.finished
    pair.run()
    for request in (late, urgent):
        assert pair.decoder.outputs[request.id] == Script().continuation(request)
    assert pair.decoder.engine.totals.handovers_received == 2


@pytest.mark.parametrize(("common", "waits"), [(30, False), (200, True)])
def test_a_short_common_prefix_is_not_worth_the_prefill_replicas_queue(common, waits):
    pair = Pair(plain(), plain())
    pair.add(Sequence("long", prompt(0, 2000), 1))
    pair.decoder.add(Sequence("short", [*prompt(0, 2000)[:common], 61, 62], 1))
    while pair.step_decoder():
        pass
    assert ("short" not in pair.decoder.finished) == waits
    pair.run()
    assert pair.decoder.cached_tokens("short") == common * waits


def test_a_whole_state_that_cannot_be_saved_is_read_in_place():
    pair = Pair(*(Harness(ScriptedBackend(memory=MEMORIES["state"])) for _ in range(2)))
    pair.prefiller.backend.save = refuse
    request = Sequence("r", prompt(0, 300), 5)
    assert pair.run(request) == [Script().continuation(request)]
    assert pair.decoder.engine.totals.handovers_failed == 1


def test_a_slow_prefill_replica_sends_a_prompt_in_small_steps():
    """One large transfer would take the cores from a decoder on a CPU."""
    sides = (plain(bytes_per_cell=1, cost=lambda shape: 10.0 * shape.tokens) for _ in range(2))
    pair = Pair(*sides)
    pair.add(Sequence("long", prompt(0, 600), 1))
    pair.step_decoder()
    queue, sizes = pair.sources["long"].queue, []
    while not queue.ended:
        pair.step_prefiller()
        sizes.append(sum(piece.end - piece.start for piece in queue.take(1 << 30)))
    assert (sum(sizes), max(sizes)) == (599, 64)
