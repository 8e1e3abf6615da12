"""How much longer a sleeping model takes to answer than its load takes by itself."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.churn import post
from benchmarks.command import run_main
from benchmarks.costly import MODEL
from caravan.store.resolve import resolve_model
from tests.support.server import Server, serve, wait_until

_REPEATS = 5
_SIZES = {"kv_cells": 4096, "parallel": 4, "threads": 2}
# What a target does between its start and its first report.
_LOAD = """
import json, sys, time
from caravan.cluster.costs import CostCurve, warm_up
from caravan.cluster.specs import EngineSpec
from caravan.llama.backend import LlamaBackend
started_s = time.monotonic()
spec = EngineSpec(id="", router="", model="", path=sys.argv[1], **json.loads(sys.argv[2]))
warm_up(LlamaBackend(spec), CostCurve(), lambda: 1000 * time.monotonic())
print(time.monotonic() - started_s)
"""


def _answer_s(server: Server, name: str) -> float:
    started_s = time.monotonic()
    post(server, "/v1/completions", model=name, prompt="Hi", max_tokens=1).raise_for_status()
    return time.monotonic() - started_s


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.waking", description=__doc__).parse_args()
    path = str(resolve_model(MODEL))
    sleeping = {"model": path, "replicas": {"min": 0, "max": 1, "down_delay_s": 3}, **_SIZES}
    settings = {"models": [sleeping | {"name": name} for name in "ab"], "max_loaded_models": 1}
    times_s: dict[str, list[float]] = {"load alone": [], "wake": [], "evict and wake": []}
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "config.yaml")).write_text(json.dumps(settings))
        with serve("--config", config) as server:
            for _ in range(_REPEATS):
                command = [sys.executable, "-c", _LOAD, path, json.dumps(_SIZES)]
                times_s["load alone"].append(float(subprocess.check_output(command)))
                times_s["wake"].append(_answer_s(server, "a"))
                time.sleep(1)
                times_s["evict and wake"].append(_answer_s(server, "b"))
                wait_until(lambda: not server.replicas())
                time.sleep(2)
    for name, found in times_s.items():
        print(f"{name}: {median(found):.2f} s ({min(found):.2f} to {max(found):.2f})")


if __name__ == "__main__":
    run_main(main)
