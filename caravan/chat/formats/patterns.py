"""A format's own text, with slots for what varies: `<|call|>functions.«name»:«index»`.

Text between ⟦ and ⟧ may be left out. A grammar demands a pattern's blanks exactly, while the parser
takes any blanks between its parts.
"""

import re
from functools import cache

from caravan.chat.grammar.lark import Lark
from caravan.chat.output.layout import NAME
from caravan.chat.output.reader import Reader, Reading

NAME_SLOT, ID_SLOT, INDEX_SLOT, TYPE_SLOT = "«name»", "«id»", "«index»", "«type»"
SHORT_ID_SLOT = "«short_id»"

TAG = r"(?:<[^<>\s]+>|\[/?[A-Z][A-Z_ ]+\])"
# Kimi K3 spells a marker as a word between two tags.
MARKER = re.compile(rf"{TAG}(?:(?<=\|>)[a-z]+(?=<\|){TAG})?")

_SLOT = r"«\w+»"
_SLOT_GRAMMARS = {
    ID_SLOT: "/[a-zA-Z0-9_-]{1,40}/",
    SHORT_ID_SLOT: "/[a-zA-Z0-9]{9}/",
    INDEX_SLOT: "/[0-9]{1,5}/",
}
_OPTIONAL = "⟦.*?⟧"
_WORD_WITH_SLOTS = rf"(?:{NAME.pattern}{_SLOT})+{NAME.pattern}"
_LITERAL = re.compile(r"\[[A-Z_]+\]|<?[^\s<>{]+>?|\S")


@cache
def atoms(pattern: str) -> tuple[str, ...]:
    """The parts between which the parser allows blanks."""
    parts = re.split(f"({_OPTIONAL}|{_WORD_WITH_SLOTS})", pattern)
    return tuple(
        atom
        for index, part in enumerate(parts)
        for atom in ([part] if index % 2 else _LITERAL.findall(part))
    )


def fixed_start(pattern: str) -> str:
    """The text before anything varies."""
    return re.split("[«⟦]", pattern)[0]


def read_pattern(reader: Reader, pattern: str, slots: dict[str, str]) -> Reading[bool]:
    """Whether the pattern comes next. What fills its slots is put in `slots`."""
    for atom in atoms(pattern):
        if atom.startswith("⟦"):
            yield from reader.attempt(read_pattern(reader, atom[1:-1], slots))
            continue
        yield from reader.blanks()
        if "«" in atom:
            if not (found := _word_regex(atom).fullmatch((yield from reader.span(NAME)))):
                return False
            slots.update(zip(re.findall(_SLOT, atom), found.groups(), strict=True))
        elif not (yield from reader.take(atom)):
            return False
    return True


def skip_pattern(reader: Reader, pattern: str) -> Reading[None]:
    """Reads whichever parts of a closing pattern the model wrote."""
    for atom in atoms(pattern):
        yield from reader.attempt(read_pattern(reader, atom, {}))


def pattern_grammar(lark: Lark, pattern: str) -> str:
    """The grammar of a pattern whose name and type are filled in."""
    expressions = []
    for part in re.split(f"({_OPTIONAL}|{_SLOT})", pattern):
        if part.startswith("⟦"):
            expressions.append(f"({pattern_grammar(lark, part[1:-1])})?")
        else:
            expressions.append(_SLOT_GRAMMARS.get(part) or lark.markup(part))
    return " ".join(expressions)


def filled(pattern: str, name: str, index: int) -> str:
    """The shortest text of a pattern."""
    text = re.sub(_OPTIONAL, "", pattern).replace(NAME_SLOT, name)
    return re.sub(_SLOT, str(index), text)


@cache
def _word_regex(word: str) -> re.Pattern[str]:
    digits = word.replace(INDEX_SLOT, "\0")
    parts = (re.escape(part).replace("\0", r"(\d+)") for part in re.split(_SLOT, digits))
    return re.compile("(.+)".join(parts))
