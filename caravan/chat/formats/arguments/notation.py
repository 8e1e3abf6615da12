"""What every notation for arguments offers."""

from typing import Protocol

from caravan.chat.grammar.lark import Lark
from caravan.chat.grammar.schema.shapes import Record
from caravan.chat.grammar.values import Schema, quoted
from caravan.chat.output.reader import Reader, Reading, Sink


class Notation(Protocol):
    @property
    def start(self) -> str:
        """The text with which arguments begin."""

    @property
    def markup(self) -> str:
        """Its tags, some of which may be control tokens."""

    def read(
        self, reader: Reader, sink: Sink, schema: Schema, ends: tuple[str, ...]
    ) -> Reading[None]:
        """Passes the arguments on as JSON, which is left unfinished if they are cut short.

        `ends` are the markers that may follow them, and stay unread.
        """

    def grammar(self, lark: Lark, arguments: list[Record]) -> str:
        """The arguments are any one of these objects."""


def escaping(sink: Sink) -> Sink:
    """The sink, with what it is given escaped for the inside of a JSON string."""
    return lambda text: sink(quoted(text)[1:-1])


def recorded(sink: Sink, parts: list[str]) -> Sink:
    """The sink, with a copy of what it is given kept in `parts`."""

    def both(text: str) -> None:
        parts.append(text)
        sink(text)

    return both
