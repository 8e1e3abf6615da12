"""Reranking. `documents` are answered as by Jina and Cohere, and `texts` as by TEI."""

from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta, Struct

from caravan.server import limits
from caravan.server.dialects.parts import text_only
from caravan.server.dialects.vectors import Positive, VectorsBody, list_head
from caravan.server.errors import ApiError
from caravan.server.generation.choice import Update
from caravan.server.generation.generation import Generation
from caravan.server.generation.job import Job
from caravan.server.generation.vector_inputs import rerank_job
from caravan.server.generation.writers import Formatter, new_id
from caravan.server.models import ServedModel

_SomeDocuments = Meta(min_length=1, max_length=limits.SEQUENCES)


class Document(Struct):
    text: str
    image: Any = None


class RerankBody(VectorsBody, kw_only=True):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {
        "embd_normalize": (2,),
        "max_chunks_per_doc": (1,),
        "normalize": (True,),
        "rank_fields": ([], ["text"]),
    }
    synonyms: ClassVar[dict[str, str]] = {"return_text": "return_documents"}

    query: Annotated[str, Meta(min_length=1)]
    documents: Annotated[list[str | Document], _SomeDocuments] | None = None
    texts: Annotated[list[str | Document], _SomeDocuments] | None = None
    top_n: Positive | None = None
    top_k: int = 0
    return_documents: bool = False
    max_tokens_per_doc: Annotated[int, Meta(ge=0)] = 0

    @property
    def field(self) -> str:
        return "texts" if self.texts and not self.documents else "documents"

    def document_texts(self) -> list[str]:
        if not (given := self.documents or self.texts):
            raise ApiError("this field is required", "documents")
        for i, item in enumerate(given):
            if isinstance(item, Document) and item.image:
                raise text_only("image", f"{self.field}[{i}].image")
        return [item if isinstance(item, str) else item.text for item in given]


def plan(body: RerankBody, model: ServedModel, context_tokens: int) -> Job:
    texts, limit = body.document_texts(), body.input_limit(context_tokens)
    job = rerank_job(model, body.query, texts, limit, body.max_tokens_per_doc, body.field)
    job.settings.priority = body.priority
    return job


class RerankFormatter(Formatter):
    def __init__(self, generation: Generation, body: RerankBody) -> None:
        super().__init__(generation)
        self._body = body

    def whole(self, updates: list[Update]) -> object:
        body, texts = self._body, self._body.document_texts()
        scores = [float(np.frombuffer(u.choice.embedding, np.float32)[0]) for u in updates]
        best = sorted(range(len(scores)), key=lambda i: -scores[i])[
            : body.top_n or max(0, body.top_k) or None
        ]
        if body.field == "texts":
            return [
                {"index": i, "score": scores[i]}
                | ({"text": texts[i]} if body.return_documents else {})
                for i in best
            ]
        results = [
            {"index": i, "relevance_score": scores[i]}
            | ({"document": {"text": texts[i]}} if body.return_documents else {})
            for i in best
        ]
        return {"id": new_id("rerank-"), **list_head(self.generation), "results": results}
