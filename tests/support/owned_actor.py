"""Puts a scripted actor through a replica's life on a private Ray, and prints what befell it.

Run as a script, since Ray must be set up before it is imported.
"""

import asyncio
import contextlib
import json
import os
import sys
from pathlib import Path

from caravan.deploy.launch.ray_node import RayNode
from tests.support.server import wait_until


def main(folder, cleanup):
    RayNode(cleanup).start(cpus=2, gpus=0)
    from ray import serve

    from caravan.actors.handle import OwnedActor
    from caravan.deploy.serve.replicas import ActorOwner

    class ScriptedActor(OwnedActor):
        def __init__(self, folder):
            self.folder = folder

        def note(self, event):
            with open(self.folder / "events", "a") as events:
                print(event, file=events)

        async def ready(self):
            self.note("ready")

        async def check(self):
            if (self.folder / "stall").exists():
                (self.folder / "stall").unlink()
                self.note("stalled")
                raise RuntimeError("the step has stalled")

        async def drain(self, timeout_s):
            await asyncio.sleep(0.5)
            self.note("drained")

    @serve.deployment(health_check_period_s=0.2, graceful_shutdown_wait_loop_s=0.1)
    class Replica(ActorOwner):
        async def __init__(self):
            await self.own(ScriptedActor, folder, f"scripted-{os.getpid()}", num_cpus=0)

    def events():
        return (folder / "events").read_text().split()

    def healthy():
        return serve.status().applications["default"].status == "RUNNING"

    serve.start(proxy_location="Disabled")
    serve.run(Replica.bind(), route_prefix=None)
    (folder / "stall").touch()
    wait_until(lambda: events().count("ready") == 2 and healthy())
    serve.delete("default")
    print(json.dumps(events()))


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        main(Path(sys.argv[1]), stack)
