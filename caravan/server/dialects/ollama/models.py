"""A model as /api/tags, /api/ps and /api/show describe it."""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path

from caravan.cluster.media import Modality
from caravan.server.dialects.ollama.common import timestamp
from caravan.server.errors import Json
from caravan.server.generation.infill import can_fill_in
from caravan.server.model_file import ModelFile, read_model_file
from caravan.server.models import ServedModel


def listed(
    name: str, path: Path, model: ServedModel | None, modalities: Collection[Modality]
) -> Json:
    """Without `model`, it is a file that has yet to be asked for."""
    file, tagged = read_model_file(path), name if ":" in name else f"{name}:latest"
    # Not the file's SHA-256, which takes minutes. It too changes when the file is replaced.
    digest = hashlib.sha256(f"{path} {file.size_bytes} {file.modified_s}".encode()).hexdigest()
    return {
        "name": tagged,
        "model": tagged,
        "modified_at": timestamp(file.modified_s),
        "size": file.size_bytes,
        "digest": digest,
        "details": _details(file),
        "capabilities": _capabilities(file, model, modalities),
    }


def shown(
    name: str,
    path: Path,
    model: ServedModel | None,
    modalities: Collection[Modality],
    context_tokens: int,
) -> Json:
    """llama.cpp sees no file that has yet to pass the checks of a load, for one can abort it."""
    file, system = read_model_file(path), (model and model.system_prompt) or ""
    # Without num_ctx, Continue assumes 8,192 tokens and asks for the rest to be dropped.
    values: list[tuple[str, object]] = [("num_ctx", context_tokens or file.trained_tokens)]
    if model:
        values += [*model.sampling.items(), *(("stop", stop) for stop in model.stop)]
        values += [("num_predict", model.max_tokens)] if model.max_tokens else []
    parameters = [f"{key} {json.dumps(value, ensure_ascii=False)}" for key, value in values]
    modelfile = [f"FROM {name}", *(f"PARAMETER {line}" for line in parameters)]
    return {
        "modelfile": "\n".join(modelfile + ([f'SYSTEM """{system}"""'] if system else [])),
        "parameters": "\n".join(parameters),
        "template": model.chat_template if model else file.chat_template,
        "system": system,
        "license": file.metadata.get("general.license", ""),
        "details": _details(file),
        "model_info": {"general.parameter_count": file.parameters} | file.metadata,
        "capabilities": _capabilities(file, model, modalities),
        "modified_at": timestamp(file.modified_s),
    }


def _details(file: ModelFile) -> Json:
    billions = file.parameters / 1e9
    return {
        "parent_model": "",
        "format": "gguf",
        "family": file.architecture,
        "families": [file.architecture],
        "parameter_size": f"{billions:.1f}B" if billions >= 1 else f"{1000 * billions:.2f}M",
        "quantization_level": file.quantization,
    }


def _capabilities(
    file: ModelFile, model: ServedModel | None, modalities: Collection[Modality]
) -> list[str]:
    """A template that has not been loaded is judged by its words."""
    if (task := model.task if model else file.task) != "generate":
        return [{"embed": "embedding", "rerank": "reranking"}[task]] if task else []
    thinks = model.chat.thinks if model and model.chat else "think" in file.chat_template
    fills_in = model is not None and can_fill_in(model.vocabulary)
    has = {
        "insert": fills_in,
        "thinking": thinks,
        "vision": "image" in modalities,
        "audio": "audio" in modalities,
    }
    return ["completion", "tools", *(name for name, is_able in has.items() if is_able)]
