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
from caravan.chat.formats.arguments.notation import escaping, recorded
from caravan.chat.formats.patterns import TYPE_SLOT, atoms, read_pattern
from caravan.chat.grammar.json_rules import JsonRules
from caravan.chat.grammar.lark import Lark, either, quote
from caravan.chat.grammar.rules import Separators, ValueRules, members_grammar, spellings
from caravan.chat.grammar.schema.shapes import ANY, Constant, Record, Shape, String, Value, type_of
from caravan.chat.grammar.values import (
    Schema,
    alternatives,
    as_json,
    narrowed,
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
    shield: tuple[str, str] | None = None  # around a string that holds a `<`, as CDATA is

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
            value: list[str] = []
            if not (yield from self._read_value(reader, recorded(sink, value), types or {None})):
                return
            variants = narrowed(variants, key, "".join(value), schema)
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
            end = yield from reader.until(ends, escaping(sink))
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

    def grammar(self, lark: Lark, arguments: list[Record]) -> str:
        rules = LiteralRules(lark, LiteralArguments()) if self.is_python else JsonRules(lark)
        member = partial(self._member, rules)
        separators = Separators(*map(lark.markup, (self.first, self.joint, self.empty)))
        return either([members_grammar(lark, one, member, separators) for one in arguments])

    def _member(self, rules: ValueRules, key: str | String, value: Value) -> str:
        lark = rules.lark
        values: dict[str, list[str]] = {}  # by the text that comes before them
        # Where no tag names the type, free text already spells every value.
        for shape in [String()] if value is ANY and not self.type_words else value.shapes:
            middle = self.middle.replace(TYPE_SLOT, self.type_words.get(type_of(shape), ""))
            values.setdefault(middle, []).append(self._value(rules, shape))
        rest = [f"{lark.markup(middle)} {either(options)}" for middle, options in values.items()]
        if isinstance(key, str):
            name = quote(key)
        else:
            any_name = rf"/[^<>\n{re.escape(self.middle[0])}]+/"
            name = lark.terminal(" & ".join([any_name, *lark.limits(key)]))
        return f"{lark.markup(self.start)} {name} {lark.rule(either(rest))}"

    def _value(self, rules: ValueRules, shape: Shape) -> str:
        """A value and its closing tag."""
        lark = rules.lark
        if isinstance(shape, Constant):
            texts = [shape.value] if isinstance(shape.value, str) else spellings(shape.value)
            if self.shield and isinstance(shape.value, str):
                texts.append(shape.value.join(self.shield))
            return either([lark.text_then(text, self.end) for text in texts])
        if not isinstance(shape, String):
            return f"{rules.shape(shape)} {lark.markup(self.end)}"
        tag = self.end.lstrip()
        bare = lark.text_through(
            tag, shape, lead=self.end.removesuffix(tag), without="<" if self.shield else ""
        )
        if not self.shield:
            return bare
        inside = lark.text_through(self.shield[1], shape)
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
