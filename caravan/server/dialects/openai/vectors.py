"""/v1/embeddings and /v1/rerank"""

import base64
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from msgspec import Meta, Struct

from caravan.server import limits
from caravan.server.dialects.body import Body
from caravan.server.dialects.fields import Priority
from caravan.server.errors import ApiError, Json, TooLongError
from caravan.server.generation.choice import Update
from caravan.server.generation.generation import Generation
from caravan.server.generation.job import Job, Settings
from caravan.server.generation.lengths import longest_first, refuse_huge
from caravan.server.generation.prompts import Prompts, encode_prompts, split_prompts
from caravan.server.generation.writers import Formatter
from caravan.server.models import ServedModel

Positive = Annotated[int, Meta(ge=1)]


class VectorsBody(Body, kw_only=True):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {
        "embd_normalize": (2,),
        "max_tokens_per_doc": (0,),
        "normalize": (True,),
        "truncate_prompt_tokens": (),
    }

    priority: Priority = 0


class EmbeddingsBody(VectorsBody, kw_only=True):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None

    def results(self, vectors: list[bytes]) -> Json:
        numbered = enumerate(map(self._encoded, vectors))
        return {"data": ({"object": "embedding", "index": i, "embedding": e} for i, e in numbered)}

    def _encoded(self, data: bytes) -> object:
        vector = np.frombuffer(data, np.float32)
        if self.dimensions and self.dimensions > len(vector):
            raise ApiError(f"this model has only {len(vector)}", "dimensions")
        vector = vector[: self.dimensions]
        vector = (vector / (np.linalg.norm(vector) or 1)).astype("<f4")
        if self.encoding_format == "base64":
            return base64.b64encode(vector.tobytes()).decode()
        return vector.tolist()


class Document(Struct):
    text: str


class RerankBody(VectorsBody, kw_only=True):
    query: Annotated[str, Meta(min_length=1)]
    documents: Annotated[list[str | Document], Meta(min_length=1, max_length=limits.SEQUENCES)]
    top_n: Positive | None = None
    return_documents: bool = False

    def texts(self) -> list[str]:
        return [item if isinstance(item, str) else item.text for item in self.documents]

    def results(self, vectors: list[bytes]) -> Json:
        scores = [float(np.frombuffer(vector, np.float32)[0]) for vector in vectors]
        results = [
            {"index": i, "relevance_score": scores[i]}
            | ({"document": {"text": text}} if self.return_documents else {})
            for i, text in enumerate(self.texts())
        ]
        best = sorted(range(len(scores)), key=lambda i: -scores[i])[: self.top_n]
        return {"results": [results[i] for i in best]}


def plan_embeddings(body: EmbeddingsBody, model: ServedModel, context_tokens: int) -> Job:
    texts = split_prompts(body.input, "input")
    prompts = encode_prompts(model.vocabulary, texts, context_tokens, "input", parse_special=False)
    if not all(prompts):
        raise ApiError("no item may be empty", "input")
    return Job(model, Settings(priority=body.priority), prompts, "input", max_tokens=0)


def plan_rerank(body: RerankBody, model: ServedModel, context_tokens: int) -> Job:
    assert model.pairs is not None
    refuse_huge(model.vocabulary, body.query, context_tokens, "query")
    if (query_tokens := len(model.vocabulary.tokenize(body.query))) > context_tokens:
        raise TooLongError(query_tokens, context_tokens, "query")
    with_query = model.pairs.encoder(body.query)

    def encode(i: int, text: str) -> list[int]:
        refuse_huge(model.vocabulary, text, context_tokens, f"documents[{i}]")
        if len(prompt := with_query(text)) > context_tokens:
            raise TooLongError(len(prompt), context_tokens, f"documents[{i}]")
        return prompt

    prompts = longest_first(body.texts(), encode)
    return Job(model, Settings(priority=body.priority), prompts, "documents", max_tokens=0)


class VectorsFormatter(Formatter):
    def __init__(self, generation: Generation, body: EmbeddingsBody | RerankBody) -> None:
        super().__init__(generation)
        self._body = body

    def whole(self, updates: list[Update]) -> Json:
        tokens, name = self.generation.prompt_tokens, self.generation.job.model.name
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        vectors = [update.choice.embedding for update in updates]
        return {"object": "list", "model": name, "usage": usage} | self._body.results(vectors)
