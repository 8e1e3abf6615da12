"""Cutting a request's input because it asked for that, and saying so in the reply."""

from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct, to_builtins

from caravan.server.errors import Json

TokenLimit = Annotated[int, Meta(ge=-1, lt=2**63 - 1)]  # -1 is as many as the model takes

_USUAL_REPLY_TOKENS = 2048
_FIRST_CHARS_PER_TOKEN = 8
_EDGE_TOKENS = 64  # near the place where a text was cut, its tokens may differ from the whole's


class Truncation(Struct, omit_defaults=True):
    messages: int = 0  # that were dropped
    prompts: list[int] = []  # the indices of those that lost their beginning
    inputs: list[int] = []  # the indices of those that were cut, to embed or to rank

    def report(self) -> Json:
        """The field that tells the client what was cut, for a reply's body."""
        fields = to_builtins(self)
        return {"truncation_report": fields} if fields else {}

    def __str__(self) -> str:
        """For a header and the log: what was cut, and how many."""
        counts = {"messages": self.messages, "prompts": len(self.prompts)}
        counts["inputs"] = len(self.inputs)
        return " ".join(f"{name}={count}" for name, count in counts.items() if count)


def prompt_budget(context_tokens: int, max_tokens: int | None, asked: int = -1) -> int:
    """How long a prompt that is being cut should be at most, so that a reply has room."""
    wanted = _USUAL_REPLY_TOKENS if max_tokens in (None, -1) else max_tokens or 0
    budget = context_tokens - min(wanted, max(1, context_tokens // 8))
    return budget if asked == -1 else min(budget, asked)


def enough_tokens(
    encode: Callable[[str], list[int]], text: str, wanted_tokens: int, from_end: bool
) -> list[int]:
    """The tokens of a text, or of so much of one end that more than `wanted_tokens` are right."""
    chars = _FIRST_CHARS_PER_TOKEN * (wanted_tokens + _EDGE_TOKENS)
    while chars < len(text):
        tokens = encode(text[-chars:] if from_end else text[:chars])
        if len(tokens) > wanted_tokens + _EDGE_TOKENS:
            return tokens
        chars *= 4
    return encode(text)
