"""Checks a request's tools, and writes tools as plain text for a template that cannot."""

import json
from collections.abc import Sequence

from caravan.chat.output.layout import NAME
from caravan.chat.request import ChatError, ChatRequest, Message, Named, Tool

_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>

To call one, reply with its name and the values of its arguments, in this form:
<tool_call>
{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}
</tool_call>"""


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


def as_plain_text(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The conversation with its tools, calls and results in the text of ordinary messages."""
    plain: list[Message] = []
    follows_result = False
    for message in messages:
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if follows_result:
                plain[-1]["content"] += f"\n{result}"
            else:
                plain.append({"role": "user", "content": result})
        else:
            message = dict(message)
            calls = [
                f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
                for call in message.pop("tool_calls", ())
            ]
            plain.append(
                message | {"content": "\n".join(filter(None, [message["content"], *calls]))}
            )
        follows_result = message["role"] == "tool"
    if tools:
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        text = "\n\n".join([*system, _INSTRUCTIONS.format(tools=listed)])
        plain.insert(0, {"role": "system", "content": text})
    return plain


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
