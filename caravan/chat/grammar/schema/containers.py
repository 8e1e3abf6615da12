"""Reads the keywords of arrays and objects."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Protocol

from caravan.chat.grammar.schema.nodes import Conjunction, Subschema, blamed, given
from caravan.chat.grammar.schema.patterns import is_found, parse_pattern
from caravan.chat.grammar.schema.scalars import Check, Impossible, admits, counts, is_usable
from caravan.chat.grammar.schema.shapes import Array, Record, String, Value
from caravan.llama.grammar import MATCHES_NOTHING

# The parser weighs every property that may come next, for each token that could begin one.
MAX_OPTIONAL_PROPERTIES = 1000


class PartReader(Protocol):
    check: Check
    check_time: Callable[[], None]

    def value(self, nodes: list[Subschema]) -> Value:
        """What all of these allow. Its shapes come later, so that a schema may contain itself."""

    def keys(self, nodes: list[Subschema]) -> tuple[list[str], list[String]]:
        """The names that all of these allow: those that they list, and the forms of others."""


def read_array(branch: Conjunction, reader: PartReader) -> Array:
    low, high = counts(branch, "Items")
    layouts = [
        (node.parts("items"), node.part("additionalItems"))  # a tuple, up to draft 2019
        if isinstance(node.get("items"), list)
        else (node.parts("prefixItems"), node.part("items"))
        for node in branch
    ]
    first = [
        reader.value([one for fixed, rest in layouts for one in fixed[index : index + 1] or rest])
        for index in range(max((len(fixed) for fixed, _ in layouts), default=0))
    ]
    others = [one for _, rest in layouts for one in rest]
    is_closed = first and not others and low <= len(first)
    if is_closed and not given(branch, "minItems"):
        low = len(first) if high is None else min(len(first), high)
    rest = None if is_closed else reader.value(others)
    return Array(first, rest, low, high, any(given(branch, "uniqueItems")))


def read_record(branch: Conjunction, reader: PartReader) -> Record:
    """An object that lists properties gets no others, unless it asks for them.

    JSON Schema allows others by default, and a small model then invents them without end.
    """
    low, high = counts(branch, "Properties")
    required = [key for keys in given(branch, "required") for key in keys]
    if high is not None and len(set(required)) > high:
        words = "is less than the number of `required` properties; raise it"
        raise Impossible(blamed(branch, "maxProperties").fault("maxProperties", words))
    listed = [key for named in given(branch, "properties") for key in named]
    patterns = {
        node: [
            pattern
            for pattern in node.get("patternProperties") or ()
            if is_usable(pattern, node, "patternProperties")
        ]
        for node in branch
    }
    is_open = bool(given(branch, "additionalProperties")) or low > len({*listed, *required})
    is_open = is_open or not (listed or any(patterns.values()))
    names, forms = reader.keys([one for node in branch for one in node.part("propertyNames")])
    allowed_names = set(names)

    def member(key: str) -> Value:
        if key not in allowed_names and not any(admits(f, key, reader.check_time) for f in forms):
            words = f"rules out the required property {key[:100]!r}; allow that name"
            return Value(why_empty=blamed(branch, "propertyNames").fault("propertyNames", words))
        nodes = []
        for node in branch:
            own = [node.child("properties", key)] if key in (node.get("properties") or ()) else []
            own += [
                node.child("patternProperties", pattern)
                for pattern in patterns[node]
                if is_found(parse_pattern(pattern), key, reader.check_time)
            ]
            nodes += own or node.part("additionalProperties")
        return reader.value(nodes)

    keys = dict.fromkeys([*listed, *required, *(names if is_open or not listed else ())])
    runs = groupby(keys, set(required).__contains__)
    optional = max((len(list(run)) for is_required, run in runs if not is_required), default=0)
    if optional > MAX_OPTIONAL_PROPERTIES:
        keyword = "properties" if listed else "propertyNames"
        words = (
            f"has {optional} optional properties in a row, and the limit is "
            f"{MAX_OPTIONAL_PROPERTIES}; group them in nested objects"
        )
        raise ValueError(blamed(branch, keyword).fault(keyword, words))
    forms_left = [replace(form, avoided_texts=tuple(keys)) for form in forms]
    others = list(_others(patterns, forms_left, is_open, reader))
    members = {key: member(key) for key in keys}
    return Record(members, frozenset(required), others, low, high, not is_open)


def _others(
    patterns: dict[Subschema, list[str]], forms: list[String], is_open: bool, reader: PartReader
) -> Iterator[tuple[String, Value]]:
    """The members that are not listed. Each key matches one of the patterns at most."""
    every = list(dict.fromkeys(pattern for own in patterns.values() for pattern in own))
    for chosen in [*([pattern] for pattern in every), *([[]] if is_open else [])]:
        nodes = []
        for node, own in patterns.items():
            matched = [node.child("patternProperties", one) for one in chosen if one in own]
            nodes += matched or node.part("additionalProperties")
        if any(node.schema is False for node in nodes):
            continue
        avoided = tuple(pattern for pattern in every if pattern not in chosen)
        for form in forms:
            key = replace(form, patterns=(*form.patterns, *chosen), avoided_patterns=avoided)
            fault = reader.check(key) if key.patterns or avoided else ""
            if not fault:
                yield key, reader.value(nodes)
            elif fault != MATCHES_NOTHING:
                keyword = "patternProperties" if every else "propertyNames"
                words = f"cannot be used, as {fault}; write simpler patterns"
                blamed(tuple(patterns), keyword).refuse(keyword, words)
                yield String(avoided_texts=form.avoided_texts), reader.value(nodes)
