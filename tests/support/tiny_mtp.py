"""The settings and layers of the tiny models' architectures that may have an MTP head.

A head is as random as its model, so its greedy guesses are nearly always wrong.
"""

import numpy as np

from tests.support.tiny_architectures import SHARED_EXPERTS, add_shared_experts
from tests.support.tiny_weights import (
    CONV,
    EXPERTS,
    FEED_FORWARD,
    LAYERS,
    WIDTH,
    WINDOW_TOKENS,
    trunk_blocks,
)

ASSISTANT_WIDTH = 32  # llama.cpp refuses an assistant that is as wide as its target
_DELTA_HEADS, _DELTA_SIZE = 2, 32


def add_qwen35(weights):
    """Gated delta nets and attention, in turn."""
    inner, rotated = _DELTA_HEADS * _DELTA_SIZE, weights.head_size // 2
    settings = {
        "full_attention_interval": 2,
        "rope.dimension_count": rotated,
        "rope.dimension_sections": [*(len(range(n, rotated // 2, 3)) for n in range(3)), 0],
        "rope.freq_base": 1e4,
        "ssm.conv_kernel": CONV,
        "ssm.inner_size": inner,
        "ssm.state_size": _DELTA_SIZE,
        "ssm.time_step_rank": _DELTA_HEADS,
        "ssm.group_count": _DELTA_HEADS,
    }
    weights.settings(settings)
    weights.norm("output_norm")
    for linear, attention in zip(weights.blocks[::2], weights.blocks[1::2], strict=True):
        _add_delta_net(weights, linear, inner)
        _add_qwen35_attention(weights, attention)


def add_qwen35moe(weights):
    routing = {"expert_count": EXPERTS, "expert_used_count": 2}
    sizes = {"expert_feed_forward_length": WIDTH, "expert_shared_feed_forward_length": WIDTH}
    weights.settings(routing | sizes)
    add_qwen35(weights)


def _add_delta_net(weights, linear, inner):
    weights.linear(f"{linear}.attn_qkv", 3 * inner, WIDTH)
    weights.linear(f"{linear}.attn_gate", inner, WIDTH)
    weights.linear(f"{linear}.ssm_conv1d", 3 * inner, CONV)
    weights.linear(f"{linear}.ssm_alpha", _DELTA_HEADS, WIDTH)
    weights.linear(f"{linear}.ssm_beta", _DELTA_HEADS, WIDTH)
    # A slow decay, so that the state remembers hundreds of tokens.
    weights.add(f"{linear}.ssm_dt.bias", np.full(_DELTA_HEADS, -2))
    weights.add(f"{linear}.ssm_a", -weights.rng.uniform(0.005, 0.02, _DELTA_HEADS))
    weights.norm(f"{linear}.ssm_norm", _DELTA_SIZE)
    weights.linear(f"{linear}.ssm_out", WIDTH, inner, gain=2)
    _add_qwen35_rest(weights, linear)


def add_qwen35_head(weights):
    _add_qwen35_attention(weights, weights.head_block)
    _add_nextn(weights)


def _add_qwen35_attention(weights, block):
    weights.linear(f"{block}.attn_q", 2 * WIDTH, WIDTH)  # each head's query, then its gate
    for name, gain in (("k", 1), ("v", 1.5), ("output", 3)):
        weights.linear(f"{block}.attn_{name}", WIDTH, WIDTH, gain)
    weights.add(f"{block}.attn_q_norm.weight", np.full(weights.head_size, 2))
    weights.norm(f"{block}.attn_k_norm", weights.head_size)
    _add_qwen35_rest(weights, block)


def _add_qwen35_rest(weights, block):
    weights.norm(f"{block}.attn_norm")
    weights.norm(f"{block}.post_attention_norm")
    if weights.writer.arch == "qwen35moe":
        weights.linear(f"{block}.ffn_gate_inp", EXPERTS, WIDTH)
        weights.random(f"{block}.ffn_gate_inp_shexp.weight", WIDTH, scale=0.1)
        for name in ("gate", "up", "down"):
            weights.random(f"{block}.ffn_{name}_exps.weight", EXPERTS, WIDTH, WIDTH, scale=0.1)
            weights.linear(f"{block}.ffn_{name}_shexp", WIDTH, WIDTH)
    else:
        weights.linear(f"{block}.ffn_gate", FEED_FORWARD, WIDTH)
        weights.feed_forward(block, gated=False)


def add_glm(weights):
    weights.settings({key: n for key, n in SHARED_EXPERTS.items() if key.startswith("expert_")})
    weights.writer.add_expert_weights_norm(True)
    weights.norm("output_norm")
    for block in trunk_blocks():
        _add_glm_block(weights, block)


def add_glm_head(weights):
    _add_glm_block(weights, weights.head_block)
    _add_nextn(weights)


def _add_glm_block(weights, block):
    weights.norm(f"{block}.attn_norm")
    weights.attention(block)
    add_shared_experts(weights, block, norm="post_attention_norm")


def _add_nextn(weights):
    weights.settings({"nextn_predict_layers": 1})
    weights.linear(f"{weights.head_block}.nextn.eh_proj", WIDTH, 2 * WIDTH)
    for name in ("enorm", "hnorm", "shared_head_norm"):  # unequal, so that a mix-up shows
        weights.add(
            f"{weights.head_block}.nextn.{name}.weight", weights.rng.uniform(0.5, 1.5, WIDTH)
        )


def add_gemma4(weights):
    _add_gemma4_common(weights, WIDTH)
    weights.settings({"embedding_length_per_layer_input": 0})
    for block in trunk_blocks():
        for name in ("k", "v"):
            weights.linear(f"{block}.attn_{name}", WIDTH, WIDTH)
        weights.norm(f"{block}.attn_k_norm", weights.head_size)


def add_gemma4_assistant(weights):
    """It has no keys or values: it attends over its target's."""
    _add_gemma4_common(weights, ASSISTANT_WIDTH)
    weights.settings({"embedding_length_out": WIDTH, "nextn_predict_layers": LAYERS})
    weights.linear("nextn.pre_projection", ASSISTANT_WIDTH, 2 * WIDTH)
    weights.linear("nextn.post_projection", WIDTH, ASSISTANT_WIDTH)


def _add_gemma4_common(weights, width):
    head = weights.head_size
    lengths = ("key_length", "value_length", "key_length_swa", "value_length_swa")
    weights.settings({f"attention.{name}": head for name in lengths})
    weights.writer.add_sliding_window(WINDOW_TOKENS)
    weights.settings({"attention.sliding_window_pattern": [True, False]})
    weights.add("rope_freqs.weight", np.ones(head // 2))
    weights.norm("output_norm", width)
    for block in trunk_blocks():
        for name in ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"):
            weights.norm(f"{block}.{name}", width)
        # Gemma 4 does not scale its attention scores.
        weights.add(f"{block}.attn_q_norm.weight", np.full(head, 2 / np.sqrt(head)))
        weights.linear(f"{block}.attn_q", WIDTH, width)
        weights.linear(f"{block}.attn_output", width, WIDTH)
        for name in ("gate", "up"):
            weights.linear(f"{block}.ffn_{name}", FEED_FORWARD, width)
        weights.linear(f"{block}.ffn_down", width, FEED_FORWARD)
        weights.norm(f"{block}.layer_output_scale", 1)
