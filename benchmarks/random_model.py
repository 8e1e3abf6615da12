"""Writes a Llama with random Q4_0 weights, for a machine that cannot download a model.

Its text is noise, but a step costs what a trained model's of that shape does.
"""

from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from benchmarks.llama_source import llama_cpp_source
from caravan.llama.gguf_file import read_gguf

_BLOCK_VALUES, _BLOCK_BYTES = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q4_0]
_NIBBLE_DEVIATION = 4.3
_HEAD = 128
_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


class Shape(NamedTuple):
    layers: int
    width: int
    hidden: int
    kv_heads: int


SHAPES = {
    "100m": Shape(8, 256, 4096, 2),
    "1b": Shape(16, 2048, 5632, 4),
    "8b": Shape(32, 4096, 14_336, 8),
    "32b": Shape(64, 5120, 25_600, 8),
}


def write_random_model(path: Path, shape: Shape) -> Path:
    """With Qwen2's vocabulary, of which it says only whole English words."""
    tokeniser = read_gguf(llama_cpp_source() / "models/ggml-vocab-qwen2.gguf").metadata
    tokens = [bytes(token) for token in tokeniser["tokenizer.ggml.tokens"]]
    layers, width, hidden, kv_heads = shape
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_context_length(32_768)
    writer.add_block_count(layers)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(width // _HEAD)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types(list(map(int, tokeniser["tokenizer.ggml.token_type"])))
    writer.add_token_merges(list(map(bytes, tokeniser["tokenizer.ggml.merges"])))
    writer.add_eos_token_id(tokens.index(b"<|im_end|>"))
    writer.add_chat_template(_TEMPLATE)
    rng = np.random.default_rng(0)

    def matrix(name: str, rows: int, columns: int, gain: float | NDArray[np.float64] = 1.0) -> None:
        blocks = _random_blocks(rng, rows, columns, gain / np.sqrt(columns))
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_0)

    def norm(name: str) -> None:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))

    matrix("token_embd", len(tokens), width, np.sqrt(width))
    for block in (f"blk.{layer}" for layer in range(layers)):
        norm(f"{block}.attn_norm")
        matrix(f"{block}.attn_q", width, width)
        matrix(f"{block}.attn_k", kv_heads * _HEAD, width)
        matrix(f"{block}.attn_v", kv_heads * _HEAD, width)
        matrix(f"{block}.attn_output", width, width)
        norm(f"{block}.ffn_norm")
        matrix(f"{block}.ffn_gate", hidden, width)
        matrix(f"{block}.ffn_up", hidden, width)
        matrix(f"{block}.ffn_down", width, hidden)
    norm("output_norm")
    space = "Ġ".encode()
    is_word = [token.startswith(space) and token[len(space) :].isalpha() for token in tokens]
    matrix("output", len(tokens), width, 4.0 * np.array(is_word)[:, None])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _random_blocks(
    rng: np.random.Generator, rows: int, columns: int, deviation: float | NDArray[np.float64]
) -> NDArray[np.uint8]:
    """A block is a scale and sixteen bytes. Scales have either sign, so that weights average 0."""
    count = columns // _BLOCK_VALUES
    blocks = rng.integers(0, 1 << 16, (rows, count, _BLOCK_BYTES // 2), np.uint16)
    signs = 1 - 2 * (blocks[..., 0] & 1).astype(np.float32)
    blocks[..., 0] = (signs * deviation / _NIBBLE_DEVIATION).astype(np.float16).view(np.uint16)
    return blocks.view(np.uint8).reshape(rows, -1)
