"""Turns a schema into rules for a notation other than JSON."""

import json
from abc import ABC, abstractmethod
from typing import Any

from caravan.chat.grammar.lark import Lark, either, quote
from caravan.chat.grammar.schemas import part_of
from caravan.chat.grammar.values import ANY_VALUE, Schema, alternatives

_PYTHON_SPELLINGS = {"boolean": ["True", "False"], "null": ["None"]}


class ValueRules(ABC):
    def __init__(self, lark: Lark, root: Schema) -> None:
        self.lark = lark
        self.root = root
        self._rules: dict[str, str] = {}

    def value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._rules:
            name = self._rules[key] = self.lark.new_name()  # named first: schemas may recurse
            options = [
                self.plain(one) if "type" in one else self.value(ANY_VALUE)
                for one in alternatives(schema, self.root)
            ]
            self.lark.define(name, self.lark.rule(either(options)))
        return self._rules[key]

    @abstractmethod
    def plain(self, schema: Schema) -> str:
        """A value of a schema that has one type."""


def json_value_grammar(lark: Lark, schema: Schema, root: Schema) -> str:
    """A value in JSON, or one of the words that Jinja prints for a boolean and for null."""
    words = _PYTHON_SPELLINGS.get(schema["type"], [])
    return either([lark.json(part_of(root, schema)), *map(quote, words)])


def spellings(constant: Any) -> list[str]:
    """The ways to write a constant that is not a string."""
    is_word = constant is None or isinstance(constant, bool)
    return [json.dumps(constant, ensure_ascii=False), *([repr(constant)] if is_word else [])]
