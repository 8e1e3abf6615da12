"""What more GPUs, and a draft beside the target, add to one GPU. Figures come from one run."""

import argparse
import asyncio
import json
import signal
import sys
import urllib.request
from dataclasses import dataclass

from benchmarks.llama_source import TOOLS
from benchmarks.peers import Budget, Caravan, serving
from benchmarks.rows import DRAFT, TARGET
from caravan.cli.bench.load import run_workload, warm_up
from caravan.cli.bench.report import align
from caravan.cli.bench.summary import Summary, summarize
from caravan.cli.bench.workloads import Objective, RunSettings, build_workload
from caravan.deploy.placement.machine import find_machine
from caravan.errors import UserError
from caravan.llama.host import physical_cpus
from caravan.store.resolve import resolve_model

_LOG = TOOLS / "logs" / "gpus.log"
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Setup:
    name: str
    replicas: int
    server: Caravan


def _setups(devices: int, on_gpus: bool) -> list[Setup]:
    """The first is what the others are compared with."""

    def plain(gpus: int) -> Caravan:
        return Caravan(f"--speculation off --gpus {gpus * on_gpus}", drafts=False)

    setups = [Setup("one", 1, plain(1)), Setup("one, with a draft", 1, Caravan())]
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
    with _direct.open(f"{url}/cluster") as reply:
        return " ".join(replica["device"] for replica in json.load(reply)["replicas"])


def _compare(options: argparse.Namespace) -> str:
    machine = find_machine()
    if not options.cpu:
        machine.require_gpu()
    devices = min(2, machine.cpus) if options.cpu else machine.gpus
    model, draft = (resolve_model(source) for source in (options.model, options.draft))
    rows = [["", "devices", "one stream, tokens/s", "16 streams a replica, tokens/s"]]
    baseline = None
    for setup in _setups(devices, not options.cpu):
        budget = Budget(model, draft, setup.replicas, max(1, physical_cpus() // devices), 8192)
        with serving(setup.server, budget, _LOG) as [url]:
            figures = asyncio.run(_measure(url, setup.replicas, options.scale))
            baseline = baseline or figures
            cells = (
                f"{n:.0f} ({n / base:.2f}x)" for n, base in zip(figures, baseline, strict=True)
            )
            rows.append([setup.name, _devices(url), *cells])
    return align(rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpus", description=__doc__)
    parser.add_argument("--model", default=f"{TARGET}:Q8_0")
    parser.add_argument("--draft", default=DRAFT)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the requests")
    parser.add_argument(
        "--cpu", action="store_true", help="two halves of the CPU stand in for GPUs"
    )
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinding stops the server
    _LOG.parent.mkdir(parents=True, exist_ok=True)
    try:
        print(_compare(options))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
