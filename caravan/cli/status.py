"""`caravan status`: the replicas and queues of a running server."""

import argparse
import contextlib
import itertools
import re
import sys
import time
from collections import Counter
from typing import TYPE_CHECKING

from caravan.cli import options
from caravan.cluster.monitoring.roles import shown_role
from caravan.deploy.sdk.calls import Json
from caravan.deploy.sdk.connection import Connection
from caravan.errors import ClusterError, UserError
from caravan.terminal import count, one_line, print_json, size, table

if TYPE_CHECKING:
    from caravan.cluster.status import ClusterStatus, ReplicaStatus

SUMMARY = "show a running server's replicas and queues"
DESCRIPTION = (
    "Show a running server's replicas and queues. Exits with 1 unless every model can serve."
)
EXAMPLES = """
  caravan status
  caravan status --watch --url http://gpu-box:8000
  caravan status --json | jq '.replicas[].node'
"""
_HEADINGS = (
    *("REPLICA", "NODE", "DEVICE", "STATE"),
    *("RUN", "WAIT", "KV USED", "CACHED", "HITS", "ACCEPTED", "GAMMA"),
)
_STAGE_HEADINGS = ("STAGE", "NODE", "DEVICE", "LAYERS", "SIZE", "TIME")
_HOME_AND_CLEAR = "\x1b[H\x1b[J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--watch",
        "-w",
        nargs="?",
        const=2.0,
        type=options.number(float, lambda value: 0.1 <= value <= 3600, "from 0.1 to 3600 seconds"),
        metavar="SECONDS",
        help="show it again every 2 seconds, or as given, until Ctrl-C",
    )
    parser.add_argument("--json", action="store_true", help="print /cluster; watching, one a line")
    options.add_server_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    server = options.connect(arguments)
    if arguments.watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(server, arguments.watch, as_json=arguments.json)
        return
    document, status, problem = _read(server)
    if arguments.json:
        print_json(document)
    else:
        print(_report(server, status, problem, None))
    if problem:
        raise UserError(problem)


def _watch(server: Connection, period_s: float, *, as_json: bool) -> None:
    totals: dict[str, int] = {}
    read_s = 0.0
    while True:
        try:
            document, status, problem = _read(server)
        except ClusterError as error:  # a restart is worth watching through
            if error.status == 401:
                raise
            document, text = {"error": {"message": str(error)}}, one_line(error)
        else:
            elapsed_s, read_s = time.monotonic() - read_s, time.monotonic()
            before, totals = totals, {r.id: r.generated_tokens for r in status.replicas}
            rates = {id: (totals[id] - before[id]) / elapsed_s for id in totals if id in before}
            text = "" if as_json else _report(server, status, problem, rates)
        if as_json:
            print_json(document, indent=None)
        else:
            start = _HOME_AND_CLEAR if sys.stdout.isatty() else ""
            print(f"{start}{time.strftime('%H:%M:%S')}  {text}\n", flush=True)
        time.sleep(period_s)


def _read(server: Connection) -> tuple[Json, "ClusterStatus", str]:
    """The body of /cluster, its decoded form, and why some model cannot serve, if one cannot."""
    import msgspec

    from caravan.cluster.status import ClusterStatus
    from caravan.server.monitoring.health import unstartable

    try:
        document = server.get("/cluster")
        status = msgspec.convert(document, ClusterStatus)
    except (ClusterError, msgspec.ValidationError) as error:
        if isinstance(error, ClusterError) and error.status != 404:
            raise
        raise ClusterError(f"{server.url} is not a Caravan server: {error}") from None
    try:
        server.get("/health")
    except ClusterError as error:
        return document, status, str(error)
    # /health passes while a model may sleep, or a balancer would turn away what wakes it.
    failing = ", ".join(sorted(unstartable(status)))
    return document, status, failing and f"No target of {failing} can start"


def _shortfalls(server: Connection, status: "ClusterStatus") -> list[str]:
    """/cluster lists the replicas that there are. The dashboard knows how many there should be."""

    try:
        models = server.get("/dashboard/data")["models"]
    except ClusterError:  # an older server, or a router that has just gone
        return []
    ready = Counter((r.model, shown_role(r)) for r in status.replicas if r.state == "ready")
    return [
        f"{model['name']}: {ready[model['name'], role]}"
        f" of {count(pool['wanted'], _noun(role))} ready"
        for model in models
        for role, pool in model["health"]["pools"].items()
        if ready[model["name"], role] < pool["wanted"]
    ]


