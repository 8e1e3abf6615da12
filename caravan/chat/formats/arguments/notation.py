"""What every notation for arguments offers, and the grammar that they share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from caravan.chat.grammar.lark import Lark, bounds
from caravan.chat.grammar.values import Schema, properties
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

    def grammar(self, lark: Lark, root: Schema) -> str: ...


@dataclass(frozen=True)
class Separators:
    """The grammar of what stands before a first member, between two, and in place of none."""

    first: str
    joint: str
    empty: str = ""


def members_grammar(
    lark: Lark,
    schema: Schema,
    member: Callable[[str | None, Any], str],
    separators: Separators,
    is_sorted: bool = False,
) -> str:
    """The members of an object. `member` gets a key, or None for any key, and its schema."""
    listed, others = properties(schema), schema.get("additionalProperties", {})
    before, joint, empty = separators.first, separators.joint, separators.empty or '""'
    if not listed and others is not False:
        one = lark.rule(member(None, others))
        return f"({before} {one} ({joint} {one})* | {empty})"
    keys = sorted(listed, key=str.lower) if is_sorted else listed
    members = [(member(key, listed[key][0]), listed[key][1]) for key in keys]
    if before == joint and not separators.empty:
        return " ".join(f"({joint} {one}){'' if needed else '?'}" for one, needed in members)
    # From the last key back: what may come here as the first member, and as a later one.
    first, later = empty, '""'
    for one, needed in reversed(members):
        first = lark.rule(f"{before} {one} {later}" + ("" if needed else f" | {first}"))
        later = lark.rule(f"({joint} {one}){'' if needed else '?'} {later}")
    return first


def items_grammar(schema: Schema, item_of: Callable[[Any], str], joint: str) -> str:
    """The items of an array."""
    if isinstance(fixed := schema.get("prefixItems"), list):
        return f" {joint} ".join(map(item_of, fixed))
    low, high = bounds(schema, "minItems", "maxItems")
    if high == 0:
        return ""
    item = item_of(schema.get("items", {}))
    more = f"({joint} {item}){{{max(low - 1, 0)},{'' if high is None else high - 1}}}"
    return f"({item} {'' if high == 1 else more}){'' if low else '?'}"
