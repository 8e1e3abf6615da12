"""The devices that this build of llama.cpp can compute on.

Listing them is free. Asking one for its memory opens it, which on CUDA takes hundreds of megabytes
of it for as long as the process lives.
"""

import platform
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from typing import NamedTuple

from caravan.llama.errors import OptionError
from caravan.llama.library import ggml, initialise, lib

DISCRETE, INTEGRATED = 1, 2  # ggml's types of GPU


class DeviceMemory(NamedTuple):
    free_bytes: int  # for a CPU, `host.available_memory_bytes` is the figure to trust
    total_bytes: int


@dataclass(frozen=True)
class Device:
    pointer: int  # a ggml_backend_dev_t
    name: str
    description: str
    backend: str  # such as CUDA, Vulkan or MTL
    kind: int
    splits_rows: bool  # whether `split_mode` may be row

    @classmethod
    def at(cls, pointer: int) -> "Device":
        registry = ggml("ggml_backend_dev_backend_reg", c_void_p, c_void_p)(pointer)
        find = ggml("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
        return cls(
            pointer,
            name=_text("ggml_backend_dev_name", pointer),
            description=_text("ggml_backend_dev_description", pointer),
            backend=_text("ggml_backend_reg_name", registry),
            kind=ggml("ggml_backend_dev_type", c_int, c_void_p)(pointer),
            splits_rows=bool(find(registry, b"ggml_backend_split_buffer_type")),
        )

    @property
    def is_gpu(self) -> bool:
        return self.kind in (DISCRETE, INTEGRATED)

    @property
    def is_unified(self) -> bool:
        """Whether its memory is the host's. Metal calls Apple's own GPUs discrete."""
        return self.kind == INTEGRATED or (self.backend, platform.machine()) == ("MTL", "arm64")

    def memory(self) -> DeviceMemory:
        free, total = c_size_t(), c_size_t()
        ask = ggml("ggml_backend_dev_memory", None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))
        ask(self.pointer, byref(free), byref(total))
        return DeviceMemory(free.value, total.value)


def list_devices() -> list[Device]:
    initialise()
    count = ggml("ggml_backend_dev_count", c_size_t)()
    return [Device.at(ggml("ggml_backend_dev_get", c_void_p, c_size_t)(n)) for n in range(count)]


def list_gpus() -> list[Device]:
    """The GPUs to use: no integrated one beside a discrete one, and none through two backends."""
    gpus = [device for device in list_devices() if device.is_gpu]
    gpus = [gpu for gpu in gpus if gpu.kind == DISCRETE] or gpus
    first_backend = {gpu.description: gpu.backend for gpu in reversed(gpus)}
    return [gpu for gpu in gpus if first_backend[gpu.description] == gpu.backend]


def gpus_named(names: Sequence[str] | None) -> list[Device]:
    """None stands for all that are worth using."""
    if names is None:
        return list_gpus()
    known = {device.name.lower(): device for device in list_devices() if device.is_gpu}
    if unknown := [name for name in names if name.lower() not in known]:
        offered = ", ".join(device.name for device in known.values()) or "none"
        raise OptionError(f"devices: there is no GPU {unknown[0]}; llama.cpp has {offered}")
    return [known[name] for name in dict.fromkeys(map(str.lower, names))]


def gpus_given(ids: Sequence[int | str]) -> list[Device]:
    """The GPUs that Ray gave an actor. It hides the others from CUDA and ROCm, but from no more."""
    gpus = list_gpus()
    if len(gpus) <= len(ids) or not all(str(id).isdecimal() and int(id) < len(gpus) for id in ids):
        return gpus[: len(ids)]
    return [gpus[int(id)] for id in ids]


def system_info() -> str:
    """The backends and vector instructions in this build."""
    initialise()
    return str(lib.llama_print_system_info(), errors="replace").strip()


def _text(function: str, pointer: int) -> str:
    return str(ggml(function, c_char_p, c_void_p)(pointer), errors="replace")
