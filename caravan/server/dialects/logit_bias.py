"""`logit_bias` as OpenAI has it, and with llama-server's pairs, texts and bans."""

import math
import re
from typing import Annotated

from msgspec import Meta

from caravan.cluster.sampling.settings import LogitBias
from caravan.llama.vocabulary import Vocabulary
from caravan.server import limits
from caravan.server.errors import ApiError
from caravan.server.generation.prompts import check_tokens

Bias = Annotated[float, Meta(ge=-100, le=100)]
Biases = (
    Annotated[dict[str, Bias | bool], Meta(max_length=limits.LOGIT_BIASES)]
    | Annotated[list[tuple[int | str, Bias | bool]], Meta(max_length=limits.LOGIT_BIASES)]
)

_ID = re.compile(r"\s*[+-]?[0-9]{1,100}")
_TEXT_CHARS = 16 * limits.LOGIT_BIASES  # of all texts together, checked before any is tokenised


def logit_bias(given: Biases, vocabulary: Vocabulary) -> LogitBias:
    """An id has its last bias, to which each text adds its own wherever it holds that token."""
    pairs = given.items() if isinstance(given, dict) else given
    given = [(int(key) if _ID.fullmatch(str(key)) else key, bias) for key, bias in pairs]
    if any(bias is True for _, bias in given):
        raise ApiError("a bias is a number, or false to ban the token", "logit_bias")
    entries = [(key, -math.inf if bias is False else bias) for key, bias in given]
    biases = {key: bias for key, bias in entries if isinstance(key, int)}
    check_tokens(vocabulary, list(biases), "logit_bias")
    texts = [(key, bias) for key, bias in entries if isinstance(key, str)]
    if sum(len(text) for text, _ in texts) > _TEXT_CHARS:
        raise ApiError(f"its texts are over the limit of {_TEXT_CHARS} characters", "logit_bias")
    for text, bias in texts:
        for token in vocabulary.tokenize(text):
            biases[token] = biases.get(token, 0.0) + bias
    if len(biases) > limits.LOGIT_BIASES:
        over = f"{len(biases)} tokens are over the limit of {limits.LOGIT_BIASES}"
        raise ApiError(over, "logit_bias")
    return LogitBias.of(biases)
