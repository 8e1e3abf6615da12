"""Times bare decodes on Caravan's kernels and on llama.cpp's, beside this machine's limits."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.limits import Limits, best_times_s, measure_limits
from benchmarks.rows import DRAFT, TARGET
from caravan import BatchEntry, BatchKind
from caravan.cluster.specs import EngineSpec
from caravan.llama.backend import LlamaBackend
from caravan.llama.gguf_file import read_gguf
from caravan.llama.host import physical_cpus
from caravan.store.resolve import resolve_model

SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32)
_PREFILL_TOKENS = 256
_CONTEXT_TOKENS = 128
_STREAMS = 8


def open_backend(source: str, threads: int, cells: int = 8192, **options: str) -> LlamaBackend:
    path = str(resolve_model(source))
    names = {"id": "", "router": "", "model": ""}
    return LlamaBackend(
        EngineSpec(**names, path=path, threads=threads, kv_cells=cells, model_options=options)
    )


def _prefill(backend: LlamaBackend, seq_id: int, n_tokens: int) -> None:
    for start in range(0, n_tokens, _PREFILL_TOKENS):
        tokens = list(range(100, 100 + min(_PREFILL_TOKENS, n_tokens - start)))
        backend.decode([BatchEntry(seq_id, BatchKind.PREFILL_CHUNK, tokens, start)])


def _step(backend: LlamaBackend, seq_ids: list[int], size: int, cached: int) -> None:
    rows = 1 if size == _PREFILL_TOKENS else size
    tokens = list(range(100, 100 + size))
    backend.decode([BatchEntry(n, BatchKind.DECODE_STEP, tokens, cached, rows) for n in seq_ids])
    for seq_id in seq_ids:
        backend.truncate(seq_id, cached)


def cost_curves(
    backends: dict[str, LlamaBackend], sizes: list[int], cached: int, repeats: int
) -> dict[str, dict[int, float]]:
    """Milliseconds for a decode of each size. All its tokens have logits, but for a prefill's."""
    first, *others = backends.values()
    _prefill(first, 0, cached)
    for backend in others:
        backend.restore(0, first.save(0))
    runs = {
        (name, size): partial(_step, backend, [0], size, cached)
        for size in sizes
        for name, backend in backends.items()
    }
    times_s = best_times_s(runs, repeats)
    return {name: {n: round(1000 * times_s[name, n], 1) for n in sizes} for name in backends}


def against_limits(backend: LlamaBackend, curve: dict[int, float], limits: Limits) -> str:
    read_ms = 1000 * backend.model.size_bytes / limits.read_bytes_per_s
    parts = [f"{n}: {curve[n] / read_ms:.2f}" for n in (1, 4) if n in curve]
    text = f"over the {read_ms:.1f} ms to read the weights: {', '.join(parts)}"
    if _PREFILL_TOKENS in curve:
        tensors = read_gguf(backend.model.path).tensors
        weights = sum(tensor.values for name, tensor in tensors.items() if name.startswith("blk."))
        least_ms = 1000 * _PREFILL_TOKENS * weights / limits.int8_multiplies_per_s
        text += f"; prefill at {least_ms / curve[_PREFILL_TOKENS]:.0%} of the int8 limit"
    return text


def idle_cell_ratios(backend: LlamaBackend, repeats: int) -> dict[str, float]:
    """Decode speed with the cache full of idle prefixes, over that with nothing else in it."""
    backend.context.clear()
    _prefill(backend, 0, _CONTEXT_TOKENS)
    state = backend.save(0)
    ids = range(backend.limits.cells // _CONTEXT_TOKENS - 1)
    running = list(ids[:: len(ids) // _STREAMS][:_STREAMS])  # scattered among the idle ones
    steps: dict[int, Callable[[], None]] = {
        streams: partial(_step, backend, running[-streams:], 1, _CONTEXT_TOKENS)
        for streams in (1, _STREAMS)
    }
    rounds: dict[bool, list[dict[int, float]]] = {False: [], True: []}
    for _ in range(repeats):
        for full in rounds:
            backend.context.clear()
            for seq_id in ids if full else running:
                backend.restore(seq_id, state)
            rounds[full].append(best_times_s(steps, 3))
    return {
        f"{n} running": round(min(r[n] for r in rounds[False]) / min(r[n] for r in rounds[True]), 3)
        for n in steps
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decodes", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=[f"{TARGET}:Q4_0", f"{TARGET}:F16", DRAFT])
    add("--sizes", nargs="+", type=int, default=[*SIZES, _PREFILL_TOKENS])
    add("--cached", type=int, default=_CONTEXT_TOKENS, help="tokens before each decode")
    add("--kernels", nargs="+", default=["caravan", "stock"], choices=["caravan", "stock"])
    add("--idle-cells", action="store_true", help="also time a cache full of idle prefixes")
    add("--threads", type=int, default=physical_cpus())
    add("--repeats", type=int, default=5)
    add("--json", type=Path, metavar="FILE", help="write the curves of the first kernels")
    options = parser.parse_args()
    limits = measure_limits(options.threads)
    print(limits, flush=True)
    written = {}
    for source in options.models:
        backends = {k: open_backend(source, options.threads, kernels=k) for k in options.kernels}
        curves = cost_curves(backends, options.sizes, options.cached, options.repeats)
        written[source] = curves[options.kernels[0]]
        for name, backend in backends.items():
            print(f"{source}, {name} kernels, ms by batch size: {curves[name]}")
            print(f"  {against_limits(backend, curves[name], limits)}", flush=True)
            if options.idle_cells:
                print(f"  speed, full cache / empty: {idle_cell_ratios(backend, options.repeats)}")
            backend.model.close()
    if options.json:
        options.json.write_text(json.dumps(written, indent=2) + "\n")


if __name__ == "__main__":
    main()
