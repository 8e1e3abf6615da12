"""What `caravan doctor` finds out about this machine, and what it makes of that."""

import contextlib
import json
import os
import platform
import re
import resource
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from caravan.config.keys import KEYS_VARIABLE, keys_in_environment
from caravan.deploy.llama_build import LLAMA_PACKAGE, pinned_version, rebuild_command
from caravan.deploy.placement.machine import ask_llama
from caravan.errors import UserError
from caravan.kernels.loader import UNSUPPORTED_CPU, UNSUPPORTED_PLATFORM
from caravan.llama import host
from caravan.store.cache import cache_dir
from caravan.store.inventory import list_cached
from caravan.terminal import count, size

_PROBE = """
import json
from caravan.llama.devices import list_devices, list_gpus, system_info
from caravan.llama.kernels import choose_kernels
from caravan.llama.errors import LoadError
from caravan.llama.library import mtmd_library
devices = [
    {"name": d.name, "description": d.description, "is_gpu": d.is_gpu, **d.memory()._asdict()}
    for d in list_devices()
    if not d.is_gpu or d in list_gpus()
]
kernels = choose_kernels("auto")
try:
    has_mtmd = bool(mtmd_library())
except LoadError:
    has_mtmd = False
print(json.dumps([system_info(), devices, kernels.name, kernels.reason, has_mtmd]))
"""
_PROBE_TIMEOUT_S = 60
# The instructions that decide speed: /proc/cpuinfo's name for each, and llama.cpp's.
_INSTRUCTIONS = {
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}
_BACKENDS = {"NVIDIA": "CUDA", "AMD": "HIP", "Apple": "METAL"}
_LEAST_MEMORY_BYTES = 2 * 10**9
_LEAST_DISK_BYTES = 5 * 10**9
_LEAST_OPEN_FILES = 4096


@dataclass(frozen=True)
class Finding:
    check: str
    state: Literal["ok", "warning", "problem"]  # with a problem, `caravan serve` would fail
    detail: str
    fix: str | None = None


@dataclass(frozen=True)
class Facts:
    versions: dict[str, str]
    pinned_version: str  # of llama-cpp-python
    load_error: str  # why llama.cpp does not load, or empty
    build: str
    devices: list[dict[str, Any]]
    kernels: str  # the instruction set of Caravan's, or "stock"
    kernels_reason: str
    has_mtmd: bool
    cpu_flags: frozenset[str]  # empty where the system does not say
    gpu_maker: str  # by the driver, whatever llama.cpp sees; or empty
    cores: int
    total_bytes: int
    available_bytes: int
    open_files: int  # the hard limit, to which a process may raise its own


def examine() -> list[Finding]:
    return [*judge(gather()), _cache(), *_keys()]


