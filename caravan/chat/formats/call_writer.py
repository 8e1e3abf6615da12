"""Writes calls for a template that cannot. Their arguments are JSON or Python's."""

import json
from collections.abc import Sequence
from typing import Any

from caravan.chat.formats.arguments.literals import LiteralArguments
from caravan.chat.formats.patterns import filled
from caravan.chat.formats.syntax import CallSyntax


def write_calls(syntax: CallSyntax, functions: Sequence[dict[str, Any]]) -> str:
    calls = [
        filled(syntax.head, function["name"], index)
        + _arguments(syntax, function["arguments"])
        + filled(syntax.tail, function["name"], index)
        for index, function in enumerate(functions)
    ]
    return syntax.opening + (syntax.joint or "").join(calls) + syntax.closing if calls else ""


def _arguments(syntax: CallSyntax, arguments: dict[str, Any]) -> str:
    if not isinstance(notation := syntax.arguments, LiteralArguments):
        return json.dumps(arguments, ensure_ascii=False)
    members = [
        key
        + notation.assign
        + (json.dumps(v, ensure_ascii=False) if isinstance(v, str) else repr(v))
        for key, v in arguments.items()
    ]
    return notation.comma.join(members) + notation.closer
