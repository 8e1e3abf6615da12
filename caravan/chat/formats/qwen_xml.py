"""Qwen's XML calls, whose values take their types from the tool's schema.

<tool_call>
<function=f>
<parameter=key>
value
</parameter>
</function>
</tool_call>
"""

import json
from typing import Any

from caravan.chat.formats.common import ToolFormat, Tools, object_variants, series
from caravan.chat.grammar.lark import Lark, either, quote
from caravan.chat.grammar.schemas import part_of
from caravan.chat.grammar.values import Schema, alternatives, as_json, properties, quoted
from caravan.chat.output.layout import NAME, CallSyntax
from caravan.chat.output.parser import ReplyBuilder
from caravan.chat.output.reader import Reader, Reading

_FUNCTION = "<function="
_ANY_KEY = r"/<parameter=[^<>\n]+>\n/"
_VALUE_ENDS = ("\n</parameter>", "</parameter>")


def _read_call(reader: Reader, reply: ReplyBuilder, opener: str) -> Reading[bool]:
    if opener != _FUNCTION:
        yield from reader.blanks()
        if not (yield from reader.take(_FUNCTION)):
            return False
    name = yield from reader.span(NAME)
    if not name or not (yield from reader.take(">")):
        return False
    if opener == _FUNCTION and name not in reply.tools:
        return False
    reply.call(name)
    reply.arguments("{")
    schema = reply.tools.get(name, {})
    variants = alternatives(schema, schema)
    separator = ""
    yield from reader.blanks()
    while (yield from reader.take("<parameter=")):
        parts: list[str] = []
        if not (yield from reader.until((">",), parts.append)):
            return True
        key = "".join(parts)
        reply.arguments(f"{separator}{quoted(key)}: ")
        separator = ", "
        if not (yield from _read_value(reader, reply, _types_of(key, variants, schema))):
            return True  # cut short: the arguments must not look complete
        yield from reader.blanks()
    if (yield from reader.take("</function>", "</tool_call>")):
        reply.arguments("}")
    yield from reader.blanks()
    yield from reader.take("</tool_call>")
    return True


def _read_value(reader: Reader, reply: ReplyBuilder, types: set[str | None]) -> Reading[bool]:
    yield from reader.take("\n")
    if types == {"string"}:
        reply.arguments('"')
        end = yield from reader.until(_VALUE_ENDS, lambda text: reply.arguments(quoted(text)[1:-1]))
        reply.arguments('"' if end else "")
        return bool(end)
    parts: list[str] = []
    if not types & {"string", None}:
        yield from reader.json_value(parts.append)  # its strings may hold the closing tag
    end = yield from reader.until(_VALUE_ENDS, parts.append)
    reply.arguments(as_json("".join(parts), types))
    return bool(end)


def _types_of(key: str, variants: list[Schema], root: Schema) -> set[str | None]:
    """What the first variant of the tool's schema that has this parameter allows in it."""
    for variant in variants:
        if isinstance(listed := variant.get("properties"), dict) and key in listed:
            return {one.get("type") for one in alternatives(listed[key], root)}
    return {None}


def _grammar(lark: Lark, tools: Tools, parallel: bool) -> str:
    calls = []
    for name, root in tools.items():
        for variant in object_variants(root):
            parts = [quote(f"{name}>\n")]
            for key, (schema, required) in properties(variant).items():
                parameter = _parameter(lark, quote(f"<parameter={key}>\n"), schema, root)
                parts.append(parameter if required else f"({parameter})?")
            if not properties(variant) and variant.get("additionalProperties") is not False:
                others = variant.get("additionalProperties", {})
                parts.append(f"({_parameter(lark, _ANY_KEY, others, root)})*")
            calls.append(" ".join(parts))
    call = f"{either(calls)} " + lark.markup("</function>\n</tool_call>")
    return series(lark, call, "\n<tool_call>\n<function=", parallel)


def _parameter(lark: Lark, opening: str, schema: Any, root: Schema) -> str:
    value = either([_value(lark, one, root) for one in alternatives(schema, root)])
    return " ".join([opening, lark.rule(value), quote("\n")])


def _value(lark: Lark, schema: Schema, root: Schema) -> str:
    """A value and its closing tag."""
    end = "\n</parameter>"
    if "const" in schema:
        value = schema["const"]
        return quote((value if isinstance(value, str) else json.dumps(value)) + end)
    if schema.get("type", "string") == "string":
        return lark.text_through("</parameter>", schema, lead="\n")
    return f"{lark.json(part_of(root, schema))} {quote(end)}"


QWEN_XML = ToolFormat(
    "qwen-xml",
    r"<tool_call>\s*<function=probe_tool>\s*<parameter=probe_key>",
    CallSyntax(("<tool_call>", _FUNCTION), _read_call),  # Qwen3-Coder often leaves out the first
    _grammar,
    trigger=_FUNCTION,
    lead="<tool_call>\n",
    markers="</tool_call>",
)
