"""What goes into a chat model, and what comes out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from caravan.chat.output.parser import ReplyParser
from caravan.cluster.media import Attachment

Message = dict[str, Any]
Tool = dict[str, Any]

RAW_INPUT = "input"


class ChatError(Exception):
    """The request cannot be served, because of `field`."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True)
class Named:
    """The tool choice that demands one call of this tool."""

    name: str


ToolChoice = Literal["auto", "none", "required"] | Named


@dataclass(frozen=True)
class Constraint:
    """A shape for the answer. `value` is a schema, a pattern, a list of strings or a grammar."""

    kind: Literal["json_object", "json_schema", "regex", "choice", "grammar"]
    value: Any
    field: str  # where the request gave it, for errors


@dataclass(frozen=True)
class ChatRequest:
    """Messages and tools are in OpenAI's shape, with content flattened to text or None."""

    messages: Sequence[Message]
    tools: Sequence[Tool] | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    constraint: Constraint | None = None
    add_generation_prompt: bool = True  # False shows a finished conversation, for no reply
    thinking_budget_tokens: int | None = None
    thinking_budget_message: str = ""  # ends thinking that has used up its budget
    # By tool, the regex or Lark grammar of its only argument, the string RAW_INPUT.
    input_constraints: Mapping[str, Constraint] = field(default_factory=dict)
    files: Sequence[Attachment] = ()  # by the indices in the `file_mark`s of the messages' content


@dataclass(frozen=True)
class PreparedChat:
    prompt: list[int]
    grammar: str | None
    visible_tokens: frozenset[int]  # control tokens that the parser must see as text
    new_parser: Callable[[], ReplyParser]
    text: str = ""  # the prompt, as the template wrote it
    attachments: Sequence[Attachment] = ()  # the files that the prompt holds


def is_system(message: Message) -> bool:
    return bool(message["role"] == "system")
