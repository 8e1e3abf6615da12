"""Turns a request's constraint into a grammar in llguidance's form."""

import json
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from caravan.deploy.chat.request import ChatError, Constraint

__all__ = ["MAX_GRAMMAR_CHARACTERS", "Constraint", "json_grammar", "lark_of"]

MAX_GRAMMAR_CHARACTERS = 500_000

# With one spelling for each document, keys and punctuation are forced text, and a model has no
# blanks to loop on. This is the spelling of `json.dumps`, which models know best.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def lark_of(constraint: Constraint) -> str:
    """The Lark grammar of the texts that meet the constraint. It is not yet known to compile."""
    value, field = constraint.value, constraint.field
    if len(json.dumps(value)) > MAX_GRAMMAR_CHARACTERS:
        raise ChatError(f"{field} is over the limit of {MAX_GRAMMAR_CHARACTERS} characters", field)
    match constraint.kind, value:
        case "json_object", _:
            return f"start: {json_grammar({'type': 'object'})}"
        case "json_schema", dict() | True:
            return f"start: {json_grammar({} if value is True else value)}"
        case "regex", str() if value:
            return f"start: /{regex_to_lark(value, 'dw')}/"
        case "choice", [_, *_] if all(isinstance(choice, str) for choice in value):
            return f"start: CHOICE\nCHOICE: {' | '.join(json.dumps(c, ensure_ascii=False) for c in value)}"
        case "grammar", str() if value.strip():
            try:
                return any_to_lark(value)
            except Exception as error:
                raise ChatError(f"{field} is neither GBNF nor Lark: {error}", field) from None
    expected = {"json_schema": "a JSON schema", "choice": "a list of one or more strings"}
    raise ChatError(f"{field} must be {expected.get(constraint.kind, 'text')}", field)


def json_grammar(schema: dict[str, Any], *, lenient: bool = False) -> str:
    options = {**_JSON_STYLE, "lenient": lenient}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"
