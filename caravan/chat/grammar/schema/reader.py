"""Works out a schema's references, unions and intersections.

A schema is a list of branches, of which a value meets at least one. A branch is the plain schemas
that then apply together. The same branches are read once, which is what ends a recursive schema.
"""

import json
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from caravan.chat.grammar.schema.containers import read_array, read_record
from caravan.chat.grammar.schema.nodes import (
    COMBINERS,
    JSON_TYPES,
    PLAIN_KEYWORDS,
    Conjunction,
    SchemaDocument,
    Subschema,
    blamed,
    given,
)
from caravan.chat.grammar.schema.overlap import may_overlap
from caravan.chat.grammar.schema.scalars import Check, Impossible, admits, read_number, read_text
from caravan.chat.grammar.schema.shapes import ANY, Constant, Numeric, Shape, String, Value, prune
from caravan.chat.grammar.values import Schema, constant_schema
from caravan.llama.grammar import MAX_FORCED_BYTES

MAX_ALTERNATIVES = 1000  # of one value, apart from constants
_MAX_BRANCHES = 20_000

_CASES = "write each case as an option of `anyOf`"
_UNSUPPORTED = {
    "if": _CASES,
    "dependencies": _CASES,
    "dependentRequired": _CASES,
    "dependentSchemas": _CASES,
    "contains": "give that item a place in `prefixItems`",
    "unevaluatedItems": "use `items`",
    "unevaluatedProperties": "use `additionalProperties`",
    "$dynamicRef": "use `$ref`",
    "$recursiveRef": "use `$ref`",
}
# A format's pattern allows less than the format does, and must not rule out a listed value.
_MET_BY_CONSTANTS = ("const", "enum", "format", "contentEncoding")
_NUMERIC_KEYS = {True: r"^(?:0|-?[1-9]\d*)$", False: r"^-?(?:0|[1-9]\d*)(?:\.\d+)?$"}


def read_schema(
    schema: Schema | bool, is_strict: bool, check: Check, check_time: Callable[[], None]
) -> Value:
    """Raises ValueError if it allows nothing or, when strict, if a keyword cannot be enforced."""
    return _Reader(check, check_time).read(SchemaDocument(schema, is_strict).root)


