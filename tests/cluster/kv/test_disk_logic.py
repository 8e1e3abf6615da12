"""What the disk tier matches, reads and copies, with no files."""

import random

import pytest

from caravan.cluster.kv.disk_index import DiskEntry, DiskIndex, StoredPart, Turn, key_of
from caravan.cluster.kv.disk_reads import ReadPolicy
from caravan.cluster.kv.prefixes import Prefix, common_length
from caravan.cluster.kv.write_behind import BUSY_COPY_SHARE, WriteBehind
from caravan.cluster.messages import ONE_OFF
from tests.cluster.kv.test_reuse import SYSTEM, plain, request, run_checked


def entry(tokens, checkpoints=(), size_bytes=8):
    parts = tuple(StoredPart(n, size_bytes, 0) for n in (len(tokens), *checkpoints))
    return DiskEntry(str(tokens), Turn(key_of(Prefix("", tokens)), len(tokens)), parts)


@pytest.mark.parametrize("keeps_history", [True, False])
def test_a_lookup_finds_what_a_search_of_every_entry_would(keeps_history):
    rng = random.Random(0)

    def text():
        return rng.choices([1, 257, 65537], k=rng.randint(4, 14))  # Their first bytes are equal.

    stored = [(tokens := text(), rng.randrange(3, len(tokens))) for _ in range(300)]
    index = DiskIndex([entry(tokens, [at]) for tokens, at in stored], keeps_history)
    for prompt in (text() for _ in range(200)):
        usable = [0]
        for tokens, at in stored:
            common = common_length(tokens, prompt[:-1])
            usable += [common] if keeps_history else [n for n in (at, len(tokens)) if n <= common]
        hits = index.hits(key_of(Prefix("", prompt)), len(prompt) - 1)
        assert max((hit.n_tokens for hit in hits), default=0) == max(usable)
        assert index.hits(key_of(Prefix("another", prompt)), len(prompt)) == []


@pytest.mark.parametrize("keeps_history", [True, False])
def test_a_lookup_looks_at_few_of_thousands_of_entries(keeps_history):
    looked_at = set()

    class Watched(bytes):
        def __getitem__(self, part):
            looked_at.add(id(self))
            return Watched(super().__getitem__(part))

        def __gt__(self, other):
            looked_at.add(id(self))
            return super().__gt__(other)

    plain_entries = (entry([*SYSTEM, n, n]) for n in range(5000))
    entries = [DiskEntry(e.name, Turn(Watched(e.key), 1), e.parts) for e in plain_entries]
    index = DiskIndex(entries, keeps_history)
    looked_at.clear()
    hits = index.hits(key_of(Prefix("", [*SYSTEM, 77, 77, 1])), 1000)
    assert max(hit.n_tokens for hit in hits) == len(SYSTEM) + 2
    assert 0 < len(looked_at) < 50


def test_a_disk_is_read_only_while_it_beats_recomputing_and_is_tried_again_later():
    harness = plain()
    harness.run(request("to learn the costs", [9] * 300))
    engine, prompt = harness.engine, Prefix("", [*SYSTEM, 1])
    reads = ReadPolicy(engine.limits, engine.costs, engine.cache.block_index)
    assert reads.choose(DiskIndex([entry(SYSTEM, size_bytes=1 << 32)], True), prompt, 0) is None
    index = DiskIndex([entry(SYSTEM, size_bytes=1 << 24)], True)
    assert reads.choose(index, prompt, 0).n_tokens == len(SYSTEM)
    assert reads.choose(index, prompt, len(SYSTEM) - 2) is None
    reads.observe(1 << 24, 10_000)
    choices = [reads.choose(index, prompt, 0) for _ in range(200)]
    assert choices[0] is None
    assert choices[-1] is not None


class RecordingTier:
    capacity_bytes, accepts_write, index = 1 << 40, True, DiskIndex([], True)

    def __init__(self):
        self.written = []

    def write(self, turn, states):
        self.written.append(states[0].tokens)


def with_slow_copies(copy_ms, **limits):
    """A target on which a copy of 100 tokens takes so long, as its estimate says."""
    harness, tier = plain(bytes_per_cell=copy_ms * 10_000, **limits), RecordingTier()
    save = harness.backend.save

    def slow_save(seq_id):
        harness.backend.spend(copy_ms)
        return save(seq_id)

    harness.backend.save = slow_save
    harness.engine.cache._time_copy = lambda *_: None  # A scripted state is too small to time.
    return harness, tier, WriteBehind(harness.engine.cache, tier, harness.clock)


def test_copies_take_a_small_share_of_a_busy_engines_time():
    harness, tier, behind = with_slow_copies(20)
    for n in range(1, 21):
        harness.add(request(f"r{n}", [n] * 100, 1))
    harness.add(request("stream", [30], 300))
    while harness.engine.step() or harness.engine.busy:
        behind.step(busy=True)
    assert 0 < 20 * len(tier.written) <= BUSY_COPY_SHARE * harness.clock()
    while behind.step(busy=False):
        pass
    assert len(tier.written) == 21


def test_a_request_that_asks_for_no_cache_is_not_written():
    harness, tier, behind = with_slow_copies(1)
    harness.run(request("once", [1] * 100, 1, cache_salt=f"x{ONE_OFF}"))
    harness.run(request("kept", [2] * 100, 1, cache_salt="x"))
    while behind.step(busy=False):
        pass
    assert [tokens[0] for tokens in tier.written] == [2]


def test_a_long_copy_waits_for_an_idle_engine_and_a_free_writer():
    harness, tier, behind = with_slow_copies(500)
    harness.run(request("r", [1] * 100, 1))
    harness.backend.spend(1e9)
    behind.step(busy=True)
    tier.accepts_write = False
    behind.step(busy=False)
    assert tier.written == []
    tier.accepts_write = True
    behind.step(busy=False)
    assert tier.written == [[1] * 100]


@pytest.mark.parametrize(("ram_bytes", "kept"), [(0, [3]), (15_000, [3, 2]), (1 << 20, [3, 2, 1])])
def test_a_sequence_that_is_evicted_before_its_turn_is_written_from_ram(ram_bytes, kept):
    harness, tier = plain(ram_bytes, cells=256), RecordingTier()
    behind = WriteBehind(harness.engine.cache, tier, harness.clock)
    for n in (1, 2, 3):
        run_checked(harness, request(f"r{n}", [n] * 200))
    while behind.step(busy=False):
        pass
    assert [tokens[0] for tokens in tier.written] == kept
