"""Arguments as bare text between tags. Their types come from the tags, or else from the schema.

Qwen:      <parameter=days>\\n3\\n</parameter>
GLM:       <arg_key>days</arg_key><arg_value>3</arg_value>
DeepSeek:  <parameter name="days" string="false">3</parameter>
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from caravan.chat.formats.arguments.literals import LiteralArguments, LiteralRules
from caravan.chat.formats.arguments.notation import Separators, members_grammar
from caravan.chat.formats.arguments.value_rules import json_value_grammar, spellings
from caravan.chat.formats.patterns import TYPE_SLOT, atoms, read_pattern
from caravan.chat.grammar.lark import Lark, either, quote
from caravan.chat.grammar.values import (
    ANY_VALUE,
    Schema,
    alternatives,
    as_json,
    object_variants,
    property_schemas,
    quoted,
)
from caravan.chat.output.reader import Reader, Reading, Sink, discard

# How a list or a dictionary begins, unlike bracketed prose such as `[draft] Notes`.
_PYTHON_START = re.compile(r"""\s*[\[{]\s*(['"\[\]{}\d-]|(True|False|None|true|false|null)\b)""")


@dataclass(frozen=True)
class TaggedArguments:
    start: str  # before a key
    middle: str  # a pattern for what stands between a key and its value
    end: str  # after a value
    # The blanks before the first argument, between two, and in place of none.
    first: str = ""
    joint: str = ""
    empty: str = ""
    type_words: Mapping[str, str] = field(default_factory=dict)  # for the slot in `middle`
    is_python: bool = False  # lists and objects are Python's literals, and not JSON
    shield: tuple[str, str] | None = None  # the markers around a string that holds a `<`

    @property
    def markup(self) -> str:
        return " ".join([self.start, self.middle, self.end, *(self.shield or ())])

    def read(
        self, reader: Reader, sink: Sink, schema: Schema, ends: tuple[str, ...]
    ) -> Reading[None]:
        variants = alternatives(schema, schema)
        key_end = atoms(self.middle)[0]
        sink("{")
        separator = ""
        while (yield from reader.attempt(read_pattern(reader, self.start, {}))):
            parts: list[str] = []
            slots: dict[str, str] = {}
            if not (yield from reader.until((key_end,), parts.append)):
                return
            if not (yield from read_pattern(reader, self.middle.partition(key_end)[2], slots)):
                yield from reader.until(ends, discard)
                return
            key = "".join(parts)
            types = {one.get("type") for one in property_schemas(key, variants, schema)}
            if TYPE_SLOT in slots:
                types = {kind for kind, word in self.type_words.items() if word == slots[TYPE_SLOT]}
            sink(f"{separator}{quoted(key)}: ")
            separator = ", "
            if not (yield from self._read_value(reader, sink, types or {None})):
                return
        yield from reader.blanks()
        if (yield from reader.sees(*ends)):
            sink("}")

    def _read_value(self, reader: Reader, sink: Sink, types: set[Any]) -> Reading[bool]:
        yield from reader.take(self.middle[len(self.middle.rstrip()) :])
        ends = (self.end, self.end.lstrip())
        if self.shield and (yield from reader.take(self.shield[0])):
            ends, types = (self.shield[1] + self.end,) * 2, {"string"}
        if types == {"string"}:
            sink('"')
            end = yield from reader.until(ends, lambda text: sink(quoted(text)[1:-1]))
            sink('"' if end else "")
            return bool(end)
        parts: list[str] = []
        if not types & {"string", None}:
            # The value's own strings may hold the closing tag.
            yield from reader.json_value(parts.append, "\"'" if self.is_python else '"')
        end = yield from reader.until(ends, parts.append)
        text = "".join(parts)
        if self.is_python and types & {"array", "object", None} and _PYTHON_START.match(text):
            text = _from_python(text)
        sink(as_json(text, types))
        return bool(end)

    def grammar(self, lark: Lark, root: Schema) -> str:
        member = partial(self._member, LiteralRules(lark, root, LiteralArguments()))
        separators = Separators(*map(lark.markup, (self.first, self.joint, self.empty)))
        variants = object_variants(root)
        return either([members_grammar(lark, one, member, separators) or '""' for one in variants])

    def _member(self, rules: LiteralRules, key: str | None, schema: Any) -> str:
        lark = rules.lark
        values: dict[str, list[str]] = {}  # by the text that comes before them
        for given in alternatives(schema, rules.root):
            needs_type = "type" not in given and self.type_words
            for one in alternatives(ANY_VALUE, rules.root) if needs_type else [given]:
                word = self.type_words.get(one.get("type", ""), "")
                middle = self.middle.replace(TYPE_SLOT, word)
                values.setdefault(middle, []).append(self._value(rules, one))
        rest = [f"{lark.markup(middle)} {either(options)}" for middle, options in values.items()]
        name = rf"/[^<>\n{re.escape(self.middle[0])}]+/" if key is None else quote(key)
        return f"{lark.markup(self.start)} {name} {lark.rule(either(rest))}"

    def _value(self, rules: LiteralRules, schema: Schema) -> str:
        """A value and its closing tag."""
        lark, kind = rules.lark, schema.get("type", "string")
        if self.is_python and kind in ("array", "object"):
            return f"{rules.plain(schema)} {lark.markup(self.end)}"
        if "const" in schema:
            texts = [schema["const"]] if kind == "string" else spellings(schema["const"])
            if self.shield and kind == "string":
                texts.append(texts[0].join(self.shield))
            return either([lark.text_then(text, self.end) for text in texts])
        if kind != "string":
            return f"{json_value_grammar(lark, schema, rules.root)} {lark.markup(self.end)}"
        tag = self.end.lstrip()
        bare = lark.text_through(
            tag, schema, lead=self.end.removesuffix(tag), without="<" if self.shield else ""
        )
        if not self.shield:
            return bare
        inside = lark.text_through(self.shield[1], schema)
        return f"({bare} | {lark.markup(self.shield[0])} {inside} {lark.markup(self.end)})"


def _from_python(text: str) -> str:
    """A Python list or dictionary as JSON. Any other text stays as it is."""
    reader, parts = Reader(), list[str]()
    reader.add(f"value={text})")
    reader.end()
    next(LiteralArguments().read(reader, parts.append, {}, ()), None)
    rest: list[str] = []
    next(reader.until((), rest.append), None)
    converted = "".join(parts).removeprefix('{"value": ').removesuffix("}")
    is_whole = not any(rest) and as_json(converted, set()) == converted
    return converted if is_whole else text
