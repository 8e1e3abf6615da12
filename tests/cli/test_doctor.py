import json
from dataclasses import replace

import pytest

from caravan.cli import checkup

CPU = {"name": "CPU", "description": "A CPU", "is_gpu": False}
GPU = {"name": "CUDA0", "description": "A GPU", "is_gpu": True, "total_bytes": 24e9}
WELL = checkup.Facts(
    versions={"llama-cpp-python": "1.2"},
    pinned_version="1.2",
    load_error="",
    build="CUDA : ARCHS = 890 | CPU : AVX2 = 1 | FMA = 1 | OPENMP = 1 |",
    devices=[GPU | {"free_bytes": 23e9}, CPU],
    kernels="AVX2",
    kernels_reason="the best",
    has_mtmd=True,
    cpu_flags=frozenset({"avx2", "fma"}),
    gpu_maker="NVIDIA",
    cores=8,
    total_bytes=16 * 10**9,
    available_bytes=8 * 10**9,
    open_files=65536,
)


@pytest.mark.parametrize(
    ("change", "state", "detail", "fix"),
    [
        ({"devices": [CPU]}, "warning", "NVIDIA GPU, but llama.cpp uses none", "-DGGML_CUDA=on"),
        ({"devices": [GPU | {"free_bytes": 2e9}]}, "warning", "2.0 GB free of 24.0", "end what"),
        ({"cpu_flags": {"fma"}}, "problem", "this CPU lacks AVX2", "build it here"),
        ({"cpu_flags": {"avx2", "fma", "avx512f"}}, "warning", "AVX512 would be", "build it"),
        ({"versions": {"llama-cpp-python": "1.3"}}, "problem", "needs llama-cpp", "python==1.2"),
        ({"load_error": "no libcuda", "devices": []}, "problem", "no libcuda", "build it here"),
        ({"available_bytes": 5 * 10**8}, "warning", "500 MB free", "close other programs"),
        ({"kernels": "stock", "kernels_reason": "not built"}, "warning", "not built", "reinstall"),
        ({"has_mtmd": False}, "warning", "needs --no-mmproj", "build it here"),
        ({"open_files": 1024}, "warning", "at most 1024", "ulimit"),
    ],
)
def test_each_fault_has_its_fix(change, state, detail, fix):
    [fault] = [found for found in checkup.judge(replace(WELL, **change)) if found.state != "ok"]
    assert fault.state == state
    assert detail in fault.detail
    assert fix in fault.fix


def test_a_system_that_does_not_list_its_instructions_is_not_blamed():
    assert {found.state for found in checkup.judge(replace(WELL, cpu_flags=set()))} == {"ok"}


def test_a_machine_that_the_kernels_are_not_for_is_not_blamed():
    facts = replace(WELL, kernels="stock", kernels_reason=checkup.UNSUPPORTED_PLATFORM)
    assert {found.state for found in checkup.judge(facts)} == {"ok"}


def test_this_machine(caravan):
    ended = caravan("doctor", "--json")
    checks = {finding["check"] for finding in json.loads(ended.out)}
    assert checks >= {"versions", "build", "kernels", "gpu", "cpu", "memory", "cache"}
    assert ended.status == 0, ended.out
    assert ("libmtmd", "ok") in [(one["check"], one["state"]) for one in json.loads(ended.out)]


def test_a_broken_install(caravan, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path))
    monkeypatch.setenv("CARAVAN_CACHE", str(tmp_path / "file/cache"))
    monkeypatch.setenv("CARAVAN_API_KEY", "")
    ended = caravan("doctor")
    for text in ("llama.cpp does not load", "cannot be written", "CARAVAN_API_KEY is empty"):
        assert text in ended.out
    assert (ended.status, ended.err) == (1, "caravan: 2 problems would stop `caravan serve`\n")
