"""`caravan plan`: where a config's replicas would run, and whether they fit."""

import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING

from caravan.cli import flags, options
from caravan.errors import UserError
from caravan.terminal import count, one_line, print_json, size, table

if TYPE_CHECKING:
    from caravan.deploy.placement.planning import Plan
    from caravan.deploy.placement.pool_plans import PoolPlan

SUMMARY = "show a config's placement and memory"
DESCRIPTION = """Show what `caravan serve` would start on this machine, and say what does not fit.
It fetches the models as `serve` does, but loads none."""
EXAMPLES = """
  caravan plan model.gguf --draft small.gguf
  caravan plan --config caravan.yaml --json
  caravan plan --config caravan.yaml --vram 24,24    # as if this machine had two 24 GiB GPUs
  caravan plan model.gguf --stages 2
"""
_COLUMNS = (
    *("MODEL", "ROLE", "REPLICAS", "GPUS", "THREADS", "CONTEXT", "PARALLEL", "KV CELLS"),
    *("WEIGHTS", "KV", "ON GPU", "ON HOST", "KERNELS"),
)
_STAGE_COLUMNS = ("STAGE", "DEVICE", "LAYERS", "WEIGHTS", "KV", "IN ALL")
_CHECKPOINTS = {
    "window": "shares prefixes through checkpoints of its sliding window",
    "state": "shares prefixes through checkpoints of its recurrent state",
}
_MOST_GPUS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "caravan plan (MODEL | --config FILE) [options]"
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.add_argument(
        "--vram", type=_cards_bytes, metavar="GIB,...", help="plan for GPUs of these sizes instead"
    )
    flags.add_config_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    config = flags.read_config(arguments)

    from caravan.deploy.placement.planning import make_plan
    from caravan.deploy.serve.preflight import with_local_files
    from caravan.llama.devices import list_gpus
    from caravan.llama.fitting import Card, Room
    from caravan.llama.host import available_memory_bytes, physical_cpus
    from caravan.llama.stand_in import stand_ins

    config = with_local_files(config)
    devices = stand_ins(arguments.vram) if arguments.vram else list_gpus()
    cpus = physical_cpus()
    room = Room(available_memory_bytes(), [Card(device, *device.memory()) for device in devices])
    plan = make_plan(config, cpus, room)
    if arguments.json:
        cards = [{"free_bytes": free, "total_bytes": total} for _, free, total in room.cards]
        machine = {"cores": cpus, "free_host_bytes": room.host_bytes, "gpus": cards}
        print_json({"machine": machine, **asdict(plan)})
    else:
        gpus = ", ".join(size(card.free_bytes) for card in room.cards)
        print(
            f"{count(cpus, 'core')}, {size(room.host_bytes)} of free memory, "
            + (f"{count(len(room.cards), 'GPU')} with {gpus} free" if gpus else "no GPU"),
            end="\n\n",
        )
        _print_plan(plan)
    if plan.problems:
        raise UserError("this config does not fit the machine")


def _print_plan(plan: "Plan") -> None:
    print(table(_COLUMNS, [_row(pool) for pool in plan.pools]))
    print("\nSizes are for each replica.")
    for pool in plan.pools:
        if pool.stages:
            replica = f"A {'prefill replica' if pool.prefills_only else 'target'} of {pool.model}"
            print(one_line(f"{replica} is a line, with GPUS and THREADS for each stage:"))
            print(f"\n{table(_STAGE_COLUMNS, _stage_rows(pool))}\n")
        if pool.memory != "attention":
            print(one_line(f"A {pool.role} of {pool.model} {_CHECKPOINTS[pool.memory]}."))
        if pool.mtp:
            print(one_line(f"A target of {pool.model} drafts with the model's MTP head."))
        if pool.modalities:
            inputs = " and ".join({"image": "images"}.get(m, m) for m in pool.modalities)
            print(one_line(f"An encoder of {pool.model} takes {inputs}."))
    for names in plan.together:
        how = "together" if len(names) > 1 else "only alone"
        print(one_line(f"Can be awake {how}: {', '.join(names)}"))
    for warning in plan.warnings:
        print(one_line(f"Warning: {warning}"))
    for problem in plan.problems:
        print(one_line(f"Problem: {problem}"))


def _row(pool: "PoolPlan") -> list[str]:
    replicas = "-".join(map(str, dict.fromkeys((pool.min_replicas, pool.max_replicas))))
    numbers = f"{pool.gpus:g}", pool.threads, pool.ctx_size, pool.parallel, pool.kv_cells
    sizes = pool.weight_bytes, pool.kv_bytes, pool.gpu_bytes, pool.host_bytes
    return [
        pool.model,
        "prefill" if pool.prefills_only else pool.role,
        replicas,
        *(str(n or "-") for n in numbers),
        *(size(n) if n else "-" for n in sizes),
        pool.kernels or "-",
    ]


def _stage_rows(pool: "PoolPlan") -> list[list[str]]:
    return [
        [
            str(number),
            "GPU" if pool.gpus else "CPU",
            f"{stage.first_layer}-{stage.last_layer}",
            *map(size, (stage.weight_bytes, stage.kv_bytes, stage.device_bytes)),
        ]
        for number, stage in enumerate(pool.stages, 1)
    ]


def _cards_bytes(text: str) -> list[int]:
    read = options.number(float, lambda gib: 0 < gib <= 1 << 20, "sizes in GiB, such as 24,24")
    if text.count(",") >= _MOST_GPUS:
        raise argparse.ArgumentTypeError(f"should list at most {_MOST_GPUS} GPUs")
    return [int(read(part) * (1 << 30)) for part in text.split(",")]
