"""Tokenises raw prompts, which are text or token ids, and checks that they fit."""

from collections.abc import Sequence
from functools import partial

from caravan.chat.files import FILE_EDGE, spliced, split_at_files
from caravan.cluster.media import Attachment
from caravan.llama.vocabulary import Vocabulary
from caravan.server import limits
from caravan.server.errors import ApiError, TooLongError
from caravan.server.generation.lengths import longest_first, refuse_huge
from caravan.server.generation.truncation import Truncation, enough_tokens

RawPrompt = str | list[int | str]  # a list is of token ids, and maybe of texts among them


def item_field(field: str, index: int, items: int) -> str:
    return f"{field}[{index}]" if items > 1 else field


def encode_prompts(
    vocabulary: Vocabulary,
    prompts: Sequence[RawPrompt],
    context_tokens: int,
    field: str,
    cut_to_tokens: int | None = None,
    files: Sequence[Attachment] = (),
) -> tuple[list[list[int]], Truncation]:
    """With `cut_to_tokens`, a longer prompt of text loses its beginning. Others have to fit."""
    cut = []

    def encode(index: int, prompt: RawPrompt) -> list[int]:
        place = item_field(field, index, len(prompts))
        if isinstance(prompt, str) and FILE_EDGE in prompt:
            return _with_files(vocabulary, prompt, files, context_tokens, place)
        if cut_to_tokens is None:
            return encode_prompt(vocabulary, prompt, context_tokens, place)
        whole = partial(encode_prompt, vocabulary, most_tokens=None, field=place)
        if isinstance(prompt, str):
            tokens = enough_tokens(whole, prompt, cut_to_tokens, from_end=True)
        else:
            tokens = whole(prompt)
        if len(tokens) > cut_to_tokens:
            cut.append(index)
        return last_tokens(vocabulary, tokens, cut_to_tokens)

    return longest_first(prompts, encode), Truncation(prompts=sorted(cut))


def encode_prompt(
    vocabulary: Vocabulary,
    prompt: RawPrompt,
    most_tokens: int | None,
    field: str,
    parse_special: bool = True,
) -> list[int]:
    parts: Sequence[int | str] = [prompt] if isinstance(prompt, str) else prompt
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) > limits.SEQUENCES:
        raise ApiError(f"{len(texts)} texts are over the limit of {limits.SEQUENCES}", field)
    if most_tokens is None:
        check_countable(sum(map(len, texts)), field)
    else:
        refuse_huge(vocabulary, "".join(texts), most_tokens, field)
    tokens: list[int] = []
    for i, part in enumerate(parts):
        if isinstance(part, str):
            tokens += vocabulary.tokenize(part, add_special=i == 0, parse_special=parse_special)
        else:
            tokens.append(part)
    begins_as_text = bool(parts) and isinstance(parts[0], str)
    if begins_as_text and vocabulary.adds_bos and tokens[:2] == [vocabulary.bos] * 2:
        del tokens[0]  # the text spelled one
    check_tokens(vocabulary, tokens, field)
    if most_tokens is not None and len(tokens) > most_tokens:
        raise TooLongError(len(tokens), most_tokens, field)
    return tokens


def _with_files(
    vocabulary: Vocabulary, prompt: str, files: Sequence[Attachment], most_tokens: int, field: str
) -> list[int]:
    """As in llama-server, the text on each side of a file is tokenised alone."""
    (first, *others), indices = split_at_files(prompt)
    refuse_huge(vocabulary, "".join([first, *others]), most_tokens, field)
    texts = [encode_prompt(vocabulary, first, most_tokens, field)]
    texts += [vocabulary.tokenize(text, parse_special=True) for text in others]
    tokens = spliced(texts, [files[index] for index in indices])
    if len(tokens) > most_tokens:
        raise TooLongError(len(tokens), most_tokens, field)
    return tokens


def last_tokens(vocabulary: Vocabulary, tokens: list[int], count: int) -> list[int]:
    """A model that was trained with a start token needs it at the start of any text."""
    if len(tokens) <= count:
        return tokens
    start = tokens[:1] if tokens[0] == vocabulary.bos and count > 1 else []
    return start + tokens[len(tokens) - count + len(start) :]


def check_tokens(vocabulary: Vocabulary, tokens: list[int], field: str) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocabulary.size:
            raise ApiError(
                f"token id {token} is outside the vocabulary (0 to {vocabulary.size - 1})", field
            )


def check_countable(chars: int, field: str) -> None:
    if chars > limits.TOKENIZED_CHARS:
        raise ApiError(f"is over the limit of {limits.TOKENIZED_CHARS} characters", field)
