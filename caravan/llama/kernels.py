"""Whose CPU kernels a model runs on, Caravan's or llama.cpp's, and how its weights lie for them."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from caravan.kernels.loader import Dispatcher, Kernels
from caravan.llama.errors import OptionError
from caravan.llama.gguf_file import shard_paths
from caravan.llama.host import available_memory_bytes
from caravan.llama.library import installed_kernels
from caravan.llama.options import KernelChoice, LoadMode

STOCK = "stock"
# Packed weights are a private copy, which the system cannot page out as it can a mapped file.
_PACKED_MEMORY_SHARE = 0.7


@dataclass(frozen=True)
class KernelsInUse:
    name: str  # the instruction set of Caravan's kernels, or STOCK
    reason: str
    multiplies: bool = False  # whether products are ours too, and not only attention
    _kernels: Kernels | None = field(default=None, repr=False, compare=False)

    @property
    def packed_buffer_type(self) -> int | None:
        """Where weights on the host lie for our products, if they do."""
        packs = self._kernels and self.multiplies and self._kernels.can_pack
        return self._kernels.packed_buffer_type if self._kernels and packs else None

    def loading(
        self, path: Path, mode: LoadMode, params: Any, *, beside_gpu: bool
    ) -> AbstractContextManager[object]:
        """To enter around the loading of a model with these `llama_model_params`.

        Our products read weights packed or, a little more slowly, as they lie in the file. Beside a
        GPU, weights on the host keep the file's layout, so that it can borrow them.
        """
        if beside_gpu or not (self._kernels and self.multiplies):
            return nullcontext()
        copies = fits_packed(path) if mode == "auto" else mode in ("none", "direct_io")
        if copies and self._kernels.can_pack:
            return Dispatcher(self._kernels, self.name, releases_source=mode == "auto")
        params.use_extra_bufts = False  # or llama.cpp would repack them for its own kernels
        return nullcontext()

    def computing(self, memory: int | None) -> AbstractContextManager[object]:
        """To enter around each decode of the context that has this memory."""
        if not self._kernels:
            return nullcontext()
        dispatcher = Dispatcher(self._kernels, self.name, multiplies=self.multiplies)
        dispatcher.add_memory(memory)
        return dispatcher


def choose_kernels(choice: KernelChoice) -> KernelsInUse:
    if choice == "stock":
        return KernelsInUse(STOCK, "chosen by the kernels setting")
    kernels = installed_kernels()
    if isinstance(kernels, str):
        if choice == "caravan":
            raise OptionError(f"kernels cannot be caravan: {kernels}")
        return KernelsInUse(STOCK, kernels)
    best = next(iter(kernels.instruction_sets))
    if kernels.has_amx and choice == "auto":
        reason = "for attention only: products run on llama.cpp's AMX kernels"
        return KernelsInUse(best, reason, False, kernels)
    return KernelsInUse(best, "Caravan's best for this CPU", True, kernels)


def fits_packed(path: Path, room_bytes: int | None = None) -> bool:
    size = sum(shard.stat().st_size for shard in shard_paths(path) if shard.is_file())
    return size <= _PACKED_MEMORY_SHARE * (room_bytes or available_memory_bytes())
