"""An engine with a disk tier, driven as a target actor drives it."""

import asyncio
import threading

from caravan.actors.target.disk_tier import DiskTier
from caravan.cluster.specs import DiskCacheSpec
from tests.support.scripted import Harness


class DiskHarness(Harness):
    """Each `run` looks on disk before it starts, and writes what it can when it has ended."""

    def __init__(self, folder, backend, size_bytes=1 << 30, ram_bytes=1 << 26, **settings):
        super().__init__(backend, ram_bytes=ram_bytes, **{"speculation": "off"} | settings)
        self._woken = threading.Event()
        spec = DiskCacheSpec(str(folder), size_bytes)
        self.tier = DiskTier(spec, self.engine, self.clock, self._woken.set)
        self.flush()

    def fetch(self, request, offered=None):
        return asyncio.run(self.tier.fetch(request, offered))

    def add(self, request):
        super().add(request, offered=self.fetch(request))

    def run(self, *requests):
        outputs = super().run(*requests)
        self.flush()
        return outputs

    def flush(self):
        while True:
            self._woken.clear()
            if not self.tier.step():
                if self.tier.is_flushed():
                    return
                assert self._woken.wait(60)
