"""What this machine has to place replicas on."""

import subprocess
import sys
from dataclasses import dataclass

from caravan.actors.host import physical_cpus
from caravan.deploy.errors import UserError

_COUNT_GPUS = """
from caravan.actors.llama.devices import list_devices
print(sum(device.is_gpu for device in list_devices()))
"""


@dataclass(frozen=True)
class Machine:
    cpus: int  # cores: llama.cpp gains nothing from a core's second hardware thread
    gpus: int  # those that this build of llama.cpp can use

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
    return Machine(cpus=physical_cpus(), gpus=int(probe.stdout.split()[-1]))
