"""An encoder actor and a router actor, called directly."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
from msgspec import msgpack

from caravan.actors.encoder.actor import EncoderActor
from caravan.actors.encoder.client import EncoderClient
from caravan.actors.router.actor import RouterActor
from caravan.cluster.encoding import EncodeQueue
from caravan.cluster.gateway import OverloadedError
from caravan.cluster.media import MediaFile
from caravan.cluster.specs import EncoderSpec, RouterSpec
from tests.cluster.routing.test_scaling import replica

FILE = MediaFile.of("image", b"cat")


class BlockedEncoder(EncoderActor):
    """Decodes no file until `may_decode` is set, and keeps its reports."""

    def __init__(self):
        names = {"id": "e", "router": "r", "model": "m"}
        super().__init__(EncoderSpec(**names, path="", projector_path="", threads=1))
        self.may_decode, self.reports = threading.Event(), []
        self._loop = asyncio.get_running_loop()
        self._identity = replica("e", "eyes", "encoder")
        self._projector = SimpleNamespace(lay_out=lambda file: self.may_decode.wait(60))
        self._queue = EncodeQueue(iter, 0)
        self._post = self.reports.append


def test_a_backlog_of_files_to_decode_refuses_new_ones_until_it_clears():
    async def scenario():
        router, encoder = RouterActor(RouterSpec(name="r", max_queued=3)), BlockedEncoder()
        client = EncoderClient(SimpleNamespace(call=lambda method, *args: method(router, *args)))
        decoding = [asyncio.create_task(encoder.lay_out(FILE)) for _ in range(6)]
        try:
            await asyncio.sleep(0)
            await router.report(msgpack.encode(encoder.reports[-1]))
            with pytest.raises(OverloadedError, match="4 files already wait"):  # two are under way
                await client.lay_out("m", "", "", FILE)
        finally:
            encoder.may_decode.set()
        await asyncio.gather(*decoding)
        await router.report(msgpack.encode(encoder.reports[-1]))
        assert await router.encoder_for("m", None) == "e"

    asyncio.run(scenario())
