"""The router actor's part in waking a pool, called directly."""

import asyncio

from msgspec import msgpack

from caravan.actors.router.actor import RouterActor
from caravan.cluster.routing.messages import Assignment, Report, RouteRequest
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
