"""Turns a request's constraint or tools into Lark, the form that llguidance reads."""

import json
import re
from functools import partial
from typing import TYPE_CHECKING, Any

from llguidance import regex_to_lark

from caravan.chat.grammar.gbnf.parser import parse_gbnf
from caravan.chat.grammar.gbnf.writer import gbnf_grammar
from caravan.chat.grammar.json_rules import JsonRules
from caravan.chat.grammar.lark import Lark
from caravan.chat.grammar.lark_regex import regex_of
from caravan.chat.grammar.schema.nodes import COMBINERS, PLAIN_KEYWORDS
from caravan.chat.grammar.schema.reader import read_schema
from caravan.chat.grammar.schema.shapes import ANY_OBJECT, Numeric, Record, String, Value
from caravan.chat.grammar.trial import CpuBudget, GrammarTrials
from caravan.chat.grammar.values import Schema
from caravan.chat.request import RAW_INPUT, ChatError, Constraint
from caravan.chat.tokenizer import PromptTokenizer

if TYPE_CHECKING:
    from caravan.llama.vocabulary import Vocabulary

MAX_SCHEMA_CHARACTERS = 500_000  # also for a list of choices, and for all constrained tools
MAX_GRAMMAR_CHARACTERS = 100_000  # also for a regular expression

_EXPECTED = {
    "json_schema": "a JSON schema that allows some value",
    "regex": "a regular expression",
    "choice": "a list of one or more strings",
    "grammar": "a GBNF or Lark grammar",
}
# llguidance's own test takes time in the square of the blank lines, holding the interpreter's lock.
_LARK = re.compile(r"^[ \t]*(%llguidance\b|\??start[ \t]*:(?!:))", re.MULTILINE)
_GBNF = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)


class GrammarBuilder:
    """Builds one request's grammar, whose parts share a budget.

    Its methods raise ValueError with a cause.
    """

    def __init__(
        self, vocabulary: "Vocabulary", tokenizer: PromptTokenizer, trials: GrammarTrials
    ) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer
        self._trials = trials
        self._budget = CpuBudget()
        self._faults: dict[String | Numeric, str] = {}

    def new_lark(self) -> Lark:
        return Lark(self._tokenizer, self._budget)

    def checked(self, grammar: str) -> str:
        """The grammar, once it is known to compile."""
        self._trials.check(grammar, self._budget)
        return grammar

    def answer(self, constraint: Constraint) -> str:
        """The grammar of the texts that meet the constraint."""
        return self.checked(self._untried(constraint))

    def arguments(self, schema: Schema, is_strict: bool) -> list[Record]:
        """The objects that a tool's schema allows as its arguments.

        Unless `is_strict`, a keyword that cannot be enforced is ignored.
        """
        keywords = schema.keys() & {*PLAIN_KEYWORDS, *COMBINERS}
        if keywords == {"type", "properties"} and schema["properties"] == {}:
            return [Record({})]  # how a function without parameters is written
        value = read_schema(schema, is_strict, self._fault, self._budget.check)
        return [shape for shape in value.shapes if isinstance(shape, Record)]

    def raw_input(self, constraint: Constraint) -> list[Record]:
        """The arguments of a custom tool, whose one string follows a regex or a Lark grammar."""
        regex = constraint.value
        check_size(regex, constraint.field)
        if constraint.kind == "regex":
            self.answer(constraint)  # alone, where a stray bracket has nothing to pair with
        else:
            regex = regex_of(regex.removeprefix("\ufeff"))
        text = Value([String(regex=f"(?:{regex})")])
        self.checked(self._json(text))
        return [Record({RAW_INPUT: text}, frozenset([RAW_INPUT]))]

    def _untried(self, constraint: Constraint) -> str:
        value, field = constraint.value, constraint.field
        check_size(value, field)
        match constraint.kind, value:
            case "json_object", _:
                return self._json(Value([ANY_OBJECT]))
            case "json_schema", dict() | True:
                return self._json(read_schema(value, True, self._fault, self._budget.check))
            case "regex", str() if value:
                return f"start: /{regex_to_lark(value, 'dw')}/"
            case "choice", [_, *_] if all(isinstance(choice, str) for choice in value):
                return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, value))}"
            case "grammar", str() if value.strip():
                text = value.removeprefix("\ufeff").replace("\r\n", "\n")
                is_lark = _LARK.search(text) and not _GBNF.search(text)
                return text if is_lark else self._from_gbnf(text, field)
        raise ChatError(f"{field} must be {_EXPECTED[constraint.kind]}", field)

    def _json(self, value: Value) -> str:
        lark = self.new_lark()
        return lark.finish(JsonRules(lark).value(value))

    def _fault(self, shape: String | Numeric) -> str:
        if shape not in self._faults:
            self._faults[shape] = self._trials.fault(self._json(Value([shape])), self._budget)
        return self._faults[shape]

    def _from_gbnf(self, text: str, field: str) -> str:
        vocabulary = self._vocabulary
        try:
            rules = parse_gbnf(text, partial(vocabulary.tokenize, parse_special=True))
        except ValueError as error:
            raise ChatError(f"{field} cannot be read as GBNF or Lark: {error}", field) from None
        return gbnf_grammar(rules, self.new_lark(), vocabulary.size, vocabulary.end_tokens)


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
