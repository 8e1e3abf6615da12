"""What a line of stages and a prefill replica report."""

from caravan.cluster.status import ReplicaStatus, StageStatus


def line_status():
    """Its stages and links have had 60%, 30% and 10% of the time."""
    stages = [
        StageStatus(
            node=node,
            pid=1,
            device=device,
            threads=2,
            first_layer=layers.start,
            end_layer=layers.stop,
            weight_bytes=len(layers) * 10**7,
            busy_ms=300.0 * len(layers),
        )
        for node, device, layers in (("far", "CUDA0", range(20)), ("near", "cpu", range(20, 30)))
    ]
    taken = {"handovers_received": 4, "handovers_failed": 1, "handover_tokens": 9000}
    load = {"parallel": 8, "running": 2, "stages": stages, "links_ms": 1000.0}
    return ReplicaStatus("line-0", "target", "small", "near", 1, "cpu", **load, **taken)


def prefill_status():
    load = {"running": 1, "waiting": 3, "handovers_sent": 5, "kv_total_cells": 100}
    return ReplicaStatus("reader", "target", "small", "near", 2, "cpu", prefills_only=True, **load)
