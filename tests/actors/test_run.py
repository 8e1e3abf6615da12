import asyncio

from msgspec import msgpack

from caravan.actors.gateway import RayRun
from caravan.cluster.messages import Progress, Sequence
from caravan.cluster.routing.messages import Assignment
from tests.support.scripted import Harness, Script, ScriptedBackend


class Cluster:
    """Plays the router and the channels: each placement gets the next of these context sizes."""

    def __init__(self, *ctx_sizes):
        self.ctx_sizes = list(ctx_sizes)

    async def assign(self, ask):
        return Assignment("target")

    def cancel(self, keys):
        raise AssertionError("nothing is given up here")

    def submit(self, listener, ask_id, settings, sequences, assignment):
        harness = Harness(ScriptedBackend(ctx_size=self.ctx_sizes.pop(0)))
        harness.run(*msgpack.decode(msgpack.encode(sequences), type=list[Sequence]))
        for events in harness.events.values():
            for event in events:
                asyncio.get_running_loop().call_soon(listener.receive, event)


def events_of(request, cluster) -> list[Progress]:
    async def read():
        run, events = RayRun("m", [request], cluster, lambda _: cluster), []
        while more := await run.next():
            events += more
        return events

    return asyncio.run(read())


def test_a_reply_that_outgrows_its_context_goes_on_in_a_longer_one():
    request = Sequence("r", [1, 2], 50)
    events = events_of(request, Cluster(20, 100))
    assert [t for event in events for t in event.tokens] == Script().continuation(request)
    assert [event.finish for event in events if event.finish] == ["length"]


def test_it_ends_where_no_context_is_longer():
    events = events_of(Sequence("r", [1, 2], 50), Cluster(20, 20))
    assert (sum(len(event.tokens) for event in events), events[-1].finish) == (18, "length")
