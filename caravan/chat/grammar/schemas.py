"""Turns a JSON schema into a piece of Lark grammar."""

import json
from collections.abc import Iterator
from typing import Any

from caravan.chat.grammar.values import Schema, follow, properties

# With one spelling for each document, keys and punctuation are forced text, and a model has no
# blanks to loop on. This is the spelling of `json.dumps`, which models know best.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OPTIONS = "x-guidance"
_FORMATS = (
    *("date-time", "date", "time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
_COMBINERS = frozenset({"$ref", "allOf", "anyOf", "oneOf"})
_OPENERS = frozenset({"additionalProperties", "patternProperties", "minProperties"})


def json_grammar(schema: Schema) -> str:
    options = _STYLE | schema.get(_OPTIONS, {})
    return f"%json {json.dumps(schema | {_OPTIONS: options})}"


def in_style(schema: Schema, comma: str, colon: str, is_ascii: bool) -> Schema:
    """The schema for JSON with these separators. A line break in one allows any indentation."""
    style: dict[str, Any] = {"item_separator": comma, "key_separator": colon}
    if "\n" in comma:
        style = {"item_separator": ",", "key_separator": ":", "whitespace_flexible": True}
    if is_ascii:
        style["json_allow_general_unicode_escapes"] = True
    return schema | {_OPTIONS: schema.get(_OPTIONS, {}) | style}


def part_of(root: Schema, part: Schema) -> Schema:
    """A part of a schema as a schema of its own, with its references still valid."""
    part = part | {_OPTIONS: root.get(_OPTIONS, {})}
    if '"$ref"' not in json.dumps(part):
        return part
    whole = json.dumps({**part, "$defs": {"root": root}})
    moved: Schema = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return moved


def for_generation(schema: Schema) -> Schema:
    """A copy in which an object that lists properties gets no others, unless it asks for them.

    JSON Schema allows others by default, and a small model then invents them without end.
    """
    copy: Schema = json.loads(json.dumps(schema))
    nodes = list(_subschemas(copy))
    for node in nodes:
        # Go and Pydantic write a keyword that they leave unset as null.
        for keyword in [key for key, value in node.items() if value is None and key != "const"]:
            del node[keyword]
    if _is_endless(copy):
        raise ValueError("it must contain itself, so no value of it ever ends")
    can_close = not any(map(_combines_objects, nodes))
    for node in nodes:
        if node.get("format") not in _FORMATS:
            node.pop("format", None)  # such as int32 or path: a note, not a rule
        node.pop(_OPTIONS, None)
        listed = node.get("properties")
        if can_close and isinstance(listed, dict) and listed and not node.keys() & _OPENERS:
            node["additionalProperties"] = not properties(node).keys() <= listed.keys()
    return copy


def for_arguments(schema: Schema, *, strict: bool, patterns: bool) -> Schema:
    """Unless `strict`, keywords that cannot be enforced are ignored instead of being an error."""
    copy = for_generation(schema)
    if copy.get("properties") == {} and not copy.keys() & {*_OPENERS, *_COMBINERS, "required"}:
        copy["additionalProperties"] = False
    if not patterns:
        for node in _subschemas(copy):
            node.pop("pattern", None)
    return copy | {_OPTIONS: {"lenient": not strict}}


def _is_endless(root: Schema) -> bool:
    """llguidance accepts such a schema, and the model then writes until it is cut off."""
    finite: set[str] = set()  # references known to have a value that ends
    visited: set[str] = set()

    def ends(node: Any) -> bool:
        if not isinstance(node, dict):
            return True
        if isinstance(reference := node.get("$ref"), str) and reference not in finite:
            if reference in visited:
                return False
            visited.add(reference)
            if not ends(follow(reference, root)):
                return False
            finite.add(reference)
        needed = list(node["allOf"]) if isinstance(node.get("allOf"), list) else []
        if node.get("type") == "object":
            needed += [value for value, required in properties(node).values() if required]
        elif node.get("type") == "array" and node.get("minItems") and "prefixItems" not in node:
            needed.append(node.get("items"))
        options = node.get("anyOf") or node.get("oneOf")
        return all(map(ends, needed)) and (not isinstance(options, list) or any(map(ends, options)))

    known = -1
    while known < len(finite):
        known = len(finite)
        visited.clear()
        if ends(root):
            return False
    return True


def _combines_objects(node: Schema) -> bool:
    """Whether closing one object could change what another schema means."""
    parts = node.get("allOf")
    return (
        "oneOf" in node
        or (isinstance(parts, list) and len(parts) > 1)
        or bool(node.keys() & _COMBINERS and node.keys() & {"properties", "required", *_OPENERS})
    )


def _subschemas(schema: Schema) -> Iterator[Schema]:
    pending: list[Any] = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            yield node
            for key in ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"):
                pending.append(node.get(key))
            for key in ("properties", "patternProperties", "$defs", "definitions"):
                if isinstance(node.get(key), dict):
                    pending += node[key].values()
