"""Compiles the kernels. The build backend runs this file by its path, so it stands alone."""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "src"
# It installs at the top of site-packages, so that an editable install has it too.
LIBRARY = "_caravan_kernels"

# Results must not depend on where the compiler chooses to fuse a multiplication and an addition.
_FLAGS = "-std=c++17 -O2 -fPIC -fvisibility=hidden -ffp-contract=off -Wall -Wextra"
_AVX2 = "-mavx2 -mfma -mf16c"
_KERNEL_SETS = {
    "avx2_kernels": _AVX2,
    "avx_vnni_kernels": f"{_AVX2} -mavxvnni",
    "avx512_vnni_kernels": f"{_AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni",
}


def is_supported_platform() -> bool:
    return sys.platform == "linux" and platform.machine() == "x86_64"


def source_digest() -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(SOURCES.glob("[!.]*"))))).hexdigest()


def compile_library(output: Path, extra_flags: Sequence[str] = ()) -> None:
    """Raises CalledProcessError, or OSError if there is no compiler. `CXX` names one."""
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS.split(), *extra_flags]
    per_set = SOURCES / "kernel_set.cpp"
    units = [
        [*flags.split(), f"-DKERNEL_SET={name}", str(per_set)]
        for name, flags in _KERNEL_SETS.items()
    ]
    digest = f'-DSOURCE_DIGEST="{source_digest()}"'
    units += [[digest, str(path)] for path in sorted(SOURCES.glob("*.cpp")) if path != per_set]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(_KERNEL_SETS)) as pool:
        objects = [f"{folder}/{number}.o" for number in range(len(units))]
        commands = [[*compiler, "-c", *u, "-o", o] for u, o in zip(units, objects, strict=True)]
        list(pool.map(subprocess.check_call, commands))
        subprocess.check_call([*compiler, "-shared", *objects, "-ldl", "-o", str(output)])
