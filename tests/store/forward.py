"""A decoder's forward pass as transformers defines it, on the checkpoint's own weights."""

import numpy as np


def hidden_states(config, weights, tokens):
    head = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    group = config["num_attention_heads"] // config["num_key_value_heads"]
    frequencies, magnitude = _rope(config, head)
    angles = np.tile(np.outer(np.arange(len(tokens)), frequencies), 2)[:, None]
    future = np.triu(np.full((len(tokens),) * 2, -np.inf), 1)

    def norm(x, name):
        if f"{name}.weight" not in weights:
            return x
        mean_square = np.mean(x**2, -1, keepdims=True)
        return x / np.sqrt(mean_square + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def rotate(x):
        turned = np.concatenate([-x[..., head // 2 :], x[..., : head // 2]], -1)
        return (x * np.cos(angles) + turned * np.sin(angles)) * magnitude

    x = weights["model.embed_tokens.weight"][tokens].astype(np.float64)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            linear(h, f"{layer}.self_attn.{n}_proj").reshape(len(x), -1, head) for n in "qkv"
        )
        q = rotate(norm(q, f"{layer}.self_attn.q_norm"))
        k = rotate(norm(k, f"{layer}.self_attn.k_norm"))
        scores = np.einsum("thd,shd->hts", q, k.repeat(group, 1)) / np.sqrt(head) + future
        attention = np.exp(scores - scores.max(-1, keepdims=True))
        attention /= attention.sum(-1, keepdims=True)
        mixed = np.einsum("hts,shd->thd", attention, v.repeat(group, 1))
        x = x + linear(mixed.reshape(len(x), -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(h, f"{layer}.mlp.gate_proj"), linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return norm(x, "model.norm")


def logits(config, weights, tokens):
    output = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    return hidden_states(config, weights, tokens) @ output.T


def _rope(config, head):
    scaling = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = scaling.get("rope_theta", config["rope_theta"])
    frequencies = base ** -(np.arange(0, head, 2) / head)
    kind, factor = scaling.get("rope_type"), scaling.get("factor")
    trained = scaling.get("original_max_position_embeddings")
    if kind == "linear":
        return frequencies / factor, 1
    if kind == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        wavelengths = 2 * np.pi / frequencies
        smooth = (trained / wavelengths - low) / (high - low)
        return np.select(
            [wavelengths < trained / high, wavelengths > trained / low],
            [frequencies, frequencies / factor],
            (1 - smooth) * frequencies / factor + smooth * frequencies,
        ), 1
    if kind == "yarn":
        fast, slow = (
            head * np.log(trained / (n * 2 * np.pi)) / (2 * np.log(base)) for n in (32, 1)
        )
        first, last = max(np.floor(fast), 0), min(np.ceil(slow), head - 1)
        ramp = np.clip((np.arange(head // 2) - first) / (last - first), 0, 1)
        return frequencies * (1 - ramp + ramp / factor), 1 + 0.1 * np.log(factor)
    return frequencies, 1
