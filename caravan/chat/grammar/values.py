"""Gives JSON types to arguments that a model writes as bare text."""

import json
from typing import Any, NoReturn

Schema = dict[str, Any]

ANY_VALUE = {"type": ["string", "number", "boolean", "null", "array", "object"]}

_MAX_VISITS = 2000  # references may loop, or multiply
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_JSON_TYPES = tuple(_TYPE_NAMES.values())


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """A schema as a list of plain ones, each with one `type` or, if it allows anything, none.

    References and unions are followed. Schemas that apply together are merged keyword by keyword,
    which is exact for those that tools use. Malformed parts allow anything.
    """
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MAX_VISITS):
        if not pending:
            return found
        node = pending.pop()
        node = dict(node) if isinstance(node, dict) else {}
        if isinstance(reference := node.pop("$ref", None), str):
            pending.append(_merge(follow(reference, root), node))
        elif isinstance(parts := node.pop("allOf", None), list) and parts:
            pending.append({**_merge(parts[0], node), "allOf": parts[1:]})
        elif isinstance(options := node.pop("anyOf", None) or node.pop("oneOf", None), list):
            pending += [_merge(option, node) for option in reversed(options)]
        elif "const" in node:
            found.append({"const": node["const"], "type": type_name(node["const"])})
        elif isinstance(values := node.pop("enum", None), list):
            found += [{"const": value, "type": type_name(value)} for value in values]
        elif isinstance(kind := node.pop("type", None), list):
            pending += [{**node, "type": one} for one in reversed(kind)]
        elif kind in _JSON_TYPES:
            found.append({**node, "type": kind})
        else:
            found.append({**node, "type": "object"} if "properties" in node else node)
    return [{}]


def properties(schema: Schema) -> dict[str, tuple[Any, bool]]:
    """The schema of each property that a plain object schema names, and whether it is required."""
    declared, listed = schema.get("properties"), schema.get("required")
    named = dict(declared) if isinstance(declared, dict) else {}
    required = [key for key in listed if isinstance(key, str)] if isinstance(listed, list) else []
    result = {key: (value, False) for key, value in named.items() if value is not False}
    return result | {key: (named.get(key, {}), True) for key in required}


def object_variants(root: Schema) -> list[Schema]:
    return [one for one in alternatives(root, root) if one.get("type") == "object"]


def property_schemas(key: str, variants: list[Schema], root: Schema) -> list[Schema]:
    """What the first of an object's variants that has this property allows in it."""
    for variant in variants:
        if isinstance(listed := variant.get("properties"), dict) and key in listed:
            return alternatives(listed[key], root)
    return [{}]


def type_name(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def as_json(text: str, types: set[str | None]) -> str:
    """Bare text as JSON. It stays a string unless it spells a value of another of `types`."""
    spelled = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        kind = type_name(json.loads(spelled, parse_constant=_refuse))
    except (ValueError, RecursionError):
        return quoted(text)
    allowed = kind in types or (kind == "integer" and "number" in types)
    return spelled if "string" not in types or (allowed and kind != "string") else quoted(text)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def follow(reference: str, root: Schema) -> Any:
    """What a `$ref` into the same schema points at; None if nothing."""
    if not (reference == "#" or reference.startswith("#/")):
        return None
    node: Any = root
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, dict) else None
    return node


def _merge(first: Any, second: Schema) -> Schema:
    if not isinstance(first, dict):
        return second
    merged = {**first, **second}
    for key, kind in (("properties", dict), ("required", list)):
        a, b = first.get(key), second.get(key)
        if isinstance(a, kind) and isinstance(b, kind):
            merged[key] = (
                {**first[key], **second[key]} if kind is dict else first[key] + second[key]
            )
    return merged