class _Reader:
    def __init__(self, check: Check, check_time: Callable[[], None]) -> None:
        self.check = check
        self.check_time = check_time
        # Both are keyed by the ids of schemas, which stay taken because the nodes are kept too.
        self._branches_of: dict[int, tuple[Subschema, list[Conjunction]]] = {}
        self._values: dict[tuple[tuple[int, ...], ...], Value] = {}
        self._unread: deque[tuple[Value, list[Conjunction]]] = deque()
        self._exclusive: list[tuple[Subschema, list[Value]]] = []

    def read(self, root: Subschema) -> Value:
        result = self.value([root])
        while self._unread:
            self._fill(*self._unread.popleft())
        for node, options in self._exclusive:
            if may_overlap(options, self.check_time):
                words = (
                    "has options that one value may meet together; use `anyOf`, "
                    "or give each option a required property with its own `const`"
                )
                node.refuse("oneOf", words)
        prune(list(self._values.values()), self.check_time)
        if not result.shapes:
            raise ValueError(result.why_empty)
        return result

    def value(self, nodes: list[Subschema]) -> Value:
        if not nodes:
            return ANY
        branches = self._product([self._branches(node) for node in nodes], nodes[0])
        if not branches:
            culprit = next((node for node in nodes if not self._branches(node)), nodes[0])
            words = "allows no value; allow one there, or do not require that part"
            return Value(why_empty=culprit.fault("", words))
        return self._value_of(branches)

    def keys(self, nodes: list[Subschema]) -> tuple[list[str], list[String]]:
        names: list[str] = []
        forms: list[String] = []
        if not nodes:
            return names, [String()]
        for branch in self._product([self._branches(node) for node in nodes], nodes[0]):
            # pydantic describes the keys of dict[IntEnum, …] as the numbers that they spell.
            kinds = _types(branch)
            kinds = ["string"] if "string" in kinds and not _constants(branch) else kinds
            for shape in self._shapes(branch, kinds, Value()):
                if isinstance(shape, Constant):
                    name = shape.value
                    names.append(name if isinstance(name, str) else json.dumps(name))
                elif isinstance(shape, String):
                    forms.append(shape)
                elif isinstance(shape, Numeric):
                    forms.append(String(patterns=(_NUMERIC_KEYS[shape.is_integer],)))
        return names, forms

    def _value_of(self, branches: list[Conjunction]) -> Value:
        if () in branches:
            return ANY
        key = tuple(tuple(id(node.schema) for node in branch) for branch in branches)
        if key not in self._values:
            self._values[key] = Value()
            self._unread.append((self._values[key], branches))
        return self._values[key]

    def _branches(self, node: Subschema) -> list[Conjunction]:
        self.check_time()
        if not isinstance(node.schema, dict):
            if not isinstance(node.schema, bool):
                node.refuse("", "must be an object, true or false")
            return [] if node.schema is False else [()]
        key = id(node.schema)
        if key not in self._branches_of:
            self._branches_of[key] = node, []  # a reference that only leads back here adds nothing
            self._branches_of[key] = node, self._expand(node)
        return self._branches_of[key][1]

    def _expand(self, node: Subschema) -> list[Conjunction]:
        schema = node.schema
        for keyword in filter(_UNSUPPORTED.__contains__, schema):
            if schema[keyword] is not None:
                node.refuse(keyword, f"is not supported; {_UNSUPPORTED[keyword]}")
        if (negated := node.get("not")) is True or negated == {}:
            return []  # zod 3 writes `undefined` and `never` so
        if negated:
            node.refuse("not", "is supported only as `{}`; say what is allowed, as with `enum`")
        own: list[Conjunction] = [() if PLAIN_KEYWORDS.isdisjoint(schema) else (node,)]
        # Properties are written in the order in which the schema brings them.
        factors = [] if "properties" in schema else [own]
        for keyword in schema:
            if keyword == "properties":
                factors.append(own)
            elif keyword in COMBINERS:
                factors += self._combined(node, keyword, own)
        branches = self._product(factors, node)
        if schema.get("nullable") is True:  # OpenAPI 3.0
            branches = [*branches, *self._branches(node.standing_for({"type": "null"}))]
        return branches

    def _combined(
        self, node: Subschema, keyword: str, own: list[Conjunction]
    ) -> list[list[Conjunction]]:
        if keyword in ("$ref", "allOf"):
            parts = node.referent() if keyword == "$ref" else node.parts(keyword)
            return [self._branches(part) for part in parts]
        if node.get(keyword) is None:
            return []
        options = [self._branches(option) for option in node.parts(keyword)]
        if sum(map(len, options)) > _MAX_BRANCHES:
            raise _too_many(node)
        match node.schema.get("discriminator"):
            case {"propertyName": str(name)}:
                # A tag with a default is not listed as required, but nothing is read without it.
                tagged = self._branches(node.standing_for({"required": [name]}))
                options = [self._product([option, tagged], node) for option in options]
        if keyword == "oneOf" and node.document.is_strict:
            values = [self._value_of(self._product([own, option], node)) for option in options]
            self._exclusive.append((node, values))
        return [[branch for option in options for branch in option]]

    def _product(self, factors: list[list[Conjunction]], node: Subschema) -> list[Conjunction]:
        branches = factors[0]
        for factor in factors[1:]:
            self.check_time()
            if len(branches) * len(factor) > _MAX_BRANCHES:
                raise _too_many(node)
            branches = [tuple(dict.fromkeys(a + b)) for a in branches for b in factor]
        return branches

    def _fill(self, value: Value, branches: list[Conjunction]) -> None:
        words = "allows no value; loosen the keywords there"
        value.why_empty = branches[0][0].fault("", words) if branches else ""
        shapes = [one for branch in branches for one in self._shapes(branch, _types(branch), value)]
        unique = {one.key if isinstance(one, Constant) else one: one for one in shapes}
        value.shapes = list(unique.values())
        if sum(not isinstance(shape, Constant) for shape in value.shapes) > MAX_ALTERNATIVES:
            raise _too_many(branches[0][0])

    def _shapes(self, branch: Conjunction, kinds: list[str], value: Value) -> Iterator[Shape]:
        """It notes in `value` why a shape is left out."""
        self.check_time()
        if not kinds:
            words = "allows no type that the schemas beside it do; use `anyOf` for a choice"
            value.why_empty = blamed(branch, "type").fault("type", words)
        if (constants := _constants(branch)) is not None:
            keyword = "enum" if given(branch, "enum") else "const"
            words = "has no value that the other keywords there allow; add one"
            value.why_empty = blamed(branch, keyword).fault(keyword, words)
            yield from self._allowed(constants, branch, kinds, keyword)
            return
        for kind in kinds:
            try:
                yield from self._of_type(branch, kind)
            except Impossible as cause:
                value.why_empty = str(cause)

    def _of_type(self, branch: Conjunction, kind: str) -> list[Shape]:
        match kind:
            case "string":
                return [read_text(branch, self.check)]
            case "number" | "integer":
                return [read_number(branch, kind == "integer", self.check)]
            case "array":
                return [read_array(branch, self)]
            case "object":
                return [read_record(branch, self)]
        return [Constant(word) for word in ((True, False) if kind == "boolean" else (None,))]

    def _allowed(
        self, constants: list[Any], branch: Conjunction, kinds: list[str], keyword: str
    ) -> Iterator[Shape]:
        node = blamed(branch, keyword)
        plain = tuple(
            one.standing_for({k: v for k, v in one.schema.items() if k not in _MET_BY_CONSTANTS})
            for one in branch
        )
        scalar_kinds = [kind for kind in kinds if kind not in ("array", "object")]
        forms = list(self._shapes(plain, scalar_kinds, Value())) if scalar_kinds else []
        words = {form.key for form in forms if isinstance(form, Constant)}
        for constant in constants:
            self.check_time()
            if isinstance(constant, list | dict):
                exact = (*plain, node.standing_for(constant_schema(constant)))
                yield from self._shapes(exact, _types(exact), Value())
            elif isinstance(constant, str) and len(constant.encode()) > MAX_FORCED_BYTES:
                advice = f"has a string of over {MAX_FORCED_BYTES} bytes; use a shorter name for it"
                raise ValueError(node.fault(keyword, advice))
            elif Constant(constant).key in words or any(
                admits(form, constant, self.check_time) for form in forms
            ):
                is_whole = isinstance(constant, float) and constant.is_integer()
                yield Constant(int(constant) if is_whole and "integer" in kinds else constant)


def _types(branch: Conjunction) -> list[str]:
    kinds = set(JSON_TYPES)
    for named in given(branch, "type"):
        listed = {named} if isinstance(named, str) else set(named)
        kinds &= listed | ({"integer"} if "number" in listed else set())
    if "number" in kinds:
        kinds.discard("integer")
    return [kind for kind in JSON_TYPES if kind in kinds]


def _constants(branch: Conjunction) -> list[Any] | None:
    """The values that every `enum` and `const` lists; None if there is neither."""
    lists = given(branch, "enum") + [[n.schema["const"]] for n in branch if "const" in n.schema]
    if not lists:
        return None
    common: list[Any] = lists[0]
    for other in lists[1:]:
        keys = set(map(_identity, other))
        common = [value for value in common if _identity(value) in keys]
    return common


def _identity(value: Any) -> object:
    is_container = isinstance(value, list | dict)
    return json.dumps(value, sort_keys=True) if is_container else Constant(value).key


def _too_many(node: Subschema) -> ValueError:
    words = f"is among over {MAX_ALTERNATIVES} alternatives; use fewer options of `anyOf`"
    return ValueError(node.fault("", words))
