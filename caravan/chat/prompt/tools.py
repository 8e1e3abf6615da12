"""Checks a request's tools, and writes tools as plain text for a template that cannot."""

import json
from collections.abc import Sequence
from typing import Any

from caravan.chat.formats.call_writer import write_calls
from caravan.chat.formats.syntax import CallSyntax
from caravan.chat.grammar.values import alternatives, object_variants, properties
from caravan.chat.output.layout import NAME
from caravan.chat.request import ChatError, ChatRequest, Message, Named, Tool

_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>

To call one, reply with its name and the values of its arguments, in this form:
{example}"""
_MAX_LISTED_VARIANTS = 64  # listing takes time in the square of their number
_EXAMPLE = {"name": "function_name", "arguments": {"argument_name": "value"}}


def offered_tools(request: ChatRequest) -> list[Tool]:
    """The tools that the model is shown, each with every key that templates read."""
    tools = [_complete(tool, f"tools[{index}]") for index, tool in enumerate(request.tools or ())]
    names = [tool["function"]["name"] for tool in tools]
    if len(set(names)) < len(names):
        raise ChatError("two tools have the same name", "tools")
    choice = request.tool_choice
    if isinstance(choice, Named) and choice.name not in names:
        raise ChatError(
            f"tool_choice names {choice.name[:100]!r}, which is not in tools", "tool_choice"
        )
    if choice == "required" and not tools:
        raise ChatError("tool_choice requires a call, but there are no tools", "tool_choice")
    return [] if choice == "none" else tools


def simplified(tool: Tool) -> Tool:
    """The tool for a template that fails on its schema, as many do on a union or a missing keyword.

    Each parameter gets one type, and its own schema as its description.
    """
    schema = tool["function"]["parameters"]
    listed, required = {}, []
    for key, (part, is_required) in properties(schema).items():
        kinds = [one.get("type") for one in alternatives(part, schema)]
        kind = next((kind for kind in kinds if kind not in (None, "null")), "string")
        listed[key] = {"type": kind, "description": json.dumps(part, ensure_ascii=False)}
        listed[key] |= {"additionalProperties": {}} if kind == "object" else {}
        required += [key] if is_required else []
    parameters = {"type": "object", "properties": listed, "required": required}
    return tool | {"function": tool["function"] | {"parameters": parameters}}


def with_listed_properties(tool: Tool) -> Tool:
    """The tool for a template that reads only `properties`, if a union or a reference has them."""
    schema = tool["function"]["parameters"]
    objects = [] if "properties" in schema else object_variants(schema)
    variants = list(map(properties, objects)) if len(objects) <= _MAX_LISTED_VARIANTS else []
    listed: dict[str, list[Any]] = {}
    for variant in variants:
        for key, (part, _) in variant.items():
            if part not in listed.setdefault(key, []):
                listed[key].append(part)
    if not listed:
        return tool
    parameters = schema | {
        "properties": {k: v[0] if len(v) == 1 else {"anyOf": v} for k, v in listed.items()},
        "required": [k for k in listed if all(k in one and one[k][1] for one in variants)],
    }
    return tool | {"function": tool["function"] | {"parameters": parameters}}


def with_calls_as_text(messages: Sequence[Message], syntax: CallSyntax) -> list[Message]:
    plain = []
    for given in messages:
        message = dict(given)
        calls = write_calls(syntax, [call["function"] for call in message.pop("tool_calls", ())])
        plain.append(message | {"content": "\n".join(filter(None, [message["content"], calls]))})
    return plain


def with_results_as_text(messages: Sequence[Message], only_lone: bool = False) -> list[Message]:
    """Tools' results as user messages. A lone one follows no call, as when a history is cut."""
    plain: list[Message] = []
    follows_result = follows_call = False
    for message in messages:
        if message["role"] in ("user", "assistant"):
            follows_call = "tool_calls" in message
        is_changed = message["role"] == "tool" and not (only_lone and follows_call)
        if is_changed:
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if follows_result:
                plain[-1]["content"] += f"\n{result}"
            else:
                plain.append({"role": "user", "content": result})
        else:
            plain.append(message)
        follows_result = is_changed
    return plain


def with_tools_as_text(
    messages: Sequence[Message], tools: Sequence[Tool], syntax: CallSyntax
) -> list[Message]:
    """The conversation with a system message that describes the tools, and how to call one."""
    rest = list(messages)
    system = [rest.pop(0)["content"]] if rest[0]["role"] == "system" else []
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    instructions = _INSTRUCTIONS.format(tools=listed, example=write_calls(syntax, [_EXAMPLE]))
    return [{"role": "system", "content": "\n\n".join([*system, instructions])}, *rest]


def _complete(tool: Tool, field: str) -> Tool:
    function = tool["function"]
    name = function["name"]
    if not name or not NAME.fullmatch(name):
        raise ChatError(f"the name of {field} must be letters, digits and _ - . : /", field)
    given = function.get("parameters") or {}
    parameters = {key: value for key, value in given.items() if value is not None}
    if parameters.get("type", "object") != "object":
        raise ChatError(f"the parameters of {field} must be the JSON schema of an object", field)
    if "type" not in parameters:
        parameters = {"type": "object", **(parameters or {"properties": {}})}
    description = function.get("description") or ""
    completed = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": completed}
