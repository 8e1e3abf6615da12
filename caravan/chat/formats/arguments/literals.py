"""Arguments in a notation like JSON, but with bare keys and other quotes.

Python:  city='Oslo', days=[1, 2], place={'open': True})
Gemma:   city:<|"|>Oslo<|"|>,days:[1,2],place:{open:true}}

The opening bracket is part of the call's head.
"""

import re
from dataclasses import dataclass
from typing import Any

from caravan.chat.formats.arguments.notation import Separators, items_grammar, members_grammar
from caravan.chat.formats.arguments.python_strings import python_string_grammar, read_python_string
from caravan.chat.formats.arguments.value_rules import ValueRules, json_value_grammar, spellings
from caravan.chat.grammar.lark import Lark, either, quote
from caravan.chat.grammar.schemas import part_of
from caravan.chat.grammar.values import Schema, as_json, object_variants, quoted
from caravan.chat.output.reader import Reader, Reading, Sink

_SEPARATORS = re.compile(r"[\s,]*")
_PLAIN_KEY = r"[A-Za-z0-9_.$-]+"  # the grammar quotes any other


@dataclass(frozen=True)
class LiteralArguments:
    """The defaults are Python's."""

    closer: str = ")"
    assign: str = "="  # after an argument's key
    colon: str = ": "  # after a key inside a value
    comma: str = ", "
    fence: str = ""  # if given, strings stand unescaped between two of it, and all keys are bare
    is_sorted: bool = False  # the template shows keys to the model in alphabetical order
    unescaped_quote: str = ""  # the template puts this around an argument, and escapes nothing
    start = ""

    @property
    def markup(self) -> str:
        return self.fence

    def read(
        self, reader: Reader, sink: Sink, schema: Schema, ends: tuple[str, ...]
    ) -> Reading[None]:
        """It keeps its own stack, so that no depth overflows Python's."""
        bare_key = re.compile(rf"[^:,}}\]<{re.escape(self.assign + self.closer)}]*")
        bare_value = re.compile(rf"[^,}}\]<{re.escape(self.closer)}]*")
        brackets = {"{": "}", "[": "]"} | ({} if self.fence else {"(": "]"})
        sink("{")
        closers = ["}"]
        is_first = True
        while closers:
            yield from reader.span(_SEPARATORS)
            if (yield from reader.take("}", "]", self.closer)):
                sink(closers.pop())
                is_first = False
                continue
            if (yield from reader.sees(*ends)):
                sink("".join(reversed(closers)))
                return
            if not (yield from reader.peek()):
                return
            sink("" if is_first else ", ")
            if closers[-1] == "}":
                if not (yield from self._read_string(reader, sink, is_argument=False)):
                    sink(quoted((yield from reader.span(bare_key)).strip()))
                if not (yield from reader.take_after_blanks(":", self.assign)):
                    return
                sink(": ")
                yield from reader.blanks()
            bracket = yield from reader.take(*brackets)
            is_first = bool(bracket)
            if bracket:
                sink("{" if bracket == "{" else "[")
                closers.append(brackets[bracket])
            elif not (yield from self._read_string(reader, sink, is_argument=len(closers) == 1)):
                if not (word := (yield from reader.span(bare_value))):
                    return
                sink(as_json(word.strip(), set()))

    def _read_string(self, reader: Reader, sink: Sink, is_argument: bool) -> Reading[bool]:
        if not self.fence:
            return (yield from read_python_string(reader, sink, is_argument))
        if (yield from reader.take(self.fence)):
            sink('"')
            if (yield from reader.until((self.fence,), lambda text: sink(quoted(text)[1:-1]))):
                sink('"')
            return True
        if (yield from reader.peek()) == '"':
            yield from reader.json_value(sink)
            return True
        return False

    def grammar(self, lark: Lark, root: Schema) -> str:
        rules = LiteralRules(lark, root, self)
        variants = [rules.members(one, self.assign, True) for one in object_variants(root)]
        return f"{either(variants)} {quote(self.closer)}"

    def escaped(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments to give the template, so that what it writes means what they do."""
        if not (mark := self.unescaped_quote):
            return arguments
        return {
            key: re.sub(rf"[\\{mark}]", r"\\\g<0>", value) if isinstance(value, str) else value
            for key, value in arguments.items()
        }


class LiteralRules(ValueRules):
    def __init__(self, lark: Lark, root: Schema, notation: LiteralArguments) -> None:
        super().__init__(lark, root)
        self._notation = notation
        self._comma = quote(notation.comma)

    def plain(self, schema: Schema) -> str:
        if "const" in schema:
            return self._constant(schema["const"])
        fence = self._notation.fence
        match schema["type"]:
            case "string" if fence:
                return f"{self.lark.markup(fence)} {self.lark.text_through(fence, schema)}"
            case "string":
                as_json = self.lark.json(part_of(self.root, schema))
                return python_string_grammar(self.lark, schema, as_json)
            case "array":
                return f'"[" {items_grammar(schema, self.value, self._comma)} "]"'
            case "object":
                return f'"{{" {self.members(schema, self._notation.colon, bool(fence))} "}}"'
        return json_value_grammar(self.lark, schema, self.root)

    def members(self, schema: Schema, colon: str, has_bare_keys: bool) -> str:
        def member(key: str | None, value: Any) -> str:
            return f"{self._key(key, colon, has_bare_keys)} {self.value(value)}"

        separators = Separators("", self._comma)
        return members_grammar(self.lark, schema, member, separators, self._notation.is_sorted)

    def _key(self, key: str | None, colon: str, is_bare: bool) -> str:
        if key is None:
            any_key = f"/{_PLAIN_KEY}/" if is_bare else self.value({"type": "string"})
            return f"{any_key} {quote(colon)}"
        if is_bare and re.fullmatch(_PLAIN_KEY, key):
            return quote(key + colon)
        return f"{self._constant(key)} {quote(colon)}"

    def _constant(self, value: Any) -> str:
        fence, joint = self._notation.fence, f" {self._comma} "
        if isinstance(value, str):
            if fence:
                return f"{self.lark.markup(fence)} {self.lark.text_then(value, fence)}"
            return either([quote(repr(value)), quote(quoted(value))])
        if isinstance(value, list):
            return '"[" ' + joint.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            members = (
                f"{self._key(key, self._notation.colon, bool(fence))} {self._constant(item)}"
                for key, item in value.items()
            )
            return '"{" ' + joint.join(members) + ' "}"'
        return either(list(map(quote, spellings(value))))
