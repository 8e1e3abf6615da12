"""Prompts that ask for the text between a prefix and a suffix."""

from collections.abc import Sequence

from msgspec import Struct

from caravan.llama.vocabulary import Vocabulary
from caravan.server.errors import ApiError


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
