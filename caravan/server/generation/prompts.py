"""Raw prompts: text or token ids, one or many, or around a gap to fill in."""

from collections.abc import Sequence
from typing import Annotated, cast

from msgspec import Meta, Struct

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
        if isinstance(prompt, str):
            refuse_huge(vocabulary, prompt, context_tokens, field)
            prompt = vocabulary.tokenize(prompt, add_special=True, parse_special=parse_special)
            if vocabulary.adds_bos and prompt[:2] == [vocabulary.bos] * 2:  # the text spelled one
                del prompt[0]
        else:
            check_tokens(vocabulary, prompt, field)
        if len(prompt) > context_tokens:
            raise TooLongError(len(prompt), context_tokens, field)
        return prompt

    return longest_first(prompts, encode)


def check_tokens(vocabulary: Vocabulary, tokens: list[int], field: str) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocabulary.size:
            raise ApiError(
                f"token id {token} is outside the vocabulary (0 to {vocabulary.size - 1})", field
            )


def check_countable(chars: int, field: str) -> None:
    if chars > limits.TOKENIZED_CHARS:
        raise ApiError(f"is over the limit of {limits.TOKENIZED_CHARS} characters", field)


class ExtraFile(Struct):
    text: str
    filename: str | None = None


def fill_in_prompt(
    vocabulary: Vocabulary,
    prefix: list[int],
    suffix: list[int],
    field: str,
    extra: Sequence[ExtraFile] = (),
) -> list[int]:
    """The layout is llama-server's. Source files are text, whatever tokens they spell."""
    fim = vocabulary.fim_tokens
    if not {"prefix", "suffix", "middle"} <= fim.keys():
        raise ApiError("this model has no fill-in-the-middle tokens", field)
    return [
        *([vocabulary.bos] if vocabulary.adds_bos and vocabulary.bos is not None else []),
        *(_other_files(vocabulary, extra) if extra else []),
        fim["prefix"],
        *prefix,
        fim["suffix"],
        *suffix,
        fim["middle"],
    ]


def _other_files(vocabulary: Vocabulary, files: Sequence[ExtraFile]) -> list[int]:
    fim, tokenize = vocabulary.fim_tokens, vocabulary.tokenize
    tokens = [fim["repo"], *tokenize("myproject\n")] if "repo" in fim else []
    for file in files:
        if "separator" in fim:
            tokens += [fim["separator"], *tokenize(f"{file.filename or 'tmp'}\n")]
        else:
            tokens += tokenize("\n\n--- snippet ---\n\n")
        tokens += tokenize(file.text)
    return [*tokens, fim["separator"], *tokenize("filename\n")] if "separator" in fim else tokens
