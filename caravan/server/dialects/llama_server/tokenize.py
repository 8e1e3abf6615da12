"""/tokenize and /detokenize, as llama-server has them."""

from caravan.server.dialects.body import Body
from caravan.server.errors import Json
from caravan.server.generation.prompts import check_countable, check_tokens
from caravan.server.models import ServedModel


class TokenizeBody(Body, kw_only=True):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


def tokenize(body: TokenizeBody, model: ServedModel) -> Json:
    check_countable(len(body.content), "content")
    tokens = model.vocabulary.tokenize(
        body.content, add_special=body.add_special, parse_special=body.parse_special
    )
    if not body.with_pieces:
        return {"tokens": tokens}
    pieces = {t: {"id": t, "piece": _shown(model.piece(t, special=True))} for t in set(tokens)}
    return {"tokens": [pieces[token] for token in tokens]}


def detokenize(body: DetokenizeBody, model: ServedModel) -> Json:
    check_tokens(model.vocabulary, body.tokens, "tokens")
    return {"content": model.text_of(body.tokens)}


def _shown(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
