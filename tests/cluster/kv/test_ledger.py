"""The ledger against the backend's physical cells, through everything that an engine does."""

from collections import Counter

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec.structs import replace

from caravan.cluster.messages import Sequence
from caravan.cluster.sampling.settings import Sampling
from caravan.cluster.status import ReplicaStatus
from tests.support.drafting import draft_engine, link_engine
from tests.support.scripted import MEMORIES, Harness, ScriptedBackend

IDENTITY = ReplicaStatus("t", "target", "m", "node", 1, "cpu")
CELLS = 160


class Target(RuleBasedStateMachine):
    @initialize(
        memory=st.sampled_from(["attention", *MEMORIES]),
        draft_memory=st.sampled_from(["attention", "state"]),
        ram_bytes=st.sampled_from([0, 9000, 1 << 20]),
        speculation=st.sampled_from(["auto", "off", 3]),
        shares_device=st.booleans(),
        ids=st.sampled_from([4, 9]),
    )
    def start(self, memory, draft_memory, ram_bytes, speculation, shares_device, ids):
        self.backend = ScriptedBackend(
            cells=CELLS, sequence_ids=ids, parallel=4, batch_tokens=48, memory=MEMORIES[memory]
        )
        self.harness = Harness(self.backend, speculation=speculation, ram_bytes=ram_bytes)
        self.engine = self.harness.engine
        self.drafter, self.draft_backend = draft_engine(
            cells=140, sequence_ids=3, memory=replace(MEMORIES[draft_memory], bookmarks=3)
        )
        if self.engine.speculator:
            link_engine(self.harness, self.drafter, self.draft_backend, shares_device=shares_device)
        self.requests, self.published = [], set()

    @rule(
        parent=st.integers(0, 100),
        kept=st.integers(0, 130),
        tail=st.lists(st.integers(1, 63), min_size=1, max_size=25),
        max_tokens=st.sampled_from([0, 1, 9, 40, 200]),
        salt=st.sampled_from(["", "", "", "other"]),
        temperature=st.sampled_from([0, 1]),
        priority=st.integers(-1, 1),
        copies=st.integers(1, 3),
    )
    def admit(self, parent, kept, tail, max_tokens, salt, temperature, priority, copies):
        prefix = list(range(1, 50))
        if self.requests:
            earlier = self.requests[parent % len(self.requests)]
            prefix = earlier.prompt + self.harness.outputs[earlier.id]
        for _ in range(copies):
            number = len(self.requests)
            sampling = Sampling(seed=number, temperature=temperature)
            self.requests.append(
                Sequence(
                    str(number),
                    prefix[:kept] + tail,
                    max_tokens,
                    sampling,
                    priority=priority,
                    cache_salt=salt,
                )
            )
            self.harness.add(self.requests[-1])

    @precondition(lambda self: self.engine.sequences)
    @rule(steps=st.integers(1, 25))
    def step(self, steps):
        for _ in range(steps):
            if self.engine.sequences:
                self.engine.step()
                self.the_ledger_is_exact()

    @precondition(lambda self: self.engine.sequences)
    @rule(index=st.integers(0, 100))
    def cancel(self, index):
        self.engine.cancel(list(self.engine.sequences)[index % len(self.engine.sequences)])

    @invariant()
    def the_ledger_is_exact(self):
        ledger = self.engine.cache.ledger
        pins = Counter(
            cell
            for sequence in self.engine.scheduler.running
            for cell in self.backend.sequences[sequence.slot.seq_id]
        )
        assert ledger.total_cells - ledger.free_cells == self.backend.used_cells
        assert ledger.pinned_cells == len(pins)
        assert ledger.shared_cells == sum(count > 1 for count in pins.values())
        assert self.engine.cache.ram.used_bytes <= self.engine.cache.ram.capacity_bytes
        ledger = self.drafter.cache.ledger
        assert ledger.total_cells - ledger.free_cells == self.draft_backend.used_cells

    @invariant()
    def the_changes_add_up_to_a_snapshot(self):
        report = self.engine.report(IDENTITY)
        self.published = (self.published | set(report.added)) - set(report.removed)
        assert self.published == set(self.engine.report(IDENTITY, snapshot=True).added)

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        unfinished = set(self.engine.sequences)
        self.harness.run(most_steps=5000)
        assert unfinished <= self.harness.finished.keys()
        assert self.engine.cache.ledger.pinned_cells == 0
        assert not self.backend.bookmarks
        for request in self.requests:
            output = self.harness.outputs[request.id]
            expected = self.backend.script.continuation(request, CELLS)
            whole = request.id in self.harness.finished
            assert output == (expected if whole else expected[: len(output)])


TestTarget = Target.TestCase
TestTarget.settings = settings(
    max_examples=120,
    stateful_step_count=20,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
