"""Tiny GGUFs with random weights, one for each kind of memory that llama.cpp has.

Their text is noise, but their logits depend strongly on the context, so a wrong cache shows.
"""

import string
from pathlib import Path

import gguf
import numpy as np

KINDS = ("attention", "window", "hybrid", "recurrent")
ENCODER_KINDS = ("encoder", "reranker")
CONTEXT_TOKENS = 4096
WINDOW_TOKENS = 32
WIDTH = 64
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # ids 0, 1 and 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_ARCHITECTURES = {
    "attention": "llama",
    "experts": "llama",
    "window": "gemma3",
    "hybrid": "lfm2",
    "recurrent": "mamba",
    "encoder": "bert",
    "reranker": "bert",
}
_LAYERS = 2
_FEED_FORWARD = 128
_EXPERTS = 5
_CONV, _STATE, _RANK = 4, 16, 8


def write_tiny_model(path, kind, *, seed=0, heads=2, pre_tokenizer="gpt-2", shard_tensors=0):
    """Write a model of one of KINDS, ENCODER_KINDS or "experts", and return its first shard's path.

    All have the same vocabulary. Another seed gives other weights. End tokens are never the
    likeliest, so a greedy reply runs to its limit.
    """
    writer = gguf.GGUFWriter(path, _ARCHITECTURES[kind], split_max_tensors=shard_tensors)
    writer.add_name(f"tiny-{kind}")
    writer.add_context_length(CONTEXT_TOKENS)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(_LAYERS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_feed_forward_length(0 if kind == "recurrent" else _FEED_FORWARD)
    writer.add_head_count(0 if kind == "recurrent" else heads)
    size = _add_vocabulary(writer, pre_tokenizer)
    weights = _Weights(writer, seed, WIDTH // heads)
    weights.random("token_embd.weight", size, WIDTH, scale=0.1 if kind == "window" else 1.0)
    if kind in ENCODER_KINDS:
        _add_bert(weights, ranks=kind == "reranker")
    else:
        {
            "attention": _add_llama,
            "experts": _add_mixtral,
            "window": _add_gemma3,
            "hybrid": _add_lfm2,
            "recurrent": _add_mamba,
        }[kind](weights)
        output = weights.rng.normal(0, 3 / np.sqrt(WIDTH), (size, WIDTH))
        output[: len(SPECIAL_TOKENS)] = 0
        weights.add("output.weight", output)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


class _Weights:
    def __init__(self, writer, seed, head_size):
        self.writer = writer
        self.rng = np.random.default_rng(seed)
        self.head_size = head_size

    def add(self, name, values):
        self.writer.add_tensor(name, np.asarray(values, np.float32))

    def random(self, name, *shape, scale=1.0):
        self.add(name, self.rng.normal(0, scale, shape))

    def linear(self, name, outputs, inputs, gain=1.0):
        self.random(f"{name}.weight", outputs, inputs, scale=gain / np.sqrt(inputs))

    def norm(self, name, size=WIDTH, bias=False):
        self.add(f"{name}.weight", np.ones(size))
        if bias:
            self.add(f"{name}.bias", np.zeros(size))

    def attention(self, block, head_norms=False):
        for name in ("attn_q", "attn_k", "attn_v"):
            self.linear(f"{block}.{name}", WIDTH, WIDTH, gain=1.5)
        self.linear(f"{block}.attn_output", WIDTH, WIDTH, gain=2)
        if head_norms:
            self.add(f"{block}.attn_q_norm.weight", np.full(self.head_size, 2))
            self.norm(f"{block}.attn_k_norm", self.head_size)

    def feed_forward(self, block, gated=True):
        if gated:
            self.norm(f"{block}.ffn_norm")
            self.linear(f"{block}.ffn_gate", _FEED_FORWARD, WIDTH)
        self.linear(f"{block}.ffn_up", _FEED_FORWARD, WIDTH)
        self.linear(f"{block}.ffn_down", WIDTH, _FEED_FORWARD)


def _blocks():
    return [f"blk.{layer}" for layer in range(_LAYERS)]


def _add_llama(weights):
    weights.norm("output_norm")
    for block in _blocks():
        weights.norm(f"{block}.attn_norm")
        weights.attention(block)
        weights.feed_forward(block)


def _add_mixtral(weights):
    weights.writer.add_expert_count(_EXPERTS)
    weights.writer.add_expert_used_count(2)
    weights.norm("output_norm")
    shapes = {
        "gate": (_FEED_FORWARD, WIDTH),
        "up": (_FEED_FORWARD, WIDTH),
        "down": (WIDTH, _FEED_FORWARD),
    }
    for block in _blocks():
        weights.norm(f"{block}.attn_norm")
        weights.attention(block)
        weights.norm(f"{block}.ffn_norm")
        weights.linear(f"{block}.ffn_gate_inp", _EXPERTS, WIDTH)
        for name, shape in shapes.items():
            weights.random(f"{block}.ffn_{name}_exps.weight", _EXPERTS, *shape, scale=0.1)


def _add_gemma3(weights):
    weights.writer.add_sliding_window(WINDOW_TOKENS)
    weights.writer.add_sliding_window_pattern(2)  # the first layer slides, the second sees all
    weights.norm("output_norm")
    for block in _blocks():
        for name in ("attn_norm", "post_attention_norm", "post_ffw_norm"):
            weights.norm(f"{block}.{name}")
        weights.attention(block, head_norms=True)
        weights.feed_forward(block)


def _add_lfm2(weights):
    convolution, attention = _blocks()
    weights.writer.add_head_count_kv([0, WIDTH // weights.head_size])
    weights.writer.add_shortconv_l_cache(_CONV)
    weights.norm("token_embd_norm")
    weights.linear(f"{convolution}.shortconv.conv", WIDTH, _CONV)
    weights.linear(f"{convolution}.shortconv.in_proj", 3 * WIDTH, WIDTH)
    weights.linear(f"{convolution}.shortconv.out_proj", WIDTH, WIDTH)
    weights.attention(attention, head_norms=True)
    for block in _blocks():
        weights.norm(f"{block}.attn_norm")
        weights.feed_forward(block)


def _add_mamba(weights):
    inner = 2 * WIDTH
    weights.writer.add_ssm_conv_kernel(_CONV)
    weights.writer.add_ssm_inner_size(inner)
    weights.writer.add_ssm_state_size(_STATE)
    weights.writer.add_ssm_time_step_rank(_RANK)
    weights.norm("output_norm")
    for block in _blocks():
        weights.norm(f"{block}.attn_norm")
        weights.linear(f"{block}.ssm_in", 2 * inner, WIDTH)
        weights.linear(f"{block}.ssm_conv1d", inner, _CONV)
        weights.add(f"{block}.ssm_conv1d.bias", np.zeros(inner))
        weights.linear(f"{block}.ssm_x", _RANK + 2 * _STATE, inner)
        weights.linear(f"{block}.ssm_dt", inner, _RANK)
        weights.add(f"{block}.ssm_dt.bias", np.full(inner, -2))
        # A slow decay, so that the state remembers hundreds of tokens.
        weights.add(f"{block}.ssm_a", -weights.rng.uniform(0.01, 0.2, (inner, _STATE)))
        weights.add(f"{block}.ssm_d", np.ones(inner))
        weights.linear(f"{block}.ssm_out", WIDTH, inner)


def _add_bert(weights, ranks):
    weights.writer.add_layer_norm_eps(1e-5)
    weights.writer.add_causal_attention(False)
    weights.writer.add_token_type_count(2)
    weights.writer.add_pooling_type(gguf.PoolingType.RANK if ranks else gguf.PoolingType.MEAN)
    weights.random("token_types.weight", 2, WIDTH)
    weights.random("position_embd.weight", CONTEXT_TOKENS, WIDTH)
    weights.norm("token_embd_norm", bias=True)
    for block in _blocks():
        weights.attention(block)
        weights.norm(f"{block}.attn_output_norm", bias=True)
        weights.feed_forward(block, gated=False)
        weights.norm(f"{block}.layer_output_norm", bias=True)
    if ranks:
        weights.linear("cls", WIDTH, WIDTH)
        weights.linear("cls.output", 1, WIDTH)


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
