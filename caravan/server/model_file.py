"""What a model's GGUF file says of it, for the routes that describe models."""

from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from gguf import LlamaFileType

from caravan.cluster.specs import Task
from caravan.errors import UserError
from caravan.llama.errors import LoadError
from caravan.llama.gguf_file import read_gguf, shard_paths
from caravan.store.inspect import inspect_model

_FILE_TYPES = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}


class ModelFile(NamedTuple):
    metadata: dict[str, Any]  # without arrays and templates
    parameters: int = 0
    size_bytes: int = 0
    modified_s: float = 0.0
    task: Task | None = None
    chat_template: str = ""

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def trained_tokens(self) -> object:
        return self.metadata.get(f"{self.architecture}.context_length", 0)

    @property
    def quantization(self) -> str:
        return _FILE_TYPES.get(self.metadata.get("general.file_type", -1), "unknown")


def read_model_file(path: Path) -> ModelFile:
    """This blocks. A file that is damaged or gone has no facts, and must not fail a listing."""
    try:
        return _read(path, path.stat().st_mtime)
    except (OSError, LoadError, UserError):
        return ModelFile({})


@lru_cache(1024)
def _read(path: Path, modified_s: float) -> ModelFile:
    shards = list(map(read_gguf, shard_paths(path)))
    metadata = {
        key: value
        for key, value in shards[0].metadata.items()
        if not (isinstance(value, list | tuple) or key.startswith("tokenizer.chat_template"))
    }
    parameters = sum(tensor.values for shard in shards for tensor in shard.tensors.values())
    size_bytes = sum(shard.size_bytes for shard in shards)
    template = str(shards[0].metadata.get("tokenizer.chat_template", ""))
    return ModelFile(metadata, parameters, size_bytes, modified_s, inspect_model(path), template)
