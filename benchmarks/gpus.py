"""Caravan against `llama-server` on one GPU, and what more GPUs add. Figures come from one run.

By default it needs no network once llama.cpp's source is here: it writes a model of its own.
"""

import argparse
import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.command import run_main
from benchmarks.llama_source import ROOT, TOOLS, llama_server
from benchmarks.peers import LOGS, Budget, Caravan, LlamaServer, replicas_of, serving
from benchmarks.random_model import SHAPES, write_random_model
from caravan.cli.bench.load import run_workload, warm_up
from caravan.cli.bench.report import align
from caravan.cli.bench.summary import Summary, summarize
from caravan.cli.bench.workloads import Objective, RunSettings, build_workload
from caravan.deploy.placement.machine import Machine, find_machine
from caravan.errors import UserError
from caravan.llama.host import physical_cpus
from caravan.store.resolve import resolve_model

_LOG = LOGS / "gpus.log"
_RANDOM = "random:"


@dataclass(frozen=True)
class Setup:
    name: str
    replicas: int
    server: Caravan | LlamaServer


def _setups(devices: int, on_gpus: bool, drafts: bool) -> list[Setup]:
    """The first is what the others are compared with."""

    def plain(gpus: int) -> Caravan:
        return Caravan(f"--speculation off --gpus {gpus * on_gpus}", drafts=False)

    peer = f"-np 16 -kvu -cram 0 -ngl {999 * on_gpus} -sm none"
    setups = [Setup("llama-server", 1, LlamaServer(peer)), Setup("one", 1, plain(1))]
    if drafts:
        setups.append(Setup("one, with a draft", 1, Caravan()))
    if devices > 1:
        setups.append(Setup(f"{devices} replicas", devices, plain(1)))
        if on_gpus:
            setups.append(Setup(f"one, split over {devices}", 1, plain(devices)))
    return setups


async def _measure(url: str, replicas: int, scale: float) -> tuple[float, float]:
    """Tokens a second of one stream, and of sixteen streams for each replica."""

    async def run(workload: str, seed: int) -> Summary:
        settings = RunSettings(temperature=0.0, seed=seed)
        result = await run_workload(
            [url], build_workload(workload, scale=scale, seed=seed), settings
        )
        summary = summarize(result, Objective())
        if summary.failures:
            raise UserError(f"{summary.failures} requests failed; see {_LOG}")
        return summary

    await warm_up([url], RunSettings(), clients=replicas)
    alone = await run("chat", 0)
    crowds = await asyncio.gather(*(run("streams", seed) for seed in range(replicas)))
    tokens = sum(crowd.completion_tokens for crowd in crowds)
    return alone.decode_tokens_per_s or 0.0, tokens / max(crowd.duration_s for crowd in crowds)


def _devices(url: str) -> str:
    return " ".join(replica["device"] for replica in replicas_of(url))


def _find_model(source: str) -> Path:
    if not source.startswith(_RANDOM):
        return resolve_model(source)
    if (shape := SHAPES.get(source.removeprefix(_RANDOM))) is None:
        raise UserError(f"a random model's size is one of {', '.join(SHAPES)}")
    path = TOOLS / f"{source.replace(':', '-')}.gguf"
    if not path.exists():
        write_random_model(path.with_suffix(".part"), shape).rename(path)
    return path


def _compare(options: argparse.Namespace, machine: Machine) -> str:
    devices = min(2, machine.cpus) if options.cpu else machine.gpus
    model = _find_model(options.model)
    draft = resolve_model(options.draft) if options.draft else model
    rows = [["", "devices", "one stream, tokens/s", "16 streams a replica, tokens/s"]]
    baseline = None
    for setup in _setups(devices, not options.cpu, bool(options.draft)):
        budget = Budget(model, draft, setup.replicas, max(1, physical_cpus() // devices), 8192)
        with serving(setup.server, budget, _LOG) as [url]:
            figures = asyncio.run(_measure(url, setup.replicas, options.scale))
            baseline = baseline or figures
            cells = (
                f"{n:.0f} ({n / base:.2f}x)" for n, base in zip(figures, baseline, strict=True)
            )
            used = _devices(url) if isinstance(setup.server, Caravan) else ""
            rows.append([setup.name, used, *cells])
            print(*rows[-1], sep="  ", file=sys.stderr)  # a run that is cut short keeps these
    return align(rows)


def _run(options: argparse.Namespace) -> int:
    machine = find_machine()
    if not options.cpu:
        machine.require_gpu()
    with ThreadPoolExecutor() as pool:  # the tests time nothing, so the build may run beside them
        built = pool.submit(llama_server)
        tests = [sys.executable, "-m", "pytest", "-m", "gpu", "-n0", "tests/gpu"]
        status = subprocess.run(tests, cwd=ROOT, check=False).returncode if options.tests else 0
        built.result()
    print(_compare(options, machine))
    return status


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpus", description=__doc__)
    sizes = ", ".join(_RANDOM + size for size in SHAPES)
    parser.add_argument("--model", default=f"{_RANDOM}8b", help=f"any model, or {sizes}")
    parser.add_argument("--draft", help="adds a row; it tells nothing with random weights")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the requests")
    parser.add_argument("--tests", action="store_true", help="run the GPU tests first")
    parser.add_argument(
        "--cpu", action="store_true", help="two halves of the CPU stand in for GPUs"
    )
    options = parser.parse_args()
    return _run(options)


if __name__ == "__main__":
    run_main(main)
