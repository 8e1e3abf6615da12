"""Reads Qwen's XML calls, whose values take their types from the tool's schema.

<tool_call>
<function=f>
<parameter=key>
value
</parameter>
</function>
</tool_call>
"""

from caravan.chat.grammar.values import Schema, alternatives, as_json, quoted
from caravan.chat.output.layout import NAME, CallSyntax
from caravan.chat.output.parser import Reply
from caravan.chat.output.reader import Reader, Reading

_FUNCTION = "<function="
_VALUE_ENDS = ("\n</parameter>", "</parameter>")


def _read_call(reader: Reader, reply: Reply, opener: str) -> Reading[bool]:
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


def _read_value(reader: Reader, reply: Reply, types: set[str | None]) -> Reading[bool]:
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


# Qwen3-Coder often leaves out the outer tag.
QWEN_XML = CallSyntax(("<tool_call>", _FUNCTION), _read_call)
