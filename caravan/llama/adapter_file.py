"""A GGUF file of a LoRA adapter: what it is, what it takes, and whether a model can have it.

llama.cpp aborts on some adapters and silently skips parts of others, so this checks them first.
"""

from pathlib import Path
from typing import NamedTuple

from caravan.llama.errors import LoadError
from caravan.llama.gguf_file import FLOAT32_VALUE, GgufFile, Tensor, read_gguf, shard_paths

_HALVES = ("lora_a", "lora_b")
_ALPHA_KEY = "adapter.lora.alpha"
# The ggml types that every backend multiplies: F32, F16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 and BF16.
_MATRIX_TYPES = (0, 1, 2, 3, 6, 7, 8, 30)
_FLOAT_BYTES = 4


class AdapterNeeds(NamedTuple):
    """What a model's adapters take together. All of them stay loaded."""

    weight_bytes: int = 0
    token_bytes: int = 0  # of intermediate results, for each token of a micro-batch
    output_bytes: int = 0  # the same, for each row of logits


def adapter_needs(paths: list[Path]) -> AdapterNeeds:
    """A matrix's correction and its scaled copy are each as large as the matrix's own result."""
    files = [read_gguf(path) for path in dict.fromkeys(paths)]
    widest = {True: 0, False: 0}
    for file in files:
        for name, tensor in file.tensors.items():
            is_output = name.startswith("output.")
            if name.endswith(".lora_b") and tensor.values:
                widest[is_output] = max(widest[is_output], tensor.values // tensor.shape[0])
    token_bytes, output_bytes = (2 * _FLOAT_BYTES * widest[key] for key in (False, True))
    return AdapterNeeds(sum(file.size_bytes for file in files), token_bytes, output_bytes)


def check_adapter(path: Path, model: Path) -> None:
    """Raises LoadError unless llama.cpp would apply all of the adapter to the model."""
    adapter, shards = read_gguf(path), [read_gguf(shard) for shard in shard_paths(model)]
    if reason := _unusable(adapter):
        raise LoadError(reason)
    ours, theirs = (file.metadata.get("general.architecture") for file in (shards[0], adapter))
    if ours != theirs:
        raise LoadError(f"it is for another base model: a {theirs}, and {model.name} is a {ours}")
    weights = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    for name in sorted({name.rpartition(".")[0] for name in adapter.tensors}):
        a, b = (adapter.tensors[f"{name}.{half}"] for half in _HALVES)
        if name == "output.weight" and name not in weights:
            raise LoadError(f"it changes the output matrix, which is {model.name}'s embeddings too")
        if name not in weights:
            raise LoadError(f"it is for another base model: {model.name} has no {name}")
        if (shape := _product_shape(a, b)) is None:
            raise LoadError(f"its two matrices for {name} do not fit each other")
        if shape != _padded(weights[name]):
            sizes = [" x ".join(str(n) for n in s if n > 1) for s in (shape, weights[name].shape)]
            raise LoadError(
                f"it is for another base model: its {name} is {sizes[0]}, "
                f"and that of {model.name} is {sizes[1]}"
            )


def _unusable(adapter: GgufFile) -> str | None:
    """Why no model could have it, if so."""
    metadata = adapter.metadata
    if metadata.get("general.type") != "adapter":
        return "it is a GGUF file, but not of an adapter"
    if (kind := metadata.get("adapter.type")) != "lora":
        return f"its type is {kind}, not lora"
    if "adapter.alora.invocation_tokens" in metadata:
        return "it is an activated LoRA (aLoRA), which applies to only part of a prompt"
    if adapter.value_types.get(_ALPHA_KEY, FLOAT32_VALUE) != FLOAT32_VALUE:
        return f"its {_ALPHA_KEY} is not a 32-bit float"
    if not adapter.tensors:
        return "it has no weights"
    for name, tensor in adapter.tensors.items():
        target, _, half = name.rpartition(".")
        if half not in _HALVES:
            return f"it replaces {name}, and only low-rank changes can be applied"
        if "token_embd" in target:
            return "it changes the token embeddings"
        if any(f"{target}.{other}" not in adapter.tensors for other in _HALVES):
            return f"it has only one of the two matrices for {target}"
        if tensor.kind not in _MATRIX_TYPES:
            return f"its {name} has ggml type {tensor.kind}; convert it to F16 or Q8_0"
    return None


def _padded(tensor: Tensor) -> tuple[int, ...]:
    return (*tensor.shape, 1, 1, 1, 1)[:4]


def _product_shape(a: Tensor, b: Tensor) -> tuple[int, ...] | None:
    """Any dimensions after the first two count experts."""
    (inputs, rank, *experts), (rank_of_b, outputs, *experts_of_b) = _padded(a), _padded(b)
    fits = rank and (rank, experts) == (rank_of_b, experts_of_b)
    return (inputs, outputs, *experts) if fits else None
