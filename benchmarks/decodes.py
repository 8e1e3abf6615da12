"""Times bare decodes: the cost curve over batch size, and what idle cached cells cost."""

import argparse
import json
import time
from pathlib import Path
from statistics import median

from benchmarks.rows import DRAFT, TARGET
from caravan import BatchEntry, BatchKind
from caravan.actors.backend import LlamaBackend
from caravan.actors.host import physical_cpus
from caravan.actors.specs import EngineSpec
from caravan.deploy.models.resolve import resolve_model

SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32)
_CONTEXT_TOKENS = 128
_STREAMS = 8


def open_backend(source: str, threads: int, cells: int = 8192) -> LlamaBackend:
    path = str(resolve_model(source))
    return LlamaBackend(
        EngineSpec(id="", router="", model="", path=path, threads=threads, kv_cells=cells)
    )


def _prefill(backend: LlamaBackend, seq_id: int) -> None:
    tokens = list(range(100, 100 + _CONTEXT_TOKENS))
    backend.decode([BatchEntry(seq_id, BatchKind.PREFILL_CHUNK, tokens, 0)])


def _step_ms(backend: LlamaBackend, seq_ids: list[int], size: int) -> float:
    kind = BatchKind.DECODE_STEP
    entries = [BatchEntry(n, kind, [100] * size, _CONTEXT_TOKENS, size) for n in seq_ids]
    started_s = time.perf_counter()
    backend.decode(entries)
    elapsed_s = time.perf_counter() - started_s
    for seq_id in seq_ids:
        backend.truncate(seq_id, _CONTEXT_TOKENS)
    return 1000 * elapsed_s


def cost_curve(backend: LlamaBackend, repeats: int) -> dict[int, float]:
    """Milliseconds for a decode of each size, all with logits, after 128 cached tokens."""
    _prefill(backend, 0)
    rounds = [[_step_ms(backend, [0], size) for size in SIZES] for _ in range(repeats)]
    backend.truncate(0, 0)
    return {size: round(median(times), 1) for size, *times in zip(SIZES, *rounds, strict=True)}


def idle_cell_ratios(backend: LlamaBackend, repeats: int) -> dict[str, float]:
    """Decode speed with the cache full of idle prefixes, over that with nothing else in it."""
    _prefill(backend, 0)
    state = backend.save(0)
    ids = range(backend.limits.cells // _CONTEXT_TOKENS - 1)
    running = list(ids[:: len(ids) // _STREAMS][:_STREAMS])  # scattered among the idle ones
    times: dict[tuple[int, bool], list[float]] = {}
    for _ in range(repeats):
        for full in (False, True):
            backend.context.clear()
            for seq_id in ids if full else running:
                backend.restore(seq_id, state)
            for streams in (1, _STREAMS):
                steps = [_step_ms(backend, running[-streams:], 1) for _ in range(4)]
                times.setdefault((streams, full), []).extend(steps[1:])
    return {
        f"{streams} running": round(median(times[streams, False]) / median(times[streams, True]), 3)
        for streams in (1, _STREAMS)
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decodes", description=__doc__)
    parser.add_argument("models", nargs="*", default=[f"{TARGET}:Q4_0", f"{TARGET}:F16", DRAFT])
    parser.add_argument("--threads", type=int, default=physical_cpus())
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the curves")
    options = parser.parse_args()
    curves = {}
    for source in options.models:
        backend = open_backend(source, options.threads)
        curves[source] = cost_curve(backend, options.repeats)
        print(source, "ms by batch size:", curves[source], flush=True)
        if source == options.models[0]:
            print("speed, full cache / empty:", idle_cell_ratios(backend, options.repeats))
        backend.model.close()
    if options.json:
        options.json.write_text(json.dumps(curves, indent=2) + "\n")


if __name__ == "__main__":
    main()
