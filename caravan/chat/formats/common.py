"""What describes a tool format."""

from collections.abc import Callable
from dataclasses import dataclass

from caravan.chat.formats.call_grammar import CallsGrammar, Tools, calls_grammar
from caravan.chat.formats.reply import Layout, read_reply
from caravan.chat.formats.syntax import CallSyntax
from caravan.chat.grammar.lark import Lark
from caravan.chat.output.parser import ReplyBuilder
from caravan.chat.output.reader import Reader, Reading


@dataclass(frozen=True)
class ToolFormat:
    name: str
    syntax: CallSyntax
    shows_tools: bool = True  # the template does; otherwise we describe them in the system message
    shows_calls: bool = True  # the template does; otherwise we write them into the content
    short_ids: bool = False  # the template demands call ids of nine letters and digits
    # Only harmony replaces these.
    read: Callable[[Layout, Reader, ReplyBuilder], Reading[None]] = read_reply
    grammar: Callable[[Lark, CallSyntax, Tools, bool], CallsGrammar] = calls_grammar

    @property
    def is_native(self) -> bool:
        """Whether the template knows of tools at all, and so shows their results."""
        return self.shows_tools or self.shows_calls
