"""How much of this machine the process may use, inside a container too."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CPU_ROOT = Path("/sys/devices/system/cpu")
_INTEL_EFFICIENCY_CPUS = Path("/sys/devices/cpu_atom/cpus")
_LEAST_RELATIVE_SPEED = 0.6  # ARM's middle cores keep up with its largest; its little ones do not
# What was free when Caravan started this node, before any replica took its part.
FREE_AT_START_VARIABLE = "_CARAVAN_FREE_BYTES"

# A limit, its usage, and the prefix of the page cache's lines in memory.stat: cgroup v2, then v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def usable_cpus() -> int:
    """Logical CPUs within the process's affinity and its cgroups' quotas."""
    return max(1, min([len(_allowed_cpus()), *_cpu_quotas()]))


def physical_cpus() -> int:
    """Like `usable_cpus`, but the hardware threads of one core count once, and slow cores not.

    llama.cpp's threads meet at barriers, so one on an efficiency core holds back all the others.
    """
    cpus = _performance_cpus(_allowed_cpus())
    cores = {_read(_CPU_ROOT / f"cpu{n}/topology/thread_siblings_list") for n in cpus}
    count = (_apple_performance_cores() or psutil.cpu_count(False)) if "" in cores else len(cores)
    return min(usable_cpus(), count) if count else usable_cpus()


def total_memory_bytes() -> int:
    """The machine's memory, or the tightest cgroup limit."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def available_memory_bytes() -> int:
    """What can still be allocated. Cached files, mapped weights among them, count as free."""
    room = [limit - used for limit, used in _memory_limits()]
    return max(0, min([psutil.virtual_memory().available, *room]))


def share_of_memory_bytes(share: float) -> int:
    """A replica's part of the host, which is the same whether it starts first or last."""
    available = available_memory_bytes()
    whole = max(available, int(os.environ.get(FREE_AT_START_VARIABLE, 0)))
    return max(1, min(available, int(share * whole)))


def _allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _performance_cpus(cpus: set[int]) -> set[int]:
    """All of them, if they are of one kind."""
    ranges = [part.split("-") for part in _read(_INTEL_EFFICIENCY_CPUS).split(",") if part]
    cpus = cpus - {n for ends in ranges for n in range(int(ends[0]), int(ends[-1]) + 1)} or cpus
    speeds = {n: int(_read(_CPU_ROOT / f"cpu{n}/cpu_capacity") or 0) for n in cpus}  # on ARM
    return {n for n in cpus if speeds[n] >= _LEAST_RELATIVE_SPEED * max(speeds.values())}


def _apple_performance_cores() -> int:
    if sys.platform != "darwin":
        return 0
    command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
    return int(subprocess.run(command, capture_output=True, check=False).stdout or 0)


def _cpu_quotas() -> Iterator[int]:
    for folder in _cgroups("cpu"):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        quota = quota or _read(folder / "cpu.cfs_quota_us")
        period = period or _read(folder / "cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal():
            # Rounded down: one throttled thread stalls all that spin on it.
            yield int(quota) // int(period)


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit over the process, with the bytes under it that the kernel cannot reclaim."""
    for folder in _cgroups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit = _read(folder / limit_file)
            if limit.isdecimal():
                words = _read(folder / "memory.stat").split()
                stat = dict(zip(words[::2], words[1::2], strict=False))
                cached = sum(int(stat.get(prefix + k, 0)) for k in ("active_file", "inactive_file"))
                yield int(limit), max(0, int(_read(folder / usage_file) or 0) - cached)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of the process's cgroup and of its ancestors, whose limits bind it too."""
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            own = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def release_freed_memory() -> None:
    """glibc keeps freed blocks for the thread that used them, even after it has ended."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
