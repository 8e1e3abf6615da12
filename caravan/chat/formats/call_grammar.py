"""Builds the grammar of calls in any syntax."""

import re
from dataclasses import dataclass

from caravan.chat.formats.patterns import NAME_SLOT, fixed_start, pattern_grammar
from caravan.chat.formats.syntax import CallSyntax
from caravan.chat.grammar.lark import Lark, either, quote
from caravan.chat.grammar.schema.shapes import Record

Tools = dict[str, list[Record]]  # the objects that each tool takes as its arguments

_JSON_LEXEME = re.compile(r'"[^"]*"|[,:] ?|.', re.DOTALL)


@dataclass(frozen=True)
class CallsGrammar:
    start: str  # the fixed text with which the first call begins
    rest: str  # the grammar of all that follows it

    def whole(self, lark: Lark) -> str:
        return f"{lark.markup(self.start)} {self.rest}"

    def after_text(self, lark: Lark, triggers: tuple[str, ...]) -> str:
        """Free text, and then the calls from one of their triggers on."""
        options = [
            f"{lark.text_through(trigger)} {lark.markup(self.start.partition(trigger)[2])}"
            for trigger in triggers
        ]
        return f"{either(options)} {self.rest}"


def calls_grammar(lark: Lark, syntax: CallSyntax, tools: Tools, parallel: bool) -> CallsGrammar:
    # A call without a trigger competes with an answer or its header, so its head is not shared.
    shared = fixed_start(syntax.head) if syntax.triggers else ""
    calls = [
        f"{_head(lark, syntax, syntax.head.removeprefix(shared).replace(NAME_SLOT, name))} "
        + syntax.arguments.grammar(lark, arguments)
        for name, arguments in tools.items()
    ]
    call = lark.rule(f"{either(calls)} {pattern_grammar(lark, syntax.tail)}")
    more = ""
    if parallel and syntax.joint is not None:
        more = f"({pattern_grammar(lark, syntax.joint + shared)} {call})*"
    start = fixed_start(syntax.opening + shared)
    varying = (syntax.opening + shared).removeprefix(start)
    rest = [pattern_grammar(lark, varying), call, more, pattern_grammar(lark, syntax.closing)]
    return CallsGrammar(start, lark.rule(" ".join(rest)))


def _head(lark: Lark, syntax: CallSyntax, head: str) -> str:
    if not syntax.triggers and head.startswith("{") and "«" not in head:
        # The literals are JSON's own, so that an answer in JSON can begin the same way.
        return " ".join(map(quote, _JSON_LEXEME.findall(head)))
    return pattern_grammar(lark, head)
