"""What the compiler can check: our picture of llama.cpp's structures, and every memory access."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.llama_source import llama_cpp_source
from caravan.kernels import build

pytestmark = pytest.mark.usefixtures("kernels")

HERE = Path(__file__).parent


def test_our_declarations_match_the_pinned_source():
    folders = [llama_cpp_source() / name for name in ("include", "src", "ggml/include", "ggml/src")]
    folders += [llama_cpp_source() / "ggml/src/ggml-cpu", build.SOURCES]
    flags = ["-std=c++17", "-fsyntax-only", "-fno-access-control", "-Wno-invalid-offsetof"]
    subprocess.check_call(["c++", *flags, *(f"-I{f}" for f in folders), HERE / "layouts.cpp"])


@pytest.mark.timeout(1200)
def test_the_kernel_tests_pass_under_address_sanitizer(tmp_path):
    runtime = subprocess.check_output(["c++", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("this compiler has no libasan")
    library = tmp_path / f"{build.LIBRARY}.so"
    # The same checks as calls, and few optimisations, or the unrolled loops are slow to compile.
    as_calls = "--param=asan-instrumentation-with-call-threshold=0"
    build.compile_library(library, ["-Og", "-fsanitize=address", as_calls])
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path),
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",
        # Python allocates often, and a stack trace for each allocation is slow.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }
    tests = [HERE / f"test_{name}.py" for name in ("products", "attention", "sampling")]
    code = f"""
import sys, pytest
status = pytest.main(["-q", "-n0", "--capture=sys", "-p", "no:cacheprovider", *sys.argv[1:]])
assert {str(library)!r} in open("/proc/self/maps").read()
sys.exit(status)
"""
    ended = subprocess.run(
        [sys.executable, "-c", code, *tests], env=environment, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stdout[-3000:] + ended.stderr[:5000]
