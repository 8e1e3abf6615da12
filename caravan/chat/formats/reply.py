"""Reads the shape that replies share: optional thinking, then content with calls among it."""

from dataclasses import dataclass, field

from caravan.chat.formats.call_parser import read_calls
from caravan.chat.formats.syntax import CallSyntax
from caravan.chat.output.layout import AnswerTags, Start, ThinkTags
from caravan.chat.output.parser import ReplyBuilder
from caravan.chat.output.reader import Reader, Reading


@dataclass(frozen=True)
class Layout:
    """What one reply may hold."""

    start: Start
    tags: ThinkTags | None
    calls: CallSyntax | None
    constrained: bool  # the answer follows the user's grammar, so nothing in it is a tag
    answer: AnswerTags = field(default_factory=AnswerTags)

    @property
    def openers(self) -> tuple[str, ...]:
        return self.calls.openers if self.calls else ()


def read_reply(layout: Layout, reader: Reader, reply: ReplyBuilder) -> Reading[None]:
    yield from _read_thinking(layout, reader, reply)
    called = yield from _read_beginning(layout, reader, reply)
    markers = layout.answer.ends + layout.openers if called or not layout.constrained else ()
    while marker := (yield from reader.until(markers, reply.content)):
        if marker not in layout.answer.ends:
            reader.unread(marker)
            if not (layout.calls and (yield from read_calls(layout.calls, reader, reply))):
                reply.content((yield from reader.take(marker)))
                continue
        yield from _read_beginning(layout, reader, reply)


def _read_thinking(layout: Layout, reader: Reader, reply: ReplyBuilder) -> Reading[None]:
    tags = layout.tags
    if tags is None or layout.start == "answering":
        return
    if layout.start != "thinking":
        if layout.constrained and layout.start == "thought":
            return
        openings = (tags.open, *([tags.close] if tags.may_close_only else []))
        if layout.constrained:
            opening = yield from reader.take(tags.lead + tags.open, *openings)
        else:
            opening = yield from reader.take_after_blanks(*openings)
        if not opening:
            return
        if opening == tags.close:
            reader.unread(opening)
    openers = layout.openers if tags.ends_at_call else ()
    if (end := (yield from reader.until((tags.close, *openers), reply.reasoning))) in openers:
        reader.unread(end)
    yield from reader.take(tags.gap) if layout.constrained else reader.blanks()


def _read_beginning(layout: Layout, reader: Reader, reply: ReplyBuilder) -> Reading[bool]:
    """Reads the tags and calls with which a message begins, and says whether there were calls."""
    markers = layout.answer.markers
    if layout.constrained and not layout.answer.header:
        markers = ()  # the grammar has none of them
    called = False
    while True:
        while markers and (yield from reader.take_after_blanks(*markers)):
            pass
        if not (layout.calls and (yield from read_calls(layout.calls, reader, reply))):
            return called
        called = True
