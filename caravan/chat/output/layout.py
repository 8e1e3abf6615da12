"""The tags that divide a reply into thinking and an answer."""

import re
from dataclasses import dataclass
from typing import Literal

NAME = re.compile(r"[\w.:/-]*")  # of a tool

# Where the prompt leaves the model: free to open its thinking, inside it, past it, or (when a
# message is continued, or the prompt ends with an answer's header) already in its answer.
Start = Literal["may_think", "thinking", "thought", "answering"]


@dataclass(frozen=True)
class ThinkTags:
    open: str
    close: str
    gap: str = ""  # what the model writes between `close` and its answer
    lead: str = ""  # the blanks that it writes before `open`
    may_close_only: bool = False  # it may write `close` alone, to skip its thinking
    ends_at_call: bool = False  # it may call a tool without writing `close`


@dataclass(frozen=True)
class AnswerTags:
    """What a model writes around its answer, and which is no part of the content."""

    header: str = ""
    footer: str = ""
    bridge: str = ""  # what it writes between an answer and its calls
    other_headers: tuple[str, ...] = ()  # which it writes only sometimes, as before calls
    ends: tuple[str, ...] = ()  # the single markers at which an answer stops
    restart: str = ""  # what begins its next message, where a reply is a series of them

    @property
    def markers(self) -> tuple[str, ...]:
        """All that a parser drops, longest first."""
        found = (self.header, *self.other_headers, *self.ends, self.restart)
        return tuple(sorted((one.lstrip() for one in found if one), key=len, reverse=True))
