"""The grammar of a whole reply: thinking, then calls or a constrained answer."""

import json
from dataclasses import dataclass
from typing import Literal

from caravan.chat.formats.common import ToolFormat, Tools
from caravan.chat.grammar.lark import ANY_TEXT, Lark, either
from caravan.chat.output.layout import Start
from caravan.chat.prompt.capabilities import Capabilities


@dataclass(frozen=True)
class ReplyShape:
    start: Start
    tools: Tools  # those that may be called
    parallel: bool
    answer: Literal["forbidden", "free", "constrained"]
    answer_grammar: str = ""
    thinking_budget_tokens: int | None = None


def reply_grammar(shape: ReplyShape, capabilities: Capabilities, lark: Lark) -> str:
    form = capabilities.format
    header = "" if shape.start == "answering" else lark.markup(form.answer_header)
    thinking = _thinking(shape, capabilities, lark)
    if shape.answer == "constrained" and not (thinking or header or shape.tools):
        return shape.answer_grammar
    options = []
    if shape.tools:
        opening = lark.markup(form.lead + form.trigger)
        if shape.answer == "free" and form.trigger:
            opening = _text_then_call(form, lark)
        options.append(f"{opening} {form.grammar(lark, shape.tools, shape.parallel)}")
    if shape.answer == "free":
        # Where a call has no tag, text that starts like one must be one.
        is_bare = form.syntax is not None and form.syntax.bare
        options.append(f"{header} " + (r"/[^{\s](?s:.*)/" if is_bare else ANY_TEXT))
    elif shape.answer == "constrained":
        options.append(f"{header} @answer")
    grammars = [{"name": "reply", "lark_grammar": lark.finish(f"{thinking} {either(options)}")}]
    if shape.answer == "constrained":
        grammars.append({"name": "answer", "lark_grammar": shape.answer_grammar})
    return json.dumps({"grammars": grammars})


def _text_then_call(form: ToolFormat, lark: Lark) -> str:
    options = [lark.text_through(form.trigger)]
    if tag := form.lead.rstrip():
        rest = form.lead.removeprefix(tag) + form.trigger
        options.append(f"{lark.text_through(tag)} {lark.markup(rest)}")
    return either(options)


def can_think(start: Start, capabilities: Capabilities) -> bool:
    return capabilities.tags is not None and start in ("may_think", "thinking")


def _thinking(shape: ReplyShape, capabilities: Capabilities, lark: Lark) -> str:
    tags, budget = capabilities.tags, shape.thinking_budget_tokens
    if tags is None or not can_think(shape.start, capabilities):
        return ""
    text = (
        lark.text_through(tags.close) if budget is None else lark.tokens_through(tags.close, budget)
    )
    rest = f"{text} {lark.markup(tags.gap)}"
    if shape.start == "thinking":
        return rest
    opening = lark.before_any_text(tags.open) if shape.answer == "free" else lark.markup(tags.open)
    return f"({opening} {rest})?"
