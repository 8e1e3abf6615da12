"""What the APIs share for embedding and reranking."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from caravan.server.dialects.body import Body
from caravan.server.dialects.fields import Priority
from caravan.server.errors import ApiError, Json
from caravan.server.generation.generation import Generation
from caravan.server.generation.truncation import TokenLimit
from caravan.server.generation.vector_inputs import InputLimit

Positive = Annotated[int, Meta(ge=1)]


class VectorsBody(Body, kw_only=True):
    priority: Priority = 0
    # vLLM's names, Text Embeddings Inference's (or Cohere's values), and Voyage's.
    truncate_prompt_tokens: TokenLimit | None = None
    truncation_side: Literal["left", "right"] | None = None
    truncate: bool | Literal["NONE", "START", "END"] = False
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None
    truncation: bool = False

    def input_limit(self, context_tokens: int) -> InputLimit:
        asked = self.truncate_prompt_tokens
        cuts = asked is not None or self.truncation or self.truncate not in (False, "NONE")
        side = (self.truncation_side or self.truncation_direction or "").lower()
        tokens = context_tokens if asked in (None, -1) else min(asked or 0, context_tokens)
        keeps_end = side == "left" or self.truncate == "START"
        return InputLimit(tokens, cuts, keeps_end, "truncate_prompt_tokens: -1")


def vector_of(data: bytes, dimensions: int | None, norm: int = 2) -> NDArray[np.float32]:
    """`norm` is llama.cpp's: -1 for none, 0 to fill 16-bit integers, or the p of a p-norm."""
    vector = np.frombuffer(data, np.float32)
    if dimensions and dimensions > len(vector):
        raise ApiError(f"this model has only {len(vector)}", "dimensions")
    vector = vector[:dimensions]
    if norm >= 0:
        wide = vector.astype(np.float64)
        length = np.linalg.norm(wide, norm) if norm else np.abs(wide).max() / 32760
        vector = wide / (length or 1)
    return vector.astype("<f4")


def list_head(generation: Generation) -> Json:
    tokens, job = generation.prompt_tokens, generation.job
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": job.model.name, "usage": usage} | job.truncation.report()
