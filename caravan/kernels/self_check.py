"""A few milliseconds' comparison of each kernel with llama.cpp's own, before any is trusted."""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
from numpy.typing import NDArray

from caravan.kernels.ggml import WEIGHT_TYPES, Graph
from caravan.kernels.loader import Dispatcher, Kernels, NoKernelsError

# Of the result's norm. The two sides round their inputs to eight bits in different ways.
_TOLERANCE = 0.03
_ROWS, _COLUMNS, _TOKENS = 35, 256, 31  # whole panels and tiles, and a part of each
_CELLS, _HEADS, _HEAD_SIZE = 300, 4, 64

# Adds an op to a graph, with weights in the given buffer type, and returns its result.
_Case = Callable[[Graph, int | None], int]


def check(kernels: Kernels, instruction_set: str) -> None:
    """Raises NoKernelsError, which names the first kernel that is wrong."""
    cases = {f"the {name} product": _product(kernels, name) for name in WEIGHT_TYPES}
    cases |= {f"attention on {name}": _attention(kernels, name) for name in ("F16", "Q8_0")}
    dispatcher = Dispatcher(kernels, instruction_set)
    for name, case in cases.items():
        results = []
        for chosen, buffers in (nullcontext(), None), (dispatcher, kernels.packed_buffer_type):
            with chosen, Graph(kernels.ggml, threads=1) as graph:
                result = case(graph, buffers)
                graph.compute(result)
                results.append(graph.read(result))
        theirs, ours = results
        if not np.linalg.norm(ours - theirs) <= _TOLERANCE * np.linalg.norm(theirs):
            raise NoKernelsError(f"{name} failed its self-check with {instruction_set}")


def _normal(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _product(kernels: Kernels, type_name: str) -> _Case:
    weights = kernels.ggml.encode(_normal(_ROWS, _COLUMNS), type_name)
    inputs = _normal(_TOKENS, _COLUMNS)
    return lambda graph, buffers: graph.op(
        "mul_mat", graph.tensor(weights, type_name, _COLUMNS, buffers), graph.tensor(inputs)
    )


def _attention(kernels: Kernels, type_name: str) -> _Case:
    queries = _normal(_HEADS, 5, _HEAD_SIZE)
    cache = kernels.ggml.encode(_normal(2, _HEADS // 2, _CELLS, _HEAD_SIZE), type_name)
    mask = np.where(_normal(5, _CELLS) > 0, 0, -np.inf).astype(np.float16)

    def add(graph: Graph, _: int | None) -> int:
        keys, values = (graph.tensor(half, type_name, _HEAD_SIZE) for half in cache)
        tensors = graph.tensor(queries), keys, values, graph.tensor(mask, "F16")
        return graph.op("flash_attn_ext", *tensors, _HEAD_SIZE**-0.5, 0, 0)

    return add
