"""A GGUF's weights and vocabulary."""

import os
import weakref
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from caravan.llama.devices import gpus_named
from caravan.llama.errors import LoadError
from caravan.llama.kernels import choose_kernels
from caravan.llama.library import initialise, lib
from caravan.llama.native import Owner
from caravan.llama.options import CacheType, ModelOptions
from caravan.llama.outline import Outline
from caravan.llama.params import model_params
from caravan.llama.vocabulary import Vocabulary
from caravan.llama.weights import Weights


class Model(Weights):
    """Takes the fields of `ModelOptions`. Closing it closes its contexts and its vocabulary."""

    _options_type = ModelOptions

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        self._dependants: weakref.WeakSet[Owner] = weakref.WeakSet()
        self.options = chosen = self._options_type.from_mapping(options)
        path = Path(path).expanduser().absolute()
        if not path.is_file():
            raise LoadError(f"cannot load {path}: no such file")
        initialise()
        self._gpus = [] if chosen.vocab_only else gpus_named(chosen.devices)
        self.kernels = choose_kernels("stock" if chosen.vocab_only else chosen.kernels)
        params = model_params(chosen, self._gpus)
        with self.kernels.loading(path, chosen.load_mode, params, beside_gpu=bool(self._gpus)):
            super().__init__(path, params)
        native = self._hold()
        if not lib.llama_vocab_type(lib.llama_model_get_vocab(native.pointer)):
            raise LoadError(f"cannot load {self.path}: it has no tokeniser")
        self.vocabulary = Vocabulary(native, self.metadata)
        self._dependants.add(self.vocabulary)
        if not chosen.vocab_only:
            _ = self._header  # read now, in case the file is replaced later

    def close(self) -> None:
        for dependant in list(self._dependants):
            dependant.close()
        super().close()

    def chat_template(self, name: str | None = None) -> str | None:
        """The default template, or a named one such as "tool_use"."""
        return self.metadata.get("tokenizer.chat_template" + (f".{name}" if name else ""))

    def tokenize(
        self, text: str, *, add_special: bool = False, parse_special: bool = False
    ) -> list[int]:
        return self.vocabulary.tokenize(text, add_special=add_special, parse_special=parse_special)

    def detokenize(self, tokens: Iterable[int], *, special: bool = False) -> str:
        return self.vocabulary.detokenize(tokens, special=special)

    def kv_bytes_per_cell(self, type_k: CacheType = "f16", type_v: CacheType = "f16") -> int:
        """Layers with a sliding window count in full, as with `swa_full`."""
        return self._outline.cell_bytes(type_k, type_v)

    def state_bytes_per_sequence(self) -> int:
        """The recurrent state, which each sequence id costs whatever its length."""
        return self._outline.state_bytes()

    def __repr__(self) -> str:
        return f"Model({str(self.path)!r}{', closed' if self.closed else ''})"

    def _add_dependant(self, dependant: Owner) -> None:
        """Closing this model will also close `dependant`, which uses its weights."""
        self._hold()
        self._dependants.add(dependant)

    @cached_property
    def _outline(self) -> Outline:
        return Outline(self.path, ModelOptions(), [])
