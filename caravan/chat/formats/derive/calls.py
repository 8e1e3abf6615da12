"""Finds the syntax of a template's calls, and keeps it only if they parse back."""

import json
import re
from dataclasses import replace
from functools import partial
from typing import Any

from caravan.chat.formats.arguments.json_text import JsonArguments
from caravan.chat.formats.common import ToolFormat
from caravan.chat.formats.derive.notation import TWO_ARGUMENTS, derived_notation
from caravan.chat.formats.derive.tags import without_empty_thinking
from caravan.chat.formats.derive.turns import (
    ANSWER,
    CALL_ID,
    KEY,
    OTHER_KEY,
    OTHER_TOOL,
    TOOL,
    VALUE,
    Call,
    Turns,
    common_end,
    common_start,
    model_message,
    without_turn_end,
)
from caravan.chat.formats.patterns import ID_SLOT, INDEX_SLOT, MARKER, NAME_SLOT, TAG, fixed_start
from caravan.chat.formats.reply import Layout, read_reply
from caravan.chat.formats.syntax import CallSyntax
from caravan.chat.output.layout import AnswerTags, ThinkTags
from caravan.chat.output.parser import CallArguments, CallStart, ReplyParser

_SLOTS = {
    f"{TOOL}|{OTHER_TOOL}": NAME_SLOT,
    rf"{CALL_ID}\d": ID_SLOT,
    r'(?<=[":_])[012](?=["<])': INDEX_SLOT,
}
_CHECKED_ARGUMENTS = {KEY: f"{VALUE} 1", OTHER_KEY: {"a": [2.5, True, "b"]}}
_CHECKED_SCHEMA = {"properties": {KEY: {"type": "string"}, OTHER_KEY: {"type": "object"}}}


class CallSamples:
    """Turns that hold nothing but calls, as the model would write them."""

    def __init__(self, turns: Turns, tags: ThinkTags | None, answer: AnswerTags) -> None:
        self._turns = turns
        self._tags = tags
        self._answer = answer
        self._answer_ending = turns.written(model_message((), ANSWER)).partition(ANSWER)[2]

    def text(self, *calls: Call) -> str:
        text = without_empty_thinking(self._turns.written(model_message(calls)), self._tags)
        before, name, ending = text.rpartition(calls[-1][0])
        if self._answer_ending.strip():
            plain_ending = "" if self._answer.header else self._answer_ending
            ending = without_turn_end(ending, self._turns, plain_ending)
        else:  # the template leaves a last answer open, and perhaps a last call too
            ending = ending.rstrip().removesuffix(self._turns.after_answer())
        return before + name + ending.rstrip() if name else ""

    def pattern(self, *calls: Call) -> str:
        text = self.text(*calls)
        for sample, slot in _SLOTS.items():
            text = re.sub(sample, slot, text)
        return text

    def derived_format(self) -> ToolFormat | None:
        if not (found := derived_notation(lambda arguments: self.pattern((TOOL, arguments)))):
            return None
        lead = self._lead(found.before)
        before, after = found.before.removeprefix(lead), found.after
        if NAME_SLOT not in before:
            return None
        syntax = CallSyntax(before, found.notation, after, lead=lead)
        one = self.pattern((TOOL, TWO_ARGUMENTS))
        two = self.pattern((TOOL, TWO_ARGUMENTS), (OTHER_TOOL, TWO_ARGUMENTS))
        # Two calls differ from one by `between` and a second copy of the arguments.
        arguments = one.removeprefix(found.before).removesuffix(after)
        if len(parts := two.split(arguments)) == 3:
            syntax = _with_sections(syntax, between=parts[1])
        start = fixed_start(syntax.opening + syntax.head)
        syntax = replace(
            self._with_own_escapes(syntax),
            tail=self._with_optional_id(syntax.tail),
            triggers=_triggers(start),
            known_only=not re.search(TAG, syntax.opening + syntax.head),
        )
        return ToolFormat(found.name, syntax) if self._parses_back(syntax) else None

    def with_own_spelling(self, syntax: CallSyntax) -> CallSyntax:
        """Templates of one format differ in their escapes, and in the blanks around calls."""
        two = self.text((TOOL, {KEY: VALUE}), (OTHER_TOOL, {KEY: VALUE}))
        syntax = replace(self._with_own_escapes(syntax), lead=self._lead(two))
        last, first = syntax.tail.rpartition("\n")[2], syntax.head.partition("\n")[0]
        found = last and re.search(rf"{re.escape(last)}(\s*){re.escape(first)}", two)
        return replace(syntax, joint=found[1]) if found else syntax

    def _with_own_escapes(self, syntax: CallSyntax) -> CallSyntax:
        notation = syntax.arguments
        if isinstance(notation, JsonArguments) and "\\u00e9" in self.text((TOOL, {KEY: "é"})):
            return replace(syntax, arguments=replace(notation, is_ascii=True))
        return syntax

    def _with_optional_id(self, tail: str) -> str:
        """An id after the arguments is the client's, so the model need not write one."""
        answered = self._turns.with_results(model_message([(TOOL, {KEY: VALUE})]))
        if not (found := re.search(rf'{VALUE}"\s*\}}(,\s*"\w+":\s*"){CALL_ID}0"', answered)):
            return tail
        member = f'{found[1]}{ID_SLOT}"'
        return f"⟦{member}⟧{tail.removeprefix(member)}"

    def _lead(self, text: str) -> str:
        """The blanks, or the empty answer, with which a turn of calls begins."""
        header, ends = self._answer.header, self._answer.ends
        if header and ends and text.startswith(empty := header + ends[0] + self._answer.restart):
            return empty
        # After a role's name, as in `assistant to=f`, a blank is part of the call.
        return "" if header else text.removesuffix(text.lstrip())

    def _parses_back(self, syntax: CallSyntax) -> bool:
        calls: list[Call] = [(TOOL, _CHECKED_ARGUMENTS)]
        calls += [] if syntax.joint is None else [(OTHER_TOOL, {})]
        layout = Layout("may_think", None, syntax, constrained=False, answer=self._answer)
        schemas = dict.fromkeys((TOOL, OTHER_TOOL), _CHECKED_SCHEMA)
        parser = ReplyParser(partial(read_reply, layout), schemas)
        found: list[Any] = []
        for delta in parser.feed(self.text(*calls)) + parser.finish():
            if isinstance(delta, CallStart):
                found.append([delta.name, ""])
            elif isinstance(delta, CallArguments):
                found[-1][1] += delta.text
            else:
                return False
        try:
            return [(name, json.loads(text)) for name, text in found] == calls
        except ValueError:
            return False


def _with_sections(syntax: CallSyntax, between: str) -> CallSyntax:
    """Tells what each call has from what the calls have together, by the text between two."""
    tail = common_start(syntax.tail, between).rstrip()
    head = common_end(syntax.head, between.removeprefix(tail)).lstrip()
    if NAME_SLOT not in head:
        return syntax
    return replace(
        syntax,
        opening=syntax.head.removesuffix(head),
        head=head,
        tail=tail,
        joint=between[len(tail) : -len(head)],
        closing=syntax.tail.removeprefix(tail),
    )


def _triggers(start: str) -> tuple[str, ...]:
    """The first tag of a call's fixed start. Without one, all of it up to any JSON."""
    if tag := MARKER.match(start):
        return (tag[0],)
    text = start.partition("{")[0].strip()
    return (text,) if re.search(r"[<\[]", text) else ()
