"""Every kind of memory, through all that an engine does, against a fresh decode on llama.cpp."""

import random
from collections import Counter

import pytest

from caravan import DraftModel
from caravan.cluster.kv.prefixes import Prefix
from caravan.cluster.speculation.draft_engine import DraftEngine
from tests.llama.test_backend import TEXT, Backend, check_logprobs, request, run_checked
from tests.support.drafting import link_engine, link_plugin
from tests.support.scripted import Harness

END_OF_MESSAGE = [2, 11, 1, 12]
SMALL_WINDOWS = {"context_options": {"n_ubatch": 64}}  # 256 window cells, of 512 in all
WHOLE_WINDOWS = {"context_options": {"n_ubatch": 64, "swa_full": True}}
# A model, its settings, and the memory that it must get.
CASES = {
    "attention": ("attention", {}, "attention"),
    "gemma3": ("window", SMALL_WINDOWS, "window"),
    "gpt-oss": ("gpt-oss", SMALL_WINDOWS, "window"),
    "swa_full": ("window", WHOLE_WINDOWS, "attention"),
    "lfm2": ("hybrid", {}, "state"),
    "lfm2 with a window": ("hybrid-window", SMALL_WINDOWS | {"speculation": 3}, "state"),
    "lfm2 with no room for windows": ("hybrid-window", {}, "state"),
    "qwen35": ("qwen35", {"speculation": 3}, "state"),
    "qwen35 with its head": ("qwen35-mtp", {}, "state"),
    "glm with its head": ("glm-mtp", {}, "attention"),
    "mamba": ("recurrent", {}, "state"),
    "deepseek4": ("deepseek", {"kv_cells": 2048}, "state"),
}


class Oracle(DraftModel):
    """Knows what each request gives alone, and goes wrong at about every fifth position."""

    def __init__(self):
        self.texts = []

    def draft_tokens(self, prefix, gamma):
        start = len(prefix)
        text = next((text for text in self.texts if text[:start] == prefix), [])
        guesses = enumerate(text[start : start + gamma], start)
        return [(token ^ (position * token % 5 == 0), 0.9) for position, token in guesses]


class Counting(Backend):
    def __init__(self, path, seen, **sizes):
        self.seen = seen
        super().__init__(path, **sizes)

    def __getattribute__(self, name):
        super().__getattribute__("seen")[name] += 1
        return super().__getattribute__(name)


def walk(harness, peer, rng):
    """Adds, steps and cancels at random. Some requests bring the state that `peer` has."""
    engine, oracle, requests = harness.engine, Oracle(), []
    if not harness.backend.head:
        link_plugin(harness, oracle)
    for _ in range(8):
        prefix = TEXT[:100]
        if requests:
            earlier = rng.choice(requests)
            prefix = earlier.prompt + harness.outputs[earlier.id]
        added = TEXT[rng.randrange(1500) :][: rng.choice([1, 10, 40, 130])]
        prompt = prefix[: rng.choice([0, 45, 100, 143, 240])] + END_OF_MESSAGE + added
        moves = rng.random() < 0.3
        for _ in range(rng.randint(1, 3)):
            new = request("r" * (1 + len(requests)), prompt, rng.choice([1, 20, 120, 120]))
            requests.append(new)
            oracle.texts.append(prompt + peer.run(new)[0])
            harness.add(new, offered=peer.engine.export(Prefix("", prompt)) if moves else None)
        for _ in range(rng.choice([1, 2, 10, 60])):
            engine.step()
        if engine.sequences and rng.random() < 0.3:
            engine.cancel(rng.choice(list(engine.sequences)))
    harness.run()
    return requests


@pytest.mark.parametrize("case", CASES)
def test_whatever_happens_to_a_sequence_its_logits_are_those_of_a_fresh_decode(tiny_path, case):
    kind, sizes, memory = CASES[case]
    path, seen = str(tiny_path(kind)), Counter()
    for seed, gamma in enumerate([3, 6, "auto"]):
        harness = Harness(Counting(path, seen, **sizes), speculation=gamma, ram_bytes=1 << 26)
        peer = Harness(Backend(path, **sizes), speculation="off", ram_bytes=1 << 26)
        assert harness.engine.limits.memory.name == memory
        check_logprobs(harness, walk(harness, peer, random.Random(seed)))
        seen["preempted"] += harness.engine.scheduler.preemptions
        seen["rejected"] += harness.engine.totals.rejected_prediction_tokens
        seen["accepted"] += harness.engine.totals.accepted_prediction_tokens
    wanted = {"share", "save", "restore", "preempted", "rejected", "accepted"}
    wanted |= {"attention": set(), "window": {"resume"}, "state": {"resume", "bookmark"}}[memory]
    wanted -= {"lfm2 with no room for windows": {"share"}, "deepseek4": {"preempted"}}.get(
        case, set()
    )
    assert {name for name in wanted if not seen[name]} == set()


