"""llama.cpp's process-wide state: its backends, its log, and functions that lack a binding."""

import ctypes
import importlib
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from llama_cpp import llama_cpp

from caravan.kernels import self_check
from caravan.kernels.loader import Kernels, NoKernelsError
from caravan.llama.errors import LoadError

# Untyped on purpose: the bindings' annotations describe ctypes values that they never return.
lib: Any = llama_cpp

_logger = logging.getLogger("caravan.llama")
_LEVEL_WARNING, _LEVEL_ERROR, _LEVEL_CONTINUED = 3, 4, 5
_MOST_WARNINGS = 50
_start_lock = threading.Lock()


class _ThreadLog(threading.local):
    """llama.cpp logs on the thread that called it, so each caller sees only its own errors."""

    def __init__(self) -> None:
        self.level = 0
        self.quiet = False
        self.errors: deque[str] = deque(maxlen=4)


_log = _ThreadLog()
_warning_sinks: list[Callable[[str], None]] = []
_warned: set[str] = set()


def initialise() -> None:
    """Route llama.cpp's log to the `caravan.llama` logger and start its backends, once."""
    with _start_lock:
        _start()


def installed_kernels() -> Kernels | str:
    """Caravan's kernels, or why this process cannot use them."""
    initialise()
    with _start_lock:
        return _install_kernels()


def on_warning(sink: Callable[[str], None]) -> None:
    """From now on `sink` gets llama.cpp's warnings, each once, in place of any earlier sink."""
    _warning_sinks[:] = [sink]
    _warned.clear()


@contextmanager
def quietly() -> Iterator[None]:
    """Keeps back all but this thread's errors, while a model or a context is only measured."""
    before, _log.quiet = _log.quiet, True
    try:
        yield
    finally:
        _log.quiet = before


def forget_errors() -> None:
    _log.errors.clear()


def explain(message: str) -> str:
    """The message, followed on the same line by this thread's errors since `forget_errors`."""
    causes = "; ".join(_log.errors)
    forget_errors()
    return f"{message}: {causes}" if causes else message


@cache
def ggml(name: str, result: Any, *arguments: Any) -> Any:
    """A function of ggml, found through libllama so that it is the copy which libllama uses."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, lib._lib))


@cache
def mtmd_library() -> Any:
    """libmtmd's bindings, untyped like `lib`, with its log routed like llama.cpp's."""
    initialise()
    try:
        mtmd = importlib.import_module("llama_cpp.mtmd_cpp")
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise LoadError(
            f"images and audio need libmtmd, which this build of llama.cpp lacks ({error}); "
            "build it again with `uv sync --reinstall-package llama-cpp-python`, or install "
            "llama-cpp-python again with --no-cache-dir and without -DLLAVA_BUILD=OFF; "
            "--no-mmproj serves text only"
        ) from None
    mtmd.mtmd_helper_log_set(_callback, None)
    return mtmd


def _record(level: int, text: bytes, _: object) -> None:
    if level != _LEVEL_CONTINUED:
        _log.level = level
    if _log.quiet and _log.level != _LEVEL_ERROR:
        return
    if line := " ".join(text.decode(errors="replace").split()):
        _logger.debug("%s", line)
        if _log.level == _LEVEL_ERROR:
            _log.errors.append(line)
        elif level == _LEVEL_WARNING and line not in _warned and len(_warned) < _MOST_WARNINGS:
            for sink in _warning_sinks:
                _warned.add(line)
                sink(line)


_callback = lib.llama_log_callback(_record)


@cache
def _start() -> None:
    lib.llama_log_set(_callback, None)
    # A build with GGML_BACKEND_DL keeps its backends beside libllama, where it does not look.
    if not ggml("ggml_backend_reg_count", ctypes.c_size_t)():
        folder = os.path.dirname(lib._lib._name)
        ggml("ggml_backend_load_all_from_path", None, ctypes.c_char_p)(os.fsencode(folder))
    lib.llama_backend_init()


@cache
def _install_kernels() -> Kernels | str:
    try:
        kernels = Kernels(lib._lib)
        self_check.check(kernels, next(iter(kernels.instruction_sets)))
    except NoKernelsError as error:
        return str(error)
    return kernels
