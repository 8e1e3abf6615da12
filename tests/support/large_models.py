"""GGUFs with the dimensions of popular models, in Q4_0. The files are sparse: all is zero."""

import math
import os

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind


class _File:
    """Shapes are in ggml's order: a row's length first."""

    def __init__(self, architecture, vocabulary, context, layers, width, heads, kv_heads, head):
        self.architecture, self.vocabulary = architecture, vocabulary
        self.layers, self.width, self.heads = range(layers), width, heads
        self.tensors = {"token_embd.weight": (width, vocabulary), "output_norm.weight": (width,)}
        self.settings = {
            "context_length": context,
            "block_count": layers,
            "embedding_length": width,
            "attention.head_count": heads,
            "attention.head_count_kv": kv_heads,
            "attention.key_length": head,
            "attention.value_length": head,
            "attention.layer_norm_rms_epsilon": 1e-6,
        }

    def untie(self):
        self.tensors["output.weight"] = (self.width, self.vocabulary)

    def add(self, layer, suffix=".weight", **shapes):
        self.tensors |= {f"blk.{layer}.{name}{suffix}": shape for name, shape in shapes.items()}

    def norms(self, layer, *names):
        self.add(layer, **dict.fromkeys(names, (self.width,)))

    def attention(self, layer, kv_heads, head, *, gated=False, values=True, norms=True):
        width, inner, keys = self.width, self.heads * head, (self.width, kv_heads * head)
        self.add(
            layer, attn_q=(width, inner * (1 + gated)), attn_output=(inner, width), attn_k=keys
        )
        self.add(layer, **{"attn_v": keys} if values else {})
        self.add(layer, **dict.fromkeys(("attn_q_norm", "attn_k_norm") if norms else (), (head,)))

    def feed_forward(self, layer, hidden):
        self.settings["feed_forward_length"] = hidden
        up = self.width, hidden
        self.add(layer, ffn_gate=up, ffn_up=up, ffn_down=up[::-1])

    def write(self, path):
        writer = gguf.GGUFWriter(path, self.architecture)
        for key, value in self.settings.items():
            adders = {list: writer.add_array, float: writer.add_float32, int: writer.add_uint32}
            adders[type(value)](f"{self.architecture}.{key}", value)
        tokens = [b"<unk>", b"<s>", b"</s>", *(b"<0x%02X>" % byte for byte in range(256))]
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens + [b"w%d" % n for n in range(self.vocabulary - len(tokens))])
        data_bytes = 0
        for name, shape in self.tensors.items():
            is_matrix = len(shape) > 1 and shape[0] % 32 == 0 and name.endswith(".weight")
            kind = Kind.Q4_0 if is_matrix else Kind.F32
            if name == "output.weight":
                kind = Kind.Q8_0 if shape[0] % 256 else Kind.Q6_K
            block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            size = math.prod(shape) // block_values * block_bytes
            writer.add_tensor_info(name, shape[::-1], np.dtype(np.float32), size, kind)
            data_bytes += size + writer.data_alignment
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        os.truncate(path, path.stat().st_size + writer.data_alignment + data_bytes)
        return path


def _qwen3(layers, width, hidden, heads, *, tied):
    file = _File("qwen3", 151_936, 40_960, layers, width, heads, 8, 128)
    if not tied:
        file.untie()
    for layer in file.layers:
        file.norms(layer, "attn_norm", "ffn_norm")
        file.attention(layer, 8, 128)
        file.feed_forward(layer, hidden)
    return file


def _qwen35(layers, width, hidden, heads, kv_heads, state_heads, *, tied):
    """Three layers in four keep a recurrent state."""
    file = _File("qwen35", 248_320, 262_144, layers, width, heads, kv_heads, 256)
    inner = 128 * state_heads
    mixed = inner + 2 * 16 * 128
    file.settings |= {"rope.dimension_sections": [11, 11, 10, 0], "rope.dimension_count": 64}
    file.settings |= {"ssm.conv_kernel": 4, "ssm.inner_size": inner, "ssm.state_size": 128}
    file.settings |= {"ssm.time_step_rank": state_heads, "ssm.group_count": 16}
    if not tied:
        file.untie()
    for layer in file.layers:
        file.norms(layer, "attn_norm", "post_attention_norm")
        file.feed_forward(layer, hidden)
        if layer % 4 == 3:
            file.attention(layer, kv_heads, 256, gated=True)
            continue
        file.add(layer, attn_qkv=(width, mixed), attn_gate=(width, inner), ssm_out=(inner, width))
        file.add(layer, ssm_alpha=(width, state_heads), ssm_beta=(width, state_heads))
        file.add(layer, ssm_conv1d=(4, mixed), ssm_norm=(128,))
        file.add(layer, "", **{"ssm_a": (state_heads,), "ssm_dt.bias": (state_heads,)})
    return file


_GEMMA_NORMS = "attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm"


def _gemma3():
    file = _File("gemma3", 262_144, 131_072, 62, 5376, 32, 16, 128)
    file.settings["attention.sliding_window"] = 1024
    for layer in file.layers:
        file.norms(layer, *_GEMMA_NORMS)
        file.attention(layer, 16, 128)
        file.feed_forward(layer, 21_504)
    return file


def _gemma4():
    slides = [layer % 6 != 5 for layer in range(60)]
    file = _File("gemma4", 262_144, 262_144, 60, 5376, 32, [16 if s else 4 for s in slides], 512)
    file.tensors["rope_freqs.weight"] = (256,)
    file.settings |= {
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": slides,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "embedding_length_per_layer_input": 0,
        "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256,
    }
    for layer, sliding in enumerate(slides):
        file.norms(layer, *_GEMMA_NORMS)
        file.attention(layer, *((16, 256) if sliding else (4, 512)), values=sliding)
        file.feed_forward(layer, 21_504)
    return file


def _gpt_oss():
    width, experts = 2880, 32
    file = _File("gpt-oss", 201_088, 131_072, 24, width, 64, 8, 64)
    file.untie()
    file.settings |= {"attention.sliding_window": 128, "expert_feed_forward_length": width}
    file.settings |= {"expert_count": experts, "expert_used_count": 4, "feed_forward_length": width}
    matrices = [f"ffn_{name}_exps" for name in ("gate", "up", "down")]
    for layer in file.layers:
        file.norms(layer, "attn_norm", "post_attention_norm")
        file.attention(layer, 8, 64, norms=False)
        file.add(layer, attn_sinks=(64,), ffn_gate_inp=(width, experts))
        file.add(layer, **dict.fromkeys(matrices, (width, width, experts)))
        file.add(layer, ".bias", attn_output=(width,), ffn_gate_inp=(experts,))
        file.add(layer, ".bias", **dict.fromkeys(matrices, (width, experts)))
    return file


_MODELS = {
    "qwen3-0.6b": lambda: _qwen3(28, 1024, 3072, 16, tied=True),
    "qwen3-32b": lambda: _qwen3(64, 5120, 25_600, 64, tied=False),
    "qwen3.5-2b": lambda: _qwen35(24, 2048, 6144, 8, 2, 16, tied=True),
    "qwen3.5-27b": lambda: _qwen35(64, 5120, 17_408, 24, 4, 48, tied=False),
    "gemma3-27b": _gemma3,
    "gemma4-31b": _gemma4,
    "gpt-oss-20b": _gpt_oss,
}


def write_large_model(folder, name):
    return _MODELS[name]().write(folder / f"{name}.gguf")
