"""Loads the compiled kernels into a process that has llama.cpp, if it is the build that we know."""

import ctypes
import weakref
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from importlib.util import find_spec
from typing import Any, Self

from caravan.kernels import build
from caravan.kernels.ggml import Ggml

INSTRUCTION_SETS = ("AVX-512 VNNI", "AVX-VNNI", "AVX2")  # the best first
UNSUPPORTED_PLATFORM = "Caravan's kernels are for Linux on x86-64"
UNSUPPORTED_CPU = "Caravan's kernels need AVX2, which this CPU lacks"

# src/ggml_abi.h describes this build. Its commit is unknown where it was built without git.
_GGML_VERSION = "1.0.0"
_GGML_COMMITS = ("f5e6915", "unknown")
_OPS = {28: "MUL_MAT", 29: "MUL_MAT_ID", 71: "FLASH_ATTN_EXT"}
_TENSOR_OVERHEAD_BYTES = 368

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "caravan_source_digest": (c_char_p,),
    "caravan_kernel_set": (c_void_p, c_char_p),
    "caravan_install": (c_bool, c_void_p, c_void_p, c_void_p),
    "caravan_packed_buffer_type": (c_void_p,),
    "caravan_open": (c_void_p, c_void_p, c_bool, c_bool),
    "caravan_close": (None, c_void_p),
    "caravan_enter": (None, c_void_p),
    "caravan_add_memory": (None, c_void_p, c_void_p),
    "caravan_sample": (None, c_void_p, c_char_p, c_int, c_void_p, c_void_p, c_int),
    "caravan_read_memory": (c_double, c_void_p, c_void_p, c_size_t),
    "caravan_multiply_int8": (c_double, c_void_p, c_int64),
    "caravan_multiply_floats": (c_double, c_void_p, c_int64),
}


class NoKernelsError(Exception):
    """Why this process must use llama.cpp's own kernels."""


class Kernels:
    """Make one in a process, before its first model loads."""

    def __init__(self, libllama: ctypes.CDLL) -> None:
        self.ggml = ggml = Ggml(libllama)
        self.library = library = open_library()
        self.instruction_sets = instruction_sets(library)
        _check_build(ggml)
        in_backend = ggml.cpu_function("ggml_backend_set_n_threads")
        if not library.caravan_install(libllama._handle, in_backend, ggml.cpu_device):
            raise NoKernelsError("this build of llama.cpp does not export what they plug into")
        self.packed_buffer_type: int = library.caravan_packed_buffer_type()
        # llama.cpp reads its list of buffer types once, so ours is missing if it came too late.
        offered = ggml.extra_buffer_types()
        self.can_pack = "CPU_CARAVAN" in offered
        self.has_amx = "AMX" in offered


class Dispatcher:
    """Within `with`, what this thread has llama.cpp load or compute goes to our kernels.

    It serves one context, and so one thread at a time.
    """

    def __init__(
        self,
        kernels: Kernels,
        instruction_set: str,
        *,
        multiplies: bool = True,
        releases_source: bool = False,
    ) -> None:
        """`releases_source` lets it drop the pages of a mapped file that it has packed."""
        self._library = library = kernels.library
        table = kernels.instruction_sets[instruction_set]
        self._pointer = library.caravan_open(table, multiplies, releases_source)
        # A daemon thread may still be decoding at exit.
        weakref.finalize(self, library.caravan_close, self._pointer).atexit = False

    def add_memory(self, memory: int | None) -> None:
        """Let attention order the cells of a `llama_memory_t` by position."""
        self._library.caravan_add_memory(self._pointer, memory)

    def __enter__(self) -> Self:
        self._library.caravan_enter(self._pointer)
        return self

    def __exit__(self, *_: object) -> None:
        self._library.caravan_enter(None)


def open_library() -> ctypes.CDLL:
    if not build.is_supported_platform():
        raise NoKernelsError(UNSUPPORTED_PLATFORM)
    spec = find_spec(build.LIBRARY)
    if spec is None:
        raise NoKernelsError("Caravan was installed without its kernels")
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        raise NoKernelsError(f"Caravan's kernels do not load: {error}") from None
    library.caravan_source_digest.restype = c_char_p
    if library.caravan_source_digest().decode() != build.source_digest():
        raise NoKernelsError("the kernels' source has changed since they were built")
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def instruction_sets(library: ctypes.CDLL) -> dict[str, int]:
    """The table of kernels for each that this CPU can run, the best first."""
    found = {name: library.caravan_kernel_set(name.encode()) for name in INSTRUCTION_SETS}
    if not any(found.values()):
        raise NoKernelsError(UNSUPPORTED_CPU)
    return {name: table for name, table in found.items() if table}


def _check_build(ggml: Ggml) -> None:
    version, commit = ggml.version().decode(), ggml.commit().decode()
    if not (
        version == _GGML_VERSION
        and commit.startswith(_GGML_COMMITS)
        and ggml.tensor_overhead() == _TENSOR_OVERHEAD_BYTES
        and all(ggml.op_name(number).decode() == name for number, name in _OPS.items())
    ):
        raise NoKernelsError(f"ggml {version} ({commit}) is not the build that Caravan knows")
    if not ggml.cpu_device:
        raise NoKernelsError("llama.cpp has loaded no CPU backend")
