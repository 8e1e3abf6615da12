"""Gives `llama-server` a grammar without blanks, so that it writes compact JSON as Caravan does.

Its own grammar for a schema lets the model indent, which takes more tokens.
"""

import json
from dataclasses import replace
from typing import Any

from caravan.cli.bench.workloads import Workload

_CHARACTER = r"""([^"\\\x7F\x00-\x1F] | [\\] (["\\bfnrt] | "u" [0-9a-fA-F]{4}))"""


def with_compact_json(workload: Workload) -> Workload:
    conversations = tuple(
        replace(one, grammar=f"root ::= {_gbnf(one.schema)}") if one.schema else one
        for one in workload.conversations
    )
    return replace(workload, conversations=conversations)


def _gbnf(schema: dict[str, Any]) -> str:
    """Only for what the workloads' schemas use."""
    match schema:
        case {"properties": properties}:
            members = (f'{_text(name)} ":" {_gbnf(value)}' for name, value in properties.items())
            return '"{" ' + ' "," '.join(members) + ' "}"'
        case {"enum": values}:
            return f"({' | '.join(map(_text, values))})"
        case {"type": "string", "maxLength": most}:
            return f'["] {_CHARACTER}{{0,{most}}} ["]'
        case {"type": "integer", "minimum": 0, "maximum": most} if set(str(most)) == {"9"}:
            return f'("0" | [1-9] [0-9]{{0,{len(str(most)) - 1}}})'
        case {"type": "boolean"}:
            return '("true" | "false")'
    raise ValueError(f"no grammar is written for {schema}")


def _text(value: str) -> str:
    """A literal for this JSON string, quotes included."""
    return json.dumps(json.dumps(value))
