"""Puts the parameters and system prompt of an Ollama model beneath its settings in the config."""

import json
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from caravan.cluster.sampling.settings import LLAMA_ORDER
from caravan.config.sampling import SamplingDefaults
from caravan.config.schema import ModelConfig
from caravan.errors import UserError
from caravan.llama.gguf_file import read_gguf
from caravan.store.ollama.manifests import Layer, damaged, find_manifest, read_layers, read_text

# Gets a file onto this node, given a name for it and what finds it on a node that has it.
Obtain = Callable[[str, Callable[[], Path]], Path]

_SETTINGS = {"stop": "stop", "num_predict": "max_tokens", "num_ctx": "ctx_size"}
_OFF_UP_TO_ZERO = ("num_predict", "num_ctx", "top_k")
# With these values, a parameter that Caravan lacks asks for nothing.
_IDLE_PARAMETERS = {"mirostat": 0, "tfs_z": 1, "seed": -1, "num_keep": 0}
_ADVICE = {
    "messages": "its example messages",
    "draft": "its draft model (give one with --draft)",
}
_HANDLED_LAYERS = (
    "model",
    "projector",
    "params",
    "system",
    "template",
    "prompt",
    "adapter",
    "license",
)
_LLAMA3_END_OF_TURN = b"<|eot_id|>"

logger = logging.getLogger(__name__)


def with_ollama_defaults(source: str, model: ModelConfig, obtain: Obtain) -> ModelConfig:
    """`model` has its task, and the path of the weights of Ollama's `source`.

    It logs what it takes from the manifest, and warns of everything that it leaves out.
    """

    def file_of(layer: Layer | None) -> Path:
        name = f"{source} ({layer.kind if layer else 'manifest'})"
        return obtain(name, partial(_locate, source, layer))

    layers = {layer.kind: layer for layer in read_layers(file_of(None), source)}
    metadata = read_gguf(Path(model.model)).metadata
    parameters = _read_parameters(file_of(layers["params"]), source) if "params" in layers else {}
    settings, left_out = _as_settings(parameters)
    if "system" in layers:
        settings["system_prompt"] = read_text(file_of(layers["system"]))
    if settings.get("ctx_size", 0) >= _longest_context(model, metadata):
        del settings["ctx_size"]  # Ollama cuts it down too
    if model.task != "generate":  # nor has Ollama a use for the others then
        settings = {name: value for name, value in settings.items() if name == "ctx_size"}

    found, taken = model.model_copy(deep=True), []
    for name, value in settings.items():
        section = found.sampling if name in SamplingDefaults.model_fields else found
        if getattr(section, name) is None:
            setattr(section, name, value)
            taken.append(name)
    said = f"{source} is Ollama's" + (f", with its {', '.join(taken)}" if taken else "")

    left_out += [_ADVICE.get(k, f"its {k} layer") for k in layers if k not in _HANDLED_LAYERS]
    given = {Path(adapter.model).name for adapter in model.adapters}
    if (adapter := layers.get("adapter")) and adapter.blob_name not in given:
        flag = f"--lora NAME={file_of(adapter)}"
        left_out.append(f"its adapter (this is the base model: serve the adapter with {flag})")
    if model.task == "generate" and not model.chat_template:
        if not metadata.get("tokenizer.chat_template"):
            left_out.append(
                "its template (the GGUF has no Jinja template, so chats use ChatML: "
                "give the model's own with --chat-template-file)"
            )
        elif layers.keys() & {"template", "prompt"}:
            said += "; chats use the GGUF's Jinja template, not Ollama's Go template"
    if _lacks_llama3_pretokenizer(metadata):
        left_out.append("Ollama's repair of its tokeniser (some text gets other tokens)")
    logger.info("%s", said)
    if left_out:
        logger.warning("Warning: %s is served without %s", source, "; ".join(left_out))
    return found


def _locate(source: str, layer: Layer | None) -> Path:
    """The manifest or a layer of it, in the store of the node that calls this."""
    if (manifest := find_manifest(source)) is None:
        raise UserError(f"{source} is no longer in Ollama's store")
    return manifest.blob(layer) if layer else manifest.path


def _read_parameters(blob: Path, source: str) -> dict[str, Any]:
    try:
        parameters = json.loads(read_text(blob))
        return {name: value for name, value in parameters.items() if value is not None}
    except (ValueError, AttributeError, RecursionError):
        raise damaged(source, f"its parameters, {blob}, are not a JSON object") from None


def _as_settings(parameters: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The settings of a model and of its `sampling`, and the parameters that come to none."""
    settings, left_out = {}, []
    for parameter, given in parameters.items():
        is_off = parameter in _OFF_UP_TO_ZERO and isinstance(given, int | float) and given <= 0
        try:
            if parameter in SamplingDefaults.model_fields:
                sampling = SamplingDefaults.model_validate({parameter: 0 if is_off else given})
                settings[parameter] = getattr(sampling, parameter)
            elif (name := _SETTINGS.get(parameter)) and not is_off:
                checked = ModelConfig.model_validate({"model": os.curdir, name: given})
                settings[name] = getattr(checked, name)
            elif not is_off and given != _IDLE_PARAMETERS.get(parameter):
                left_out.append(f"its parameter {parameter}")
        except ValueError:
            left_out.append(f"its parameter {parameter} (it cannot be {given!r:.80})")
    if settings.keys() & SamplingDefaults.model_fields.keys():
        settings["samplers"] = list(LLAMA_ORDER)  # they were tuned with the temperature last
    return settings, left_out


def _longest_context(model: ModelConfig, metadata: dict[str, Any]) -> float:
    """What the model was trained on, or the config has room for."""
    limits = [metadata.get(f"{metadata['general.architecture']}.context_length"), model.kv_cells]
    if model.task != "generate":  # an input must fit in one batch
        limits += map(model.context.get, ("n_batch", "n_ubatch", "n_outputs_max"))
    return min(filter(None, limits), default=float("inf"))


def _lacks_llama3_pretokenizer(metadata: dict[str, Any]) -> bool:
    is_llama3 = _LLAMA3_END_OF_TURN in metadata.get("tokenizer.ggml.tokens", ())
    return is_llama3 and metadata.get("tokenizer.ggml.pre", "default") == "default"
