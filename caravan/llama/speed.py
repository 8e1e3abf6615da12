"""How much a device can hold of a model, and how fast it is, before any of the model is there."""

import math
import socket
import time
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np

from caravan.cluster.specs import EngineSpec
from caravan.cluster.stages.division import LayerTable, StageDevice
from caravan.kernels.ggml import Ggml, Graph
from caravan.llama.backend import find_room
from caravan.llama.devices import Device, list_devices
from caravan.llama.fitting import usable_bytes
from caravan.llama.kernels import choose_kernels
from caravan.llama.library import initialise, lib

_TYPE, _BLOCK_VALUES = "Q4_K", 256  # that of most weights in most files
_BATCH_TOKENS = 16
_ROWS_ENCODED = 64
_HOST_MATRIX_BYTES, _GPU_MATRIX_BYTES = 16 << 20, 128 << 20  # more than their caches usually keep
_TIMING_S = 0.3


def measure_device(spec: EngineSpec, table: LayerTable) -> StageDevice:
    """It opens the spec's GPUs, which on CUDA takes some of their memory until the process ends."""
    initialise()
    room = find_room(spec)
    if not room.cards:
        return StageDevice(room.host_bytes, _ms_per_gb(spec, table.width, None), _cores(spec))
    sizes = [usable_bytes(spec, card) for card in room.cards]
    timings = [_ms_per_gb(spec, table.width, card.device) for card in room.cards]
    # Several GPUs divide the layers by their memory, and work one after another.
    ms_per_gb = float(np.average(timings, weights=np.maximum(sizes, 1)))
    return StageDevice(sum(sizes), ms_per_gb, ", ".join(c.device.description for c in room.cards))


def _cores(spec: EngineSpec) -> str:
    """A CPU whose model ggml cannot name, as on ARM Linux, is like no other machine's."""
    model = next(device.description for device in list_devices() if device.name == "CPU")
    return f"{spec.threads} threads of {socket.gethostname() if model == 'CPU' else model}"


def _ms_per_gb(spec: EngineSpec, width: int, gpu: Device | None) -> float:
    """Times a product with one large matrix, on the kernels that the model would use."""
    ggml, random = Ggml(lib._lib), np.random.default_rng(0)
    columns = math.ceil(width / _BLOCK_VALUES) * _BLOCK_VALUES
    rows = ggml.encode(random.normal(size=(_ROWS_ENCODED, columns)), _TYPE)
    copies = math.ceil((_GPU_MATRIX_BYTES if gpu else _HOST_MATRIX_BYTES) / rows.nbytes)
    kernels = choose_kernels(spec.model_options.get("kernels", "auto"))
    threads = spec.context_options.get("n_threads", spec.threads)
    with (
        nullcontext() if gpu else kernels.computing(None),
        Graph(ggml, threads, gpu.pointer if gpu else None) as graph,
    ):
        buffer_type = None if gpu else kernels.packed_buffer_type
        matrix = graph.tensor(np.tile(rows, (copies, 1)), _TYPE, columns, buffer_type)
        batch = graph.tensor(random.normal(size=(_BATCH_TOKENS, columns)).astype(np.float32))
        product = graph.op("mul_mat", matrix, batch)

        def multiply() -> None:
            graph.compute(product)
            graph.read(product, n_values=1)  # a remote device may only have queued the work

        multiply()
        # This thread shares a CPU's work, so its own time leaves out other programs' turns.
        clock = time.perf_counter if gpu else time.thread_time
        return 1000 * _least_s(multiply, clock) / (copies * rows.nbytes / 1e9)


def _least_s(run: Callable[[], None], clock: Callable[[], float]) -> float:
    """The fastest run is the one that other programs disturbed least."""
    least, deadline = math.inf, time.perf_counter() + _TIMING_S
    while time.perf_counter() < deadline or least == math.inf:
        started = clock()
        run()
        least = min(least, clock() - started)
    return least
