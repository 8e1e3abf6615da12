"""A scripted stage for the real application. Its slice file is real, and lies among the cues."""

from dataclasses import replace
from pathlib import Path

from caravan.cluster.stages.division import StageDevice
from caravan.llama.gguf_file import read_gguf
from caravan.llama.slice_info import slice_info
from tests.support.cued_backend import CuedBackend
from tests.support.scripted_line import ScriptedSlice


class CuedSlice(ScriptedSlice, CuedBackend):
    def __init__(self, spec):
        path = Path(spec.path)
        cues = next(folder for folder in path.parents if (folder / "pace").exists())
        whole = replace(spec, path=str(cues / "model.gguf"))
        super().__init__(slice_info(read_gguf(path).metadata).is_last, whole, "generate", "target")


def measure_device(spec, table):
    return StageDevice(memory_bytes=1 << 32, ms_per_gb=1.0)
