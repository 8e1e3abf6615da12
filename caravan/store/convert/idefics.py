"""SmolVLM and Idefics3: a Llama, and a SigLIP vision encoder that becomes a GGUF of its own."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf import GGUFWriter

from caravan.store.convert.checkpoint import ConversionError, UnsupportedError, read_json
from caravan.store.convert.decoder import Decoder
from caravan.store.convert.plan import CheckpointTensors, PlannedTensor

IDEFICS_ARCHITECTURES = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")

_VISION_PREFIXES = ("vision_model.", "connector.")
# Transformers leaves a nested setting out of config.json where it has the default value.
_TEXT_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
_VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_CHANNELS = 3


class IdeficsText(Decoder):
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        shared = {k: config[k] for k in ("vocab_size", "tie_word_embeddings") if k in config}
        text = _TEXT_DEFAULTS | shared | config["text_config"]
        if (kind := text.get("model_type", "llama")) != "llama":
            raise UnsupportedError(f"its language model is a {kind}, not a Llama")
        super().__init__("llama", folder, text)

    def tensors(self, weights: CheckpointTensors) -> list[PlannedTensor]:
        text = weights.part(lambda name: not name.startswith(_VISION_PREFIXES), "text_model.")
        return super().tensors(text)


class IdeficsProjector:
    architecture = "clip"
    default_quant = "F16"

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self._vision = vision = _VISION_DEFAULTS | config["vision_config"]
        self._text_width: int = (_TEXT_DEFAULTS | config["text_config"])["hidden_size"]
        self._scale: int = config.get("scale_factor", 2)  # this many patches a side make one token
        # Version 5 of transformers moves these into processor_config.json.
        pixels = read_json(folder / "preprocessor_config.json")
        pixels |= read_json(folder / "processor_config.json").get("image_processor", {})
        if not pixels:
            raise ConversionError("it has no preprocessor_config.json")
        self._mean, self._deviation = (
            [float(value) for value in pixels[key]] for key in ("image_mean", "image_std")
        )
        self._longest_edge = pixels.get("size", {}).get("longest_edge", vision["image_size"])
        if vision["hidden_act"] not in ("gelu_pytorch_tanh", "gelu_new"):
            raise UnsupportedError(f"its vision encoder uses the {vision['hidden_act']} activation")
        # llama.cpp would take it for an old file, whose two matrices it swaps.
        if vision["intermediate_size"] == vision["hidden_size"]:
            raise UnsupportedError("its vision encoder's feed-forward matrices are square")

    def describe(self, writer: GGUFWriter) -> None:
        vision = self._vision
        writer.add_type("mmproj")
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type("idefics3")
        writer.add_vision_projection_dim(self._text_width)
        writer.add_vision_image_size(vision["image_size"])
        writer.add_vision_patch_size(vision["patch_size"])
        writer.add_vision_embedding_length(vision["hidden_size"])
        writer.add_vision_feed_forward_length(vision["intermediate_size"])
        writer.add_vision_block_count(vision["num_hidden_layers"])
        writer.add_vision_head_count(vision["num_attention_heads"])
        writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
        writer.add_vision_use_gelu(True)
        writer.add_vision_projector_scale_factor(self._scale)
        writer.add_vision_image_mean(self._mean)
        writer.add_vision_image_std(self._deviation)
        writer.add_vision_preproc_image_size(self._longest_edge)

    def tensors(self, weights: CheckpointTensors) -> list[PlannedTensor]:
        weights = weights.part(lambda name: name.startswith(_VISION_PREFIXES), "vision_model.")
        width, patch = self._vision["hidden_size"], self._vision["patch_size"]
        positions = (self._vision["image_size"] // patch) ** 2
        kernel = (width, _CHANNELS, patch, patch)
        embeddings = [
            *_with_bias(weights, "embeddings.patch_embedding", "v.patch_embd", kernel),
            weights.copy(
                "embeddings.position_embedding.weight", "v.position_embd.weight", positions, width
            ),
        ]
        tensors = [replace(tensor, keep_float32=True) for tensor in embeddings]
        for layer in range(self._vision["num_hidden_layers"]):
            tensors += self._layer(weights, layer)
        tensors += _with_bias(weights, "post_layernorm", "v.post_ln", (width,))
        shape = (self._text_width, width * self._scale**2)
        tensors.append(
            weights.copy("connector.modality_projection.proj.weight", "mm.model.fc.weight", *shape)
        )
        weights.check_all_taken(ignored=())
        return tensors

    def _layer(self, weights: CheckpointTensors, layer: int) -> Iterator[PlannedTensor]:
        width, hidden = self._vision["hidden_size"], self._vision["intermediate_size"]
        for theirs, ours, shape in (
            ("layer_norm1", "ln1", (width,)),
            ("self_attn.q_proj", "attn_q", (width, width)),
            ("self_attn.k_proj", "attn_k", (width, width)),
            ("self_attn.v_proj", "attn_v", (width, width)),
            ("self_attn.out_proj", "attn_out", (width, width)),
            ("layer_norm2", "ln2", (width,)),
            ("mlp.fc1", "ffn_up", (hidden, width)),
            ("mlp.fc2", "ffn_down", (width, hidden)),
        ):
            name, gguf_name = f"encoder.layers.{layer}.{theirs}", f"v.blk.{layer}.{ours}"
            yield from _with_bias(weights, name, gguf_name, shape)


def _with_bias(
    weights: CheckpointTensors, name: str, gguf_name: str, shape: tuple[int, ...]
) -> Iterator[PlannedTensor]:
    yield weights.copy(f"{name}.weight", f"{gguf_name}.weight", *shape)
    yield weights.copy(f"{name}.bias", f"{gguf_name}.bias", shape[0])
