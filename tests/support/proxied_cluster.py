"""The scripted application as KubeRay deploys it: from a config, behind Serve's proxy.

Run as a script, this is a private Ray with two logical GPUs that obeys its cluster's orders.
"""

import contextlib
import json
import signal
import sys
import tempfile
import time
from pathlib import Path

from caravan.deploy.launch.ray_node import RayNode
from tests.support.scripted_cluster import Cues, ScriptedCluster
from tests.support.server import Server, free_port
from tests.support.streams import Clients

NODE_LABELS = {"example.com/zone": "Left-1", "ray.io/accelerator-type": "T4"}


@contextlib.contextmanager
def proxied_cluster():
    """It has no application until `cluster.order("deploy", config)`.

    `cluster.order("demand", None)` writes what Ray's autoscaler is asked for to the cue "demand".
    """
    with tempfile.TemporaryDirectory() as folder:
        cues, port = Cues(folder), free_port()
        server = Server([sys.executable, "-m", __name__, folder, port], port)
        try:
            with Clients(server.url) as clients:
                yield ScriptedCluster(server, cues, clients)
        finally:
            server.stop()
            print(server.output)  # shown if a test fails


def _obey(name, config, folder):
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    if name == "deploy":
        application = {"import_path": "tests.support.cued_backend:build_app", "args": config}
        _get_global_client().deploy_apps(ServeDeploySchema(applications=[application]))
    else:
        demands = get_cluster_status(ray.get_runtime_context().gcs_address).resource_demands
        groups = demands.placement_group_demand
        bundles = [counted.bundle for group in groups for counted in group.bundles_by_count]
        (folder / "demand").write_text(json.dumps(bundles))


def _main(folder, port, cleanup):
    RayNode(cleanup).start(cpus=8, gpus=2, labels=NODE_LABELS)
    from ray import serve

    serve.start(http_options={"host": "127.0.0.1", "port": port})
    while True:
        time.sleep(0.1)
        if (order := folder / "order").exists():
            _obey(*json.loads(order.read_text()), folder)
            order.unlink()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        _main(Path(sys.argv[1]), int(sys.argv[2]), stack)
