"""The grammar of each format's calls, from just after the format's trigger.

llguidance's lexer is greedy and never backs up, so where two literals compete, neither may be the
beginning of the other.
"""

import json
import re
from typing import Any

from caravan.chat.formats.gemma import QUOTE
from caravan.chat.grammar.lark import Lark, bounds, either, quote
from caravan.chat.grammar.schemas import part_of
from caravan.chat.grammar.values import Schema, alternatives, properties

Tools = dict[str, Schema]

_CALL_ID = "/[a-zA-Z0-9]{9}/"
_ANY_XML_KEY = r"/<parameter=[^<>\n]+>\n/"
_BARE_KEY = r"[A-Za-z0-9_.$-]+"


def hermes(lark: Lark, tools: Tools, parallel: bool) -> str:
    call = f'"\\n" {_call_object(lark, tools, "arguments")} ' + lark.markup("}\n</tool_call>")
    return _series(lark, call, "\n<tool_call>", parallel)


def llama3(lark: Lark, tools: Tools, parallel: bool) -> str:
    return _series(lark, _call_object(lark, tools, "parameters") + ' "}"', "; ", parallel)


def mistral_list(lark: Lark, tools: Tools, parallel: bool) -> str:
    call_id = " ".join([quote(', "id": "'), _CALL_ID, quote('"')])
    call = f'{_call_object(lark, tools, "arguments")} ({call_id})? "}}"'
    return f'" "? "[" {_series(lark, call, ", ", parallel)} "]"'


def mistral(lark: Lark, tools: Tools, parallel: bool, *, has_id: bool = False) -> str:
    call_id = f"({lark.markup('[CALL_ID]')} {_CALL_ID})?" if has_id else ""
    calls = [
        f"{quote(name)} {call_id} {lark.markup('[ARGS]')} {lark.json(schema)}"
        for name, schema in tools.items()
    ]
    return _series(lark, either(calls), "[TOOL_CALLS]", parallel)


