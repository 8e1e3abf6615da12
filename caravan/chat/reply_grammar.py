"""The grammar of a whole reply: thinking, then calls or a constrained answer."""

import json
from dataclasses import dataclass
from typing import Literal

from caravan.chat.formats.call_grammar import CallsGrammar, Tools
from caravan.chat.formats.patterns import MARKER
from caravan.chat.grammar.lark import ANY_TEXT, Lark, either
from caravan.chat.output.layout import AnswerTags, Start
from caravan.chat.prompt.capabilities import Capabilities

# Templates differ in the blanks before a call, even within one format.
_BLANKS = '("\\n" | " "){0,2}'


@dataclass(frozen=True)
class ReplyShape:
    start: Start
    tools: Tools  # those that may be called
    parallel: bool
    answer: Literal["forbidden", "free", "constrained"]
    answer_grammar: str = ""
    thinking_budget_tokens: int | None = None
    thinking_budget_message: str = ""


def reply_grammar(shape: ReplyShape, capabilities: Capabilities, lark: Lark) -> str:
    form, answer = capabilities.format, capabilities.answer
    header = "" if shape.start == "answering" else lark.markup(answer.header)
    thinking = _thinking(shape, capabilities, lark)
    if shape.answer == "constrained" and not (thinking or header or shape.tools):
        return shape.answer_grammar
    gap = capabilities.tags.gap if capabilities.tags else ""
    calls = form.grammar(lark, form.syntax, shape.tools, shape.parallel) if shape.tools else None
    options = []
    if shape.answer != "forbidden":
        text = f"{header} @answer"
        if shape.answer == "free":
            text = _free_answer(shape, capabilities, calls, lark)
        # Free text can begin with the gap's blanks, or do without them.
        needed = gap.strip() if shape.answer == "free" and form.syntax.triggers else gap
        options.append(f"{_after_thinking(shape, thinking, lark.markup(needed))} {text}")
    # In a free answer without a header, calls with a trigger are already allowed after any text.
    if calls and (shape.answer != "free" or answer.header or not form.syntax.triggers):
        blanks = "" if gap.strip() else _BLANKS
        before = _after_thinking(shape, thinking, f"{lark.markup(gap.strip())} {blanks}")
        lead = _BLANKS if form.syntax.lead.isspace() else lark.optional(form.syntax.lead)
        if shape.start == "answering" and answer.header:
            lead = lark.markup(answer.bridge)
        options.append(f"{before} {lead} {calls.whole(lark)}")
    grammars = [{"name": "reply", "lark_grammar": lark.finish(either(options))}]
    if shape.answer == "constrained":
        grammars.append({"name": "answer", "lark_grammar": shape.answer_grammar})
    return json.dumps({"grammars": grammars})


def _free_answer(
    shape: ReplyShape, capabilities: Capabilities, calls: CallsGrammar | None, lark: Lark
) -> str:
    """Any text, which calls may follow."""
    answer, triggers = capabilities.answer, capabilities.format.syntax.triggers
    # Where a call has no tag, text that starts like one must be one.
    is_bare = not triggers and not answer.header
    texts = [r"/[^{\s](?s:.*)/" if is_bare else ANY_TEXT]
    if calls and triggers:
        texts.append(calls.after_text(lark, triggers))
    texts += _closed_answers(answer, calls, lark)
    headers = [lark.markup(one) for one in (answer.header, *answer.other_headers)]
    needs_header = answer.header and shape.start != "answering"
    return f"{either(headers) if needs_header else ''} {either(texts)}"


def _closed_answers(answer: AnswerTags, calls: CallsGrammar | None, lark: Lark) -> list[str]:
    def through(markup: str) -> str:
        # Endings that begin with the same marker must share the lexeme that looks for it.
        first = found[0] if (found := MARKER.match(markup)) else markup
        return f"{lark.text_through(first)} {lark.markup(markup.removeprefix(first))}"

    # Without a footer, the marker that would lead to calls may end the answer too.
    ending = answer.footer or (answer.ends[0] if answer.bridge and answer.ends else "")
    options = [through(ending)] if ending else []
    if calls and answer.bridge:
        options.append(f"{through(answer.bridge)} {calls.whole(lark)}")
    return options


def can_think(start: Start, capabilities: Capabilities) -> bool:
    return capabilities.tags is not None and start in ("may_think", "thinking")


def _thinking(shape: ReplyShape, capabilities: Capabilities, lark: Lark) -> str:
    tags, budget = capabilities.tags, shape.thinking_budget_tokens
    if tags is None or not can_think(shape.start, capabilities):
        return ""
    if budget is None:
        text = lark.text_through(tags.close)
    else:
        text = lark.tokens_through(tags.close, budget, shape.thinking_budget_message)
    if shape.start == "thinking":
        return text
    skipped = f" | {lark.markup(tags.close)}" if tags.may_close_only else ""
    if shape.answer == "free" and not capabilities.answer.header:
        return f"{lark.before_any_text(tags.open, tags.lead)} {text}" + skipped
    return f"{lark.optional(tags.lead)} {lark.markup(tags.open)} {text}" + skipped


def _after_thinking(shape: ReplyShape, thinking: str, gap: str) -> str:
    """Thinking and its gap, which the model may skip unless the prompt has opened it."""
    return f"(({thinking}) {gap}){'' if shape.start == 'thinking' else '?'}" if thinking else ""
