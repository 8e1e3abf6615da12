"""Which models have an MTP head that we can use, and the context that it needs."""

from pathlib import Path
from typing import Any

from caravan.llama.gguf_file import read_gguf
from caravan.llama.library import lib
from caravan.llama.sidecars import ASSISTANT_ARCHITECTURE, find_head, head_architecture
from caravan.llama.weights import Weights

MOST_HEAD_GUESSES = 8
# Those for which llama.cpp has a head's graph, with a cache of plain attention.
_ARCHITECTURES = (
    *("deepseek2", "deepseek32", "gemma4", "glm-dsa", "glm4moe", "nemotron_h_moe"),
    *("qwen35", "qwen35moe", "qwen3next"),
)


def locate_head(path: Path) -> Path | None:
    """The file that holds a model's head: its own, or a sidecar."""
    if read_gguf(path).metadata.get("general.architecture") not in _ARCHITECTURES:
        return None
    head = find_head(path) if head_architecture(path) else path
    return head if head and _can_be_built(head) else None


def _can_be_built(path: Path) -> bool:
    """llama.cpp would abort on any other."""
    metadata = read_gguf(path).metadata
    architecture = str(metadata.get("general.architecture"))

    def setting(key: str) -> object:
        return metadata.get(f"{architecture}.{key}")

    if architecture in ("deepseek2", "deepseek32", "glm-dsa") and (
        not setting("attention.key_length_mla") or setting("attention.temperature_scale")
    ):
        return False
    return architecture == ASSISTANT_ARCHITECTURE or setting("nextn_predict_layers") == 1


def head_options(options: dict[str, Any], head: Weights, model_context: int) -> dict[str, Any]:
    """The options of an MTP head's context, from those of the model's."""
    own = {"ctx_type": lib.LLAMA_CONTEXT_TYPE_MTP, "ctx_other": model_context, "n_rs_seq": 0}
    if head.architecture != ASSISTANT_ARCHITECTURE:
        own["n_ctx"] = options["n_ctx"] + options["n_seq_max"] * MOST_HEAD_GUESSES
    return options | own
