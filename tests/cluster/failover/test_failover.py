"""A request's tracker, inboxes and outboxes, over a network that delays and reorders its calls."""

import copy
from functools import partial

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from caravan.cluster.failover.inbox import Inbox
from caravan.cluster.failover.outbox import ABANDONED_S, ExpiredError, Outbox
from caravan.cluster.failover.tracker import MAX_UNREAD_EVENTS, RunTracker
from caravan.cluster.messages import Prefilled, Progress, Sequence
from caravan.cluster.routing.messages import Assignment

LENGTH = 6
TARGETS = st.integers(0, 1)


def text_of(prompt, length=LENGTH):
    return [100 * prompt[0] + position for position in range(length)]


class Link:
    """One target, and one ingress's channel to it. Calls wait in `network` for their turn."""

    def __init__(self, network):
        self.network = network
        self.outbox, self.inbox = Outbox(), Inbox(self.send_cancel)
        self.outbox.open("c", 0)
        self.running, self.begun = {}, set()
        self.alive, self.ready, self.woken = True, True, False
        self.outbox.renew("c", 0, partial(setattr, self, "woken", True))

    def submit(self, tracker, sequences):
        sent = {(s.id, s.attempt): copy.deepcopy(s) for s in sequences}
        self.inbox.submitted(list(sent), tracker)

        def arrive():
            if self.ready:
                self.outbox.expect("c", list(sent), 0)
                self.running |= sent
            self.send(partial(self.inbox.answered, list(sent), self.ready))

        self.send(arrive)

    def send(self, call):
        self.network.append(lambda: self.alive and call())

    def send_cancel(self, keys):
        self.send(partial(self.cancel, keys))

    def cancel(self, keys):
        self.outbox.forget(keys)
        for key in keys:
            self.running.pop(key, None)

    def step(self):
        for key, sequence in list(self.running.items()):
            position = len(sequence.output)
            sequence.output.append(100 * sequence.prompt[0] + position)
            event = Progress(*key, position, sequence.output[-1:])
            event.cached_tokens = None if key in self.begun else 0
            self.begun.add(key)
            if len(sequence.output) == sequence.max_tokens:
                event.finish = "length"
                del self.running[key]
            self.outbox.deliver([event])

    def read(self):
        woken, self.woken = self.woken, False
        if woken:
            self.inbox.dispatch(self.outbox.take("c"))

    def drain(self):
        keys, self.ready = list(self.outbox.owners), False
        self.outbox.deliver([Progress(*key, finish="moved") for key in keys])
        self.cancel(keys)

    def crash(self):
        self.alive = False
        self.inbox.close(crashed=True)


class Failover(RuleBasedStateMachine):
    @initialize(prompts=st.lists(st.integers(1, 2), min_size=1, max_size=4))
    def begin(self, prompts):
        self.sequences = {f"s{i}": Sequence(f"s{i}", [p], LENGTH) for i, p in enumerate(prompts)}
        self.tracker = RunTracker("m", list(self.sequences.values()), lambda: None)
        self.network = []
        self.links = [Link(self.network), Link(self.network)]
        self.read_tokens = {name: [] for name in self.sequences}
        self.endings, self.asking, self.crashes = {}, False, 0

    @precondition(lambda self: not self.asking and self.tracker.needs_target)
    @rule()
    def ask_the_router(self):
        self.asking = True
        self.tracker.route_request()

    @precondition(lambda self: self.asking)
    @rule(target_number=TARGETS)
    def hear_its_answer(self, target_number):
        self.asking, link = False, self.links[target_number]
        if self.tracker.awaits_answer:
            sequences = self.tracker.place(Assignment("t"), link.inbox.cancel, 0)
            assert len(sequences) == 1 or not any(sequence.alone for sequence in sequences)
            link.submit(self.tracker, sequences)

    @precondition(lambda self: self.network)
    @rule(which=st.integers(0, 9))
    def a_call_arrives(self, which):
        self.network.pop(which % len(self.network))()

    @rule(number=TARGETS)
    def step(self, number):
        self.links[number].step()

    @rule(number=TARGETS)
    def read_a_channel(self, number):
        self.links[number].read()

    @rule(number=TARGETS)
    def drain(self, number):
        self.links[number].drain()

    @rule(number=TARGETS)
    def crash(self, number):
        self.crashes += 1
        self.links[number].crash()
        self.links[number] = Link(self.network)

    @rule(number=st.integers(0, 7))
    def stop(self, number):
        if (name := f"s{number}") in self.sequences and name not in self.endings:
            self.tracker.stop(name)
            self.endings[name] = "stopped"

    @rule()
    def take_events(self):
        for event in self.tracker.take_events():
            assert event.id not in self.endings
            tokens = self.read_tokens[event.id]
            assert (event.cached_tokens is not None) == (not tokens and bool(event.tokens))
            tokens += event.tokens
            if event.finish:
                self.endings[event.id] = event.finish

    @invariant()
    def no_token_is_lost_or_repeated(self):
        for name, tokens in self.read_tokens.items():
            assert tokens == text_of(self.sequences[name].prompt)[: len(tokens)]

    def settle(self):
        while self.network:
            self.a_call_arrives(0)
        for link in self.links:
            link.read()
        self.take_events()

    def teardown(self):
        """Once faults cease, every sequence ends, and no target works for nobody."""
        if not hasattr(self, "tracker"):
            return
        for _ in range(2):  # what is read may call for a cancellation
            self.settle()
        running = sum(len(link.running) for link in self.links)
        assert running <= len(self.sequences) - len(self.endings)
        for link in self.links:
            link.ready = True
        for _ in range(20 * LENGTH):
            if not self.asking and self.tracker.needs_target:
                self.ask_the_router()
            if self.asking:
                self.hear_its_answer(0)
            for link in self.links:
                link.step()
            self.settle()
        assert self.tracker.finished
        assert all(link.inbox.idle and link.outbox.flushed for link in self.links)
        for name, sequence in self.sequences.items():
            if self.endings[name] == "error":
                assert self.crashes >= 4
            elif self.endings[name] != "stopped":
                assert self.read_tokens[name] == text_of(sequence.prompt)


