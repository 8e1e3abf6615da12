"""Times each kernel beside llama.cpp's, and beside what this machine could do at most.

"Limit" is the time to read the operands or to do the multiplications, whichever is longer, over
the time taken. "Stock" is llama.cpp's time over ours. "Mapped" is the limit's share for weights
that were not packed.
"""

import argparse
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache
from typing import NamedTuple

import numpy as np

from benchmarks.limits import Limits, best_times_s, measure_limits, require_kernels
from caravan.kernels.ggml import WEIGHT_TYPES, Graph
from caravan.kernels.loader import Dispatcher
from caravan.llama.host import physical_cpus

_FLOAT_TYPES = ("F32", "F16", "BF16")
_REPACKED_BY_STOCK = ("Q4_0", "Q4_K", "IQ4_NL", "MXFP4")
_ROWS = _COLUMNS = 2048
_UNCACHED_BYTES = 256 << 20  # operands are repeated up to this, so that they come from memory
_MOST_MULTIPLIES = 8e9  # but no further than this


class AttentionShape(NamedTuple):
    name: str
    tokens: int
    heads: int
    kv_heads: int
    head_size: int
    cells: int = 4096


_ATTENTION_SHAPES = (
    AttentionShape("1 token, 32 heads of 64", 1, 32, 32, 64),
    AttentionShape("4 tokens, 32 heads of 64", 4, 32, 32, 64),
    AttentionShape("1 token, 15 heads on 5 of 64", 1, 15, 5, 64),
    AttentionShape("1 token, 32 heads on 8 of 128", 1, 32, 8, 128),
    AttentionShape("4 tokens, 32 heads on 8 of 128", 4, 32, 8, 128),
    AttentionShape("1 token, 8 heads on 4 of 256", 1, 8, 4, 256),
    AttentionShape("256 tokens, 15 heads on 5 of 64", 256, 15, 5, 64),
    AttentionShape("256 tokens, 32 heads on 8 of 128", 256, 32, 8, 128),
)


class Side(NamedTuple):
    chosen: AbstractContextManager[object]
    buffer_type: int | None = None


class Bench:
    def __init__(self, limits: Limits, threads: int, repeats: int) -> None:
        self._kernels = require_kernels()
        self._ours = Dispatcher(self._kernels, limits.instruction_set)
        self._limits, self._threads, self._repeats = limits, threads, repeats
        self._random = np.random.default_rng(0)

    def product(self, type_name: str, tokens: int) -> str:
        ggml, limits = self._kernels.ggml, self._limits
        rows = ggml.encode(self._random.standard_normal((64, _COLUMNS)), type_name)
        weights = np.tile(rows, (_ROWS // len(rows), 1))
        inputs = self._random.standard_normal((tokens, _COLUMNS), np.float32)
        repacked = ggml.extra_buffer_types().get("CPU_REPACK")
        sides = {
            "stock": Side(nullcontext(), repacked if type_name in _REPACKED_BY_STOCK else None)
        }
        if type_name in _FLOAT_TYPES:
            sides["ours"], rate = Side(self._ours), limits.float_multiplies_per_s
        else:
            sides["ours"] = Side(self._ours, self._kernels.packed_buffer_type)
            sides["mapped"], rate = Side(self._ours), limits.int8_multiplies_per_s

        def add(graph: Graph, buffers: int | None) -> int:
            matrix = graph.tensor(weights, type_name, _COLUMNS, buffers)
            return graph.op("mul_mat", matrix, graph.tensor(inputs))

        return self._compare(sides, add, weights.nbytes, tokens * _ROWS * _COLUMNS, rate)

    def attention(self, shape: AttentionShape, type_name: str) -> str:
        _, tokens, heads, kv_heads, size, cells = shape
        values = self._random.standard_normal((cells, kv_heads, size))
        encoded = self._kernels.ggml.encode(values, type_name)
        queries = self._random.standard_normal((tokens, heads, size), np.float32)
        mask = np.triu(np.full((tokens, cells), -np.inf, np.float16), cells - tokens + 1)

        @cache  # as a model's layers share theirs
        def shared_mask(graph: Graph) -> int:
            return graph.tensor(mask, "F16")

        def add(graph: Graph, _: int | None) -> int:
            operands = [
                graph.tensor(queries),
                *(graph.tensor(encoded, type_name, size) for _ in "kv"),
            ]
            views = map(graph.swap_rows_and_heads, operands)
            return graph.op("flash_attn_ext", *views, shared_mask(graph), size**-0.5, 0, 0)

        sides = {"stock": Side(nullcontext()), "ours": Side(self._ours)}
        multiplies = 2 * size * heads * int((mask == 0).sum())
        rate = self._limits.float_multiplies_per_s
        return self._compare(sides, add, 2 * encoded.nbytes, multiplies, rate)

    def _compare(
        self,
        sides: dict[str, Side],
        add: Callable[[Graph, int | None], int],
        read_bytes: int,
        multiplies: int,
        multiplies_per_s: float,
    ) -> str:
        copies = max(1, min(_UNCACHED_BYTES // read_bytes, int(_MOST_MULTIPLIES / multiplies)))
        with ExitStack() as stack:
            runs = {}
            for name, (chosen, buffers) in sides.items():
                graph = stack.enter_context(Graph(self._kernels.ggml, self._threads))
                with chosen:
                    graph.compute(*(add(graph, buffers) for _ in range(copies)))

                def run(
                    graph: Graph = graph, chosen: AbstractContextManager[object] = chosen
                ) -> None:
                    with chosen:
                        graph.compute()

                runs[name] = run
            times_s = best_times_s(runs, self._repeats)
        least_s = copies * max(
            read_bytes / self._limits.read_bytes_per_s, multiplies / multiplies_per_s
        )
        mapped = f"{least_s / times_s['mapped']:7.0%}" if "mapped" in times_s else ""
        ours_s = times_s["ours"]
        return (
            f"{1e6 * ours_s / copies:9.0f}{least_s / ours_s:7.0%}"
            f"{times_s['stock'] / ours_s:7.2f}{mapped}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    add = parser.add_argument
    add("--types", nargs="*", default=[*WEIGHT_TYPES], choices=WEIGHT_TYPES, help="of weights")
    add("--caches", nargs="*", default=["F16", "Q8_0"], choices=["F16", "Q8_0"])
    add("--tokens", nargs="+", type=int, default=[1, 4, 16, 256], help="in a product")
    add("--instruction-set", choices=require_kernels().instruction_sets, help="default: the best")
    add("--threads", type=int, default=physical_cpus())
    add("--repeats", type=int, default=7)
    options = parser.parse_args()
    limits = measure_limits(options.threads, options.instruction_set)
    bench = Bench(limits, options.threads, options.repeats)
    print(f"{limits}\n\n{'':44}{'µs':>9}{'limit':>7}{'stock':>7}{'mapped':>7}")
    for type_name in options.types:
        for tokens in options.tokens:
            title = f"{type_name}, {_ROWS} by {_COLUMNS}, times {tokens}"
            print(f"{title:44}{bench.product(type_name, tokens)}", flush=True)
    for type_name in options.caches:
        for shape in _ATTENTION_SHAPES:
            title = f"{type_name} cache, {shape.name}"
            print(f"{title:44}{bench.attention(shape, type_name)}", flush=True)


if __name__ == "__main__":
    main()
