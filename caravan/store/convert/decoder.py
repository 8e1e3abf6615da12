"""Llama, Mistral, Qwen2 and Qwen3: one layout of weights, with small differences."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from numpy.typing import NDArray

from caravan.store.convert.checkpoint import UnsupportedError
from caravan.store.convert.plan import CheckpointTensors, PlannedTensor
from caravan.store.convert.side_files import add_chat_templates, add_sampling_defaults, read_pooling
from caravan.store.convert.vocabulary import read_vocabulary


class Decoder:
    default_quant = "Q8_0"

    def __init__(self, architecture: str, folder: Path, config: dict[str, Any]) -> None:
        self.architecture = architecture
        self._folder, self._config = folder, config
        self._width: int = config["hidden_size"]
        self._heads: int = config["num_attention_heads"]
        self._kv_heads: int = config.get("num_key_value_heads") or self._heads
        self._head_width: int = config.get("head_dim") or self._width // self._heads
        # Version 5 of transformers gathers these under `rope_parameters`.
        self._rope = {"rope_theta": config.get("rope_theta", 10000.0)}
        self._rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
        self._rope_type = self._rope.get("rope_type") or self._rope.get("type") or "default"
        self._refuse_variants()
        self._pooling = read_pooling(folder)
        self._vocabulary = read_vocabulary(folder, config)

    def _refuse_variants(self) -> None:
        known = ("default", "linear", "yarn", *(["llama3"] * (self.architecture == "llama")))
        if self._rope_type not in known:
            raise UnsupportedError(f"it uses {self._rope_type} RoPE scaling")
        for key in ("attention_factor", "mscale", "mscale_all_dim", "partial_rotary_factor"):
            # Even at 1, these two replace the scaling of attention that llama.cpp gives YaRN.
            replaces = self._rope_type == "yarn" and key in ("attention_factor", "mscale_all_dim")
            if self._rope.get(key, self._config.get(key)) not in (None, None if replaces else 1):
                raise UnsupportedError(f"its RoPE sets {key}")
        if (activation := self._config.get("hidden_act", "silu")) not in ("silu", "swish"):
            raise UnsupportedError(f"it uses the {activation} activation")

    def describe(self, writer: GGUFWriter) -> None:
        config = self._config
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(self._context_tokens())
        writer.add_embedding_length(self._width)
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(self._heads)
        writer.add_head_count_kv(self._kv_heads)
        writer.add_key_length(self._head_width)
        writer.add_value_length(self._head_width)
        writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
        writer.add_vocab_size(config["vocab_size"])
        writer.add_rope_dimension_count(self._head_width)
        writer.add_rope_freq_base(self._rope["rope_theta"])
        if self._rope_type in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(self._rope_type))
            writer.add_rope_scaling_factor(self._rope["factor"])
        if self._rope_type == "yarn":
            writer.add_rope_scaling_orig_ctx_len(self._unscaled_context_tokens())
            if "beta_fast" in self._rope:
                writer.add_rope_scaling_yarn_beta_fast(self._rope["beta_fast"])
            if "beta_slow" in self._rope:
                writer.add_rope_scaling_yarn_beta_slow(self._rope["beta_slow"])
        if self._pooling is not None:
            writer.add_pooling_type(self._pooling)
        self._vocabulary.describe(writer)
        add_chat_templates(writer, self._folder)
        add_sampling_defaults(writer, self._folder)

    def _unscaled_context_tokens(self) -> int:
        trained = self._config["max_position_embeddings"]
        return int(self._rope.get("original_max_position_embeddings", trained))

    def _context_tokens(self) -> int:
        tokens: int = self._config["max_position_embeddings"]
        if self._rope_type == "yarn":
            tokens = max(tokens, int(self._unscaled_context_tokens() * self._rope["factor"]))
        # llama.cpp gives these architectures full attention, which is right only within the window.
        if self._config.get("use_sliding_window", self.architecture == "llama"):
            tokens = min(tokens, self._config.get("sliding_window") or tokens)
        return tokens

    def tensors(self, weights: CheckpointTensors) -> list[PlannedTensor]:
        table = (self._config["vocab_size"], self._width)
        tensors = [
            weights.copy("embed_tokens.weight", "token_embd.weight", *table),
            weights.copy("norm.weight", "output_norm.weight", self._width),
        ]
        # Without an output matrix, llama.cpp uses the embeddings.
        tied = self._config.get("tie_word_embeddings", False)
        if not tied and self._pooling is None:
            tensors.append(weights.copy("lm_head.weight", "output.weight", *table))
        if self._rope_type == "llama3":
            factors = self._llama3_rope_factors()
            tensors.append(
                PlannedTensor("rope_freqs.weight", factors.shape, "F32", lambda: [factors])
            )
        for layer in range(self._config["num_hidden_layers"]):
            tensors += self._layer(weights, layer)
        weights.check_all_taken(ignored=("lm_head.weight", "rotary_emb.inv_freq"))
        return tensors

    def _layer(self, weights: CheckpointTensors, layer: int) -> Iterator[PlannedTensor]:
        width, hidden = self._width, self._config["intermediate_size"]
        queries, keys = self._heads * self._head_width, self._kv_heads * self._head_width
        parts: list[tuple[str, str, tuple[int, ...]]] = [
            ("input_layernorm", "attn_norm", (width,)),
            ("self_attn.q_proj", "attn_q", (queries, width)),
            ("self_attn.k_proj", "attn_k", (keys, width)),
            ("self_attn.v_proj", "attn_v", (keys, width)),
            ("self_attn.o_proj", "attn_output", (width, queries)),
            ("post_attention_layernorm", "ffn_norm", (width,)),
            ("mlp.gate_proj", "ffn_gate", (hidden, width)),
            ("mlp.up_proj", "ffn_up", (hidden, width)),
            ("mlp.down_proj", "ffn_down", (width, hidden)),
        ]
        if self.architecture == "qwen3":
            parts.append(("self_attn.q_norm", "attn_q_norm", (self._head_width,)))
            parts.append(("self_attn.k_norm", "attn_k_norm", (self._head_width,)))
        for theirs, ours, full_shape in parts:
            for kind, shape in (("weight", full_shape), ("bias", full_shape[:1])):
                name, gguf_name = f"layers.{layer}.{theirs}.{kind}", f"blk.{layer}.{ours}.{kind}"
                if kind == "bias" and name not in weights:
                    continue
                if self.architecture == "llama" and ours in ("attn_q", "attn_k"):
                    yield self._interleaved(weights, name, gguf_name, shape)
                else:
                    yield weights.copy(name, gguf_name, *shape)

    def _interleaved(
        self, weights: CheckpointTensors, name: str, gguf_name: str, shape: tuple[int, ...]
    ) -> PlannedTensor:
        """Transformers rotates a head's two halves together; llama.cpp's Llama, adjacent pairs."""
        stored = weights.take(name, *shape)

        def blocks() -> Iterator[NDArray[Any]]:
            for block in stored.blocks(rows_multiple=self._head_width):
                halves = block.reshape(-1, 2, self._head_width // 2, *shape[1:])
                yield halves.swapaxes(1, 2).reshape(block.shape)

        return PlannedTensor(gguf_name, shape, stored.dtype, blocks)

    def _llama3_rope_factors(self) -> NDArray[np.float32]:
        """What each frequency is divided by: 1 for the fast ones, `factor` for the slow ones."""
        rope = self._rope
        exponents = np.arange(0, self._head_width, 2) / self._head_width
        turns = self._unscaled_context_tokens() / (2 * math.pi * rope["rope_theta"] ** exponents)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
        return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)
