"""Gives JSON types to arguments that a model writes as bare text."""

import json
from typing import Any, NoReturn
from urllib.parse import unquote

Schema = dict[str, Any]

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
        if node.pop("nullable", None) is True:
            pending.append({"type": "null"})
        if node.get("not") == {}:
            continue
        if isinstance(reference := node.pop("$ref", None), str):
            pending.append(_merge(follow(reference, root), node))
        elif isinstance(parts := node.pop("allOf", None), list) and parts:
            pending.append({**_merge(parts[0], node), "allOf": parts[1:]})
        elif isinstance(options := node.pop("anyOf", None) or node.pop("oneOf", None), list):
            pending += [_merge(option, node) for option in reversed(options)]
        elif "const" in node:
            found.append(_of_constant(node["const"]))
        elif isinstance(values := node.pop("enum", None), list):
            found += map(_of_constant, values)
        elif isinstance(kind := node.pop("type", None), list):
            pending += [{**node, "type": one} for one in reversed(kind)]
        elif kind in _JSON_TYPES:
            found.append({**node, "type": kind})
        else:
            found.append({**node, "type": "object"} if "properties" in node else node)
    return [{}]


def constant_schema(constant: list[Any] | dict[str, Any]) -> Schema:
    """The schema that allows only this array or object."""
    if isinstance(constant, list):
        items = [{"const": item} for item in constant]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    listed = {key: {"const": value} for key, value in constant.items()}
    closed = {"required": list(listed), "additionalProperties": False}
    return {"type": "object", "properties": listed, **closed}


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
    """What an object's variants allow in this property."""
    parts = [
        listed[key]
        for variant in variants
        if isinstance(listed := variant.get("properties"), dict) and key in listed
    ]
    for variant in [] if parts else variants:
        if isinstance(patterned := variant.get("patternProperties"), dict):
            parts += patterned.values()
        if isinstance(others := variant.get("additionalProperties"), dict):
            parts.append(others)
    return alternatives({"anyOf": parts}, root) or [{}]


def item_schemas(index: int, variants: list[Schema], root: Schema) -> list[Schema]:
    """What an array's variants allow in this place."""
    parts = []
    for variant in (one for one in variants if one.get("type") == "array"):
        first, rest = variant.get("prefixItems"), variant.get("items")
        if isinstance(rest, list):
            first, rest = rest, variant.get("additionalItems")
        parts.append(first[index] if isinstance(first, list) and index < len(first) else rest)
    return alternatives({"anyOf": parts}, root) or [{}]


def narrowed(variants: list[Schema], key: str, text: str, root: Schema) -> list[Schema]:
    """The variants of a tagged union that remain once a property has been read as this JSON."""

    def allows(variant: Schema) -> bool:
        options = property_schemas(key, [variant], root)
        texts = [json.dumps(one["const"], ensure_ascii=False) for one in options if "const" in one]
        return len(texts) < len(options) or text in texts

    return (len(variants) > 1 and list(filter(allows, variants))) or variants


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
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        if not isinstance(node, dict):
            return None
        key = step.replace("~1", "/").replace("~0", "~")
        node = node.get(key, node.get(unquote(key)))
    return node


def _of_constant(value: Any) -> Schema:
    parts = constant_schema(value) if isinstance(value, list | dict) else {}
    return parts | {"const": value, "type": type_name(value)}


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
