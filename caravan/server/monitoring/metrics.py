"""/metrics. Where a name is vLLM's after the prefix, so is its meaning."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from caravan.cluster.monitoring.messages import Snapshot
from caravan.cluster.monitoring.roles import shown_role
from caravan.cluster.monitoring.tally import BOUNDS, Tally
from caravan.cluster.status import ClusterStatus, ReplicaStatus
from caravan.server.monitoring.health import ModelHealth

_PREFIX = "caravan_"
_MODEL = "model_name"
# Each is the sum of these counts.
_COUNTERS = {
    "prompt_tokens": ("Prompt tokens taken in, cached or not.", "prompt_tokens"),
    "generation_tokens": ("Tokens generated.", "generated_tokens"),
    "prefix_cache_queries": ("Prompt tokens looked up in the cache.", "prompt_tokens"),
    "prefix_cache_hits": ("Prompt tokens found in the cache.", "cached_tokens"),
    "num_preemptions": ("Sequences that had to give up their cells.", "preemptions"),
    "adapter_switches": ("Changes of a target's active LoRA adapters.", "adapter_switches"),
    "truncated_requests": (
        "Requests that asked for their input to be cut, and had it cut.",
        "truncated",
    ),
    "spec_decode_num_accepted_tokens": ("Drafted tokens kept.", "accepted_prediction_tokens"),
    "spec_decode_num_draft_tokens": (
        "Drafted tokens verified.",
        "accepted_prediction_tokens",
        "rejected_prediction_tokens",
    ),
    "spec_decode_step_seconds": ("Time in steps that could speculate.", "decode_ms"),
    "spec_decode_plain_step_seconds": (
        "Estimated time for the same tokens without speculation.",
        "plain_decode_ms",
    ),
}
_ENCODER_COUNTERS = {
    "encoder_files": ("Images and sounds encoded.", "encoded_files"),
    "encoder_cache_hits": ("Images and sounds served from an encoder's cache.", "cached_files"),
    "encoder_seconds": ("Time spent encoding.", "encode_ms"),
}
_HANDOVER_COUNTERS = {
    "handovers": ("Prompts whose state came from a prefill replica.", "handovers_received"),
    "handover_failures": ("Hand-overs that a target had to finish itself.", "handovers_failed"),
    "handover_tokens": ("Prompt tokens whose state was handed over.", "handover_tokens"),
}
# Each has a label, whose values are the counts "KIND:VALUE". All are there from the start, so
# that `increase` sees the first of each.
_LABELLED_COUNTERS = {
    "request_success": (
        "Requests that ran, by how they ended.",
        "finished_reason",
        "finished",
        ("stop", "length", "abort", "error"),
    ),
    "request_refusals": (
        "Requests that found the queue full, or no replica in time.",
        "reason",
        "refused",
        ("overloaded", "unavailable"),
    ),
    "failovers": (
        "Sequences that went on elsewhere, because their target was lost or asked them to move.",
        "cause",
        "failover",
        ("lost", "moved"),
    ),
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "Between the steps of a reply.",
    "e2e_request_latency_seconds": "From a request's arrival to its end.",
    "request_queue_time_seconds": "Waiting for a target, and for room in it.",
    "request_prefill_time_seconds": "From the end of the wait to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_prompt_tokens": "A request's prompt tokens.",
    "request_generation_tokens": "A request's generated tokens.",
}

Rows = Mapping[tuple[str, ...], float]


class Exposition:
    """Without a snapshot there are no other series: zeros would read as a reset of each counter."""

    def __init__(self, snapshot: Snapshot | None, models: dict[str, ModelHealth]) -> None:
        self._snapshot = snapshot
        self._models = models

    def collect(self) -> Iterator[Metric]:
        snapshot = self._snapshot
        yield _gauge("router_up", "Whether the router answers.", [], {(): snapshot is not None})
        if snapshot is None:
            return
        started: Rows = {(): snapshot.started_s}
        yield _gauge("router_start_time_seconds", "When the counters began.", [], started)
        stored: Rows = {(): snapshot.status.stored_responses_bytes}
        yield _gauge("stored_responses_bytes", "Responses kept in the router.", [], stored)
        yield from self._pools(snapshot.status)
        engines = [r for r in snapshot.status.replicas if r.role != "encoder"]
        kernels: Rows = {(r.model, r.id, r.kernels): 1 for r in engines}
        labels = [_MODEL, "replica", "kernels"]
        yield _gauge("replica_kernels_info", "The CPU kernels that each runs.", labels, kernels)
        yield from _targets([r for r in snapshot.status.replicas if r.role == "target"])
        if lines := [r for r in snapshot.status.replicas if r.stages]:
            yield from _lines(lines)
        tallies = {name: snapshot.models.get(name, Tally()) for name in self._models}
        yield from _totals(tallies)
        losses: Rows = {
            (model, role): tallies[model].counts.get(f"lost:{role}", 0)
            for model, health in self._models.items()
            for role in health.pools
        }
        meaning = "Replicas that died or fell silent."
        yield _counter("replica_losses", meaning, [_MODEL, "role"], losses)
        if encoding := {m: tallies[m] for m in tallies if "encoder" in self._models[m].pools}:
            yield from _encoders(encoding, snapshot.status)
        if prefilled := {m: tallies[m] for m in tallies if "prefill" in self._models[m].pools}:
            yield from _prefill(prefilled, snapshot.status)
        responses = {tuple(key.split()): count for key, count in snapshot.responses.items()}
        yield _counter("http_requests", "POST requests answered.", ["route", "status"], responses)

    def _pools(self, status: ClusterStatus) -> Iterator[Metric]:
        models, labels = self._models, [_MODEL, "role"]
        pools = [((m, role), pool) for m in models for role, pool in models[m].pools.items()]
        failing = {(failure.model, shown_role(failure)) for failure in status.failures}
        for name, meaning, values in (
            ("replicas_ready", "Replicas that take work.", {k: p.ready for k, p in pools}),
            ("replicas_wanted", "Replicas there should be.", {k: p.wanted for k, p in pools}),
            ("replicas_failing", "1 if one cannot start.", {k: k in failing for k, _ in pools}),
        ):
            yield _gauge(name, meaning, labels, dict(values.items()))

        def total(model: str, field: str) -> int:
            return _total(status, model, "target", field)

        running: Rows = {(m,): total(m, "running") for m in models}
        waiting: Rows = {(m,): total(m, "waiting") + status.queued.get(m, 0) for m in models}
        waited: Rows = {(m,): status.queue_wait_ms.get(m, 0) / 1000 for m in models}
        labels = [_MODEL]
        yield _gauge("num_requests_running", "Sequences in the targets' batches.", labels, running)
        yield _gauge("num_requests_waiting", "Queued in the router or a target.", labels, waiting)
        yield _gauge("queue_wait_seconds", "Of the oldest in the router's queue.", labels, waited)


def _total(status: ClusterStatus, model: str, role: str, field: str) -> int:
    replicas = (r for r in status.replicas if (r.model, shown_role(r)) == (model, role))
    return sum(getattr(replica, field) for replica in replicas)


def _targets(targets: list[ReplicaStatus]) -> Iterator[Metric]:
    labels = [_MODEL, "replica"]
    cached = [t for t in targets if t.kv_total_cells]  # a model such as BERT has no cache
    usage: Rows = {(t.model, t.id): t.kv_used_cells / t.kv_total_cells for t in cached}
    yield _gauge("kv_cache_usage_perc", "Cells that running sequences hold, 0 to 1.", labels, usage)
    cells: Rows = {(t.model, t.id, state): n for t in cached for state, n in _cells(t).items()}
    yield _gauge("kv_cache_cells", "Cells by their use.", [*labels, "state"], cells)
    ram: Rows = {(t.model, t.id): t.ram_cache_bytes for t in cached}
    yield _gauge("ram_cache_bytes", "Prefixes kept in host memory.", labels, ram)
    disk: Rows = {(t.model, t.id): t.disk_cache_bytes for t in cached}
    yield _gauge("disk_cache_bytes", "Prefixes on its machine's disk.", labels, disk)
    memory: Rows = {(t.model, t.id, t.memory, str(t.mtp).lower()): 1 for t in cached}
    meaning = "Its kind of memory, and whether it drafts with an MTP head."
    yield _gauge("replica_memory_info", meaning, [*labels, "memory", "mtp"], memory)
    gamma: Rows = {(t.model, t.id): t.gamma if t.running else 0 for t in cached}
    yield _gauge("spec_decode_gamma", "Drafted tokens per sequence and step.", labels, gamma)


def _cells(target: ReplicaStatus) -> dict[str, int]:
    return {
        "running": target.kv_used_cells - target.kv_shared_cells,
        "shared": target.kv_shared_cells,
        "cached": target.kv_cached_cells,
        "free": target.kv_total_cells - target.kv_used_cells - target.kv_cached_cells,
    }


def _encoders(tallies: dict[str, Tally], status: ClusterStatus) -> Iterator[Metric]:
    """The metrics of the models that have an encoder pool."""
    yield from _sums(_ENCODER_COUNTERS, tallies)
    for name, meaning, role, field in (
        ("encoder_files_running", "Files being encoded.", "encoder", "running"),
        ("encoder_files_waiting", "Files queued in the encoders.", "encoder", "waiting"),
        ("encoder_sequences_waiting", "Those that await an encoder.", "target", "awaiting_media"),
    ):
        totals: Rows = {(model,): _total(status, model, role, field) for model in tallies}
        yield _gauge(name, meaning, [_MODEL], totals)
    encoders = (r for r in status.replicas if r.role == "encoder")
    held: Rows = {(e.model, e.id): e.ram_cache_bytes for e in encoders}
    yield _gauge("encoder_cache_bytes", "What an encoder has cached.", [_MODEL, "replica"], held)


def _lines(lines: list[ReplicaStatus]) -> Iterator[Metric]:
    """Their counters belong to a replica, and so end with it."""
    labels = [_MODEL, "replica", "stage"]
    stages = {(r.model, r.id, str(n)): s for r in lines for n, s in enumerate(r.stages, 1)}
    places: Rows = {
        (*key, s.node, s.device, f"{s.first_layer}-{s.end_layer - 1}"): 1
        for key, s in stages.items()
    }
    yield _gauge("stage_info", "Where a stage runs.", [*labels, "node", "device", "layers"], places)
    weights: Rows = {key: stage.weight_bytes for key, stage in stages.items()}
    yield _gauge("stage_weight_bytes", "The size of a stage's slice.", labels, weights)
    busy: Rows = {key: stage.busy_ms / 1000 for key, stage in stages.items()}
    yield _counter("stage_busy_seconds", "A stage's time in decodes.", labels, busy)
    links: Rows = {(r.model, r.id): r.links_ms / 1000 for r in lines}
    yield _counter("stage_link_seconds", "Decodes' time between stages.", labels[:2], links)


def _prefill(tallies: dict[str, Tally], status: ClusterStatus) -> Iterator[Metric]:
    """The metrics of the models that have a prefill pool."""
    yield from _sums(_HANDOVER_COUNTERS, tallies)
    for field, meaning in (
        ("running", "Prompts that prefill replicas are reading."),
        ("waiting", "Prompts queued in prefill replicas."),
    ):
        totals: Rows = {(model,): _total(status, model, "prefill", field) for model in tallies}
        yield _gauge(f"prefill_prompts_{field}", meaning, [_MODEL], totals)


def _sums(counters: Mapping[str, tuple[str, ...]], tallies: dict[str, Tally]) -> Iterator[Metric]:
    for name, (meaning, *parts) in counters.items():
        unit = 1000 if name.endswith("_seconds") else 1
        sums: Rows = {
            (model,): sum(tally.counts.get(part, 0) for part in parts) / unit
            for model, tally in tallies.items()
        }
        yield _counter(name, meaning, [_MODEL], sums)


def _totals(tallies: dict[str, Tally]) -> Iterator[Metric]:
    yield from _sums(_COUNTERS, tallies)
    for name, (meaning, label, kind, values) in _LABELLED_COUNTERS.items():
        counts: Rows = {
            (model, value): tally.counts.get(f"{kind}:{value}", 0)
            for model, tally in tallies.items()
            for value in values
        }
        yield _counter(name, meaning, [_MODEL, label], counts)
    for name, meaning in _HISTOGRAMS.items():
        family = HistogramMetricFamily(_PREFIX + name, meaning, labels=[_MODEL])
        bounds = [*map(str, BOUNDS[name]), "+Inf"]
        for model, tally in tallies.items():
            histogram = tally.histogram(name)
            buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
            family.add_metric([model], buckets, histogram.total)
        yield family


def _family(kind: Any, name: str, meaning: str, labels: list[str], rows: Rows) -> Any:
    family = kind(_PREFIX + name, meaning, labels=labels)
    for values, amount in rows.items():
        family.add_metric(values, amount)
    return family


_gauge, _counter = partial(_family, GaugeMetricFamily), partial(_family, CounterMetricFamily)
