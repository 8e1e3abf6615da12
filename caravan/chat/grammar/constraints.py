"""Turns a request's constraint into a Lark grammar, the form that llguidance reads."""

import json
import re
from typing import Any

from llguidance import gbnf_to_lark, regex_to_lark

from caravan.chat.grammar.lark_regex import regex_of
from caravan.chat.grammar.schemas import for_generation, json_grammar
from caravan.chat.request import ChatError, Constraint

MAX_SCHEMA_CHARACTERS = 500_000  # also for a list of choices, and for all constrained tools
MAX_GRAMMAR_CHARACTERS = 100_000  # also for a regular expression
MAX_GBNF_RULES = 1000

_EXPECTED = {
    "json_schema": "a JSON schema that allows some value",
    "regex": "a regular expression",
    "choice": "a list of one or more strings",
    "grammar": "a GBNF or Lark grammar",
}
# llguidance's own test takes time in the square of the blank lines, holding the interpreter's lock.
_LARK = re.compile(r"^[ \t]*(%llguidance\b|\??start[ \t]*:(?!:))", re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")


def lark_of(constraint: Constraint) -> str:
    """The grammar of the texts that meet the constraint. It is not yet known to compile."""
    value, field = constraint.value, constraint.field
    check_size(value, field)
    match constraint.kind, value:
        case "json_object", _:
            return f"start: {json_grammar({'type': 'object'})}"
        case "json_schema", dict() | True:
            return f"start: {json_grammar({} if value is True else for_generation(value))}"
        case "regex", str() if value:
            return f"start: /{regex_to_lark(value, 'dw')}/"
        case "choice", [_, *_] if all(isinstance(choice, str) for choice in value):
            return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, value))}"
        case "grammar", str() if value.strip():
            text = value.removeprefix("\ufeff").replace("\r\n", "\n")
            return text if _LARK.search(text) else _from_gbnf(text, field)
    raise ChatError(f"{field} must be {_EXPECTED[constraint.kind]}", field)


def pattern_of(constraint: Constraint) -> str:
    """A regular expression or a Lark grammar as the `pattern` of a string in a schema."""
    text = constraint.value
    check_size(text, constraint.field)
    if constraint.kind == "grammar":
        text = regex_of(text.removeprefix("\ufeff"))
    return f"^(?:{text})$"


def check_size(value: Any, field: str) -> None:
    is_text = isinstance(value, str)
    limit = MAX_GRAMMAR_CHARACTERS if is_text else MAX_SCHEMA_CHARACTERS
    try:
        text = value if is_text else json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (ValueError, RecursionError):
        raise ChatError(
            f"{field} is nested too deeply, or holds invalid Unicode or a non-finite number", field
        ) from None
    if len(text) > limit:
        raise ChatError(f"{field} has {len(text)} characters; the limit is {limit}", field)


def _from_gbnf(text: str, field: str) -> str:
    try:
        rules = gbnf_to_lark.GrammarParser().parse(_ESCAPE.sub(_plain_escape, text))
        if len(rules) > MAX_GBNF_RULES:  # resolving them takes quadratic time
            raise ValueError(f"it has {len(rules)} rules; the limit is {MAX_GBNF_RULES}")
        # Lark has fewer names: `start` is taken, and `a-b`, `a_b` and `aB` would become one.
        names = {name: name if name == "root" else f"rule_{i}" for i, name in enumerate(rules)}
        pending: list[gbnf_to_lark.ASTNode] = list(rules.values())
        while pending:
            node = pending.pop()
            pending += node.children()
            if isinstance(node, gbnf_to_lark.RuleNode | gbnf_to_lark.RuleRefNode):
                if node.name not in names:
                    raise ValueError(f"the rule {node.name!r} is not defined")
                node.name = names[node.name]
            elif isinstance(node, gbnf_to_lark.RegexNode) and node.rx == ".":
                node.rx = "(?s:.)"  # GBNF's dot matches a newline too
        rules = {rule.name: rule for rule in rules.values()}
        gbnf_to_lark.resolve(rules)
        start = rules["start"]
        if not start.alternatives.is_terminal():
            return "\n".join(map(str, rules.values()))
        # Lark's lexer is greedy, so `word "s"` would never end. One terminal has no such seams.
        start.name = "START"
        return "\n".join(["start: START", *map(str, rules.values())])
    except Exception as error:  # the converter raises bare Exceptions
        raise ChatError(
            f"{field} cannot be read as GBNF or Lark: {str(error)[:300]}", field
        ) from None


def _plain_escape(escape: re.Match[str]) -> str:
    """The converter drops the leading zeros of Unicode escapes, which breaks them."""
    digits = escape[1] or escape[2]
    if digits is None:
        return escape[0]
    code = int(digits, 16)
    return f"\\x{code:02x}" if code < 0x80 else chr(code)
