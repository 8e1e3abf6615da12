"""/v1/embeddings and /v1/rerank"""

import base64
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from msgspec import Meta, Struct
from starlette.responses import Response

from caravan.cluster.messages import Sequence
from caravan.server import limits
from caravan.server.dialects.body import Body
from caravan.server.errors import ApiError, Json, TooLongError
from caravan.server.generation.generation import new_id
from caravan.server.generation.job import Priority
from caravan.server.generation.lengths import longest_first, refuse_huge
from caravan.server.generation.prompts import Prompts, encode_prompts, split_prompts
from caravan.server.http.transport import VectorsResponse
from caravan.server.service import Target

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


class Document(Struct):
    text: str


class RerankBody(VectorsBody, kw_only=True):
    query: Annotated[str, Meta(min_length=1)]
    documents: Annotated[list[str | Document], Meta(min_length=1, max_length=limits.SEQUENCES)]
    top_n: Positive | None = None
    return_documents: bool = False


def embed(body: EmbeddingsBody, target: Target) -> Response:
    vocabulary = target.model.vocabulary
    texts = split_prompts(body.input, "input")
    prompts = encode_prompts(vocabulary, texts, target.context_tokens, "input", parse_special=False)
    if not all(prompts):
        raise ApiError("no item may be empty", "input")

    def write(vectors: list[bytes]) -> Json:
        return {
            "data": [
                {"object": "embedding", "index": i, "embedding": _embedding(vector, body)}
                for i, vector in enumerate(vectors)
            ]
        }

    return _respond(body, target, prompts, write)


def rerank(body: RerankBody, target: Target) -> Response:
    model, context_tokens = target.model, target.context_tokens
    assert model.pairs is not None
    texts = [item if isinstance(item, str) else item.text for item in body.documents]
    refuse_huge(model.vocabulary, body.query, context_tokens, "query")
    if (query_tokens := len(model.vocabulary.tokenize(body.query))) > context_tokens:
        raise TooLongError(query_tokens, context_tokens, "query")
    with_query = model.pairs.encoder(body.query)

    def encode(i: int, text: str) -> list[int]:
        refuse_huge(model.vocabulary, text, context_tokens, f"documents[{i}]")
        if len(prompt := with_query(text)) > context_tokens:
            raise TooLongError(len(prompt), context_tokens, f"documents[{i}]")
        return prompt

    prompts = longest_first(texts, encode)

    def write(vectors: list[bytes]) -> Json:
        scores = [float(np.frombuffer(vector, np.float32)[0]) for vector in vectors]
        best = sorted(range(len(scores)), key=lambda i: -scores[i])[: body.top_n]
        return {
            "results": [
                {"index": i, "relevance_score": scores[i]}
                | ({"document": {"text": texts[i]}} if body.return_documents else {})
                for i in best
            ]
        }

    return _respond(body, target, prompts, write)


def _respond(
    body: VectorsBody,
    target: Target,
    prompts: list[list[int]],
    write: Callable[[list[bytes]], Json],
) -> Response:
    prefix, name, tokens = new_id(""), target.model.name, sum(map(len, prompts))
    sequences = [
        Sequence(f"{prefix}-{i}", prompt, priority=body.priority)
        for i, prompt in enumerate(prompts)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    head = {"object": "list", "model": name, "usage": usage}
    return VectorsResponse(target.gateway, name, sequences, lambda vectors: head | write(vectors))


def _embedding(data: bytes, body: EmbeddingsBody) -> object:
    vector = np.frombuffer(data, np.float32)
    if body.dimensions and body.dimensions > len(vector):
        raise ApiError(f"this model has only {len(vector)}", "dimensions")
    vector = vector[: body.dimensions]
    vector = (vector / (np.linalg.norm(vector) or 1)).astype("<f4")
    if body.encoding_format == "base64":
        return base64.b64encode(vector.tobytes()).decode()
    return vector.tolist()
