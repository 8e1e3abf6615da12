"""Fill-in-the-middle prompts: the text before a gap and after it, between the model's tokens."""

from collections.abc import Sequence

from msgspec import Struct

from caravan.llama.vocabulary import Vocabulary
from caravan.server.errors import ApiError, TooLongError
from caravan.server.generation.lengths import longest_first, refuse_huge
from caravan.server.generation.prompts import RawPrompt, encode_prompt


class ExtraFile(Struct):
    text: str
    filename: str | None = None


def can_fill_in(vocabulary: Vocabulary) -> bool:
    return {"prefix", "suffix", "middle"} <= vocabulary.fim_tokens.keys()


def around_suffix(
    vocabulary: Vocabulary, prefixes: Sequence[RawPrompt], suffix: str, context_tokens: int
) -> list[list[int]]:
    refuse_huge(vocabulary, suffix, context_tokens, "suffix")
    after = vocabulary.tokenize(suffix)

    def encode(_: int, prefix: RawPrompt) -> list[int]:
        if isinstance(prefix, str):
            refuse_huge(vocabulary, prefix, context_tokens, "prompt")
            before = vocabulary.tokenize(prefix)
        else:
            before = encode_prompt(vocabulary, prefix, context_tokens, "prompt", False)
        if len(prompt := fill_in_prompt(vocabulary, before, after, "suffix")) > context_tokens:
            raise TooLongError(len(prompt), context_tokens, "prompt")
        return prompt

    return longest_first(prefixes, encode)


def fill_in_prompt(
    vocabulary: Vocabulary,
    prefix: list[int],
    suffix: list[int],
    field: str,
    extra: Sequence[ExtraFile] = (),
) -> list[int]:
    """The layout is llama-server's. Source files are text, whatever tokens they spell."""
    fim = vocabulary.fim_tokens
    if not can_fill_in(vocabulary):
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