def gather() -> Facts:
    versions = {"python": platform.python_version()}
    for package in ("llama-caravan", LLAMA_PACKAGE, "ray"):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "missing"
    flags: list[str] = []
    with contextlib.suppress(OSError):
        flags = re.findall(r"(?m)^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text())
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return Facts(
        versions,
        pinned_version(),
        *_probe(),
        cpu_flags=frozenset(flags[0].split() if flags else ()),
        gpu_maker=_gpu_maker(),
        cores=host.physical_cpus(),
        total_bytes=host.total_memory_bytes(),
        available_bytes=host.available_memory_bytes(),
        open_files=sys.maxsize if hard_limit == resource.RLIM_INFINITY else hard_limit,
    )


def judge(facts: Facts) -> Iterator[Finding]:
    versions = ", ".join(f"{name} {version}" for name, version in facts.versions.items())
    if facts.versions[LLAMA_PACKAGE] == facts.pinned_version:
        yield Finding("versions", "ok", versions)
    else:
        detail = f"{versions}; Caravan needs {LLAMA_PACKAGE} {facts.pinned_version}"
        yield Finding("versions", "problem", detail, _rebuild(facts))
    yield _build(facts)
    if not facts.load_error:
        yield _kernels(facts)
        yield _mtmd(facts)
        yield from _gpus(facts)
    names = [device["description"] for device in facts.devices if device["name"] == "CPU"]
    yield Finding("cpu", "ok", ", ".join([*names, f"{count(facts.cores, 'core')} to use"]))

    memory = f"{size(facts.available_bytes)} free of {size(facts.total_bytes)}"
    if facts.available_bytes >= _LEAST_MEMORY_BYTES:
        yield Finding("memory", "ok", memory)
    else:
        fix = "close other programs, or raise the container's limit: Ray takes 1 GB beside a model"
        yield Finding("memory", "warning", memory, fix)
    if facts.open_files < _LEAST_OPEN_FILES:
        detail = f"at most {facts.open_files}, and each client takes one"
        fix = f"raise the hard limit (ulimit -Hn, or LimitNOFILE) to {_LEAST_OPEN_FILES} or more"
        yield Finding("open files", "warning", detail, fix)


def _build(facts: Facts) -> Finding:
    if facts.load_error:
        return Finding("build", "problem", facts.load_error, _rebuild(facts))
    built = re.findall(r"(\w+) = 1\b", facts.build)
    detail = " ".join(built) or facts.build
    offered = [name for flag, name in _INSTRUCTIONS.items() if flag in facts.cpu_flags]
    absent = [name for name in _INSTRUCTIONS.values() if name in built and name not in offered]
    if absent and facts.cpu_flags:
        detail += f"; this CPU lacks {', '.join(absent)}, so a decode would crash"
        return Finding("build", "problem", detail, _rebuild(facts))
    if unused := [name for name in offered if name not in built]:
        detail += f"; this CPU's {', '.join(unused)} would be faster"
        return Finding("build", "warning", detail, _rebuild(facts))
    return Finding("build", "ok", detail)


def _kernels(facts: Facts) -> Finding:
    detail = f"{facts.kernels}: {facts.kernels_reason}"
    if facts.kernels != "stock" or facts.kernels_reason in (UNSUPPORTED_CPU, UNSUPPORTED_PLATFORM):
        return Finding("kernels", "ok", detail)
    fix = "reinstall Caravan and its pinned llama.cpp, with GCC 11 or Clang 13 or later"
    return Finding("kernels", "warning", f"{detail}; llama.cpp's are about half as fast", fix)


def _mtmd(facts: Facts) -> Finding:
    if facts.has_mtmd:
        return Finding("libmtmd", "ok", "built, for images and audio")
    detail = "missing, so a model that takes images or audio needs --no-mmproj"
    return Finding("libmtmd", "warning", detail, _rebuild(facts))


def _gpus(facts: Facts) -> Iterator[Finding]:
    gpus = [device for device in facts.devices if device["is_gpu"]]
    for gpu in gpus:
        detail = (
            f"{gpu['name']}, {gpu['description']}:"
            f" {size(gpu['free_bytes'])} free of {size(gpu['total_bytes'])}"
        )
        if gpu["free_bytes"] >= gpu["total_bytes"] / 2:
            yield Finding("gpu", "ok", detail)
        else:
            fix = "end what else uses it: the KV cache is sized from what is free"
            yield Finding("gpu", "warning", detail, fix)
    if gpus:
        return
    if not facts.gpu_maker:
        yield Finding("gpu", "ok", "none; models run on the CPU")
        return
    fix = _rebuild(facts)
    if hidden := [name for name in os.environ if re.fullmatch("(CUDA|HIP)_VISIBLE_DEVICES", name)]:
        fix = f"check {hidden[0]}, or {fix}"
    detail = f"this machine has an {facts.gpu_maker} GPU, but llama.cpp uses none"
    yield Finding("gpu", "warning", detail, fix)


def _rebuild(facts: Facts) -> str:
    return f"build it here: {rebuild_command(facts.pinned_version, _BACKENDS.get(facts.gpu_maker))}"


def _probe() -> tuple[str, str, list[dict[str, Any]], str, str, bool]:
    try:
        build, devices, kernels, reason, has_mtmd = json.loads(ask_llama(_PROBE, _PROBE_TIMEOUT_S))
    except UserError as error:
        return str(error), "", [], "", "", False
    return "", build, devices, kernels, reason, has_mtmd


def _gpu_maker() -> str:
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return "Apple"
    if os.path.exists("/dev/nvidiactl") or shutil.which("nvidia-smi"):
        return "NVIDIA"
    return "AMD" if os.path.exists("/dev/kfd") else ""


def _cache() -> Finding:
    folder = cache_dir()
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    fix = "set CARAVAN_CACHE to another folder"
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        return Finding(
            "cache", "warning", f"{folder} cannot be written, so nothing can be pulled", fix
        )
    free_bytes = shutil.disk_usage(existing).free
    models = sum(not (entry.is_projector or entry.is_part) for entry in list_cached())
    detail = f"{folder}: {count(models, 'model')}, {size(free_bytes)} free"
    if free_bytes < _LEAST_DISK_BYTES:
        return Finding("cache", "warning", detail, f"use `caravan models remove`, or {fix}")
    return Finding("cache", "ok", detail)


def _keys() -> Iterator[Finding]:
    try:
        if keys := keys_in_environment():
            yield Finding("keys", "ok", f"{count(len(keys), 'key')} in {KEYS_VARIABLE}")
    except UserError as error:
        yield Finding("keys", "problem", str(error), f"put a key in {KEYS_VARIABLE}, or unset it")
