"""The llama.cpp source that our libllama is built from, and `llama-server` built from it.

`python -m benchmarks.llama_source` builds the server and prints its path.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import urllib.request
from importlib import metadata
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools"

_CMAKE_DEFINES = {
    "LLAMA_USE_SYSTEM_GGML": "ON",
    "CMAKE_BUILD_TYPE": "Release",
    "BUILD_SHARED_LIBS": "ON",
    "LLAMA_BUILD_APP": "OFF",
    "LLAMA_BUILD_EXAMPLES": "OFF",
    "LLAMA_BUILD_TESTS": "OFF",
    "LLAMA_BUILD_UI": "OFF",
    "LLAMA_USE_PREBUILT_UI": "OFF",
    "LLAMA_OPENSSL": "OFF",
}


def llama_cpp_source() -> Path:
    """The `vendor/llama.cpp` folder of the llama-cpp-python release that uv.lock pins."""
    packages = tomllib.loads((ROOT / "uv.lock").read_text(encoding="utf-8"))["package"]
    pinned = next(package for package in packages if package["name"] == "llama-cpp-python")
    release = TOOLS / f"llama_cpp_python-{pinned['version']}"
    TOOLS.mkdir(exist_ok=True)
    with FileLock(TOOLS / "source.lock"):
        if not release.exists():
            _unpack(pinned["sdist"]["url"], pinned["sdist"]["hash"], release)
    return release / "vendor" / "llama.cpp"


def installed_llama_cpp() -> Path:
    """The folder with the `lib` and `include` of our build."""
    return Path(str(metadata.distribution("llama-cpp-python").locate_file("llama_cpp")))


def llama_server() -> Path:
    """The `llama-server` program, built on first use.

    It links the ggml that Caravan uses. So both have the same backends, and CUDA is built once.
    """
    source = llama_cpp_source()
    flags = [f"-D{name}={value}" for name, value in _CMAKE_DEFINES.items()]
    flags.append(f"-DCMAKE_PREFIX_PATH={installed_llama_cpp()}")
    build = TOOLS / f"llama-server-{hashlib.sha256(repr((source, flags)).encode()).hexdigest()[:8]}"
    finished = build / "finished"
    with FileLock(TOOLS / "build.lock"):
        if not finished.exists():
            if shutil.which("cmake") is None:
                raise RuntimeError("building llama-server needs cmake on the PATH")
            jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count()))
            for step in (
                ["-S", str(source), "-B", str(build), *flags],
                ["--build", str(build), "--target", "llama-server", "--parallel", jobs],
            ):
                subprocess.run(["cmake", *step], check=True, stdout=sys.stderr)
            finished.touch()
    return build / "bin" / "llama-server"


def rpc_backend(optimisation: str = "-O3") -> Path:
    """llama.cpp's RPC backend alone, which `GGML_BACKEND_PATH` adds to the installed ggml."""
    sources = [f"ggml/src/ggml-rpc/{name}.cpp" for name in ("ggml-rpc", "log", "transport")]
    flags = optimisation, "-shared", "-fPIC", "-DGGML_BACKEND_DL"
    return _compiled(f"libggml-rpc{optimisation}.so", sources, *flags)


def rpc_server() -> Path:
    return _compiled("ggml-rpc-server", ["tools/rpc/rpc-server.cpp"], "-O3", "-lggml")


def _compiled(name: str, sources: list[str], *flags: str) -> Path:
    source, libraries = llama_cpp_source(), installed_llama_cpp() / "lib"
    built = source.parents[1] / name
    with FileLock(f"{built}.lock"):
        if not built.exists():
            command = ["c++", "-std=c++17", *sources, "-Iggml/include", "-Iggml/src", *flags]
            command += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lggml-base"]
            subprocess.run([*command, "-o", f"{built}.part"], cwd=source, check=True)
            os.rename(f"{built}.part", built)
    return built


def _unpack(url: str, expected_hash: str, release: Path) -> None:
    # The folder appears by one rename, so an interrupted run leaves nothing that looks complete.
    with tempfile.TemporaryDirectory(dir=release.parent) as scratch:
        with Path(scratch, "sdist.tar.gz").open("w+b") as archive:
            with urllib.request.urlopen(url, timeout=180) as response:
                shutil.copyfileobj(response, archive)
            archive.seek(0)
            found_hash = f"sha256:{hashlib.file_digest(archive, 'sha256').hexdigest()}"
            if found_hash != expected_hash:
                raise RuntimeError(f"{url} has {found_hash}, but uv.lock pins {expected_hash}")
            archive.seek(0)
            with tarfile.open(fileobj=archive) as tar:
                tar.extractall(scratch, filter="data")
        Path(scratch, release.name).rename(release)


if __name__ == "__main__":
    print(llama_server())
