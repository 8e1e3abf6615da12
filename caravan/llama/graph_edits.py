"""Changes single nodes of the graphs that llama.cpp builds for a slice.

ggml shows each new graph to its backends' `graph_optimize` before it allocates it. An edit made
there costs nothing at each node, as `cb_eval` would, and lasts for as long as the graph is reused.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_float, c_int, c_void_p
from functools import cache
from itertools import count
from typing import Protocol

from caravan.llama.ggml_structs import BackendTable, GgmlTensor
from caravan.llama.library import ggml

_Optimize = CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)
_MOST_NODES_AFTER_LAYERS = 12


class GraphEdit(Protocol):
    was_made: bool

    def __call__(self, nodes: Sequence[int]) -> None:
        """Takes the addresses of the nodes that one backend is to compute in a row."""


class SkipOutputNorm:
    """Multiplies by one in place of the output norm, so embeddings are the last layer's output."""

    def __init__(self, layers: int) -> None:
        self._source = f"l_out-{layers - 1}".encode()
        self.was_made = False

    def __call__(self, nodes: Sequence[int]) -> None:
        for node in map(GgmlTensor.from_address, nodes[-_MOST_NODES_AFTER_LAYERS:]):
            # A copy from another backend is named BACKEND#NAME#NUMBER.
            if node.op == _op("RMS_NORM") and self._source in _name(node.sources[0]).split(b"#"):
                node.op = _op("SCALE")
                _factor_and_bias(node)[:] = [1.0, 0.0]
                self.was_made = True


class ReplaceScale:
    """Wherever the graph multiplies by one constant, it multiplies by another."""

    def __init__(self, old: float, new: float) -> None:
        self._old, self._new = old, new
        self.was_made = False

    def __call__(self, nodes: Sequence[int]) -> None:
        scale = _op("SCALE")
        for node in map(GgmlTensor.from_address, nodes):
            if node.op == scale and (numbers := _factor_and_bias(node))[0] == self._old:
                numbers[0] = self._new
                self.was_made = True


class GraphEditor:
    """Edits every later graph of a context. It must live for as long as that decodes."""

    def __init__(self, context: int, edits: Sequence[GraphEdit]) -> None:
        self.edits = edits
        self._callbacks = []
        # The scheduler is made anew at times, but always over the same backends.
        scheduler = ggml("_ZNK13llama_context9get_schedEv", c_void_p, c_void_p)(context)
        backend_at = ggml("ggml_backend_sched_get_backend", c_void_p, c_void_p, c_int)
        backends = ggml("ggml_backend_sched_get_n_backends", c_int, c_void_p)(scheduler)
        for index in range(backends if edits else 0):
            table = BackendTable.from_address(backend_at(scheduler, index))
            self._callbacks.append(callback := _Optimize(_before(table.graph_optimize, edits)))
            table.graph_optimize = ctypes.cast(callback, c_void_p).value


def _before(own: int | None, edits: Sequence[GraphEdit]) -> Callable[[int, int, int], None]:
    """`own` is the backend's `graph_optimize`, if it has one."""
    nodes_of = ggml("ggml_graph_nodes", POINTER(c_void_p), c_void_p)
    size_of = ggml("ggml_graph_n_nodes", c_int, c_void_p)

    def optimize(backend: int, graph: int, parameters: int) -> None:
        nodes = nodes_of(graph)[: size_of(graph)]
        for edit in edits:
            edit(nodes)
        if own:
            _Optimize(own)(backend, graph, parameters)

    return optimize


@cache
def _op(name: str) -> int:
    name_of = ggml("ggml_op_name", c_char_p, c_int)
    return next(number for number in count() if name_of(number) == name.encode())


def _name(tensor: int) -> bytes:
    return bytes(ggml("ggml_get_name", c_char_p, c_void_p)(tensor))


def _factor_and_bias(node: GgmlTensor) -> "ctypes.Array[c_float]":
    return (c_float * 2).from_buffer(node.parameters_and_flags)
