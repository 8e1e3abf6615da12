"""The shapes that a raw prompt or an embedding's input comes in, alone or as one of many."""

from typing import Annotated, Any, cast

from msgspec import Meta, Struct

from caravan.server import limits
from caravan.server.dialects.conversation import Part, text_of_part
from caravan.server.errors import ApiError, unsupported
from caravan.server.generation.prompts import RawPrompt


class PromptObject(Struct):
    """llama-server's shape for a prompt that may have media."""

    prompt_string: str | None = None
    content: list[Part] | None = None
    multimodal_data: Any = None

    def text(self, field: str) -> str:
        if self.multimodal_data:
            raise unsupported(f"{field}.multimodal_data", "image and audio input")
        if self.prompt_string is not None:
            return self.prompt_string
        if self.content is None:
            raise ApiError("an object needs prompt_string or content", field)
        return "".join(text_of_part(p, f"{field}.content[{i}]") for i, p in enumerate(self.content))


Prompts = Annotated[
    str | PromptObject | list[str | int | PromptObject | list[int | str]],
    Meta(description="Text, a list of token ids with or without texts, or a list of either."),
]


def split_prompts(value: Prompts, field: str, n: int = 1) -> list[RawPrompt]:
    """A list that holds a token id is one prompt. None of them is empty."""
    if not isinstance(value, list) or int in (kinds := set(map(type, value))) or not value:
        if isinstance(value, list) and value and not kinds <= {int, str}:
            raise ApiError("token ids cannot be mixed with lists or objects", field)
        return [_one(cast(RawPrompt | PromptObject, value), field)]
    if len(value) * n > limits.SEQUENCES:
        items = f"{len(value)} items" + (" times n" if n > 1 else "")
        raise ApiError(f"{items} are over the limit of {limits.SEQUENCES}", field)
    many = cast(list[RawPrompt | PromptObject], value)
    return [_one(item, f"{field}[{i}]") for i, item in enumerate(many)]


def _one(given: RawPrompt | PromptObject, field: str) -> RawPrompt:
    if not (prompt := given.text(field) if isinstance(given, PromptObject) else given):
        raise ApiError("must not be empty", field)
    return prompt
