"""The shapes that a raw prompt or an embedding's input comes in, alone or as one of many."""

from typing import Annotated, Any, cast

from msgspec import Meta, Struct

from caravan.chat.files import MEDIA_MARKER
from caravan.server import limits
from caravan.server.dialects.parts import FileFinder, Part, text_of_part
from caravan.server.errors import ApiError, unsupported
from caravan.server.generation.prompts import RawPrompt


class PromptObject(Struct):
    """llama-server's shape for a prompt that may have media."""

    prompt_string: str | None = None
    content: list[Part] | None = None
    multimodal_data: list[Any] | None = None

    def text(self, field: str, files: FileFinder | None) -> str:
        if self.multimodal_data:
            place = f"{field}.multimodal_data"
            if files is None:
                raise unsupported(place, "image and audio input")
            marks = files.of_list(self.multimodal_data, place)
            text = self.prompt_string or ""
            if (count := text.count(MEDIA_MARKER)) != len(marks):
                needed = f"{MEDIA_MARKER} once for each of the {len(marks)} in multimodal_data"
                raise ApiError(f"must have {needed}, and has {count}", f"{field}.prompt_string")
            pairs = zip(text.split(MEDIA_MARKER), [*marks, ""], strict=True)
            return "".join(before + mark for before, mark in pairs)
        if self.prompt_string is not None:
            return self.prompt_string
        if self.content is None:
            raise ApiError("an object needs prompt_string or content", field)
        parts = enumerate(self.content)
        return "".join(text_of_part(part, f"{field}.content[{i}]", files) for i, part in parts)


Prompts = Annotated[
    str | PromptObject | list[str | int | PromptObject | list[int | str]],
    Meta(description="Text, a list of token ids with or without texts, or a list of either."),
]


def split_prompts(
    value: Prompts, field: str, n: int = 1, files: FileFinder | None = None
) -> list[RawPrompt]:
    """A list that holds a token id is one prompt. None is empty. Only `files` allows files."""
    if not isinstance(value, list) or int in (kinds := set(map(type, value))) or not value:
        if isinstance(value, list) and value and not kinds <= {int, str}:
            raise ApiError("token ids cannot be mixed with lists or objects", field)
        return [_one(cast(RawPrompt | PromptObject, value), field, files)]
    if len(value) * n > limits.SEQUENCES:
        items = f"{len(value)} items" + (" times n" if n > 1 else "")
        raise ApiError(f"{items} are over the limit of {limits.SEQUENCES}", field)
    many = cast(list[RawPrompt | PromptObject], value)
    return [_one(item, f"{field}[{i}]", files) for i, item in enumerate(many)]


def _one(given: RawPrompt | PromptObject, field: str, files: FileFinder | None) -> RawPrompt:
    if not (prompt := given.text(field, files) if isinstance(given, PromptObject) else given):
        raise ApiError("must not be empty", field)
    return prompt
