"""Raw prompts: text or token ids, one or many."""

from typing import Annotated, cast

from msgspec import Meta

from caravan.llama.vocabulary import Vocabulary
from caravan.server import limits
from caravan.server.errors import ApiError, TooLongError
from caravan.server.generation.lengths import longest_first, refuse_huge

Prompts = Annotated[
    str | list[str | int | list[int]],
    Meta(description="Text, a list of token ids, or a list of either."),
]


def split_prompts(value: Prompts, field: str, n: int = 1) -> list[str | list[int]]:
    if not value:
        raise ApiError("must not be empty", field)
    if isinstance(value, str):
        return [value]
    ids = sum(isinstance(item, int) for item in value)
    if ids == len(value):
        return [cast(list[int], value)]
    if ids:
        raise ApiError("token ids cannot be mixed with texts or lists", field)
    if len(value) * n > limits.SEQUENCES:
        items = f"{len(value)} items" + (" times n" if n > 1 else "")
        raise ApiError(f"{items} are over the limit of {limits.SEQUENCES}", field)
    if not all(value):
        raise ApiError("no item may be empty", field)
    return cast(list[str | list[int]], value)


def encode_prompts(
    vocabulary: Vocabulary,
    prompts: list[str | list[int]],
    context_tokens: int,
    field: str,
    *,
    parse_special: bool = True,
) -> list[list[int]]:
    def encode(_: int, prompt: str | list[int]) -> list[int]:
        return encode_prompt(vocabulary, prompt, context_tokens, field, parse_special=parse_special)

    return longest_first(prompts, encode)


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
