"""A model as /api/tags, /api/ps and /api/show describe it."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from caravan.cluster.gateway import UnavailableError
from caravan.server.dialects.body import Body
from caravan.server.dialects.ollama.common import timestamp
from caravan.server.errors import Json
from caravan.server.generation.generation import RequestContext
from caravan.server.model_file import ModelFile, read_model_file
from caravan.server.models import ServedModel


class OllamaNameBody(Body, kw_only=True):
    synonyms: ClassVar[dict[str, str]] = {"name": "model"}


class OllamaShowBody(OllamaNameBody, kw_only=True, dict=True):
    def __post_init__(self) -> None:
        self.context_tokens = 0  # until the cluster has been asked, and if it does not know


async def ask_context(body: OllamaShowBody, context: RequestContext) -> None:
    with suppress(UnavailableError):
        body.context_tokens = (await context.gateway.status()).longest_context(context.model.name)


def listed(name: str, path: Path, model: ServedModel | None) -> Json:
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
    } | ({"capabilities": _capabilities(model)} if model else {})


def show(body: OllamaShowBody, model: ServedModel) -> Json:
    file = read_model_file(model.path)
    # Without num_ctx, Continue assumes 8,192 tokens and asks for the rest to be dropped.
    values: list[tuple[str, object]] = [
        ("num_ctx", body.context_tokens or model.expected_context_tokens)
    ]
    values += [*model.sampling.items(), *(("stop", stop) for stop in model.stop)]
    values += [("num_predict", model.max_tokens)] if model.max_tokens else []
    parameters = [f"{name} {json.dumps(value, ensure_ascii=False)}" for name, value in values]
    modelfile = [f"FROM {model.name}", *(f"PARAMETER {line}" for line in parameters)]
    modelfile += [f'SYSTEM """{model.system_prompt}"""'] if model.system_prompt else []
    return {
        "modelfile": "\n".join(modelfile),
        "parameters": "\n".join(parameters),
        "template": model.chat_template,
        "system": model.system_prompt or "",
        "license": file.metadata.get("general.license", ""),
        "details": _details(file),
        "model_info": {"general.parameter_count": file.parameters} | file.metadata,
        "capabilities": _capabilities(model),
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


def _capabilities(model: ServedModel) -> list[str]:
    if model.chat is None:
        return ["embedding" if model.task == "embed" else "reranking"]
    fills_in = {"prefix", "suffix", "middle"} <= model.vocabulary.fim_tokens.keys()
    return ["completion", "tools", *["insert"] * fills_in, *["thinking"] * model.chat.thinks]
