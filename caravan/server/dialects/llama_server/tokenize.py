"""/tokenize and /detokenize, as llama-server has them."""

from starlette.responses import Response

from caravan.server.dialects.body import Body
from caravan.server.generation.prompts import check_countable, check_tokens
from caravan.server.http.responses import json_response
from caravan.server.service import Target


class TokenizeBody(Body, kw_only=True):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


def tokenize(body: TokenizeBody, target: Target) -> Response:
    check_countable(len(body.content), "content")
    model = target.model
    tokens = model.vocabulary.tokenize(
        body.content, add_special=body.add_special, parse_special=body.parse_special
    )
    if not body.with_pieces:
        return json_response({"tokens": tokens})
    pieces = {t: {"id": t, "piece": _shown(model.piece(t, special=True))} for t in set(tokens)}
    return json_response({"tokens": [pieces[token] for token in tokens]})


def detokenize(body: DetokenizeBody, target: Target) -> Response:
    check_tokens(target.model.vocabulary, body.tokens, "tokens")
    return json_response({"content": target.model.text_of(body.tokens)})


def _shown(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