Failover.TestCase.settings = settings(
    max_examples=200, stateful_step_count=60, deadline=None, derandomize=True, database=None
)
TestFailover = Failover.TestCase


def place(tracker, link):
    request = tracker.route_request()
    link.submit(tracker, tracker.place(Assignment("t"), link.inbox.cancel, 0))
    while link.network:
        link.network.pop(0)()
    return request


def test_a_request_that_crashes_every_target_runs_alone_and_then_fails():
    tracker = RunTracker("m", [Sequence("a", [1], LENGTH), Sequence("b", [1], LENGTH)], lambda: 0)
    asked, events = [], []
    while not events:
        request = place(tracker, link := Link([]))
        asked.append((request.sequences, request.alone))
        assert not tracker.needs_target  # the next suspect waits for this one
        link.crash()
        events = tracker.take_events()
    assert asked == [(2, False), (2, False), (1, True), (1, True)]
    assert [event.finish for event in events] == ["error"]


def test_a_client_that_does_not_read_gives_up_its_place_and_loses_nothing():
    length = MAX_UNREAD_EVENTS + 10
    tracker, link = RunTracker("m", [Sequence("a", [1], length)], lambda: 0), Link([])

    def run():
        place(tracker, link)
        while link.running:
            link.step()
            link.read()
            while link.network:
                link.network.pop()()
        return [token for event in tracker.take_events() for token in event.tokens]

    first = run()
    assert len(first) == MAX_UNREAD_EVENTS + 1
    assert first + run() == text_of([1], length)


def test_a_channel_that_nobody_renews_expires_with_its_sequences():
    outbox = Outbox()
    for channel in ("read", "unread", "submitting"):
        outbox.open(channel, 0)
        outbox.expect(channel, [(channel, 0)], 0)
    outbox.renew("read", 1, lambda: None)
    outbox.expect("submitting", [("more", 0)], 1)
    assert outbox.expire(ABANDONED_S - 0.1) == []
    assert outbox.expire(ABANDONED_S) == [("unread", 0)]
    assert outbox.take("read") == []
    with pytest.raises(ExpiredError):
        outbox.expect("unread", [("late", 0)], ABANDONED_S)


def test_a_late_cancellation_spares_the_next_attempt_on_the_same_target():
    tracker, link = RunTracker("m", [Sequence("a", [1], LENGTH)], lambda: 0), Link([])
    place(tracker, link)
    link.step()
    link.outbox.take("c")  # and lost, so the next message shows a gap
    link.step()
    link.read()
    [cancellation], link.network[:] = link.network, []
    place(tracker, link)
    cancellation()
    for _ in range(LENGTH):
        link.step()
    link.read()
    assert [token for event in tracker.take_events() for token in event.tokens] == text_of([1])


def test_reading_a_prompt_is_no_progress_against_crashes_and_is_told_only_once():
    tracker, link = RunTracker("m", [Sequence("a", [1], LENGTH)], lambda: 0), Link([])
    for attempt in range(4):
        place(tracker, link)
        [(own_id, _)] = [key for key in link.running if key[1] == attempt]
        tracker.receive(Progress(own_id, attempt, prefilled=Prefilled(0, 1)))
        if attempt == 1:
            tracker.receive(Progress(own_id, attempt, tokens=[5], cached_tokens=7))
        tracker.lose(own_id, crashed=True)
    *reports, first, last = tracker.take_events()
    assert [(event.id, event.prefilled) for event in reports] == [("a", (0, 1))] * 2
    assert (first.cached_tokens, last.finish) == (7, "error")
