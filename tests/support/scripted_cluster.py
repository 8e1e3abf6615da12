"""`caravan serve` on real Ray with scripted engines, whose pace and faults are on cue.

A text depends only on its request, so any lost or repeated token shows. Run as a script, this is
the `caravan` command with those engines.
"""

import contextlib
import json
import os
import sys
import tempfile
import threading
import time
import traceback
import urllib.request
from functools import partial
from pathlib import Path

import psutil

from caravan.cli import parse_arguments, run_command
from caravan.cluster.specs import Runtime
from caravan.deploy.processes import is_running
from tests.support.server import Server, free_port, title, wait_until
from tests.support.streams import Clients
from tests.support.tiny_models import write_tiny_model

# A prompt that begins with one of these tokens kills the target that runs it.
CRASH_IN_PREFILL, CRASH_IN_DECODE = 3, 4
STALL_S = 4.0  # the watchdog's patience, and
HEARTBEAT_S = 1.0  # a stream's: both shorter than in service
SPREAD = {"policy": "round-robin"}  # router settings under which every target has streams to lose

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # light enough to poll with


def scripted_runtime(gpus=None):
    backend = "tests.support.cued_backend:CuedBackend"
    projector = "tests.support.scripted_projector:ScriptedProjector"
    limits = {"stall_s": STALL_S, "keep_alive_s": HEARTBEAT_S}
    stages = {
        "slice_backend": "tests.support.cued_slice:CuedSlice",
        "measure_device": "tests.support.cued_slice:measure_device",
    }
    return Runtime(backend=backend, projector=projector, gpus=gpus, **stages, **limits)


class Cues:
    """The folder that the engines watch, with their model in it."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.model = write_tiny_model(self.folder / "model.gguf", "attention")
        self.environment = {"CARAVAN_CACHE": str(self.folder / "cache")}  # for its slices
        self.pace()

    def config(self, draft=False, router=None, **settings):
        """`settings` are the model's."""
        pool = {"model": str(self.model), "threads": 1, "gpus": settings.get("gpus", 0)}
        model = pool | {"name": "script", "speculation": 2 if draft else "off"} | settings
        return {"models": [model | ({"draft": pool} if draft else {})], "router": router or {}}

    def write(self, name, value):
        (self.folder / "next").write_text(json.dumps(value))
        (self.folder / "next").replace(self.folder / name)

    def pace(self, step_ms=1.0, token_ms=0.0):
        """A target's decode sleeps for `step_ms`, and `token_ms` for each token in it."""
        self.write("pace", [step_ms, token_ms])

    def hang(self, pid):
        """That engine's next decode never ends, while its actor goes on answering."""
        (self.folder / f"hang-{pid}").touch()

    def visible_gpus(self, pid):
        """What `CUDA_VISIBLE_DEVICES` held when that engine loaded."""
        return (self.folder / f"sees-{pid}").read_text()

    def take_crashes(self):
        """How many sequences ran at each crash that a poisoned prompt has caused."""
        crashes = (self.folder / "crashes").read_text().split()
        (self.folder / "crashes").unlink()
        return list(map(int, crashes))


class ScriptedCluster:
    def __init__(self, server, cues, clients):
        self.server = server
        self.cues = cues
        self.stream = clients.stream

    def status(self):
        """Empty while there is no router."""
        with contextlib.suppress(OSError), _DIRECT.open(f"{self.server.url}/cluster") as reply:
            return json.load(reply)
        return {"replicas": [], "queued": {}, "failures": []}

    def ready(self, role="target"):
        """Those that the router offers, less the dead that it has yet to miss."""
        replicas = [r for r in self.status()["replicas"] if r["role"] == role]
        return [r for r in replicas if r["state"] == "ready" and alive(r["pid"])]

    def total(self, field, role="target"):
        return sum(replica[field] for replica in self.ready(role))

    def wait_ready(self, targets, drafts=0):
        wait_until(lambda: (len(self.ready()), len(self.ready("draft"))) == (targets, drafts))

    def wait_idle(self):
        fields = "running", "waiting", "kv_used_cells"
        wait_until(lambda: not any(map(self.total, fields)) and not self.queued())

    def at_rest(self, targets, drafts=0):
        """Returns itself once it is whole, idle and quick again."""
        self.cues.pace()
        self.wait_ready(targets, drafts)
        self.wait_idle()
        return self

    def queued(self):
        return sum(self.status()["queued"].values())

    def actors(self, role):
        """The processes of "Target", "Draft" or "Router" actors, even those still loading."""
        found = [p for p in self.server.processes() if f"{role}Actor" in title(p)]
        return sorted(found, key=lambda process: process.pid)

    def order(self, name, value):
        """Has Serve "scale" the targets to a number, or "deploy" another config."""
        self.cues.write("order", [name, value])
        wait_until(lambda: not (self.cues.folder / "order").exists())


def alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return is_running(psutil.Process(pid))
    return False


@contextlib.contextmanager
def scripted_cluster(logical_gpus=0, **settings):
    """Takes the arguments of `Cues.config`."""
    with tempfile.TemporaryDirectory() as folder:
        cues, port = Cues(folder), free_port()
        cues.write("config.yaml", cues.config(**settings) | {"port": port})
        command = [sys.executable, "-m", __name__, folder, port, logical_gpus]
        server = Server(command, port, env=os.environ | cues.environment)
        try:
            server.wait_ready()
            with Clients(server.url) as clients:
                cluster = ScriptedCluster(server, cues, clients)
                if isinstance(replicas := settings.get("replicas", 1), int):
                    cluster.wait_ready(
                        replicas + len(settings.get("extra_pools", ())),
                        int(settings.get("draft", 0)),
                    )
                yield cluster
        finally:
            server.stop()


def _obey(name, value, port, runtime):
    import ray
    from ray import serve
    from ray.serve._private.common import DeploymentID

    from caravan.config.schema import Config
    from caravan.deploy.placement.hardware import Hardware
    from caravan.deploy.placement.machine import find_machine
    from caravan.deploy.registry.entries import Registry
    from caravan.deploy.serve.application import assemble

    if name == "scale":
        pool = DeploymentID("target-script-1cpu", "caravan")
        controller = ray.get_actor("SERVE_CONTROLLER_ACTOR", "serve")
        ray.get(controller.update_deployment_replicas.remote(pool, value))
    else:
        config = Config.model_validate(value | {"port": port})
        hardware = Hardware(find_machine(runtime.gpus), 1 << 40, alone=True)
        app = assemble(Registry.of(config, hardware.shares(config)), runtime, hardware, listen=True)
        target = serve.RunTarget(app, "caravan", None, external_scaler_enabled=True)
        serve.run_many([target], wait_for_applications_running=False)


def _main(folder, port, runtime):
    def obey_orders():
        while True:
            time.sleep(0.1)
            if (order := folder / "order").exists():
                _obey(*json.loads(order.read_text()), port, runtime)
                order.unlink()

    def die(failure):
        traceback.print_exception(failure.exc_value)
        os._exit(1)

    threading.excepthook = die
    threading.Thread(target=obey_orders, daemon=True).start()
    arguments = parse_arguments(["serve", "--config", str(folder / "config.yaml")])
    arguments.run = partial(arguments.run, runtime=runtime)
    return run_command(arguments)


if __name__ == "__main__":
    sys.exit(_main(Path(sys.argv[1]), int(sys.argv[2]), scripted_runtime(int(sys.argv[3]))))
