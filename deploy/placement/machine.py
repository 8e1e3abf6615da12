"""What this machine has to place replicas on."""

import importlib.util
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from caravan.deploy.llama_build import pinned_version, rebuild_command
from caravan.deploy.placement.per_node import CARD_LABEL, DEVICE_LABEL, MEMORY_LABEL
from caravan.errors import UserError
from caravan.llama.host import available_memory_bytes, physical_cpus
from caravan.llama.options import NO_ROW_SPLIT

_LIST_GPUS = """
import json
from caravan.llama.devices import list_gpus
print(json.dumps([[g.backend, g.splits_rows, {size}] for g in list_gpus()]))
"""
_GPU_BACKENDS = ("cuda", "hip", "metal", "musa", "opencl", "sycl", "vulkan")


@dataclass(frozen=True)
class Machine:
    cpus: int  # cores: llama.cpp gains nothing from a core's second hardware thread
    gpus: int  # those that this build of llama.cpp can use
    gpu_build: bool = False  # it could use one, if this machine had it
    without_row_split: str = ""  # the GPUs' backend, if `split_mode` cannot be row on it
    card_bytes: int = 0  # of its smallest GPU, if that was asked

    def check_split(self, split_mode: str | None) -> None:
        if split_mode == "row" and self.without_row_split:
            raise UserError(NO_ROW_SPLIT.format(self.without_row_split))

    def require_gpu(self) -> None:
        if not self.gpus:
            backend = "METAL" if sys.platform == "darwin" else "CUDA"
            raise UserError(
                "a GPU was asked for, but llama.cpp is built for the CPU only or finds none; "
                f"rebuild it: {rebuild_command(pinned_version(), backend)}"
            )


def ask_llama(code: str, timeout_s: float | None = None) -> str:
    """The last line that `code` prints in another process.

    A GPU, once asked, holds memory for as long as the asker lives, and a build for another CPU
    dies of an illegal instruction.
    """
    command = [sys.executable, "-P", "-c", code]
    try:
        probe = subprocess.run(
            command, capture_output=True, errors="replace", timeout=timeout_s, check=False
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"llama.cpp does not load: no answer in {timeout_s} s") from None
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2] or f"exit status {probe.returncode}"
        raise UserError(f"llama.cpp does not load: {cause}")
    return probe.stdout.splitlines()[-1]


def find_machine(gpus: int | None = None, *, with_sizes: bool = False) -> Machine:
    """Asking for a card's size opens it, which takes time and some of its memory."""
    code = _LIST_GPUS.format(size="g.memory().total_bytes" if with_sizes else 0)
    found = json.loads(ask_llama(code)) if gpus is None else [("", True, 0)] * gpus
    without_row_split = next((backend for backend, splits_rows, _ in found if not splits_rows), "")
    gpu_build, card_bytes = bool(found) or _has_gpu_backend(), min((g[2] for g in found), default=0)
    return Machine(physical_cpus(), len(found), gpu_build, without_row_split, card_bytes)


def node_labels(machine: Machine, free_bytes: int | None = None) -> dict[str, str]:
    """The labels of the Ray node that is started on this machine."""
    sizes = {MEMORY_LABEL: free_bytes or available_memory_bytes(), CARD_LABEL: machine.card_bytes}
    in_mib = {label: str(size >> 20) for label, size in sizes.items() if size}
    return {DEVICE_LABEL: "gpu" if machine.gpus else "cpu"} | in_mib


def _has_gpu_backend() -> bool:
    spec = importlib.util.find_spec("llama_cpp")
    libraries = Path(spec.origin).with_name("lib").glob("*") if spec and spec.origin else ()
    return any(f"ggml-{name}" in file.name for file in libraries for name in _GPU_BACKENDS)
