"""Tiny GGUFs with random weights, one for each kind of memory that llama.cpp has.

Their text is noise, but their logits depend strongly on the context, so a wrong cache shows.
"""

import string
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from tests.support import tiny_architectures as plain
from tests.support import tiny_mtp as mtp
from tests.support.tiny_weights import (
    CONTEXT_TOKENS,
    FEED_FORWARD,
    LAYERS,
    WIDTH,
    Weights,
    trunk_blocks,
)
from tests.support.tiny_weights import WINDOW_TOKENS as WINDOW_TOKENS

KINDS = ("attention", "window", "hybrid", "recurrent")
UNSHARED_KINDS = ("minimax", "deepseek")  # each sequence needs a cache of its own
ENCODER_KINDS = ("encoder", "reranker")
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # ids 0, 1 and 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# Each kind's architecture, and what writes its layers.
_TRUNKS = {
    "attention": ("llama", plain.add_llama),
    "experts": ("llama", plain.add_mixtral),
    "llama3": ("llama", plain.add_llama3),
    "mistral3": ("mistral3", plain.add_mistral3),
    "qwen2": ("qwen2", plain.add_qwen2),
    "qwen2vl": ("qwen2vl", plain.add_qwen2vl),
    "qwen3": ("qwen3", plain.add_qwen3),
    "qwen3moe": ("qwen3moe", plain.add_qwen3moe),
    "qwen35moe": ("qwen35moe", mtp.add_qwen35moe),
    "window": ("gemma3", plain.add_gemma3),
    "gemma3": ("gemma3", partial(plain.add_gemma3, period=None)),  # llama.cpp's own, of 6
    "qwen3vl": ("qwen3vl", plain.add_qwen3vl),
    "gpt-oss": ("gpt-oss", plain.add_gpt_oss),
    "hybrid": ("lfm2", plain.add_lfm2),
    "hybrid-window": ("lfm2", plain.add_windowed_lfm2),
    "recurrent": ("mamba", plain.add_mamba),
    "minimax": ("minimax-m3", plain.add_minimax),
    "deepseek": ("deepseek4", plain.add_deepseek4),
    "encoder": ("bert", partial(plain.add_bert, ranks=False)),
    "reranker": ("bert", partial(plain.add_bert, ranks=True)),
    "qwen35": ("qwen35", mtp.add_qwen35),
    "qwen35-mtp": ("qwen35", mtp.add_qwen35),  # "qwen35" and its head, in one file
    "qwen35-head": ("qwen35", mtp.add_qwen35),  # that head alone
    "glm-mtp": ("glm4moe", mtp.add_glm),
    "gemma4": ("gemma4", mtp.add_gemma4),
    "gemma4-head": ("gemma4-assistant", None),
}
_MTP_BLOCKS = {
    "qwen35-mtp": mtp.add_qwen35_head,
    "qwen35-head": mtp.add_qwen35_head,
    "glm-mtp": mtp.add_glm_head,
}


def write_tiny_model(
    path,
    kind,
    *,
    seed=0,
    heads=2,
    pre_tokenizer="gpt-2",
    shard_tensors=0,
    layers=LAYERS,
    head_size=None,
    tied=False,
):
    """Write a model of one of the kinds above, and return its first shard's path.

    All have the same vocabulary. Another seed gives other weights. End tokens are never the
    likeliest, so a greedy reply runs to its limit, unless the output matrix is `tied`.
    """
    architecture, add_trunk = _TRUNKS[kind]
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=shard_tensors)
    writer.add_name(f"tiny-{kind}")
    writer.add_context_length(CONTEXT_TOKENS)
    writer.add_embedding_length(WIDTH if add_trunk else mtp.ASSISTANT_WIDTH)
    writer.add_block_count(layers + (kind in _MTP_BLOCKS))
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_feed_forward_length(0 if kind == "recurrent" else FEED_FORWARD)
    writer.add_head_count(0 if kind == "recurrent" else heads)
    size = _add_vocabulary(writer, pre_tokenizer)
    left_out = tuple(trunk_blocks()) if kind == "qwen35-head" else ()
    if head_size:
        writer.add_key_length(head_size)
        writer.add_value_length(head_size)
    head_size = head_size or WIDTH // heads
    weights = Weights(writer, seed, head_size, left_out, layers, heads * head_size)
    if add_trunk:
        scale = 0.1 if architecture.startswith("gemma") else 1.0  # Gemma scales its embeddings up
        weights.random("token_embd.weight", size, WIDTH, scale=scale)
        add_trunk(weights)
        if not (tied or kind in ENCODER_KINDS):
            _add_output(weights, "output.weight", size, WIDTH)
    else:
        mtp.add_gemma4_assistant(weights)
        _add_output(weights, "token_embd.weight", size, mtp.ASSISTANT_WIDTH)
    if kind in _MTP_BLOCKS:
        _MTP_BLOCKS[kind](weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def _add_output(weights, name, size, width):
    output = weights.rng.normal(0, 3 / np.sqrt(width), (size, width))
    output[: len(SPECIAL_TOKENS)] = 0
    weights.add(name, output)


def _add_vocabulary(writer, pre_tokenizer):
    """Control tokens, every byte, and a few merges. Returns the size."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    symbols = [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)]
    merges = [(symbols[ord(" ")], letter) for letter in string.ascii_lowercase]
    merges += [tuple(pair) for pair in ("he", "in", "er", "an", "on", "re", "at", "en")]
    ordinary = symbols + ["".join(pair) for pair in merges]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([*SPECIAL_TOKENS, *ordinary])
    writer.add_token_types(
        [gguf.TokenType.CONTROL] * len(SPECIAL_TOKENS) + [gguf.TokenType.NORMAL] * len(ordinary)
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)
    return len(SPECIAL_TOKENS) + len(ordinary)
