import itertools

import pytest
from msgspec.structs import replace

from caravan.cluster.messages import Sequence
from caravan.cluster.routing.messages import RouteRequest
from caravan.cluster.routing.queue import FairQueue
from caravan.cluster.routing.router import QueueFullError, Router

_ids = itertools.count()


def ask(tenant, priority=0, **fields):
    sequence = Sequence("s", [1], 8, priority=priority, tenant=tenant)
    return replace(RouteRequest.of(str(next(_ids)), "m", [sequence]), **fields)


def serve(queue, *asks, places=1000):
    """Adds the asks, and returns the tenants that get the next places."""
    for each in asks:
        queue.add(each, 0)
    served = ""
    for each in itertools.islice(queue.in_turn(), places):
        queue.take(each)
        served += each.tenant
    return served


def test_tenants_take_turns_whatever_their_priority():
    flood = [ask("a", priority=-(2**31)) for _ in range(5)]
    assert serve(FairQueue(), *flood, ask("b"), ask("b"), ask("c")) == "abcabaaa"


def test_a_request_of_several_choices_takes_as_many_turns():
    asks = [ask("a", sequences=3), ask("a"), *map(ask, "bbbb")]
    assert serve(FairQueue(), *asks) == "abbbab"


def test_a_newcomer_goes_next_but_has_saved_no_turns():
    queue = FairQueue()
    serve(queue, *map(ask, "a" * 103), places=100)
    assert serve(queue, *map(ask, "bbb")) == "bababa"


def test_a_resumed_stream_goes_first_and_costs_no_turn():
    queue = FairQueue()
    serve(queue, ask("a", sequences=9))
    assert serve(queue, ask("b"), ask("a", resumed=True)) == "ab"


def test_an_ask_that_is_passed_over_keeps_its_place():
    queue, asks = FairQueue(), [*map(ask, "aab")]
    serve(queue, *asks, places=0)
    assert list(queue.in_turn()) == list(queue.in_turn()) == asks


def test_a_queue_that_one_tenant_has_filled_takes_anothers_share():
    router = Router(max_queued=4)
    for tenant, places in ("a", 4), ("b", 2):
        for _ in range(places):
            router.route(ask(tenant), 0)
        with pytest.raises(QueueFullError):
            router.route(ask(tenant), 0)
    assert router.status().queued == {"m": 6}


def test_on_a_target_a_tenant_can_only_give_way():
    cases = [("", -5), ("a", -5), ("a", 5)]
    assert [Sequence("s", [1], tenant=t, priority=p).shared_priority for t, p in cases] == [
        -5,
        0,
        5,
    ]