def _report(
    server: Connection, status: "ClusterStatus", problem: str, rates: dict[str, float] | None
) -> str:
    shortfalls = _shortfalls(server, status)
    replicas = sorted(
        status.replicas, key=lambda r: (r.model, r.role != "target", r.prefills_only, r.node, r.id)
    )
    targets = [replica for replica in replicas if shown_role(replica) == "target"]
    nodes = {r.node for r in replicas} | {stage.node for r in replicas for stage in r.stages}
    verdict = "not ready" if problem else "degraded" if status.failures or shortfalls else "healthy"
    lines = [
        f"{server.url} is {verdict}: {_census(replicas)}"
        f" on {count(len(nodes), 'node')};"
        f" {sum(target.running for target in targets)} running,"
        f" {sum(status.queued.values()) + sum(target.waiting for target in targets)} waiting"
    ]
    for model, group in itertools.groupby(replicas, lambda replica: replica.model):
        members = list(group)
        lines += ["", one_line(model), _table(members, rates)]
        for line in (replica for replica in members if replica.stages):
            lines += ["", one_line(f"The stages of {line.id}"), _stages(line)]
    notes = shortfalls + [
        f"{model.name}: {model.state}"
        + (f", with the adapters {', '.join(model.adapters)}" if model.adapters else "")
        for model in status.models
        if model.adapters or model.state not in ("ready", "loading" if shortfalls else "")
    ]
    notes += [
        f"{target.id}: {size(target.disk_cache_bytes)} of prefixes on its machine's disk"
        for target in replicas
        if target.disk_cache_bytes
    ]
    notes += [
        f"{r.id}: only prefills, and has handed over {count(r.handovers_sent, 'prompt')}"
        for r in replicas
        if r.prefills_only
    ]
    notes += [
        f"{target.id}: has taken over {count(target.handovers_received, 'prompt')}"
        f" and {count(target.handover_tokens, 'token')};"
        f" {count(target.handovers_failed, 'hand-over')} failed"
        for target in targets
        if target.handovers_received or target.handovers_failed
    ]
    notes += [_work_of(r) for r in replicas if r.encoded_files]
    notes += [
        f"{target.id}: {count(target.awaiting_media, 'sequence')} waiting for an encoder"
        for target in targets
        if target.awaiting_media
    ]
    notes += [
        f"{model}: {count(queued, 'request')} in the router's queue,"
        f" the oldest for {status.queue_wait_ms.get(model, 0) / 1000:.1f} s"
        for model, queued in status.queued.items()
        if queued
    ]
    notes += [
        f"{pool.name}: wants {count(pool.wanted, _noun(shown_role(pool)))},"
        f" of {pool.min} to {pool.max}"
        for pool in status.scaling
    ]
    notes += [
        f"{failure.model}: {'an' if failure.role == 'encoder' else 'a'}"
        f" {_noun(shown_role(failure))} cannot start"
        f" ({count(failure.attempts, 'attempt')}): {failure.cause}"
        for failure in status.failures
    ]
    return "\n".join([*lines, *([""] if notes else []), *map(one_line, notes)])


def _census(replicas: list["ReplicaStatus"]) -> str:
    roles: Counter[str] = Counter(map(shown_role, replicas))
    *first, last = (
        count(roles[role], _noun(role))
        for role in ("target", "prefill", "draft", "encoder")
        if roles[role] or role in ("target", "draft")
    )
    return f"{', '.join(first)} and {last}"


def _noun(role: str) -> str:
    return "prefill replica" if role == "prefill" else role


def _stages(line: "ReplicaStatus") -> str:
    total_ms = sum(stage.busy_ms for stage in line.stages) + line.links_ms
    rows: list[list[object]] = [
        [
            *(number, _short(stage.node), stage.device),
            f"{stage.first_layer}-{stage.end_layer - 1}",
            size(stage.weight_bytes),
            _share(stage.busy_ms, total_ms),
        ]
        for number, stage in enumerate(line.stages, 1)
    ]
    return table(_STAGE_HEADINGS, [*rows, ["links", *"----", _share(line.links_ms, total_ms)]])


def _work_of(encoder: "ReplicaStatus") -> str:
    return (
        f"{encoder.id}: {count(encoder.encoded_files, 'file')} encoded,"
        f" in {encoder.encode_ms / encoder.encoded_files / 1000:.2f} s each;"
        f" {encoder.cached_files:,} served from its cache, which holds"
        f" {size(encoder.ram_cache_bytes)}"
    )


def _table(replicas: list["ReplicaStatus"], rates: dict[str, float] | None) -> str:
    headings, rows = list(_HEADINGS), [_row(replica) for replica in replicas]
    if rates is not None:
        headings.append("TOKENS/S")
        for row, replica in zip(rows, replicas, strict=True):
            has_rate = replica.id in rates and shown_role(replica) in ("target", "draft")
            row.append(f"{rates[replica.id]:.0f}" if has_rate else "-")
    return table(headings, rows)


def _row(replica: "ReplicaStatus") -> list[object]:
    accepted = replica.accepted_prediction_tokens
    drafted = accepted + replica.rejected_prediction_tokens
    running = f"{replica.running}/{replica.parallel}"
    hits = _share(replica.cached_tokens, replica.prompt_tokens)
    if replica.role == "encoder":  # it counts files
        running = str(replica.running)
        hits = _share(replica.cached_files, replica.cached_files + replica.encoded_files)
    return [
        replica.id,  # it begins with its role
        _short(replica.node),
        count(len(replica.stages), "stage") if replica.stages else replica.device,
        replica.state,
        running,
        replica.waiting,
        _share(replica.kv_used_cells, replica.kv_total_cells),
        _share(replica.kv_cached_cells, replica.kv_total_cells),
        hits,
        _share(accepted, drafted),
        f"{replica.gamma:.1f}" if drafted else "-",
    ]


def _short(node: str) -> str:
    """The start of Ray's id."""
    return re.sub(r"^([0-9a-f]{8})[0-9a-f]{48}$", r"\1", node)


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "-"
