"""A GPU that keeps accounts and time, and computes nothing.

llama.cpp really loads onto it, at any size, since its buffers have no memory. Like a real one it
returns from a graph at once, and the time passes when somebody waits for it.
"""

import ctypes
from ctypes import c_int, c_size_t, c_void_p

from caravan.llama import devices
from caravan.llama.ggml_structs import structure_of
from caravan.llama.library import ggml
from caravan.llama.stand_in import StandIn
from tests.support.scripted import Clock

GIB = 1 << 30
BufferTable = structure_of(
    "free_buffer get_base init_tensor memset_tensor set_tensor get_tensor set_tensor_2d"
    " get_tensor_2d cpy_tensor clear reset set_tensor_n get_tensor_n cpy_tensor_n"
)
_KEPT = []  # llama.cpp may free a buffer long after its test


class SimulatedGpu(StandIn):
    def __init__(self, name="GPU0", gib=24, **identity):
        super().__init__(name, int(gib * GIB), **identity)
        _KEPT.append(self)
        self.clock = Clock()
        self.opened = False
        self.next_graph_ms = self._busy_until_ms = 0.0
        self._sizes = {}
        nothing, read = self._constant(0), (c_void_p, c_void_p, c_size_t, c_size_t)
        self._buffer_calls = BufferTable(
            free_buffer=self.callback(self._free, None),
            get_base=self._constant(1 << 40),
            get_tensor=self.callback(self._read, None, *read),
            **dict.fromkeys(("memset_tensor", "set_tensor", "clear"), nothing),
        )
        self.buffer_type.alloc_buffer = self.callback(self._allocate, c_void_p, c_size_t)
        self.backend.graph_compute = self.callback(self._compute, c_int)
        self.backend.synchronize = self.callback(self._wait, None)
        self.backend.get_tensor_async = self.callback(self._zero, None, *read)

    @property
    def used_bytes(self):
        return sum(self._sizes.values())

    def _memory(self, *arguments):
        self.opened = True
        super()._memory(*arguments)

    def _describe(self, *arguments):
        self.opened = True  # on CUDA the properties include the free memory
        super()._describe(*arguments)

    def _allocate(self, buffer_type, size):
        if size > self.free_bytes:
            return None
        make = ggml("ggml_backend_buffer_init", c_void_p, c_void_p, BufferTable, c_void_p, c_size_t)
        buffer = make(buffer_type, self._buffer_calls, None, size)
        self._sizes[buffer] = size
        self.free_bytes -= size
        return buffer

    def _free(self, buffer):
        self.free_bytes += self._sizes.pop(buffer)

    def _read(self, *arguments):
        self._wait(None)
        self._zero(*arguments)

    def _zero(self, _owner, _tensor, data, _offset, size):
        ctypes.memset(data, 0, size)

    def _compute(self, _):
        self._busy_until_ms = max(self._busy_until_ms, self.clock.now_ms) + self.next_graph_ms
        self.next_graph_ms = 0.0
        return 0

    def _wait(self, _):
        self.clock.now_ms = max(self.clock.now_ms, self._busy_until_ms)


def install(monkeypatch, *gpus):
    """Has this process find these GPUs. llama.cpp's own list is left alone: it only grows."""
    others = [device for device in devices.list_devices() if not device.is_gpu]
    monkeypatch.setattr(devices, "list_devices", lambda: [*(g.device for g in gpus), *others])
    return gpus
