"""All that a template says about the model's replies."""

from dataclasses import dataclass, replace

from caravan.chat.formats import registry
from caravan.chat.formats.arguments.json_text import JsonArguments
from caravan.chat.formats.common import ToolFormat
from caravan.chat.formats.derive.calls import CallSamples
from caravan.chat.formats.derive.tags import derived_answer_tags, derived_think_tags, in_one_turn
from caravan.chat.formats.derive.turns import KEY, TOOL, VALUE, Turns, model_message
from caravan.chat.formats.harmony import HARMONY, HARMONY_ANSWER, HARMONY_THINKING
from caravan.chat.formats.patterns import fixed_start
from caravan.chat.output.layout import AnswerTags, ThinkTags


@dataclass(frozen=True)
class ToolSupport:
    """What a template shows."""

    tools: bool
    results: bool
    several_calls: bool


def derived_style(
    turns: Turns, source: str, shows: ToolSupport
) -> tuple[ToolFormat, ThinkTags | None, AnswerTags]:
    rendered_call = turns.history(model_message([(TOOL, {KEY: VALUE})]))
    named = registry.named_format(rendered_call) if shows.tools and shows.results else None
    if named is HARMONY:
        # A call ends the turn, unless the template shows how another follows it.
        joint = HARMONY_THINKING.close + HARMONY_THINKING.gap if shows.several_calls else None
        form = replace(HARMONY, syntax=replace(HARMONY.syntax, joint=joint))
        return form, HARMONY_THINKING, HARMONY_ANSWER
    tags = derived_think_tags(turns) or registry.mentioned_think_tags(source)
    answer = derived_answer_tags(turns, tags) or registry.mentioned_answer_tags(source)
    samples = CallSamples(turns, tags, answer)
    if named:
        form = replace(named, syntax=samples.with_own_spelling(named.syntax))
    elif native := _unnamed_format(samples, source, shows):
        form = native
    else:
        form = registry.UNRECOGNISED if shows.tools or VALUE in rendered_call else registry.GENERIC
    if answer.header:
        call_start = fixed_start(form.syntax.opening + form.syntax.head)
        tags, answer = in_one_turn(turns, tags, answer, call_start)
        if not form.shows_calls:  # the calls that we write stand inside an answer
            form = replace(form, syntax=replace(form.syntax, lead=answer.header))
    return form, tags, answer


def _unnamed_format(samples: CallSamples, source: str, shows: ToolSupport) -> ToolFormat | None:
    if not shows.results:
        return None
    if not (form := samples.derived_format()):
        is_silent = not samples.text((TOOL, {KEY: VALUE}))
        return registry.unrendered_format(source) if shows.tools and is_silent else None
    # To describe the tools ourselves, we must be able to write an example of a call.
    can_describe = isinstance(form.syntax.arguments, JsonArguments)
    return replace(form, shows_tools=shows.tools) if shows.tools or can_describe else None
