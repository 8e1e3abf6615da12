"""The parts of a client's schema: their places, their keywords and their references."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import urldefrag, urljoin

from caravan.chat.grammar.values import Schema, follow

_MAX_SHOWN_PATH = 200


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(test, value))


JSON_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
# The keywords that are enforced, by the form of their value.
_FORMS: list[tuple[str, str, Callable[[Any], bool]]] = [
    (
        "type",
        f"one or a list of {', '.join(JSON_TYPES)}",
        lambda value: value in JSON_TYPES or _list_of(JSON_TYPES.__contains__)(value),
    ),
    ("const", "a value", lambda value: True),
    ("enum", "a list", lambda value: isinstance(value, list)),
    ("$ref pattern format contentEncoding", "a string", lambda value: isinstance(value, str)),
    ("required", "a list of names", _list_of(lambda value: isinstance(value, str))),
    ("uniqueItems", "true or false", lambda value: isinstance(value, bool)),
    ("minimum maximum", "a number", _is_number),
    ("exclusiveMinimum exclusiveMaximum", "a number", lambda v: isinstance(v, int | float)),
    ("multipleOf", "a number above 0", lambda value: _is_number(value) and value > 0),
    (
        "minLength maxLength minItems maxItems minProperties maxProperties",
        "a whole number, 0 or more",
        lambda value: _is_number(value) and value >= 0 and value % 1 == 0,
    ),
    ("not additionalItems additionalProperties propertyNames", "a schema", _is_schema),
    ("items", "a schema", lambda value: _is_schema(value) or _list_of(_is_schema)(value)),
    ("allOf anyOf oneOf prefixItems", "a list of schemas", _list_of(_is_schema)),
    ("properties patternProperties", "an object of schemas", lambda v: isinstance(v, dict)),
]
_FORM_OF = {keyword: (words, test) for names, words, test in _FORMS for keyword in names.split()}
COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
PLAIN_KEYWORDS = frozenset(_FORM_OF) - {*COMBINERS, "not"}


class SchemaDocument:
    """A whole JSON schema. Unless it is strict, a keyword that cannot be enforced is ignored."""

    def __init__(self, schema: Schema | bool, is_strict: bool) -> None:
        self.is_strict = is_strict
        self.root = Subschema(schema, "#", "", self)

    @cached_property
    def named(self) -> dict[str, "Subschema"]:
        """The parts that have an `$id` or an `$anchor`, by their address."""
        found, pending = {"": self.root}, [self.root]
        while pending:
            node = pending.pop()
            if isinstance(node.schema, dict):
                found.setdefault(node.base, node)
                if isinstance(name := node.schema.get("$id"), str) and name.startswith("#"):
                    found[node.base + name] = node
                if isinstance(name := node.schema.get("$anchor"), str):
                    found[f"{node.base}#{name}"] = node
            entries = node.schema.items() if isinstance(node.schema, dict) else ()
            for key, part in enumerate(node.schema) if isinstance(node.schema, list) else entries:
                if isinstance(part, dict | list):
                    pending.append(node.child(key))
        return found


@dataclass(eq=False)
class Subschema:
    schema: Any
    path: str
    outer_base: str
    document: SchemaDocument

    @property
    def base(self) -> str:
        """The address that its references are relative to."""
        own = self.schema.get("$id") if isinstance(self.schema, dict) else None
        return _joined(self.outer_base, own)[0] if isinstance(own, str) else self.outer_base

    def get(self, keyword: str) -> Any:
        """None if it is absent. Go and pydantic write a keyword that they leave unset as null."""
        if (value := self.schema.get(keyword)) is None:
            return None
        words, test = _FORM_OF[keyword]
        if test(value):
            return value
        self.refuse(keyword, f"must be {words}")
        return None

    def child(self, *steps: str | int) -> "Subschema":
        part, path = self.schema, self.path
        for step in steps:
            part = part[step]
            path += "/" + str(step).replace("~", "~0").replace("/", "~1")
        return Subschema(part, path[-2 * _MAX_SHOWN_PATH :], self.base, self.document)

    def part(self, keyword: str) -> list["Subschema"]:
        """The keyword's schema, if it has one."""
        return [] if self.get(keyword) is None else [self.child(keyword)]

    def parts(self, keyword: str) -> list["Subschema"]:
        return [self.child(keyword, index) for index in range(len(self.get(keyword) or ()))]

    def standing_for(self, schema: Schema | bool) -> "Subschema":
        """A schema of our own that says what some keyword here means."""
        return Subschema(schema, self.path, self.base, self.document)

    def referent(self) -> list["Subschema"]:
        if (reference := self.get("$ref")) is None:
            return []
        document = self.document
        address, fragment = _joined(self.base, reference)
        if fragment and not fragment.startswith("/"):
            if anchored := document.named.get(f"{address}#{fragment}"):
                return [anchored]
        elif top := document.root if address == document.root.base else document.named.get(address):
            # Generators copy a schema with its `$id` into another, and still refer from the top.
            for start in (top, document.root):
                if _is_schema(found := follow(f"#{fragment}", start.schema)):
                    return [Subschema(found, start.path + fragment, start.base, document)]
        self.refuse(
            "$ref",
            f"points at {reference[:_MAX_SHOWN_PATH]!r}, which is not a part of this schema; "
            'define it under `$defs`, and write "#/$defs/NAME"',
        )
        return []

    def fault(self, keyword: str, words: str) -> str:
        path = (
            self.path if len(self.path) <= _MAX_SHOWN_PATH else f"…{self.path[-_MAX_SHOWN_PATH:]}"
        )
        return f"{f'`{keyword}`' if keyword else 'the schema'} at {path} {words}"

    def refuse(self, keyword: str, words: str) -> None:
        if self.document.is_strict:
            raise ValueError(self.fault(keyword, words))


def _joined(base: str, reference: str) -> tuple[str, str]:
    """An address and its fragment."""
    if reference.startswith("#"):
        return base, reference[1:]
    try:
        address, fragment = urldefrag(urljoin(base, reference))
    except ValueError:
        return reference, ""
    return address, fragment


Conjunction = tuple[Subschema, ...]  # schemas that all apply, each by its plain keywords alone


def given(branch: Conjunction, keyword: str) -> list[Any]:
    return [value for node in branch if (value := node.get(keyword)) is not None]


def blamed(branch: Conjunction, keyword: str) -> Subschema:
    """The node to name in a message about this keyword."""
    return next((node for node in branch if keyword in node.schema), branch[0])
