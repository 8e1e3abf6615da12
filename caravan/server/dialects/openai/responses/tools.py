"""Templates know only functions, so custom and namespaced tools are shown to them as such."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from caravan.chat.request import RAW_INPUT, Constraint
from caravan.server.dialects.body import json_object
from caravan.server.dialects.conversation import Name, function_tool
from caravan.server.errors import ApiError, Json

_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {RAW_INPUT: {"type": "string", "description": "The tool's raw input."}},
    "required": [RAW_INPUT],
    "additionalProperties": False,
}


class CustomFormat(Struct, omit_defaults=True):
    type: str
    syntax: str | None = None
    definition: str | None = None


class ResponsesTool(Struct, omit_defaults=True):
    """A function, a custom tool or a namespace of both. Any other type is skipped."""

    type: str
    name: Name | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    tools: "list[ResponsesTool] | None" = None

    @property
    def is_offered(self) -> bool:
        return self.type in ("function", "custom", "namespace")


class Offered(NamedTuple):
    namespace: str | None
    tool: ResponsesTool
    preface: str = ""  # a namespace's description goes with its first tool

    def as_function(self, flat: str) -> Json:
        tool = self.tool
        description = self.preface + (tool.description or "")
        if tool.type == "function":
            return function_tool(flat, description, tool.parameters, tool.strict)
        if tool.format and tool.format.definition:
            description += f"\n\nThe input must match this {tool.format.syntax} grammar:\n"
            description += tool.format.definition
        return function_tool(flat, description, _CUSTOM_PARAMETERS)

    def input_constraint(self, flat: str) -> Constraint | None:
        given, field = self.tool.format, f"tools.{flat}.format"
        if self.tool.type != "custom" or given is None or given.type == "text":
            return None
        if given.type != "grammar" or given.syntax not in ("lark", "regex") or not given.definition:
            raise ApiError("must be text, or a grammar with a definition in lark or regex", field)
        return Constraint("grammar" if given.syntax == "lark" else "regex", given.definition, field)


def flat_name(namespace: str | None, name: str) -> str:
    return name if namespace in (None, "", "functions") else f"{namespace}__{name}"


def by_flat_name(tools: list[ResponsesTool]) -> dict[str, Offered]:
    return {flat_name(o.namespace, o.tool.name or ""): o for o in _offered(tools, None)}


def custom_input(arguments: str) -> str:
    """The raw input of a custom tool, from the arguments of the function that stood for it."""
    values = json_object(arguments) or {}
    value = next(iter(values.values())) if len(values) == 1 else values.get(RAW_INPUT)
    return value if isinstance(value, str) else arguments


def _offered(tools: list[ResponsesTool], namespace: str | None) -> Iterator[Offered]:
    for tool in tools:
        if not tool.is_offered:
            continue
        if not tool.name:
            raise ApiError(f"a tool of type {tool.type} needs a name", "tools")
        if tool.type == "namespace":
            members = list(_offered(tool.tools or [], tool.name))
            if members and tool.description:
                preface = f"About all {tool.name} tools: {tool.description}\n\n"
                members[0] = members[0]._replace(preface=preface)
            yield from members
        else:
            yield Offered(namespace, tool)
