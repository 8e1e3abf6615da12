"""Just enough of ggml's public API to run one op: for the self-check, timings and tests."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cached_property
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

WEIGHT_TYPES = {
    "F32": 0,
    "F16": 1,
    "BF16": 30,
    "Q4_0": 2,
    "Q5_0": 6,
    "Q8_0": 8,
    "Q4_K": 12,
    "Q5_K": 13,
    "Q6_K": 14,
    "IQ4_NL": 20,
    "IQ4_XS": 23,
    "MXFP4": 39,
}
GGML_TYPES = WEIGHT_TYPES | {"Q4_1": 3, "Q5_1": 7, "I32": 26}
_CPU_DEVICE, _WEIGHTS_USAGE = 0, 1
_CONTEXT_BYTES = 1 << 20


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "commit": (c_char_p,),
    "op_name": (c_char_p, c_int),
    "tensor_overhead": (c_size_t,),
    "row_size": (c_size_t, c_int, c_int64),
    "nbytes": (c_size_t, _P),
    "quantize_chunk": (c_size_t, c_int, _P, _P, c_int64, c_int64, c_int64, _P),
    "init": (_P, _InitParams),
    "free": (None, _P),
    "new_tensor": (_P, _P, c_int, c_int, POINTER(c_int64)),
    "new_graph": (_P, _P),
    "build_forward_expand": (None, _P, _P),
    "permute": (_P, _P, _P, c_int, c_int, c_int, c_int),
    "get_rows": (_P, _P, _P, _P),
    "mul_mat": (_P, _P, _P, _P),
    "mul_mat_id": (_P, _P, _P, _P, _P),
    "flash_attn_ext": (_P, *[_P] * 5, *[c_float] * 3),
    "flash_attn_ext_rows": (_P, *[_P] * 6, *[c_float] * 3),
    "flash_attn_ext_add_sinks": (None, _P, _P),
    "backend_dev_by_type": (_P, c_int),
    "backend_dev_backend_reg": (_P, _P),
    "backend_dev_init": (_P, _P, _P),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_dev_buffer_type": (_P, _P),
    "backend_buft_get_alloc_size": (c_size_t, _P, _P),
    "backend_buft_name": (c_char_p, _P),
    "backend_buft_alloc_buffer": (_P, _P, c_size_t),
    "backend_buffer_get_base": (_P, _P),
    "backend_buffer_set_usage": (None, _P, c_int),
    "backend_buffer_free": (None, _P),
    "backend_tensor_alloc": (c_int, _P, _P, _P),
    "backend_view_init": (c_int, _P),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, _P, _P),
    "backend_free": (None, _P),
}


class Ggml:
    """`ggml_NAME` is the method NAME, found through libllama so that it is the copy in use."""

    def __init__(self, libllama: ctypes.CDLL) -> None:
        self._libllama = libllama

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _SIGNATURES:
            raise AttributeError(f"no signature is listed for ggml_{name}")
        function = ctypes.CFUNCTYPE(*_SIGNATURES[name])((f"ggml_{name}", self._libllama))
        setattr(self, name, function)
        return function

    @cached_property
    def cpu_device(self) -> int | None:
        device: int | None = self.backend_dev_by_type(_CPU_DEVICE)
        return device

    def cpu_function(self, name: str) -> int:
        registry = self.backend_dev_backend_reg(self.cpu_device)
        return int(self.backend_reg_get_proc_address(registry, name.encode()))

    def extra_buffer_types(self) -> dict[str, int]:
        """Those that llama.cpp offers weights to, by name."""
        address = self.cpu_function("ggml_backend_dev_get_extra_bufts")
        array = ctypes.CFUNCTYPE(POINTER(_P), _P)(address)(self.cpu_device)
        found = takewhile(bool, (array[index] for index in count()))
        return {self.backend_buft_name(each).decode(): each for each in found}

    def encode(self, values: NDArray[Any], type_name: str) -> NDArray[np.uint8]:
        """The bytes of each row, as a GGUF of that type has them."""
        floats, columns = np.ascontiguousarray(values, np.float32), values.shape[-1]
        kind = GGML_TYPES[type_name]
        rows = np.empty((*values.shape[:-1], self.row_size(kind, columns)), np.uint8)
        source, count = floats.ctypes.data, floats.size // columns
        self.quantize_chunk(kind, source, rows.ctypes.data, 0, count, columns, None)
        return rows


class Graph(ExitStack):
    """Tensors, and ops on them. Shapes are in numpy's order, the reverse of ggml's."""

    def __init__(self, ggml: Ggml, threads: int, gpu: int | None = None) -> None:
        super().__init__()
        self._ggml = ggml
        self._context = ggml.init(_InitParams(_CONTEXT_BYTES, None, True))
        self.callback(ggml.free, self._context)
        self._backend = ggml.backend_dev_init(gpu or ggml.cpu_device, None)
        self.callback(ggml.backend_free, self._backend)
        self._buffer_type = ggml.backend_dev_buffer_type(gpu or ggml.cpu_device)
        if not gpu:
            set_threads = ggml.cpu_function("ggml_backend_set_n_threads")
            ctypes.CFUNCTYPE(None, _P, c_int)(set_threads)(self._backend, threads)
        self._graph = ggml.new_graph(self._context)

    def tensor(
        self,
        data: NDArray[Any],
        type_name: str = "F32",
        columns: int | None = None,
        buffer_type: int | None = None,
    ) -> int:
        """`data` has the tensor's bytes. If they are encoded, `columns` is a row's true length."""
        data = np.ascontiguousarray(data)
        shape = (c_int64 * data.ndim)(columns or data.shape[-1], *data.shape[-2::-1])
        tensor: int = self._ggml.new_tensor(self._context, GGML_TYPES[type_name], data.ndim, shape)
        if data.nbytes != self._ggml.nbytes(tensor):
            raise ValueError(f"{data.nbytes} bytes are not a tensor of that shape in {type_name}")
        self._ggml.backend_buffer_set_usage(self._allocate(tensor, buffer_type), _WEIGHTS_USAGE)
        self._ggml.backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
        return tensor

    def swap_rows_and_heads(self, tensor: int) -> int:
        """The view in which attention takes queries, keys and values."""
        view: int = self._ggml.permute(self._context, tensor, 0, 2, 1, 3)
        self._ggml.backend_view_init(view)
        return view

    def op(self, name: str, *arguments: float) -> int:
        result: int = getattr(self._ggml, name)(self._context, *arguments)
        self._allocate(result)
        return result

    def compute(self, *results: int) -> None:
        for result in results:
            self._ggml.build_forward_expand(self._graph, result)
        if self._ggml.backend_graph_compute(self._backend, self._graph):
            raise RuntimeError("ggml could not compute the graph")

    def read(self, tensor: int, n_values: int | None = None) -> NDArray[np.float32]:
        values = np.empty(n_values or self._ggml.nbytes(tensor) // 4, np.float32)
        self._ggml.backend_tensor_get(tensor, values.ctypes.data, 0, values.nbytes)
        return values

    def _allocate(self, tensor: int, buffer_type: int | None = None) -> int:
        """Each tensor has a buffer of its own, so that a sanitiser sees any read past its end."""
        ggml = self._ggml
        buffer_type = buffer_type or self._buffer_type
        size = ggml.backend_buft_get_alloc_size(buffer_type, tensor)
        buffer: int = ggml.backend_buft_alloc_buffer(buffer_type, size)
        self.callback(ggml.backend_buffer_free, buffer)
        ggml.backend_tensor_alloc(buffer, tensor, ggml.backend_buffer_get_base(buffer))
        return buffer
