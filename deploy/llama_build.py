"""The command that builds llama.cpp again, for a message that tells the user to."""

import shlex
import sys
from importlib import metadata

LLAMA_PACKAGE = "llama-cpp-python"

_DEFINES = (
    "BUILD_SHARED_LIBS=ON",
    "CMAKE_INSTALL_BINDIR=lib",
    "CMAKE_INSTALL_LIBDIR=lib",
    "CMAKE_INSTALL_RPATH_USE_LINK_PATH=ON",
    "CMAKE_PLATFORM_NO_VERSIONED_SONAME=ON",
    "LLAMA_BUILD_APP=OFF",
    "LLAMA_BUILD_COMMON=OFF",
    "LLAMA_BUILD_MTMD=ON",
    "LLAMA_BUILD_TOOLS=OFF",
    "MTMD_VIDEO=OFF",
)
# They build only the libraries that Caravan loads. An installed package has no pyproject.toml to
# read them from, so a test keeps them equal to that file's.
_BUILD_SETTINGS = (
    "cmake.source-dir=vendor/llama.cpp",
    "wheel.install-dir=llama_cpp",
    "cmake.define.CMAKE_INSTALL_RPATH=$ORIGIN;@loader_path",
    "cmake.args=" + ";".join(f"-D{define}" for define in _DEFINES),
)


def pinned_version() -> str:
    """The version of llama-cpp-python that Caravan requires."""
    [pinned] = [r for r in metadata.requires("llama-caravan") or () if r.startswith(LLAMA_PACKAGE)]
    return pinned.partition("==")[2]


def rebuild_command(version: str, gpu_backend: str | None) -> str:
    """For a shell. It installs into the environment that this process runs in."""
    # In a checkout, uv would add pyproject.toml's settings to ours and give each value twice.
    words = ["uv", "pip", "install", "--directory", "/", "--python", sys.executable, "--no-cache"]
    words += ["--reinstall-package", LLAMA_PACKAGE, f"{LLAMA_PACKAGE}=={version}"]
    words += [word for setting in _BUILD_SETTINGS for word in ("-C", setting)]
    return (f"CMAKE_ARGS=-DGGML_{gpu_backend}=on " if gpu_backend else "") + shlex.join(words)