def harmony(lark: Lark, tools: Tools, parallel: bool) -> str:
    """A call ends the model's turn, so there is only ever one."""
    calls = []
    for name, schema in tools.items():
        headers = [
            lark.markup(f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"),
            lark.markup(f" to=functions.{name}<|channel|>commentary json<|message|>"),
        ]
        calls.append(f"{either(headers)} {lark.json(schema)}")
    return either(calls)


def qwen_xml(lark: Lark, tools: Tools, parallel: bool) -> str:
    calls = []
    for name, root in tools.items():
        for variant in _objects(root):
            parts = [quote(f"{name}>\n")]
            for key, (schema, required) in properties(variant).items():
                parameter = _xml_parameter(lark, quote(f"<parameter={key}>\n"), schema, root)
                parts.append(parameter if required else f"({parameter})?")
            if not properties(variant) and variant.get("additionalProperties") is not False:
                others = variant.get("additionalProperties", {})
                parts.append(f"({_xml_parameter(lark, _ANY_XML_KEY, others, root)})*")
            calls.append(" ".join(parts))
    call = f"{either(calls)} " + lark.markup("</function>\n</tool_call>")
    return _series(lark, call, "\n<tool_call>\n<function=", parallel)


def gemma(lark: Lark, tools: Tools, parallel: bool) -> str:
    calls = []
    for name, root in tools.items():
        values = _GemmaValues(lark, root)
        arguments = either([values.plain(variant) for variant in _objects(root)])
        calls.append(f"{quote(f'call:{name}')} {arguments}")
    return _series(lark, f"{either(calls)} {lark.markup('<tool_call|>')}", "<|tool_call>", parallel)


def _series(lark: Lark, call: str, joint: str, parallel: bool) -> str:
    call = lark.rule(call)
    return f"{call} ({lark.markup(joint)} {call})*" if parallel else call


def _call_object(lark: Lark, tools: Tools, arguments_key: str) -> str:
    """Up to the closing brace. The literals are JSON's own, so a JSON answer can compete."""
    key = " ".join(map(quote, [", ", f'"{arguments_key}"', ": "]))
    calls = [
        f"{quote(json.dumps(n, ensure_ascii=False))} {key} {lark.json(s)}" for n, s in tools.items()
    ]
    return " ".join([*map(quote, ["{", '"name"', ": "]), either(calls)])


def _objects(root: Schema) -> list[Schema]:
    return [one for one in alternatives(root, root) if one.get("type") == "object"]


def _xml_parameter(lark: Lark, opening: str, schema: Any, root: Schema) -> str:
    value = either([_xml_value(lark, one, root) for one in alternatives(schema, root)])
    return " ".join([opening, lark.rule(value), quote("\n")])


def _xml_value(lark: Lark, schema: Schema, root: Schema) -> str:
    """A value and its closing tag."""
    end = "\n</parameter>"
    if "const" in schema:
        value = schema["const"]
        return quote((value if isinstance(value, str) else json.dumps(value)) + end)
    if schema.get("type", "string") == "string":
        return lark.text_through("</parameter>", schema, lead="\n")
    return f"{lark.json(part_of(root, schema))} {quote(end)}"


class _GemmaValues:
    """Gemma's notation is JSON with bare keys, and strings between quote tokens, unescaped."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark = lark
        self._root = root
        self._quote = lark.markup(QUOTE)
        self._rules: dict[str, str] = {}

    def value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._rules:
            name = self._rules[key] = self._lark.new_name()  # named first: schemas may recurse
            options = [self.plain(one) for one in alternatives(schema, self._root)]
            self._lark.define(name, self._lark.rule(either(options)))
        return self._rules[key]

    def plain(self, schema: Schema) -> str:
        if "const" in schema:
            return self._constant(schema["const"])
        match schema.get("type"):
            case None:
                return self.value(
                    {"type": ["string", "number", "boolean", "null", "array", "object"]}
                )
            case "string":
                return f"{self._quote} {self._lark.text_through(QUOTE, schema)}"
            case "array":
                return f'"[" {self._items(schema)} "]"'
            case "object":
                return f'"{{" {self._members(schema)} "}}"'
        return self._lark.json(part_of(self._root, schema))

    def _items(self, schema: Schema) -> str:
        if isinstance(fixed := schema.get("prefixItems"), list):
            return ' "," '.join(map(self.value, fixed))
        low, high = bounds(schema, "minItems", "maxItems")
        if high == 0:
            return ""
        item = self.value(schema.get("items", {}))
        more = f'("," {item}){{{max(low - 1, 0)},{"" if high is None else high - 1}}}'
        return f"({item} {'' if high == 1 else more}){'' if low else '?'}"

    def _members(self, schema: Schema) -> str:
        listed = properties(schema)
        others = schema.get("additionalProperties", {})
        if not listed and others is not False:
            member = f"/{_BARE_KEY}:/ {self.value(others)}"
            return f'({member} ("," {member})*)?'
        # From the last key back: what may come here as the first member, and as a later one.
        first = later = '""'
        # Sorted, as the template shows keys to the model.
        for key in sorted(listed, key=str.lower, reverse=True):
            member = f"{self._key(key)} {self.value(listed[key][0])}"
            required = listed[key][1]
            first = self._lark.rule(f"{member} {later}" + ("" if required else f" | {first}"))
            later = self._lark.rule(f'("," {member}){"" if required else "?"} {later}')
        return first

    def _key(self, key: str) -> str:
        return quote(f"{key}:") if re.fullmatch(_BARE_KEY, key) else f'{self._constant(key)} ":"'

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._quote} {self._lark.text_then(value, QUOTE)}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            members = (f"{self._key(key)} {self._constant(item)}" for key, item in value.items())
            return '"{" ' + ' "," '.join(members) + ' "}"'
        return quote(json.dumps(value))
