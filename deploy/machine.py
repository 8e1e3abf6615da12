"""What this machine has to place replicas on."""

import importlib.util
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from caravan.actors.host import physical_cpus
from caravan.deploy.errors import UserError
from caravan.deploy.following import DEVICE_LABEL

_COUNT_GPUS = """
from caravan.actors.llama.devices import list_devices
print(sum(device.is_gpu for device in list_devices()))
"""
_GPU_BACKENDS = ("cuda", "hip", "metal", "musa", "opencl", "sycl", "vulkan")


@dataclass(frozen=True)
class Machine:
    cpus: int  # cores: llama.cpp gains nothing from a core's second hardware thread
    gpus: int  # those that this build of llama.cpp can use
    gpu_build: bool = False  # it could use one, if this machine had it

    def require_gpu(self) -> None:
        if not self.gpus:
            backend = "METAL" if sys.platform == "darwin" else "CUDA"
            raise UserError(
                "a GPU was asked for, but llama.cpp is built for the CPU only or finds none; "
                f'rebuild it: CMAKE_ARGS="-DGGML_{backend}=on" uv pip install --no-cache '
                "--reinstall-package llama-cpp-python llama-cpp-python==0.3.38"
            )


def find_machine() -> Machine:
    """Asks in another process: a GPU, once asked, holds memory for as long as the asker lives."""
    probe = subprocess.run(
        [sys.executable, "-P", "-c", _COUNT_GPUS], capture_output=True, text=True, check=False
    )
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2] or f"exit status {probe.returncode}"
        raise UserError(f"llama.cpp does not load: {cause}")
    gpus = int(probe.stdout.split()[-1])
    return Machine(physical_cpus(), gpus, gpu_build=bool(gpus) or _has_gpu_backend())


def node_labels(machine: Machine) -> dict[str, str]:
    """For the Ray node that is started on it."""
    return {DEVICE_LABEL: "gpu" if machine.gpus else "cpu"}


def _has_gpu_backend() -> bool:
    spec = importlib.util.find_spec("llama_cpp")
    libraries = Path(spec.origin).with_name("lib").glob("*") if spec and spec.origin else ()
    return any(f"ggml-{name}" in file.name for file in libraries for name in _GPU_BACKENDS)
