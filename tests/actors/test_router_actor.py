"""The router actor's part in waking a pool, called directly."""

import asyncio

from msgspec import msgpack

from caravan.actors.router.actor import RouterActor
from caravan.cluster.routing.messages import Assignment, Refusal, Report, RouteRequest
from caravan.cluster.specs import RouterSpec
from tests.cluster.routing.test_scaling import pool, replica


def test_a_reply_that_has_filled_its_target_wakes_the_longer_pool():
    async def scenario():
        router = RouterActor(RouterSpec(name="r", scaled=(pool("long", ctx_size=9000),)))

        async def starts(target):
            await router.report(msgpack.encode(Report(target, number=1, snapshot=True)))

        await starts(replica("short", pool="fixed", ctx_size=1000))
        ask = RouteRequest(
            "a", "m", [], prompt_tokens=1000, output_tokens=50, admitted=True, resumed=True
        )
        asking = asyncio.create_task(router.assign(msgpack.encode(ask), "ingress"))
        await router.ready()
        assert await asyncio.wait_for(router.replicas_wanted("long", 0), 10) == 1
        await starts(replica("roomy", pool="long", ctx_size=9000, kv_total_cells=9000))
        return msgpack.decode(await asking, type=Assignment).target

    assert asyncio.run(scenario()) == "roomy"


def test_retry_after_grows_with_the_work_in_the_queue():
    async def retry_after_s(prompt_tokens):
        router = RouterActor(RouterSpec(name="r", max_queued=10))
        router._settled_ms = 0
        full = replica("t", running=4, parallel=4, ctx_size=9000)
        await router.report(msgpack.encode(Report(full, number=1, snapshot=True, token_ms=1.0)))
        asks = [msgpack.encode(RouteRequest(str(n), "m", [], prompt_tokens, 0)) for n in range(11)]
        calls = [asyncio.create_task(router.assign(ask, "ingress")) for ask in asks]
        return msgpack.decode(await calls[-1], type=Refusal).retry_after_s

    assert [asyncio.run(retry_after_s(tokens)) for tokens in (10, 2000, 8000)] == [1, 20, 60]
