"""How a model writes its calls, as data.

    opening  head arguments tail  joint  head arguments tail  closing

All but the arguments are patterns. For Kimi K2, `head` is
`<|tool_call_begin|>functions.«name»:«index»<|tool_call_argument_begin|>`.
"""

from dataclasses import dataclass, field

from caravan.chat.formats.arguments.json_text import JsonArguments
from caravan.chat.formats.arguments.notation import Notation


@dataclass(frozen=True)
class CallSyntax:
    head: str
    arguments: Notation = field(default_factory=JsonArguments)
    tail: str = ""
    opening: str = ""
    joint: str | None = None  # None if a turn has only one call
    closing: str = ""
    # The texts at which calls may begin amid an answer. Each is in the fixed start of `opening` and
    # `head`. Without any, calls can only begin a message.
    triggers: tuple[str, ...] = ()
    lead: str = ""  # what a model may write first when it has nothing to say before its calls
    known_only: bool = False  # it could be ordinary text, so only a tool's name makes it a call
    variants: tuple["CallSyntax", ...] = ()  # other spellings, which are read but never demanded

    @property
    def openers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(t for one in (self, *self.variants) for t in one.triggers))

    @property
    def markup(self) -> str:
        """All of its own text, some of which may be control tokens."""
        own = [self.opening + self.head, self.arguments.markup, self.tail, self.closing]
        return " ".join([*own, self.joint or "", *(one.markup for one in self.variants)])
