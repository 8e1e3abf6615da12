"""Finds how a template writes a call's arguments."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from caravan.chat.formats.arguments.json_text import JsonArguments
from caravan.chat.formats.arguments.literals import LiteralArguments
from caravan.chat.formats.arguments.notation import Notation
from caravan.chat.formats.arguments.tagged import TaggedArguments
from caravan.chat.formats.derive.turns import KEY, OTHER_KEY, VALUE, common_start
from caravan.chat.formats.patterns import TYPE_SLOT
from caravan.chat.grammar.values import type_name

TWO_ARGUMENTS = {KEY: f"{VALUE}_a", OTHER_KEY: f"{VALUE}_b"}

_PARTS = re.compile(f"(.*?){KEY}(.*?){VALUE}_a(.*?){OTHER_KEY}.*?{VALUE}_b(.*)", re.DOTALL)
_NUMBER = 7531
# A value of each type but string, with a pattern for its text in JSON's spelling or Python's.
_TYPED_VALUES: list[tuple[Any, str]] = [
    (_NUMBER, str(_NUMBER)),
    (_NUMBER + 0.5, str(_NUMBER)),
    (True, "[Tt]rue"),
    (None, "null|None"),
    ([_NUMBER], r"\["),
    ({"a": _NUMBER}, r"\{"),
]

# The text of a turn with one call, given its arguments.
WriteCall = Callable[[dict[str, Any]], str]


@dataclass(frozen=True)
class DerivedNotation:
    """A notation, and the text of a turn before the arguments and after them."""

    name: str
    notation: Notation
    before: str
    after: str


def derived_notation(write: WriteCall) -> DerivedNotation | None:
    if not (parts := _PARTS.fullmatch(write(TWO_ARGUMENTS))):
        return None
    before, middle, between, after = parts.groups()
    opening, closing = re.search(r'\{\s*"$', before), re.match(r'"\s*\}', after)
    if opening and closing and re.fullmatch(r'":\s*"', middle):
        as_json = JsonArguments(comma=between[1:-1], colon=middle[1:-1])
        return DerivedNotation("json", as_json, before[: opening.start()], after[closing.end() :])
    if before.endswith("(") and middle in ("='", '="') and after.startswith(f"{middle[1]})"):
        escapes = f"{VALUE}\\\\" in write({KEY: f"{VALUE}\\"})
        python = LiteralArguments(comma=between[1:], unescaped_quote="" if escapes else middle[1])
        return DerivedNotation("python", python, before, after[2:])
    return _tagged(write, before, middle, between, after)


def _tagged(
    write: WriteCall, before: str, middle: str, between: str, after: str
) -> DerivedNotation | None:
    end = common_start(between, after).rstrip()
    start = between.removeprefix(end).lstrip()
    if not (end and start and middle.strip() and before.endswith(start)):
        return None
    head, after = before.removesuffix(start).rstrip(), after.removeprefix(end)
    type_words, typed_middle = _type_words(write, middle)
    tagged = TaggedArguments(
        start,
        typed_middle,
        end,
        first=before[len(head) : -len(start)],
        joint=between[len(end) : -len(start)],
        empty=re.sub(r"(?s).*\S.*", "", write({}).removeprefix(head).removesuffix(after)),
        type_words=type_words,
        is_python=f"['{VALUE}']" in write({KEY: [VALUE]}),
        shield=_shield(write, middle, end),
    )
    return DerivedNotation("tagged", tagged, head, after)


def _type_words(write: WriteCall, middle: str) -> tuple[dict[str, str], str]:
    """The word by which the tags name each type, if they do, and `middle` with a slot for it."""
    middles = {"string": middle}
    for value, spelling in _TYPED_VALUES:
        if found := re.search(f'(?s){KEY}(.*?)(?<!")(?:{spelling})', write({KEY: value})):
            middles[type_name(value)] = found[1]
    if middles.get("integer", middle) == middle:
        return {}, middle
    before = common_start(middle, middles["integer"])
    word = re.compile(r"\w*")
    words = {kind: word.findall(text.removeprefix(before))[0] for kind, text in middles.items()}
    return words, before + TYPE_SLOT + middle.removeprefix(before + words["string"])


def _shield(write: WriteCall, middle: str, end: str) -> tuple[str, str] | None:
    value = f"{VALUE}<{VALUE}"
    pattern = f"{re.escape(KEY + middle)}(.+?){value}(.+?){re.escape(end)}"
    found = re.search(pattern, write({KEY: value}))
    return (found[1], found[2]) if found else None
