"""What a config would take of one machine."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from caravan.config.pools import MAX_STAGES
from caravan.config.schema import Config, ModelConfig
from caravan.deploy.placement.encoders import check_image_tokens
from caravan.deploy.placement.hardware import Hardware
from caravan.deploy.placement.machine import Machine, node_labels
from caravan.deploy.placement.needs import place_in_turns, running_together
from caravan.deploy.placement.one_machine import check_fit, place, replicas_while
from caravan.deploy.placement.oversized import divisible_table, fewest_stages
from caravan.deploy.placement.per_node import Node
from caravan.deploy.placement.placement import ModelPlacement
from caravan.deploy.placement.pool_plans import PoolPlan, encoder_plan, fit_pools, pool_plan
from caravan.errors import UserError
from caravan.llama.errors import LoadError, OptionError
from caravan.llama.fitting import DRIVER_BYTES, Fit, Room
from caravan.terminal import size


@dataclass(frozen=True)
class Plan:
    pools: list[PoolPlan]
    problems: list[str]
    warnings: list[str]
    together: list[list[str]]  # the largest sets of sleeping models that can be awake at once


def make_plan(config: Config, cpus: int, room: Room) -> Plan:
    """`config` is one `with_local_files`, and `room` is the machine with nothing loaded."""
    without_row_split = next((c.device.backend for c in room.cards if not c.device.splits_rows), "")
    machine = Machine(cpus, len(room.cards), without_row_split=without_row_split)
    placements = place(config, machine)
    problems: list[str] = []
    warnings: list[str] = []
    try:
        check_fit(placements, machine)
    except UserError as error:
        problems.append(str(error))
    together: list[list[str]] = []
    with suppress(UserError):  # the problem is found again below
        hardware = Hardware(machine, room.host_bytes, alone=True)
        placements = place_in_turns(config, hardware, room.cards)
        together = running_together(placements, hardware.capacity(config))
    planned: dict[int, PoolPlan] = {}
    for model in placements:
        name = model.config.name
        try:
            for fitted in fit_pools(model, room):
                pool, role, found, _ = fitted
                planned[id(pool)] = pool_plan(name, fitted)
                warnings += (f"a {role} of {name} {warning}" for warning in found.warnings)
                problems += (f"a {role} of {name} {shortage}" for shortage in _shortages(found))
            if model.encoder and (projector := model.config.projector):
                plan = planned[id(model.encoder)] = encoder_plan(
                    name, projector, model.encoder, room
                )
                problems += _encoder_shortages(model, plan, room)
                check_image_tokens(projector, model.encoder, model.config)
        except (LoadError, OptionError) as error:
            problems.append(f"{name}: {error}")

    def host_bytes(grown: ModelPlacement) -> int:
        replicas = [p for _, p in replicas_while(grown, placements) if id(p) in planned]
        return sum(planned[id(pool)].host_bytes for pool in replicas)

    if (needed := max(map(host_bytes, placements), default=0)) > room.host_bytes:
        problems.append(
            f"the replicas need {size(needed)} of host memory, and {size(room.host_bytes)} is "
            "free: lower `replicas`, `kv_cells` or `ctx_size`, or choose a smaller quantisation"
        )
        warnings += filter(None, (_machines_for(model, machine, room) for model in config.models))
    return Plan(list(planned.values()), list(dict.fromkeys(problems)), warnings, together)


def _machines_for(model: ModelConfig, machine: Machine, room: Room) -> str | None:
    """How many machines like this one a cluster needs, for a model that one does not hold."""
    if (table := divisible_table(model.model_copy(update={"stages": None}))) is None:
        return None
    card_bytes = min((card.total_bytes for card in room.cards), default=0)
    labels = node_labels(replace(machine, card_bytes=card_bytes), room.host_bytes)
    nodes = [Node(machine.cpus, machine.gpus, labels)] * MAX_STAGES
    shape = fewest_stages(model, table, nodes, gpu_build=True)
    if shape is None or shape.stages == 1:
        return None
    devices = "machines like this one" if shape.cpu_stages else "GPUs like these"
    return f"{model.name} would fit on {shape.stages} {devices}, in stages: serve it with --cluster"


def _encoder_shortages(model: ModelPlacement, plan: PoolPlan, room: Room) -> Iterator[str]:
    share = 1.0 if any(map(model.encoder_beside, model.targets)) else min(1.0, plan.gpus)
    has = min((min(free, int(share * total)) for _, free, total in room.cards), default=None)
    if has is not None and plan.gpu_bytes > has:
        yield (
            f"an encoder of {plan.model} needs {size(plan.gpu_bytes)} on a GPU where it has "
            f"{size(has)}: raise `encoder.gpus` or set it to 0, or lower `encoder.image_max_tokens`"
        )


def _shortages(found: Fit) -> Iterator[str]:
    for use, has in zip(found.footprint.gpus, found.available_bytes, strict=True):
        if (needed := DRIVER_BYTES + sum(use)) > has:
            yield (
                f"needs {size(needed)} on a GPU where it has {size(has)}: raise `gpus`, lower "
                "`n_gpu_layers`, `kv_cells` or `ctx_size`, or choose a smaller quantisation"
            )
