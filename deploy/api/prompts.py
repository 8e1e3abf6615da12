"""Raw prompts: text or token ids, one or many."""

from typing import Annotated, cast

from msgspec import Meta

from caravan.actors.llama.vocabulary import Vocabulary
from caravan.deploy.api import limits
from caravan.deploy.api.errors import ApiError, TooLongError

Prompts = Annotated[
    str | list[str | int | list[int]],
    Meta(description="Text, a list of token ids, or a list of either."),
]

_SLICE_CHARS = 32_768
_ALWAYS_COUNTED_CHARS = 65_536


def split_prompts(value: Prompts, field: str) -> list[str | list[int]]:
    if not value:
        raise ApiError(f"{field}: must not be empty", field)
    if isinstance(value, str):
        return [value]
    ids = sum(isinstance(item, int) for item in value)
    if ids == len(value):
        return [cast(list[int], value)]
    if ids:
        raise ApiError("token ids cannot be mixed with texts or lists", field)
    if len(value) > limits.SEQUENCES:
        raise ApiError(f"{len(value)} items are over the limit of {limits.SEQUENCES}", field)
    if not all(value):
        raise ApiError("no item may be empty", field)
    return cast(list[str | list[int]], value)


def encode_prompt(
    vocabulary: Vocabulary,
    prompt: str | list[int],
    context_tokens: int,
    field: str,
    *,
    parse_special: bool = True,
) -> list[int]:
    if isinstance(prompt, str):
        refuse_huge(vocabulary, prompt, context_tokens, field)
        tokens = vocabulary.tokenize(prompt, add_special=True, parse_special=parse_special)
        if vocabulary.adds_bos and tokens[:2] == [vocabulary.bos] * 2:  # the text spelled its own
            del tokens[0]
    else:
        check_tokens(vocabulary, prompt, field)
        tokens = prompt
    if len(tokens) > context_tokens:
        raise TooLongError(len(tokens), context_tokens, field)
    return tokens


def check_tokens(vocabulary: Vocabulary, tokens: list[int], field: str) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocabulary.size:
            raise ApiError(
                f"token id {token} is outside the vocabulary (0 to {vocabulary.size - 1})", field
            )


def check_countable(chars: int, field: str) -> None:
    if chars > limits.TOKENIZED_CHARS:
        raise ApiError(f"is over the limit of {limits.TOKENIZED_CHARS} characters", field)


def refuse_huge(vocabulary: Vocabulary, text: str, context_tokens: int, field: str) -> None:
    """Megabytes take seconds to tokenise, so stop as soon as they plainly cannot fit."""
    if len(text) <= max(_ALWAYS_COUNTED_CHARS, 2 * context_tokens):
        return
    tokens = 0
    for end in range(_SLICE_CHARS, len(text), _SLICE_CHARS):
        tokens += len(vocabulary.tokenize(text[end - _SLICE_CHARS : end], parse_special=True))
        if tokens > 2 * context_tokens:
            raise TooLongError(tokens * len(text) // end, context_tokens, field, exact=False)
