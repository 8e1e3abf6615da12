"""Tiny GGUFs with random weights, one for each kind of memory that llama.cpp has.

Their text is noise, but their logits depend strongly on the context, so a wrong cache shows.
"""

import string
from pathlib import Path

import gguf
import numpy as np

KINDS = ("attention", "window", "hybrid", "recurrent")
UNSHARED_KINDS = ("minimax", "deepseek")  # each sequence needs a cache of its own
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
    "minimax": "minimax-m3",
    "deepseek": "deepseek4",
    "encoder": "bert",
    "reranker": "bert",
}
_LAYERS = 2
_FEED_FORWARD = 128
_EXPERTS = 5
_CONV, _STATE, _RANK = 4, 16, 8


def write_tiny_model(path, kind, *, seed=0, heads=2, pre_tokenizer="gpt-2", shard_tensors=0):
    """Write a model of one of the kinds above, or "experts", and return its first shard's path.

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
            "minimax": _add_minimax,
            "deepseek": _add_deepseek4,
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


def _add_settings(weights, settings):
    writer = weights.writer
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    for key, value in settings.items():
        adders.get(type(value), writer.add_array)(f"{writer.arch}.{key}", value)


def _add_shared_experts(weights, block):
    weights.norm(f"{block}.ffn_norm")
    weights.linear(f"{block}.ffn_gate_inp", _EXPERTS, WIDTH)
    weights.add(f"{block}.exp_probs_b.bias", np.zeros(_EXPERTS))
    for name in ("gate", "up", "down"):
        weights.random(f"{block}.ffn_{name}_exps.weight", _EXPERTS, WIDTH, WIDTH, scale=0.1)
        weights.linear(f"{block}.ffn_{name}_shexp", WIDTH, WIDTH)


_SHARED_EXPERTS = {
    "expert_count": _EXPERTS,
    "expert_used_count": _EXPERTS,  # or rounding could change which of them a token uses
    "expert_shared_count": 1,
    "expert_feed_forward_length": WIDTH,
    "attention.indexer.head_count": 2,
}


def _add_minimax(weights):
    """An indexer chooses the blocks of earlier tokens that a query attends over."""
    blocks = {"key_length": 32, "top_k": 4, "block_size": 16, "local_blocks": 1}
    settings = {f"attention.indexer.{key}": value for key, value in blocks.items()}
    _add_settings(weights, _SHARED_EXPERTS | settings | {"expert_gating_func": 2})
    weights.norm("output_norm")
    for block in _blocks():
        weights.norm(f"{block}.attn_norm")
        weights.attention(block, head_norms=True)
        _add_shared_experts(weights, block)
        for name, outputs in (("q", 64), ("k", 32)):
            weights.linear(f"{block}.indexer.{name}_proj", outputs, WIDTH)
            weights.norm(f"{block}.indexer.{name}_norm", 32)


def _add_deepseek4(weights):
    """A window of recent tokens, and behind it one cell for every 4, or 128, older ones."""
    head, indexer_head, streams, ratios = 128, 64, 4, [4, 128]
    mixes, wide = (2 + streams) * streams, streams * WIDTH
    attention = {
        "head_count_kv": 1,
        "key_length": head,
        "value_length": head,
        "q_lora_rank": WIDTH,
        "sliding_window": 128,
        "output_group_count": 1,
        "output_lora_rank": WIDTH,
        "compress_ratios": ratios,
        "compress_rope_freq_base": 1e4,
        "indexer.key_length": indexer_head,
        "indexer.top_k": 512,
    }
    settings = {
        "expert_gating_func": 4,
        "expert_weights_scale": 1.0,
        "expert_weights_norm": True,
        "swiglu_clamp_exp": 10.0,
        "hash_layer_count": 0,
        "rope.dimension_count": 32,
        "hyper_connection.count": streams,
        "hyper_connection.epsilon": 1e-6,
        "hyper_connection.sinkhorn_iterations": 4,
    }
    settings |= {f"attention.{key}": value for key, value in attention.items()}
    _add_settings(weights, _SHARED_EXPERTS | settings)

    def add_mixer(name, outputs, scales):
        weights.linear(f"{name}_fn", outputs, wide)
        weights.random(f"{name}_base.weight", outputs)
        weights.norm(f"{name}_scale", scales)

    def add_compressor(name, ratio, head):
        outputs = head * (2 if ratio == 4 else 1)
        weights.linear(f"{name}_kv", outputs, WIDTH)
        weights.linear(f"{name}_gate", outputs, WIDTH)
        weights.linear(f"{name}_ape", ratio, outputs)
        weights.norm(f"{name}_norm", head)

    weights.norm("output_norm")
    add_mixer("output_hc", streams, 1)
    for block, ratio in zip(_blocks(), ratios, strict=True):
        for name, size in (("attn", WIDTH), ("attn_q_a", WIDTH), ("attn_kv_a", head)):
            weights.norm(f"{block}.{name}_norm", size)
        weights.random(f"{block}.attn_sinks.weight", 2)
        shapes = {
            "q_a": (1, 1),
            "q_b": (4, 1),
            "kv": (2, 1),
            "output_a": (1, 4),
            "output_b": (1, 1),
        }
        for name, (outputs, inputs) in shapes.items():
            weights.linear(f"{block}.attn_{name}", outputs * WIDTH, inputs * WIDTH, gain=1.5)
        add_mixer(f"{block}.hc_attn", mixes, 3)
        add_mixer(f"{block}.hc_ffn", mixes, 3)
        add_compressor(f"{block}.attn_compressor", ratio, head)
        _add_shared_experts(weights, block)
        if ratio == 4:
            weights.linear(f"{block}.indexer.proj", 2, WIDTH)
            weights.linear(f"{block}.indexer.attn_q_b", 2 * indexer_head, WIDTH)
            add_compressor(f"{block}.indexer_compressor", ratio, indexer_head)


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
