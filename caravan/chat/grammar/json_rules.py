"""The grammar of a value in JSON."""

import json
from dataclasses import replace

from caravan.chat.grammar.expressions import ANY_CHAR, quantifier
from caravan.chat.grammar.lark import Lark, quote
from caravan.chat.grammar.numbers import number_grammar
from caravan.chat.grammar.rules import Separators, ValueRules, members_grammar
from caravan.chat.grammar.schema.shapes import Array, Constant, Numeric, Shape, String, Value
from caravan.chat.grammar.strings import spelled

_HEX = "[0-9a-fA-F]"
# Any character as an escape. Half of a surrogate pair is none.
_UNICODE_ESCAPE = (
    rf"\\u([0-9a-cefA-CEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}"
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)


class JsonRules(ValueRules):
    """A line break in `comma` allows any indentation, and `is_ascii` escapes in free strings.

    With one spelling for each document, keys and punctuation are forced text, and a model has no
    blanks to loop on. The default is the spelling of `json.dumps`, which models know best.
    """

    def __init__(
        self, lark: Lark, comma: str = ", ", colon: str = ": ", is_ascii: bool = False
    ) -> None:
        super().__init__(lark)
        self._blanks, self._comma, self._colon = "", quote(comma), quote(colon)
        if "\n" in comma:
            self._blanks = r"/[ \t\r\n]+/?"
            self._comma, self._colon = (f'"{mark}" {self._blanks}' for mark in ",:")
        self._is_ascii = is_ascii

    def options(self, shapes: list[Shape]) -> list[str]:
        """Constants are one terminal, however many they are."""
        constants = [self.shape(shape) for shape in shapes if isinstance(shape, Constant)]
        others = [self.shape(shape) for shape in shapes if not isinstance(shape, Constant)]
        return [self.lark.terminal(" | ".join(constants)), *others] if constants else others

    def shape(self, shape: Shape) -> str:
        match shape:
            case Constant(value):
                return quote(json.dumps(value, ensure_ascii=False))
            case Numeric():
                return number_grammar(self.lark, shape)
            case String():
                return self._string(shape)
            case Array():
                inside = self.items(shape, self._comma)
                return f'"[" {self._blanks} {inside} {self._blanks} "]"'
        inside = members_grammar(self.lark, shape, self._member, Separators("", self._comma))
        return f'"{{" {self._blanks} {inside} {self._blanks} "}}"'

    def _member(self, key: str | String, value: Value) -> str:
        name = self.shape(Constant(key) if isinstance(key, str) else key)
        return f"{name} {self._colon} {self.value(value)}"

    def _string(self, text: String) -> str:
        if text.regex:
            return self.lark.json({"type": "string", "pattern": f"^(?:{text.regex})$"})
        if self._is_ascii and replace(text, min_length=0, max_length=None) == String():
            character = spelled(ANY_CHAR, '"')
            count = quantifier(text.min_length, text.max_length)
            return self.lark.terminal(f'/"({character}|{_UNICODE_ESCAPE}){count}"/')
        return self.lark.quoted_string(text, '"')
