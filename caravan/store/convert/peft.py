"""Writes a LoRA adapter that Hugging Face's PEFT saved as a GGUF adapter."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUFWriter
from numpy.typing import NDArray

from caravan.store.cache import require_space
from caravan.store.convert.checkpoint import (
    DTYPES,
    ConversionError,
    StoredTensor,
    read_json,
    read_table,
    to_float32,
)

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE_NAME_KEY = "general.base_model.0.name"

# Of other architectures, a GGUF file may hold the matrices reordered, split or joined.
_PEFT_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_LAYER_MATRICES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
# With any of these settings, an adapter is more than a low-rank term added to some matrices.
_VARIANTS = {
    "use_dora": "it is a DoRA adapter",
    "alora_invocation_tokens": "it is an activated LoRA (aLoRA)",
    "modules_to_save": "it replaces whole modules",
    "trainable_token_indices": "it changes the token embeddings",
    "lora_bias": "it adds biases",
    "layer_replication": "it repeats layers",
    "target_parameters": "it changes parameters other than linear layers",
    "fan_in_fan_out": "it is for transposed layers",
    "use_qalora": "it is a QA-LoRA adapter",
    "use_bdlora": "it is a block-diagonal LoRA",
    "arrow_config": "it routes among several adapters",
}
# These ways to begin training change the base model too, and the adapter does not hold that change.
_BASE_CHANGING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")
_MATRIX_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")


class BaseLayout(NamedTuple):
    """All that a conversion depends on of the base model."""

    architecture: str
    heads: int
    kv_heads: int


class PeftConverter:
    """Checks the settings when created, so the weights need not be in `folder` until `write`."""

    def __init__(self, folder: Path, base: BaseLayout) -> None:
        self._folder, self._base = folder, base
        self._config: dict[str, Any] = read_json(folder / PEFT_CONFIG)
        self._refuse_variants()

    def _refuse_variants(self) -> None:
        config = self._config
        if (kind := config.get("peft_type", "LORA")) != "LORA":
            raise ConversionError(f"its peft_type is {kind}, not LORA")
        for key, reason in _VARIANTS.items():
            if config.get(key):
                raise ConversionError(f"{reason} ({key})")
        if config.get("bias") not in (None, "none"):
            raise ConversionError("it changes the model's biases (bias)")
        if (start := str(config.get("init_lora_weights"))).startswith(_BASE_CHANGING_STARTS):
            raise ConversionError(f"it needs a base model that {start} changed (init_lora_weights)")
        if self._base.architecture not in _PEFT_ARCHITECTURES:
            raise ConversionError(
                f"PEFT adapters are converted for Llama, Mistral, Qwen2 and Qwen3, and not for "
                f"{self._base.architecture}; make a GGUF with llama.cpp's convert_lora_to_gguf.py"
            )

    def write(self, path: Path) -> Path:
        """The bytes depend only on the adapter, so every machine finds the same fingerprint."""
        writer = GGUFWriter(path, self._base.architecture)
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        # With an alpha of zero llama.cpp adds no scale of its own. Each B has its true one.
        writer.add_float32("adapter.lora.alpha", 0.0)
        writer.add_string(BASE_NAME_KEY, str(self._config.get("base_model_name_or_path") or ""))
        size_bytes = 0
        for module, halves in sorted(self._modules().items()):
            name = _gguf_name(module)
            if len(halves) < 2:
                raise ConversionError(f"it has only one of the two matrices for {module}")
            a, b = _read_matrix(halves["A"]), _read_matrix(halves["B"])
            b = self._in_gguf_order(name, b) * np.float32(self._scale(module, len(a)))
            writer.add_tensor(f"{name}.weight.lora_a", a)
            writer.add_tensor(f"{name}.weight.lora_b", b)
            size_bytes += a.nbytes + b.nbytes
        require_space(path.parent, size_bytes)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        return path

    def _modules(self) -> dict[str, dict[str, StoredTensor]]:
        try:
            table = read_table(self._folder / PEFT_WEIGHTS)
        except OSError as error:
            raise ConversionError(f"{PEFT_WEIGHTS} cannot be read ({error.strerror})") from None
        modules: dict[str, dict[str, StoredTensor]] = {}
        for name, tensor in table.items():
            if "embed_tokens" in name:
                raise ConversionError(f"it changes the token embeddings ({name})")
            if not (match := _MATRIX_NAME.fullmatch(name)):
                raise ConversionError(f"it has {name}, and only low-rank changes can be applied")
            if tensor.dtype not in DTYPES or len(tensor.shape) != 2 or not all(tensor.shape):
                raise ConversionError(f"its {name} is not a matrix of F32, F16 or BF16")
            modules.setdefault(match[1], {})[match[2]] = tensor
        return modules

    def _scale(self, module: str, rank: int) -> float:
        if (stated := self._setting(module, "r", "rank_pattern")) != rank:
            raise ConversionError(f"{module} has rank {rank}, and {PEFT_CONFIG} says {stated}")
        alpha = self._setting(module, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _setting(self, module: str, key: str, exceptions_key: str) -> float:
        """PEFT takes the first pattern that matches the end of the module's name, from a dot on."""
        for pattern, value in (self._config.get(exceptions_key) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return float(value)
        return float(self._config[key])

    def _in_gguf_order(self, name: str, b: NDArray[np.float32]) -> NDArray[np.float32]:
        """Transformers rotates a head's two halves together; llama.cpp's Llama, adjacent pairs."""
        base = self._base
        heads = {"attn_q": base.heads, "attn_k": base.kv_heads}.get(name.rpartition(".")[2])
        if base.architecture != "llama" or not heads:
            return b
        if len(b) % (2 * heads):
            raise ConversionError(f"it is for another base model: its {name} has no {heads} heads")
        return b.reshape(heads, 2, -1, b.shape[1]).swapaxes(1, 2).reshape(b.shape)


def _gguf_name(module: str) -> str:
    if module == "lm_head":
        return "output"
    match = re.fullmatch(r"(?:model\.)?layers\.(\d+)\.(.+)", module)
    if not match or match[2] not in _LAYER_MATRICES:
        raise ConversionError(f"it changes {module}, which is no matrix of a plain decoder")
    return f"blk.{match[1]}.{_LAYER_MATRICES[match[2]]}"


def _read_matrix(tensor: StoredTensor) -> NDArray[np.float32]:
    return np.concatenate([to_float32(block) for block in tensor.blocks()])
