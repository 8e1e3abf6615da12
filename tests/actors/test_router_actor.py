"""The router actor's part in queueing, and in waking and evicting models, called directly."""

import asyncio
import dataclasses

from msgspec import msgpack

from caravan.actors.router.actor import RouterActor
from caravan.actors.router.pending import ASK_AGAIN, PendingCalls
from caravan.cluster.routing.messages import Assignment, Refusal, Report, RouteRequest
from caravan.cluster.routing.residency import UNLIMITED, Resources
from caravan.cluster.routing.router import SILENCE_MS, Router
from caravan.cluster.specs import RoutedModel, RouterSpec
from caravan.cluster.status import ClusterStatus, ReplicaStatus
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


def on_demand(*keys, version=1):
    """Models that sleep until they are asked for, with room for one of them at a time."""
    return RouterSpec(
        name="r",
        models=tuple(
            RoutedModel(key=k, name=k, need=Resources(0, 0, 1), pinned=False) for k in keys
        ),
        scaled=tuple(dataclasses.replace(pool(k), model=k) for k in keys),
        capacity=UNLIMITED._replace(models=1),
        registry=("id", version),
    )


async def every_kind_of_wait(router):
    request = msgpack.encode(RouteRequest("a", "m", [], 10, 10))
    calls = router.assign(request, "ingress"), router.start("m"), router.context_tokens("m")
    waits = asyncio.gather(*calls)
    await asyncio.sleep(0)
    return waits


def test_the_second_model_waits_for_room_until_the_first_is_unloaded():
    async def scenario():
        router = RouterActor(on_demand("m", "other"))

        async def states():
            return [
                m.state for m in msgpack.decode(await router.status(), type=ClusterStatus).models
            ]

        waits = await every_kind_of_wait(router)
        encoder = asyncio.create_task(router.encoder_for("m", None))
        other = asyncio.create_task(router.context_tokens("other"))
        await asyncio.sleep(0)
        assert await states() == ["loading", "waiting"]

        await router.reconfigure(on_demand("other", version=2))
        unloaded = Refusal("the model has been unloaded")
        assert await waits == [msgpack.encode(unloaded), unloaded.reason, 0]
        assert await encoder == unloaded
        assert await states() == ["loading"]
        target = ReplicaStatus("t", "target", "other", "node", 1, "cpu", pool="other", ctx_size=512)
        await router.report(msgpack.encode(Report(target, number=1, snapshot=True)))
        assert await other == 512

    asyncio.run(asyncio.wait_for(scenario(), 10))


def test_whoever_waits_for_a_model_that_keeps_failing_learns_the_cause():
    async def scenario():
        router = RouterActor(on_demand("m"))
        waits = await every_kind_of_wait(router)
        for _ in range(3):
            await router.failed_to_start("target", "m", "m", "no memory")
        return await waits

    refusal = Refusal("no memory")
    answers = asyncio.run(asyncio.wait_for(scenario(), 10))
    assert answers == [msgpack.encode(refusal), "no memory", refusal]


def test_only_the_requests_of_a_silent_ingress_leave_the_queue():
    async def scenario():
        pending = PendingCalls(router := Router())
        silent = pending.add(RouteRequest("a", "m", [], 10, 10), "silent", now_ms=0)
        alive = pending.add(RouteRequest("b", "m", [], 10, 10), "alive", now_ms=SILENCE_MS)
        pending.expire(SILENCE_MS + 1)
        return silent.result(), alive.done(), router.status().queued

    assert asyncio.run(scenario()) == (ASK_AGAIN, False, {"m": 1})
