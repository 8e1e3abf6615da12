#!/usr/bin/env bash
# The image's install steps, one for each layer. Run from the root of the sources.
#
#   install.sh system [PACKAGE...]   what Caravan and KubeRay need of the system, as root
#   install.sh dependencies          the locked packages; compiles llama.cpp and its libmtmd
#   install.sh caravan               Caravan itself with its kernels, and a check that all of it loads
set -euo pipefail

PREFIX=${PREFIX:-/opt/caravan}
BACKEND=${BACKEND:-cpu}
CPU_KERNELS=${CPU_KERNELS:-baseline}
UV_VERSION=0.13.15
# llama.cpp's own list, with machine code for the A100 (80) and H100 (90) too. A card that has only
# virtual code compiles it at every pod's start.
CUDA_ARCHITECTURES='50-virtual;61-virtual;70-virtual;75-virtual;80;86-real;89-real;90;120a-real'

fail() {
  echo "install.sh: $*" >&2
  exit 2
}

choose_build() {
  # Nothing is taken from the build host's processor or GPU. Backends are loaded at run time, so
  # the CUDA image also starts on a node without NVIDIA's driver, such as the head's.
  flags=(-DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON)
  case "$CPU_KERNELS" in
    all) flags+=(-DGGML_CPU_ALL_VARIANTS=ON) ;;
    baseline) [ "$(uname -m)" != x86_64 ] || flags+=(-DGGML_{SSE42,AVX,AVX2,BMI2,FMA,F16C}=ON) ;;
    *) fail "CPU_KERNELS should be baseline or all, not $CPU_KERNELS" ;;
  esac
  case "$BACKEND" in
    cpu) ;;
    cuda) flags+=(-DGGML_CUDA=ON "-DCMAKE_CUDA_ARCHITECTURES=$CUDA_ARCHITECTURES") ;;
    *) fail "BACKEND should be cpu or cuda, not $BACKEND" ;;
  esac
  export CMAKE_ARGS="${flags[*]} ${CMAKE_ARGS:-}"
}

sync() {
  choose_build
  if [ ! -x .uv/bin/uv ]; then
    python3 -m venv .uv
    .uv/bin/pip install --quiet --no-cache-dir "uv==$UV_VERSION"
  fi
  # uv's cache does not tell builds apart by CMAKE_ARGS, and may hold one made for this host.
  UV_PROJECT_ENVIRONMENT=$PREFIX .uv/bin/uv sync --locked --no-dev --no-editable --no-cache \
    --extra otel --python python3 --no-python-downloads "$@"
}

case "${1:-}" in
  system)
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      ca-certificates libgomp1 python3 wget "${@:2}"
    rm -rf /var/lib/apt/lists/*
    ;;
  dependencies)
    sync --no-install-project
    ;;
  caravan)
    sync --reinstall-package llama-caravan
    "$PREFIX/bin/python" -P -c '
from caravan.llama.devices import list_devices, system_info
assert list_devices(), "llama.cpp has loaded no backend"
print(system_info())
from caravan.llama.library import installed_kernels, mtmd_library
mtmd_library()
from caravan.kernels.loader import UNSUPPORTED_CPU, UNSUPPORTED_PLATFORM
kernels = installed_kernels()
assert not isinstance(kernels, str) or kernels in (UNSUPPORTED_CPU, UNSUPPORTED_PLATFORM), kernels'
    ;;
  *) fail "the step should be system, dependencies or caravan" ;;
esac
