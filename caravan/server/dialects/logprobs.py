"""Logprobs in the two shapes that OpenAI has for them."""

from caravan.cluster.messages import Logprob
from caravan.server.errors import Json
from caravan.server.generation.choice import Scored
from caravan.server.models import ServedModel

_FLOOR = -9999.0  # JSON has no -inf; this is OpenAI's stand-in


def chat_logprobs(model: ServedModel, scored: list[Scored]) -> list[Json]:
    return [
        _entry(item.token, item.piece, item.logprob.value)
        | {
            "top_logprobs": [
                _entry(token, _alternative(model, token, item), value)
                for token, value in item.logprob.top
            ]
        }
        for item in scored
    ]


def completion_logprobs(model: ServedModel, scored: list[Scored], offset_chars: int) -> Json:
    return {
        "tokens": [_spelling(item.piece) for item in scored],
        "token_logprobs": [_finite(item.logprob.value) for item in scored],
        "top_logprobs": [_top(model, item) for item in scored],
        "text_offset": [offset_chars + item.start for item in scored],
    }


def prompt_logprobs(model: ServedModel, prompt: list[int], logprobs: list[Logprob]) -> Json:
    scored: list[Scored] = []
    chars = 0
    for token, logprob in zip(prompt, [Logprob(0.0, []), *logprobs], strict=True):
        start, piece = chars, model.piece(token, special=True)
        if scored or token != model.vocabulary.bos or not model.vocabulary.adds_bos:  # not echoed
            chars += sum(byte & 0xC0 != 0x80 for byte in piece)
        scored.append(Scored(token, piece, logprob, start, chars))
    result = completion_logprobs(model, scored, 0)
    result["token_logprobs"][0] = result["top_logprobs"][0] = None  # nothing predicts the first
    return result


def _finite(value: float) -> float:
    return value if value > _FLOOR else _FLOOR


def _entry(token: int, piece: bytes, value: float) -> Json:
    text = piece.decode(errors="replace")
    return {"id": token, "token": text, "logprob": _finite(value), "bytes": list(piece)}


def _alternative(model: ServedModel, token: int, chosen: Scored) -> bytes:
    return chosen.piece if token == chosen.token else model.piece(token, special=True)


def _top(model: ServedModel, item: Scored) -> dict[str, float]:
    """The alternatives, and the chosen token even when it is not among them."""
    top: dict[str, float] = {}
    for token, value in [*item.logprob.top, (item.token, item.logprob.value)]:
        top.setdefault(_spelling(_alternative(model, token, item)), _finite(value))
    return top


def _spelling(piece: bytes) -> str:
    """Parts of characters are keys here, so they must stay distinct."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
