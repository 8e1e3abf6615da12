"""The settings and layers of the tiny models' architectures that have no MTP head."""

import gguf
import numpy as np

from tests.support.tiny_weights import (
    CONTEXT_TOKENS,
    CONV,
    EXPERTS,
    FEED_FORWARD,
    WIDTH,
    WINDOW_TOKENS,
)

_STATE, _RANK = 16, 8


def add_llama(weights):
    weights.norm("output_norm")
    for block in weights.blocks:
        weights.norm(f"{block}.attn_norm")
        weights.attention(block)
        weights.feed_forward(block)


def add_llama3(weights):
    """With factors for RoPE's frequencies, and a setting that is given for each layer."""
    weights.add("rope_freqs.weight", weights.rng.uniform(1, 8, weights.head_size // 2))
    weights.writer.add_head_count_kv([WIDTH // weights.head_size] * len(weights.blocks))
    weights.random("output_norm.weight", WIDTH)
    for block in weights.blocks:
        weights.norm(f"{block}.attn_norm")
        weights.attention(block)
        weights.feed_forward(block)


def add_mistral3(weights):
    """Queries grow with their position."""
    scaling = {"attention.temperature_scale": 0.1, "rope.scaling.original_context_length": 16}
    weights.settings(scaling)
    add_llama(weights)


def add_qwen2(weights):
    add_llama(weights)
    for block in weights.blocks:
        for name in "qkv":
            weights.random(f"{block}.attn_{name}.bias", WIDTH, scale=0.1)


def add_qwen2vl(weights):
    quarter = weights.head_size // 8
    sections = [2 * quarter, quarter, quarter, 0]
    weights.settings({"rope.dimension_sections": sections, "rope.freq_base": 100.0})
    add_qwen2(weights)


def add_qwen3(weights):
    weights.norm("output_norm")
    for block in weights.blocks:
        weights.norm(f"{block}.attn_norm")
        weights.attention(block, head_norms=True)
        weights.feed_forward(block)


def add_qwen3moe(weights):
    weights.writer.add_expert_feed_forward_length(FEED_FORWARD)
    add_mixtral(weights, head_norms=True)


def add_mixtral(weights, head_norms=False):
    weights.writer.add_expert_count(EXPERTS)
    weights.writer.add_expert_used_count(2)
    weights.norm("output_norm")
    shapes = {
        "gate": (FEED_FORWARD, WIDTH),
        "up": (FEED_FORWARD, WIDTH),
        "down": (WIDTH, FEED_FORWARD),
    }
    for block in weights.blocks:
        weights.norm(f"{block}.attn_norm")
        weights.attention(block, head_norms)
        weights.norm(f"{block}.ffn_norm")
        weights.linear(f"{block}.ffn_gate_inp", EXPERTS, WIDTH)
        for name, shape in shapes.items():
            weights.random(f"{block}.ffn_{name}_exps.weight", EXPERTS, *shape, scale=0.1)


def add_gemma3(weights, period=2):
    weights.writer.add_sliding_window(WINDOW_TOKENS)
    if period:
        weights.writer.add_sliding_window_pattern(period)  # the last layer of each sees all
    weights.norm("output_norm")
    for block in weights.blocks:
        for name in ("attn_norm", "post_attention_norm", "post_ffw_norm"):
            weights.norm(f"{block}.{name}")
        weights.attention(block, head_norms=True)
        weights.feed_forward(block)


def add_qwen3vl(weights):
    """M-RoPE, with a base so low that a cell's row and column both matter."""
    sections = [*(len(range(n, weights.head_size // 2, 3)) for n in range(3)), 0]
    weights.settings({"rope.dimension_sections": sections, "rope.freq_base": 100.0})
    weights.settings({"n_deepstack_layers": 1})
    add_qwen3(weights)


def add_gpt_oss(weights):
    routing = {"expert_count": EXPERTS, "expert_used_count": EXPERTS}
    weights.settings(routing | {"expert_feed_forward_length": WIDTH})
    weights.writer.add_sliding_window(WINDOW_TOKENS)  # of the first layer
    weights.norm("output_norm")
    for block in weights.blocks:
        weights.norm(f"{block}.attn_norm")
        weights.attention(block)
        weights.random(f"{block}.attn_output.bias", WIDTH, scale=0.1)
        weights.random(f"{block}.attn_sinks.weight", WIDTH // weights.head_size)
        weights.norm(f"{block}.post_attention_norm")
        weights.linear(f"{block}.ffn_gate_inp", EXPERTS, WIDTH)
        weights.random(f"{block}.ffn_gate_inp.bias", EXPERTS, scale=0.1)
        for name in ("gate", "up", "down"):
            weights.random(f"{block}.ffn_{name}_exps.weight", EXPERTS, WIDTH, WIDTH, scale=0.1)
            weights.random(f"{block}.ffn_{name}_exps.bias", EXPERTS, WIDTH, scale=0.1)


def add_windowed_lfm2(weights):
    weights.writer.add_sliding_window(WINDOW_TOKENS)
    add_lfm2(weights)


def add_lfm2(weights):
    convolution, attention = weights.blocks
    weights.writer.add_head_count_kv([0, WIDTH // weights.head_size])
    weights.writer.add_shortconv_l_cache(CONV)
    weights.norm("token_embd_norm")
    weights.linear(f"{convolution}.shortconv.conv", WIDTH, CONV)
    weights.linear(f"{convolution}.shortconv.in_proj", 3 * WIDTH, WIDTH)
    weights.linear(f"{convolution}.shortconv.out_proj", WIDTH, WIDTH)
    weights.attention(attention, head_norms=True)
    for block in weights.blocks:
        weights.norm(f"{block}.attn_norm")
        weights.feed_forward(block)


def add_mamba(weights):
    inner = 2 * WIDTH
    weights.writer.add_ssm_conv_kernel(CONV)
    weights.writer.add_ssm_inner_size(inner)
    weights.writer.add_ssm_state_size(_STATE)
    weights.writer.add_ssm_time_step_rank(_RANK)
    weights.norm("output_norm")
    for block in weights.blocks:
        weights.norm(f"{block}.attn_norm")
        weights.linear(f"{block}.ssm_in", 2 * inner, WIDTH)
        weights.linear(f"{block}.ssm_conv1d", inner, CONV)
        weights.add(f"{block}.ssm_conv1d.bias", np.zeros(inner))
        weights.linear(f"{block}.ssm_x", _RANK + 2 * _STATE, inner)
        weights.linear(f"{block}.ssm_dt", inner, _RANK)
        weights.add(f"{block}.ssm_dt.bias", np.full(inner, -2))
        # A slow decay, so that the state remembers hundreds of tokens.
        weights.add(f"{block}.ssm_a", -weights.rng.uniform(0.01, 0.2, (inner, _STATE)))
        weights.add(f"{block}.ssm_d", np.ones(inner))
        weights.linear(f"{block}.ssm_out", WIDTH, inner)


def add_shared_experts(weights, block, norm="ffn_norm"):
    weights.norm(f"{block}.{norm}")
    weights.linear(f"{block}.ffn_gate_inp", EXPERTS, WIDTH)
    weights.add(f"{block}.exp_probs_b.bias", np.zeros(EXPERTS))
    for name in ("gate", "up", "down"):
        weights.random(f"{block}.ffn_{name}_exps.weight", EXPERTS, WIDTH, WIDTH, scale=0.1)
        weights.linear(f"{block}.ffn_{name}_shexp", WIDTH, WIDTH)


SHARED_EXPERTS = {
    "expert_count": EXPERTS,
    "expert_used_count": EXPERTS,  # or rounding could change which of them a token uses
    "expert_shared_count": 1,
    "expert_feed_forward_length": WIDTH,
    "attention.indexer.head_count": 2,
}


def add_minimax(weights):
    """An indexer chooses the blocks of earlier tokens that a query attends over."""
    blocks = {"key_length": 32, "top_k": 4, "block_size": 16, "local_blocks": 1}
    settings = {f"attention.indexer.{key}": value for key, value in blocks.items()}
    weights.settings(SHARED_EXPERTS | settings | {"expert_gating_func": 2})
    weights.norm("output_norm")
    for block in weights.blocks:
        weights.norm(f"{block}.attn_norm")
        weights.attention(block, head_norms=True)
        add_shared_experts(weights, block)
        for name, outputs in (("q", 64), ("k", 32)):
            weights.linear(f"{block}.indexer.{name}_proj", outputs, WIDTH)
            weights.norm(f"{block}.indexer.{name}_norm", 32)


def add_deepseek4(weights):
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
    weights.settings(SHARED_EXPERTS | settings)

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
    for block, ratio in zip(weights.blocks, ratios, strict=True):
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
        add_shared_experts(weights, block)
        if ratio == 4:
            weights.linear(f"{block}.indexer.proj", 2, WIDTH)
            weights.linear(f"{block}.indexer.attn_q_b", 2 * indexer_head, WIDTH)
            add_compressor(f"{block}.indexer_compressor", ratio, indexer_head)


def add_bert(weights, ranks):
    weights.writer.add_layer_norm_eps(1e-5)
    weights.writer.add_causal_attention(False)
    weights.writer.add_token_type_count(2)
    weights.writer.add_pooling_type(gguf.PoolingType.RANK if ranks else gguf.PoolingType.MEAN)
    weights.random("token_types.weight", 2, WIDTH)
    weights.random("position_embd.weight", CONTEXT_TOKENS, WIDTH)
    weights.norm("token_embd_norm", bias=True)
    for block in weights.blocks:
        weights.attention(block)
        weights.norm(f"{block}.attn_output_norm", bias=True)
        weights.feed_forward(block, gated=False)
        weights.norm(f"{block}.layer_output_norm", bias=True)
    if ranks:
        weights.linear("cls", WIDTH, WIDTH)
        weights.linear("cls.output", 1, WIDTH)
