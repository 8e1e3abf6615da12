"""Memory without history shares prefixes through checkpoints."""

import pytest
from msgspec.structs import replace

from caravan.cluster.kv.prefixes import Prefix
from caravan.cluster.routing.messages import RouteRequest
from caravan.cluster.routing.router import Router
from caravan.cluster.status import ReplicaStatus
from tests.cluster.kv.test_reuse import SYSTEM, plain, request, run_checked
from tests.support.scripted import BETWEEN_MESSAGES, MEMORIES

GAP = [BETWEEN_MESSAGES, 5, BETWEEN_MESSAGES, 6]  # a message's end, and the next one's header


@pytest.fixture(params=["window", "state"])
def target(request):
    def start(ram_bytes=1 << 20, **limits):
        return plain(ram_bytes, memory=MEMORIES[request.param], **limits)

    return start


def chat(*messages):
    return [token for message in messages for token in (*message, *GAP)]


def test_earlier_turns_are_reused_and_a_branch_is_computed_twice(target):
    harness = target()
    (reply,) = run_checked(harness, request("first", SYSTEM))
    run_checked(harness, request("continued", [*SYSTEM, *reply, 9]))
    run_checked(harness, request("rewritten", [*SYSTEM[:-3], 9, 9, 9, 9]))
    run_checked(harness, request("forked", SYSTEM[:100] + [9] * 20))
    run_checked(harness, request("again", SYSTEM[:100] + [8] * 20))
    cached = [harness.cached_tokens(name) for name in ("continued", "rewritten", "forked", "again")]
    assert cached == [203 + 5, 203 - 8, 0, 100]


@pytest.mark.parametrize("steps_apart", [0, 1, 5, 50])
def test_eight_clients_compute_their_system_prompt_once(target, steps_apart):
    harness = target(batch_tokens=64, sequence_ids=8)
    requests = [request(f"r{n}", chat(SYSTEM, [n + 1] * 50)) for n in range(8)]
    for each in requests:
        harness.add(each)
        for _ in range(steps_apart):
            harness.engine.step()
    harness.run()
    assert list(harness.outputs.values()) == list(
        map(harness.backend.script.continuation, requests)
    )
    # As with full attention, nobody waits for a leader that has under 16 tokens to go.
    assert all(len(SYSTEM) - harness.cached_tokens(f"r{n}") < 16 for n in range(1, 8))


@pytest.mark.parametrize("ram_bytes", [0, 1 << 20])
def test_choices_fork_off_the_end_of_their_prompt(target, ram_bytes):
    harness = target(ram_bytes)
    run_checked(harness, *(request(f"c{n}", SYSTEM) for n in range(4)))
    assert harness.backend.decoded_tokens == len(SYSTEM) + 3 + 4 * 5


def test_an_edited_last_message_keeps_those_before(target):
    harness, earlier = target(), (SYSTEM, [1] * 60, [2] * 60)
    run_checked(harness, request("asked", chat(*earlier, [3] * 60)))
    run_checked(harness, request("edited", chat(*earlier, [4] * 60)))
    assert harness.cached_tokens("edited") == len(chat(*earlier)) - len(GAP)


def test_conversations_keep_their_turns_with_fewer_ids_than_there_are_of_them(target):
    harness, talks = target(sequence_ids=2), [[SYSTEM] for _ in range(3)]
    for turn in range(4):
        for number, talk in enumerate(talks):
            before = len(chat(*talk[:-1])) - len(GAP)
            talk.append([number + 1] * 70)
            run_checked(harness, request("r", chat(*talk)))
            assert turn == 0 or harness.cached_tokens("r") >= before
            talk.append([60] * 20)  # not the reply, as when a template drops its thinking
    assert harness.backend.restores > 0


def test_a_checkpoint_moves_with_its_cells_and_serves_others_there(target):
    donor, taker = target(), target()
    donor.run(request("a", chat(SYSTEM, [1] * 50)))
    moved = request("b", chat(SYSTEM, [2] * 50))
    taker.add(moved, offered=donor.engine.export(Prefix("", moved.prompt)))
    taker.run()
    assert taker.outputs["b"] == taker.backend.script.continuation(moved)
    run_checked(taker, request("c", chat(SYSTEM, [3] * 50)))
    assert [taker.cached_tokens(name) for name in "bc"] == [len(SYSTEM)] * 2


def test_no_checkpoint_is_taken_that_costs_more_than_it_spares():
    harness = plain(1 << 40, memory=replace(MEMORIES["state"], checkpoint_bytes=1 << 32))
    run_checked(harness, request("a", chat(SYSTEM, [1] * 50)))
    assert harness.engine.cache.ram.used_bytes == 0


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (SYSTEM[:150] + [9] * 200, 0),  # it has the cells, but cannot go on from there
        (chat(SYSTEM, [9] * 200), 192),
        (chat(SYSTEM, [1] * 100, [9] * 200), 288),
    ],
)
def test_the_router_counts_only_on_what_a_target_can_give(target, prompt, expected):
    harness, router = target(), Router()
    harness.run(request("a", chat(SYSTEM, [1] * 100)))
    memory = harness.backend.limits.memory.name
    sizes = {"ctx_size": 4096, "parallel": 8}
    identity = ReplicaStatus("t", "target", "m", "n", 1, "cpu", memory=memory, **sizes)
    router.report(harness.engine.report(identity, snapshot=True), 0)
    asked = request("b", prompt)
    [(_, first)] = router.route(RouteRequest.of("1", "m", [asked]), 0)
    [(_, second)] = router.route(RouteRequest.of("2", "m", [asked]), 0)
    run_checked(harness, asked)
    assert first.cached_tokens == expected == harness.cached_tokens("b") // 32 * 32
    assert second.cached_tokens == len(prompt) // 32 * 32  # it would follow the first


def test_a_short_common_prefix_is_forked_without_a_checkpoint(target):
    harness = target()
    run_checked(harness, *(request(f"r{n}", SYSTEM[:20] + [n] * 5) for n in (1, 2)))
    assert (harness.cached_tokens("r2"), harness.engine.cache.ram.used_bytes) == (20, 0)
