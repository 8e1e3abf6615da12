"""Reads calls in any syntax."""

import re
from dataclasses import dataclass
from functools import cache

from caravan.chat.formats.arguments.json_text import read_json_arguments, read_json_string
from caravan.chat.formats.patterns import NAME_SLOT, TAG, atoms, read_pattern, skip_pattern
from caravan.chat.formats.syntax import CallSyntax
from caravan.chat.output.layout import NAME
from caravan.chat.output.parser import ReplyBuilder
from caravan.chat.output.reader import Reader, Reading, discard

_SEPARATORS = re.compile(r"[\s,;]*")
_OBJECT_HEAD = re.compile(rf'([^{{]*)\{{.*?"(\w+)":\s*"{NAME_SLOT}".*"(\w+)":\s*', re.DOTALL)


@dataclass(frozen=True)
class _CallObject:
    """A call that is a JSON object, such as `{"name": "f", "arguments": {}}`, in any order."""

    before: str
    after: str
    name_key: str
    arguments_keys: tuple[str, ...]
    other_keys: tuple[str, ...]


def read_calls(syntax: CallSyntax, reader: Reader, reply: ReplyBuilder) -> Reading[bool]:
    """Reads the calls that come next. If there is none, nothing is read or reported."""
    for one in (syntax, *syntax.variants):
        if (yield from reader.attempt(_read_call(one, one.opening, reader, reply))):
            while (yield from _read_next_call(one, reader, reply)):
                pass
            yield from skip_pattern(reader, one.closing)
            return True
    return False


def _read_next_call(syntax: CallSyntax, reader: Reader, reply: ReplyBuilder) -> Reading[bool]:
    joint = syntax.joint or ""
    call_object = _call_object(syntax.head, syntax.tail)
    if call_object and not call_object.after and _SEPARATORS.fullmatch(joint):
        yield from reader.span(_SEPARATORS)
        joint = ""
    return (yield from reader.attempt(_read_call(syntax, joint, reader, reply)))


def _read_call(
    syntax: CallSyntax, before: str, reader: Reader, reply: ReplyBuilder
) -> Reading[bool]:
    slots: dict[str, str] = {}
    if call_object := _call_object(syntax.head, syntax.tail):
        if not (yield from read_pattern(reader, before + call_object.before, slots)):
            return False
        if not (yield from _read_object(call_object, syntax.known_only, reader, reply)):
            return False
        yield from reader.take_after_blanks("}")  # one too many is a common slip
        yield from skip_pattern(reader, call_object.after)
        return True
    if not (yield from read_pattern(reader, before + syntax.head, slots)):
        return False
    name, ends = slots[NAME_SLOT], _ends(syntax.tail + syntax.closing)
    if syntax.known_only and name not in reply.tools:
        return False
    if syntax.head.rstrip().endswith(("»", "⟧")):
        # Any word could be such a head's name, so what follows has to look like a call too.
        following = (*atoms(syntax.arguments.start)[:1], *ends)
        if not (yield from reader.attempt(reader.take_after_blanks(*following), keep=False)):
            return False
    reply.call(name)
    yield from syntax.arguments.read(reader, reply.arguments, reply.tools.get(name, {}), ends)
    yield from skip_pattern(reader, syntax.tail)
    return True


def _read_object(
    keys: _CallObject, known_only: bool, reader: Reader, reply: ReplyBuilder
) -> Reading[bool]:
    if not (yield from reader.take_after_blanks("{")):
        return False
    name = ""
    has_arguments = False
    early_arguments: list[str] = []  # those that come before the name
    while True:
        yield from reader.span(_SEPARATORS)
        if (yield from reader.peek()) != '"':
            break
        key = yield from read_json_string(reader)
        yield from reader.take_after_blanks(":")
        yield from reader.blanks()
        if key == keys.name_key and not name:
            name = yield from read_json_string(reader)
            if not name or not NAME.fullmatch(name) or (known_only and name not in reply.tools):
                return False
            reply.call(name)
            reply.arguments("".join(early_arguments))
        elif key in keys.arguments_keys and not has_arguments:
            has_arguments = True
            sink = reply.arguments if name else early_arguments.append
            yield from read_json_arguments(reader, sink)
        elif name or key in keys.other_keys:
            yield from reader.json_value(discard)
        else:
            return False
    if (yield from reader.take("}")) and name and not has_arguments:
        reply.arguments("{}")
    return bool(name)


@cache
def _call_object(head: str, tail: str) -> _CallObject | None:
    if not (found := _OBJECT_HEAD.fullmatch(head)):
        return None
    before, name_key, arguments_key = found.groups()
    others = {"type", "id", *re.findall(r'"(\w+)":', head + tail)} - {name_key, arguments_key}
    arguments_keys = (arguments_key, "arguments", "parameters")
    return _CallObject(before, tail.partition("}")[2], name_key, arguments_keys, tuple(others))


@cache
def _ends(closing: str) -> tuple[str, ...]:
    """The tags that show that a call's arguments are over."""
    return tuple(re.findall(TAG, closing))
