"""The scripted application as KubeRay deploys it: from a config, behind Serve's proxy.

Run as a script, this is a stock Ray with two logical GPUs that applies each config it is given.
"""

import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from tests.support.scripted_cluster import Cues, ScriptedCluster
from tests.support.server import Server, free_port
from tests.support.streams import Clients

NODE_LABELS = {"example.com/zone": "Left-1", "ray.io/accelerator-type": "T4"}


@contextlib.contextmanager
def proxied_cluster():
    """It has no application until `cluster.order("deploy", config)`."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, for Ray's sockets
        cues, port = Cues(folder), free_port()
        # With this file in its home, Ray does not ask which cloud it is on.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | {
            "HOME": folder,
            "GOMP_SPINCOUNT": "50000",
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "RAY_TMPDIR": folder,
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_worker_niceness": "0",
        }
        server = Server([sys.executable, "-m", __name__, folder, port], port, env=environment)
        try:
            with Clients(server.url) as clients:
                yield ScriptedCluster(server, cues, clients)
        finally:
            server.stop()
            print(server.output)  # shown if a test fails


def _main(order, port):
    import ray
    from ray import serve
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    ray.init("local", num_cpus=8, num_gpus=2, labels=NODE_LABELS, include_dashboard=False)
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    while True:
        time.sleep(0.1)
        if order.exists():
            _, config = json.loads(order.read_text())
            application = {"import_path": "tests.support.scripted_actors:build_app", "args": config}
            _get_global_client().deploy_apps(ServeDeploySchema(applications=[application]))
            order.unlink()


if __name__ == "__main__":
    _main(Path(sys.argv[1], "order"), int(sys.argv[2]))
