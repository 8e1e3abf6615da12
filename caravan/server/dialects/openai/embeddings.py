"""/v1/embeddings"""

import base64
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from caravan.server.dialects.raw_prompts import Prompts, split_prompts
from caravan.server.dialects.vectors import Positive, VectorsBody, list_head, vector_of
from caravan.server.errors import ApiError
from caravan.server.generation.choice import Update
from caravan.server.generation.generation import Generation
from caravan.server.generation.job import Job
from caravan.server.generation.prompts import RawPrompt
from caravan.server.generation.vector_inputs import embedding_job
from caravan.server.generation.writers import Formatter
from caravan.server.models import ServedModel

_OPENAI_MODELS = ("text-embedding-3-", "text-embedding-ada-")


class EmbeddingsBody(VectorsBody, kw_only=True):
    synonyms: ClassVar[dict[str, str]] = {"content": "input"}

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    embd_normalize: Annotated[int, Meta(ge=-1, le=16)] = 2
    normalize: bool = True


def plan(body: EmbeddingsBody, model: ServedModel, context_tokens: int) -> Job:
    inputs = split_prompts(body.input, "input")
    _refuse_foreign_tokens(inputs, body.model, model)
    job = embedding_job(model, inputs, body.input_limit(context_tokens), "input")
    job.settings.priority = body.priority
    return job


def _refuse_foreign_tokens(inputs: list[RawPrompt], name: str, model: ServedModel) -> None:
    """LangChain sends OpenAI's token ids by default, which would give meaningless vectors."""
    ids = [p for parts in inputs if isinstance(parts, list) for p in parts if isinstance(p, int)]
    size = model.vocabulary.size
    if ids and name.startswith(_OPENAI_MODELS):
        cause = f"token ids for {name[:200]} are OpenAI's, and mean nothing to {model.name}"
    elif (token := next((t for t in ids if not 0 <= t < size), None)) is not None:
        cause = f"token id {token} is outside the vocabulary (0 to {size - 1})"
    else:
        return
    advice = "Send text: in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
    raise ApiError(f"{cause}. {advice}", "input")


class EmbeddingsFormatter(Formatter):
    def __init__(self, generation: Generation, body: EmbeddingsBody) -> None:
        super().__init__(generation)
        self._body = body

    def whole(self, updates: list[Update]) -> object:
        numbered = enumerate(self.embeddings(updates))
        data = ({"object": "embedding", "index": i, "embedding": e} for i, e in numbered)
        return list_head(self.generation) | {"data": data}

    def embeddings(self, updates: list[Update]) -> Iterator[object]:
        body = self._body
        norm = body.embd_normalize if body.normalize else -1
        for update in updates:
            vector = vector_of(update.choice.embedding, body.dimensions, norm)
            as_text = body.encoding_format == "base64"
            yield base64.b64encode(vector.tobytes()).decode() if as_text else vector.tolist()
