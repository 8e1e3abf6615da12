"""Structures of ggml.h and ggml-backend-impl.h, for which llama-cpp-python has no bindings."""

import ctypes
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any


def structure_of(words: str) -> Any:
    """Every member of these is one word wide."""
    members = [(name, c_void_p) for name in words.split()]
    return type("Structure", (ctypes.Structure,), {"_fields_": members})


BufferTypeTable = structure_of(
    "get_name alloc_buffer alloc_buffer_n get_alignment get_max_size get_alloc_size"
    " get_alloc_size_n is_host device context"
)
DeviceTable = structure_of(
    "get_name get_description get_memory get_type get_props init_backend get_buffer_type"
    " get_host_buffer_type buffer_from_host_ptr supports_op supports_buft offload_op"
    " event_new event_free event_synchronize reg context"
)
BackendTable = structure_of(
    "guid get_name free set_tensor_async get_tensor_async set_tensor_2d_async get_tensor_2d_async"
    " cpy_tensor_async synchronize graph_plan_create graph_plan_free graph_plan_update"
    " graph_plan_compute graph_compute event_record event_wait graph_optimize device context"
)


class GgmlTensor(ctypes.Structure):
    """Only the start of a `ggml_tensor`, so it is never allocated here."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("shape", c_int64 * 4),
        ("strides", c_size_t * 4),
        ("op", c_int),
        ("parameters_and_flags", c_int * 17),
        ("sources", c_void_p * 3),
    )
