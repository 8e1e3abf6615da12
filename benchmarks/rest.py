"""Time to be ready, idle CPU and memory: `caravan serve` beside a bare Serve app of its shape.

That is an ingress and three replicas that each own an actor, on Ray's defaults.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil

from benchmarks.command import run_main
from benchmarks.rows import DRAFT
from caravan.store.resolve import resolve_model
from tests.support.server import Server, free_port, serve

_SETTLE_S, _IDLE_S = 5.0, 15.0
_CELLS, _BYTES_PER_CELL = 512, 23_040  # of the model


class Rest(NamedTuple):
    ready_s: float
    idle_cores: float
    memory_mb: float


def run_bare(port: int) -> None:
    import ray
    from ray import serve as ray_serve

    @ray.remote(num_cpus=0)
    class Actor:
        def ready(self) -> None:
            pass

    class Owner:
        def __init__(self) -> None:
            self.actor = Actor.remote()
            ray.get(self.actor.ready.remote())

    class Ingress:
        def __init__(self, owners: list[Any]) -> None:
            pass

        def __call__(self) -> str:
            return "ok"

    ray.init(address="local")
    ray_serve.start(http_options={"host": "127.0.0.1", "port": port})
    free = {"ray_actor_options": {"num_cpus": 0}}
    owners = [ray_serve.deployment(name=name, **free)(Owner).bind() for name in "abc"]
    ray_serve.run(ray_serve.deployment(**free)(Ingress).bind(owners))
    print("Serving at", port, flush=True)
    time.sleep(3600)


@contextmanager
def bare() -> Iterator[Server]:
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")  # no probing of clouds
        private = {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        }
        port = free_port()
        command = [sys.executable, "-m", "benchmarks.rest", "--bare", port]
        server = Server(command, port, env=os.environ | private)
        try:
            server.wait_ready()
            yield server
        finally:
            server.stop()


def measure(starting: Any, aside_bytes: int = 0) -> Rest:
    started_s = time.monotonic()
    with starting as server:
        ready_s = time.monotonic() - started_s
        time.sleep(_SETTLE_S)
        processes = [psutil.Process(server.process.pid), *server.processes()]
        before_s = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(_IDLE_S)
        used_s = sum(sum(process.cpu_times()[:2]) for process in processes) - before_s
        memory_bytes = sum(process.memory_full_info().pss for process in processes)
        return Rest(ready_s, used_s / _IDLE_S, (memory_bytes - aside_bytes) / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rest", description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--bare", type=int, metavar="PORT", help="be the bare app")
    options = parser.parse_args()
    if options.bare:
        return run_bare(options.bare)
    model = resolve_model(DRAFT)
    # Only the target's cache is taken off, and each engine's weights once.
    aside_bytes = 2 * model.stat().st_size + _CELLS * _BYTES_PER_CELL
    runs = [
        (
            measure(serve(model, "--draft", model, "--kv-cells", _CELLS), aside_bytes),
            measure(bare()),
        )
        for _ in range(options.repeats)
    ]
    for index, name in enumerate(Rest._fields):
        ours, theirs = (median(pair[side][index] for pair in runs) for side in (0, 1))
        print(f"{name}: {ours:.3g} against {theirs:.3g}, a ratio of {ours / theirs:.2f}")
    return None


if __name__ == "__main__":
    run_main(main)
