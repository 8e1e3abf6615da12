"""The devices that this build of llama.cpp can compute on."""

from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass

from caravan.llama.library import ggml, initialise, lib

_GPU_TYPES = (1, 2)  # dedicated and integrated


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    is_gpu: bool
    free_bytes: int  # for a CPU, `host.available_memory_bytes` is the figure to trust
    total_bytes: int


def supports_gpu() -> bool:
    """Whether llama.cpp was built for a GPU, and sees one."""
    initialise()
    return bool(lib.llama_supports_gpu_offload())


def list_devices() -> list[Device]:
    initialise()
    count = ggml("ggml_backend_dev_count", c_size_t)()
    return [_describe(ggml("ggml_backend_dev_get", c_void_p, c_size_t)(n)) for n in range(count)]


def system_info() -> str:
    """The backends and vector instructions in this build."""
    initialise()
    return str(lib.llama_print_system_info(), errors="replace").strip()


def _describe(device: int) -> Device:
    free, total = c_size_t(), c_size_t()
    memory = ggml("ggml_backend_dev_memory", None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))
    memory(device, byref(free), byref(total))
    return Device(
        name=ggml("ggml_backend_dev_name", c_char_p, c_void_p)(device).decode(),
        description=ggml("ggml_backend_dev_description", c_char_p, c_void_p)(device).decode(),
        is_gpu=ggml("ggml_backend_dev_type", c_int, c_void_p)(device) in _GPU_TYPES,
        free_bytes=free.value,
        total_bytes=total.value,
    )
