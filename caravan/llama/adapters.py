"""A model's LoRA adapters in llama.cpp. All stay loaded, and a context has some of them active."""

import ctypes
import os
from collections.abc import Iterable
from pathlib import Path

from caravan.cluster.messages import AdapterSet
from caravan.cluster.specs import AdapterSpec
from caravan.llama.adapter_file import check_adapter
from caravan.llama.engine_context import EngineContext, EngineModel
from caravan.llama.errors import LoadError
from caravan.llama.gguf_file import file_fingerprint
from caravan.llama.library import explain, forget_errors, lib, quietly


class LoadedAdapters:
    """llama.cpp frees them with their model."""

    def __init__(self, model: EngineModel, specs: Iterable[AdapterSpec]) -> None:
        self.names: dict[str, str] = {}  # by fingerprint
        self._pointers: dict[str, int] = {}
        for name, file in specs:
            try:
                check_adapter(path := Path(file), model.path)
                if (fingerprint := file_fingerprint(path)) not in self.names:
                    self._pointers[fingerprint] = _load(model, path)
                    self.names[fingerprint] = name
            except LoadError as error:
                raise LoadError(f"cannot use the adapter {name}: {error}") from None

    def activate(self, context: EngineContext, adapters: AdapterSet) -> None:
        """The next decode takes longer, because llama.cpp then lays out its graphs anew."""
        count = len(adapters)
        pointers = (self._pointers[adapter.fingerprint] for adapter in adapters)
        lib.llama_set_adapters_lora(
            context.pointer,
            (lib.llama_adapter_lora_p_ctypes * count)(*pointers),
            count,
            (ctypes.c_float * count)(*(adapter.scale for adapter in adapters)),
        )


def _load(model: EngineModel, path: Path) -> int:
    weights = model._hold()
    forget_errors()
    with quietly():  # it warns of each matrix that it does not pack as the model's own is packed
        pointer: int = lib.llama_adapter_lora_init(weights.pointer, os.fsencode(path))
    if not pointer:
        raise LoadError(explain(f"llama.cpp cannot load {path}"))
    return pointer
