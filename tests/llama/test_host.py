from types import SimpleNamespace

import pytest

from caravan.llama import host

GIB = 2**30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight allowed threads on four cores, with 48 of 64 GiB available. Takes its cgroup files."""
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "_CPU_ROOT", tmp_path)
    monkeypatch.setattr(host, "_INTEL_EFFICIENCY_CPUS", tmp_path / "atom")
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    memory = SimpleNamespace(total=64 * GIB, available=48 * GIB)
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: memory)
    cores = {f"cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}

    def write(files):
        for name, text in (cores | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def measure():
    memory = host.total_memory_bytes() / GIB, host.available_memory_bytes() / GIB
    return host.usable_cpus(), host.physical_cpus(), *memory


@pytest.mark.parametrize(
    "files", [{}, {"own": "0::/", "cpu.max": "max 100000", "memory.max": "max"}]
)
def test_without_limits(machine, files):
    machine(files)
    assert measure() == (8, 4, 64, 48)


def test_cgroup_v2_limits_of_an_ancestor(machine):
    machine(
        {
            "own": "0::/pod/app",
            "pod/app/cpu.max": "600000 100000",
            "pod/cpu.max": "250000 100000",
            "pod/memory.max": 8 * GIB,
            "pod/memory.current": 5 * GIB,
            "pod/memory.stat": f"anon {2 * GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}",
        }
    )
    assert measure() == (2, 2, 8, 6)


def test_cgroup_v1_mounted_at_the_containers_own_group(machine):
    machine(
        {
            "own": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
            "cpu/cpu.cfs_quota_us": 50_000,
            "cpu/cpu.cfs_period_us": 100_000,
            "memory/memory.limit_in_bytes": 4 * GIB,
            "memory/memory.usage_in_bytes": 3 * GIB,
            "memory/memory.stat": f"total_inactive_file {GIB}",
        }
    )
    assert measure() == (1, 1, 4, 2)


def capacities(*of_each_core):
    return {f"cpu{n}/cpu_capacity": of_each_core[n % 4] for n in range(8)}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"atom": "2-3,6,7"}, 2),
        ({"atom": "0-7"}, 4),  # they are all that it may use
        (capacities(1024, 850, 850, 300), 3),
        (capacities(1024, 1024, 1024, 1024), 4),
    ],
)
def test_efficiency_cores_are_left_out(machine, files, cores):
    machine(files)
    assert host.physical_cpus() == cores