@pytest.mark.parametrize("case", ["gemma3", "lfm2", "qwen35 with its head"])
def test_clients_share_a_system_prompt_and_an_agent_reuses_its_turns(tiny_path, case):
    kind, sizes, _ = CASES[case]
    backend = Backend(str(tiny_path(kind)), **sizes | {"kv_cells": 4096, "parallel": 8})
    harness, system = Harness(backend, ram_bytes=1 << 26), TEXT[:600] + END_OF_MESSAGE
    clients = [request("c" * n, system + TEXT[n * 99 :][:50] + END_OF_MESSAGE) for n in range(1, 9)]
    run_checked(harness, *clients)
    assert [harness.cached_tokens(client.id) for client in clients] == [0] + [600] * 7

    prompt = clients[0].prompt
    for turn in range(8):
        # The reply comes back rewritten, and a tool's result follows it.
        previous, start = prompt, 700 + 140 * turn
        prompt = prompt[:-1] + TEXT[start:][:30] + END_OF_MESSAGE + TEXT[start + 30 :][:110]
        prompt += END_OF_MESSAGE
        run_checked(harness, request("agent", prompt))
        assert harness.cached_tokens("agent") >= 0.95 * len(previous)


def test_forks_do_not_pin_the_window_cache(tiny_path):
    backend = Backend(str(tiny_path("window")), **SMALL_WINDOWS, kv_cells=4096)
    harness = Harness(backend, ram_bytes=1 << 26)
    for start in range(0, 1500, 500):
        run_checked(harness, *(request("c" * n, TEXT[start:][:490], 80) for n in range(1, 5)))


def test_swa_full_reuses_any_prefix_even_from_ram_or_another_replica(tiny_path):
    donor, taker = (
        Harness(Backend(str(tiny_path("window")), **WHOLE_WINDOWS), ram_bytes=1 << 26)
        for _ in range(2)
    )
    for name, prompt in (("a", TEXT[:300]), ("b", TEXT[:50] + TEXT[900:1050]), ("c", TEXT[:123])):
        run_checked(donor, request(name, [*prompt, 9]))
    run_checked(donor, request("evicts", TEXT[1200:1690]))
    run_checked(donor, request("d", [*TEXT[:217], 9]))
    assert [donor.cached_tokens(name) for name in "bcd"] == [50, 123, 217]
    moved = request("e", [*TEXT[:77], 9])
    taker.add(moved, offered=donor.engine.export(Prefix("", moved.prompt)))
    taker.run()
    check_logprobs(taker, [moved])
    assert taker.cached_tokens("e") == 77


@pytest.mark.parametrize("shares_device", [True, False])
@pytest.mark.parametrize("case", ["gemma3", "lfm2", "lfm2 with a window", "qwen35", "mamba"])
def test_any_kind_drafts_for_any_kind(tiny_path, case, shares_device):
    """The draft is the target's twin, so it is right but where it is made to err."""

    class Erring(Backend):
        def decode(self, entries, meanwhile=None):
            logits = super().decode(entries, meanwhile)
            for row, entry in zip(logits, entries, strict=False):
                if (entry.cached_len + entry.n_tokens) % 7 == 0:
                    row[9] = 100
            return logits

    kind, sizes, _ = CASES[case]
    path = str(tiny_path(kind))
    harness = Harness(Backend(path, **sizes), speculation=3)
    draft = Erring(path, step_ms=0.1, drafts=True, **sizes)
    engine = DraftEngine(draft, draft.clock, 1 << 26)
    link_engine(harness, engine, draft, shares_device=shares_device)
    requests = [request("r" * n, TEXT[: 60 + n], 100) for n in (1, 2)]
    run_checked(harness, *requests)
    totals = harness.engine.totals
    assert totals.rejected_prediction_tokens > 5
    assert totals.accepted_prediction_tokens > 0.4 * totals.generated_tokens
    assert draft.decoded_tokens < 4 * 260  # it never has to start again


def test_the_check_notices_two_wrong_tokens_far_back(tiny_path):
    harness = Harness(Backend(str(tiny_path("qwen35"))))
    asked = request("a", TEXT[:100], 20)
    harness.run(asked)
    asked.prompt = [9, *asked.prompt[1:50], 9, *asked.prompt[51:]]
    with pytest.raises(AssertionError):
        check_logprobs(harness, [asked])
