"""Random LoRA adapters for any GGUF model, and the same changes merged into its weights."""

import shutil

import gguf
import numpy as np

from caravan.llama.gguf_file import read_gguf

_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


def random_pairs(model, seed, rank=4, strength=0.3):
    """A and B for each matrix of attention and of the feed-forward layers, experts included."""
    random, pairs = np.random.default_rng(seed), {}
    for name, tensor in read_gguf(model).tensors.items():
        if name.split(".")[-2].removesuffix("_exps") in _MATRICES and name.endswith(".weight"):
            inputs, outputs, *experts = tensor.shape
            a = random.normal(0, 1 / np.sqrt(inputs), (*experts, rank, inputs))
            b = random.normal(0, strength / np.sqrt(rank), (*experts, outputs, rank))
            pairs[name] = a.astype(np.float32), b.astype(np.float32)
    return pairs


def write_adapter(path, model, pairs, alpha=0.0, dtype=np.float32, edit=lambda writer: None):
    writer = gguf.GGUFWriter(path, read_gguf(model).metadata["general.architecture"])
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    if alpha is not None:
        writer.add_float32("adapter.lora.alpha", alpha)
    for name, (a, b) in pairs.items():
        writer.add_tensor(f"{name}.lora_a", a.astype(dtype))
        writer.add_tensor(f"{name}.lora_b", b.astype(dtype))
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_merged(path, model, *scaled_pairs):
    """Of a model whose weights are F32."""
    shutil.copy(model, path)
    tensors = read_gguf(path).tensors
    for scale, pairs in scaled_pairs:
        for name, (a, b) in pairs.items():
            weights = np.memmap(path, np.float32, "r+", tensors[name].offset, tensors[name].values)
            weights += (scale * b @ a).ravel()
            weights.flush()
    return path
