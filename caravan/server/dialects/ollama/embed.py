"""/api/embed, and the older /api/embeddings."""

from typing import Annotated

from msgspec import Meta

from caravan.server import limits
from caravan.server.dialects.ollama.common import OllamaBody, OllamaFormatter, load_or_unload
from caravan.server.dialects.vectors import vector_of
from caravan.server.errors import Json
from caravan.server.generation.choice import Update
from caravan.server.generation.generation import Generation, RequestContext
from caravan.server.generation.job import Job
from caravan.server.generation.vector_inputs import InputLimit, embedding_job
from caravan.server.models import ServedModel


class OllamaEmbedBody(OllamaBody, kw_only=True):
    input: str | Annotated[list[str], Meta(max_length=limits.SEQUENCES)] = ""
    dimensions: Annotated[int, Meta(ge=0)] = 0


class OllamaEmbeddingsBody(OllamaBody, kw_only=True):
    prompt: str = ""


EitherBody = OllamaEmbedBody | OllamaEmbeddingsBody


async def answer_empty(body: EitherBody, context: RequestContext) -> Json | None:
    if _inputs(body):
        return None
    await load_or_unload(body, context)
    if isinstance(body, OllamaEmbeddingsBody):
        return {"embedding": []}
    return {"model": body.model or context.model.name, "embeddings": []}


def plan(body: EitherBody, model: ServedModel, context_tokens: int) -> Job:
    tokens = body.options.prompt_context(context_tokens)
    limit = InputLimit(tokens, body.truncate, False, "truncate: true")
    field = "input" if isinstance(body, OllamaEmbedBody) else "prompt"
    job = embedding_job(model, _inputs(body), limit, field)
    job.settings.priority = body.options.priority
    return job


def _inputs(body: EitherBody) -> list[str]:
    given = body.input if isinstance(body, OllamaEmbedBody) else body.prompt
    return given if isinstance(given, list) else [given] if given else []


class OllamaEmbedFormatter(OllamaFormatter):
    def __init__(self, generation: Generation, body: EitherBody) -> None:
        super().__init__(generation, body)
        self._body = body

    def whole(self, updates: list[Update]) -> Json:
        body, vectors = self._body, [update.choice.embedding for update in updates]
        if isinstance(body, OllamaEmbeddingsBody):  # its vector is not normalised
            embedding = vector_of(vectors[0], None, -1).tolist()
            return {"embedding": embedding} | self.generation.job.truncation.report()
        embeddings = (vector_of(vector, body.dimensions or None).tolist() for vector in vectors)
        return {"model": self.model_name, "embeddings": embeddings} | self.metrics()
