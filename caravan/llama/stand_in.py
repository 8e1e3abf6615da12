"""A GPU that is not there, on which llama.cpp can lay out a model that it does not load.

It implements ggml's backend interface, with only the calls that measuring makes.
"""

import ctypes
import math
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

from caravan.llama.devices import DISCRETE, Device
from caravan.llama.ggml_structs import (
    BackendTable,
    BufferTypeTable,
    DeviceTable,
    GgmlTensor,
    structure_of,
)
from caravan.llama.library import ggml, initialise

_ALIGNMENT_BYTES = 128  # CUDA's
_LEAST_BATCH_TO_BORROW = 32
_API_VERSION = 3
_F16 = 1


_Registry = structure_of(
    "api_version get_name get_device_count get_device get_proc_address context"
)


class _Properties(ctypes.Structure):
    _fields_ = (
        *(("name", c_void_p), ("description", c_void_p), ("free", c_size_t), ("total", c_size_t)),
        *(("type", c_int), ("device_id", c_void_p), ("is_async", c_bool), ("host_buffer", c_bool)),
        *(("from_host_pointer", c_bool), ("events", c_bool), ("mmap_support", c_bool)),
    )


def _size_with_scratch(_: int, address: int) -> int:
    """CUDA's flash attention keeps an f16 copy of any other type of K and V behind its result."""
    tensor = GgmlTensor.from_address(address)
    size: int = ggml("ggml_nbytes", c_size_t, c_void_p)(address)
    if ggml("ggml_op_name", c_char_p, c_int)(tensor.op) == b"FLASH_ATTN_EXT":
        caches = map(GgmlTensor.from_address, tensor.sources[1:])
        size += sum(2 * math.prod(cached.shape) for cached in caches if cached.type != _F16)
    return size


def _borrows_weights(_: int, pointer: Any) -> bool:
    """CUDA's rule for when an op on the host's weights is worth copying them for."""
    tensor = pointer[0]
    _, rows, matrices, stacks = tensor.shape
    by_op = {b"GET_ROWS": 0, b"MUL_MAT": rows, b"MUL_MAT_ID": matrices, b"ROPE": matrices}
    op = ggml("ggml_op_name", c_char_p, c_int)(tensor.op)
    return bool(by_op.get(op, rows * matrices * stacks) >= _LEAST_BATCH_TO_BORROW)


class StandIn:
    """It takes every op, as CUDA nearly does. It must outlive the models that use it."""

    def __init__(self, name: str, size_bytes: int, backend: str = "CUDA", kind: int = DISCRETE):
        initialise()
        self.free_bytes = self.size_bytes = size_bytes
        self._kind = kind
        self._kept: list[object] = []
        self._name, backend_name = self._text(name), self._text(backend)
        self.registry = _Registry(_API_VERSION, self._constant(backend_name))
        self.buffer_type, self.backend, self.structure = (
            BufferTypeTable(),
            BackendTable(),
            DeviceTable(),
        )
        here, buffers = ctypes.addressof(self.structure), ctypes.addressof(self.buffer_type)
        for part in (self.buffer_type, self.backend, self.structure):
            part.get_name = self._constant(self._name)
        self.buffer_type.device = self.backend.device = here
        self.buffer_type.get_alignment = self._constant(_ALIGNMENT_BYTES)
        self.buffer_type.get_alloc_size = self.callback(_size_with_scratch, c_size_t, c_void_p)
        self.buffer_type.alloc_buffer = self.backend.free = self._constant(0)
        self.backend.guid = self._text("stand-in device.")  # sixteen bytes
        device = self.structure
        device.reg = ctypes.addressof(self.registry)
        device.get_description = device.get_name
        device.get_type = self._constant(kind)
        device.init_backend = self._constant(ctypes.addressof(self.backend))
        device.get_buffer_type = self._constant(buffers)
        device.supports_op = self._constant(1)
        device.offload_op = self.callback(_borrows_weights, c_bool, POINTER(GgmlTensor))
        device.supports_buft = self.callback(lambda _, other: other == buffers, c_bool, c_void_p)
        device.get_memory = self.callback(self._memory, None, POINTER(c_size_t), POINTER(c_size_t))
        device.get_props = self.callback(self._describe, None, POINTER(_Properties))
        self.device = Device.at(here)

    def callback(self, function: Callable[..., object], result: Any, *arguments: Any) -> int | None:
        """The address of a C function that takes the object itself, and then `arguments`."""
        self._kept.append(native := CFUNCTYPE(result, c_void_p, *arguments)(function))
        return ctypes.cast(native, c_void_p).value

    def _constant(self, value: int) -> int | None:
        return self.callback(lambda _: value, c_size_t)

    def _text(self, text: str) -> int:
        self._kept.append(buffer := ctypes.create_string_buffer(text.encode()))
        return ctypes.addressof(buffer)

    def _memory(self, _: int, free: Any, total: Any) -> None:
        free[0], total[0] = self.free_bytes, self.size_bytes

    def _describe(self, _: int, found: Any) -> None:
        sizes = self.free_bytes, self.size_bytes
        found[0] = _Properties(self._name, self._name, *sizes, self._kind, mmap_support=True)


@cache
def _stand_in(index: int, size_bytes: int) -> StandIn:
    return StandIn(f"GPU{index}", size_bytes)


def stand_ins(sizes_bytes: list[int]) -> list[Device]:
    return [_stand_in(index, size).device for index, size in enumerate(sizes_bytes)]
