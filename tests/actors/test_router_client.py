"""The router's callers, in simulated time, against a router that dies and returns."""

import asyncio
import selectors

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from msgspec import msgpack

from caravan.actors.handle import MissingActorError
from caravan.actors.router.client import INGRESS_HEARTBEAT_S, RESTART_S, Reporter, RouterClient
from caravan.actors.router.pending import ASK_AGAIN
from caravan.cluster.gateway import UnavailableError
from caravan.cluster.routing.messages import HEARTBEAT_MS, Assignment, Report, RouteRequest
from caravan.cluster.routing.router import Router
from caravan.cluster.status import ReplicaStatus

SETTINGS = settings(
    max_examples=60, stateful_step_count=30, deadline=None, derandomize=True, database=None
)
BLOCKS = st.sets(st.integers(1, 6), max_size=3)


class Clock(selectors.SelectSelector):
    """Where an event loop would sleep, time jumps."""

    now_s = 0.0

    def select(self, timeout=None):
        self.now_s += timeout
        return []


class FakeRouter:
    """Stands in for a handle. Its calls wait in `calls` until the test answers them."""

    def __init__(self):
        self.alive, self.calls, self.told = True, [], []

    def call(self, method, *arguments):
        answer = asyncio.get_running_loop().create_future()
        if method.__name__ not in ("assign", "report"):
            self.told.append((method.__name__, *arguments))
        elif self.alive:
            self.calls.append((arguments[0], answer))
        else:
            answer.set_exception(MissingActorError())
        return answer

    def open_calls(self):
        return [(payload, answer) for payload, answer in self.calls if not answer.done()]


class WithRouter(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.clock = Clock()
        self.loop = asyncio.SelectorEventLoop(self.clock)
        self.loop.time = lambda: self.clock.now_s
        self.router, self.finds = FakeRouter(), 0

    async def find(self):
        self.finds += 1
        if not self.router.alive:
            raise MissingActorError
        return self.router

    def wait(self, seconds=0.25):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    @precondition(lambda self: self.router.alive)
    @rule()
    def the_router_dies(self):
        self.router.alive = False
        for _, answer in self.router.open_calls():
            answer.set_exception(MissingActorError())
        self.wait()

    @precondition(lambda self: not self.router.alive)
    @rule()
    def another_starts(self):
        self.router = FakeRouter()
        self.wait()

    def teardown(self):
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.wait()
        self.loop.close()


class Requests(WithRouter):
    def __init__(self):
        super().__init__()
        self.client = RouterClient(self.find)
        self.open, self.made = {}, 0

    def waiting(self):
        calls = self.router.open_calls()
        return [(msgpack.decode(p, type=RouteRequest).id, answer) for p, answer in calls]

    @rule()
    def ask(self):
        self.made += 1
        request = RouteRequest(str(self.made), "m", [], 1, 1)
        self.open[request.id] = self.loop.create_task(self.client.assign(request))
        self.wait()

    @precondition(lambda self: self.open)
    @rule()
    def give_up(self):
        request_id, task = self.open.popitem()
        task.cancel()
        self.wait()
        assert task.cancelled()
        assert not self.router.alive or ("withdraw", "m", request_id) in self.router.told

    @precondition(lambda self: self.router.open_calls())
    @rule(which=st.integers(0, 5), again=st.booleans())
    def answer(self, which, again):
        request_id, answer = self.waiting()[which % len(self.waiting())]
        answer.set_result(ASK_AGAIN if again else msgpack.encode(Assignment(f"for {request_id}")))
        self.wait()
        if not again:
            assert self.open.pop(request_id).result() == Assignment(f"for {request_id}")

    @precondition(lambda self: self.router.alive)
    @rule()
    def heartbeats_are_sent_only_while_a_request_waits(self):
        self.router.told.clear()
        self.wait(1.1 * INGRESS_HEARTBEAT_S)
        assert any(name == "heartbeat" for name, *_ in self.router.told) == bool(self.open)

    @precondition(lambda self: self.open and not self.router.alive)
    @rule()
    def a_long_absence_fails_every_request_after_one_shared_search(self):
        before = self.finds
        self.wait(RESTART_S + 1)
        assert self.finds - before <= 10 * (RESTART_S + 2)
        while self.open:
            assert isinstance(self.open.popitem()[1].exception(), UnavailableError)

    @invariant()
    def every_open_request_waits_at_a_live_router_exactly_once(self):
        assert not any(task.done() for task in self.open.values())
        if self.router.alive:
            assert sorted(request_id for request_id, _ in self.waiting()) == sorted(self.open)


class Reports(WithRouter):
    """A target's cache changes, reports and answers get lost, and the router's view heals."""

    def __init__(self):
        super().__init__()
        self.blocks, self.logic = set(), {}
        self.loop.run_until_complete(self.start())

    async def start(self):
        self.reporter = Reporter(self.find, self.report(snapshot=True), self.apply)

    def report(self, **fields):
        status = ReplicaStatus("t", "target", "m", "n", 1, "cpu", ctx_size=4096, parallel=4)
        return Report(status, **fields)

    def apply(self, instructions):
        if instructions.snapshot:
            self.reporter.post(self.report(snapshot=True, added=list(self.blocks)))

    @rule(added=BLOCKS, removed=BLOCKS)
    def the_cache_changes(self, added, removed):
        added, removed = added - self.blocks, removed & self.blocks
        self.blocks ^= added | removed
        self.reporter.post(self.report(added=list(added), removed=list(removed)))
        self.wait()

    @precondition(lambda self: self.router.open_calls())
    @rule(fate=st.sampled_from(["answered", "answered", "report lost", "answer lost"]))
    def a_report_travels(self, fate):
        [(payload, answer)] = self.router.open_calls()  # never two at once, so never reordered
        if fate != "report lost":
            logic = self.logic.setdefault(self.router, Router())
            instructions = logic.report(msgpack.decode(payload, type=Report), 0)
        if fate == "answered":
            answer.set_result(msgpack.encode(instructions))
        self.wait(0.25 if fate == "answered" else 6)

    @precondition(lambda self: self.router.alive)
    @rule()
    def after_a_quiet_while_the_router_knows_exactly_what_is_cached(self):
        for _ in range(3):  # one under way, one that shows a gap, and a snapshot
            self.wait(HEARTBEAT_MS / 1000)
            self.a_report_travels("answered")
        logic, believed = self.logic[self.router], set()
        for block in range(1, 7):
            [(_, assignment)] = logic.route(RouteRequest("r", "m", [block], 1000, 1), 0)
            logic.withdraw("m", "r")
            believed |= {block} if assignment.cached_tokens else set()
        assert believed == self.blocks
        self.reporter.check()


Requests.TestCase.settings = Reports.TestCase.settings = SETTINGS
TestRequests, TestReports = Requests.TestCase, Reports.TestCase
