"""BERT, as an embedding model or, with a classification head, as a reranker."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFWriter, PoolingType
from numpy.typing import NDArray

from caravan.store.convert.checkpoint import UnsupportedError, to_float32
from caravan.store.convert.plan import CheckpointTensors, PlannedTensor
from caravan.store.convert.side_files import read_pooling
from caravan.store.convert.vocabulary import read_vocabulary
from caravan.store.inspect import SECOND_SEGMENT_KEY


class Bert:
    architecture = "bert"
    default_quant = "F16"

    def __init__(self, folder: Path, config: dict[str, Any], *, ranks: bool = False) -> None:
        self._config, self._ranks = config, ranks
        self._width: int = config["hidden_size"]
        self._segments: int = config.get("type_vocab_size", 2)
        if (positions := config.get("position_embedding_type", "absolute")) != "absolute":
            raise UnsupportedError(f"it has {positions} position embeddings")
        if (activation := config.get("hidden_act", "gelu")) not in ("gelu", "gelu_new"):
            raise UnsupportedError(f"it uses the {activation} activation")
        labels = len(config.get("id2label", ())) or config.get("num_labels", 2)
        if ranks and labels != 1:
            raise UnsupportedError(f"it classifies into {labels} labels; a reranker has one score")
        # Mean pooling is what sentence-transformers gives a bare BERT.
        self._pooling = PoolingType.RANK if ranks else read_pooling(folder) or PoolingType.MEAN
        self._vocabulary = read_vocabulary(folder, config)
        self._has_second_segment = ranks and self._segments > 1
        if self._has_second_segment:
            self._vocabulary.size *= 2

    def describe(self, writer: GGUFWriter) -> None:
        config = self._config
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(self._width)
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
        writer.add_causal_attention(False)
        writer.add_pooling_type(self._pooling)
        writer.add_token_type_count(self._segments)
        if self._has_second_segment:
            writer.add_uint32(SECOND_SEGMENT_KEY, config["vocab_size"])
        self._vocabulary.describe(writer)

    def tensors(self, weights: CheckpointTensors) -> list[PlannedTensor]:
        tensors = self._embeddings(weights)
        for theirs, ours, shape in self._modules():
            tensors.append(weights.copy(f"{theirs}.weight", f"{ours}.weight", *shape))
            tensors.append(weights.copy(f"{theirs}.bias", f"{ours}.bias", shape[0]))
        weights.check_all_taken(ignored=("position_ids", "pooler.", "cls."))
        return tensors

    def _embeddings(self, weights: CheckpointTensors) -> list[PlannedTensor]:
        config, width = self._config, self._width
        words = weights.take("embeddings.word_embeddings.weight", config["vocab_size"], width)
        segments = weights.take("embeddings.token_type_embeddings.weight", self._segments, width)
        positions = weights.take(
            "embeddings.position_embeddings.weight", config["max_position_embeddings"], width
        )

        def both_segments() -> Iterator[NDArray[Any]]:
            first, second, *_ = to_float32(np.concatenate(list(segments.blocks())))
            yield from words.blocks()
            yield from (to_float32(block) + (second - first) for block in words.blocks())

        rows = both_segments if self._has_second_segment else words.blocks
        return [
            PlannedTensor("token_embd.weight", (self._vocabulary.size, width), words.dtype, rows),
            # llama.cpp adds these two without converting them.
            PlannedTensor("token_types.weight", segments.shape, "F32", segments.blocks, True),
            PlannedTensor("position_embd.weight", positions.shape, "F32", positions.blocks, True),
        ]

    def _modules(self) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        """Each module with a weight and a bias: its two names, and the shape of the weight."""
        width, hidden = self._width, self._config["intermediate_size"]
        yield "embeddings.LayerNorm", "token_embd_norm", (width,)
        for layer in range(self._config["num_hidden_layers"]):
            theirs, ours = f"encoder.layer.{layer}", f"blk.{layer}"
            yield f"{theirs}.attention.self.query", f"{ours}.attn_q", (width, width)
            yield f"{theirs}.attention.self.key", f"{ours}.attn_k", (width, width)
            yield f"{theirs}.attention.self.value", f"{ours}.attn_v", (width, width)
            yield f"{theirs}.attention.output.dense", f"{ours}.attn_output", (width, width)
            yield f"{theirs}.attention.output.LayerNorm", f"{ours}.attn_output_norm", (width,)
            yield f"{theirs}.intermediate.dense", f"{ours}.ffn_up", (hidden, width)
            yield f"{theirs}.output.dense", f"{ours}.ffn_down", (width, hidden)
            yield f"{theirs}.output.LayerNorm", f"{ours}.layer_output_norm", (width,)
        if self._ranks:
            yield "pooler.dense", "cls", (width, width)
            yield "classifier", "cls.output", (1, width)
