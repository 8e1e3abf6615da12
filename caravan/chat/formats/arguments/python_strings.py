"""Strings between Python's quotes."""

import re
import sys

from caravan.chat.formats.arguments.notation import escaping
from caravan.chat.grammar.expressions import quantifier
from caravan.chat.grammar.json_rules import JsonRules
from caravan.chat.grammar.lark import Lark, either, quote
from caravan.chat.grammar.schema.shapes import String
from caravan.chat.grammar.values import quoted
from caravan.chat.output.reader import Reader, Reading, Sink, discard

_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "/": "/"}
_ESCAPES |= {same: same for same in "\\'\""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
# A custom tool's regex with any of these may allow a quote or a backslash.
_MAY_NEED_ESCAPES = re.compile(r"""[.'"\\]|\[\^""")
_KEYWORD = re.compile(r"[\w.$-]*")


def read_python_string(reader: Reader, sink: Sink, is_argument: bool) -> Reading[bool]:
    """Passes a string on as JSON, if one comes next.

    Templates write an argument without escaping it, and models learn that. So a quote ends an
    argument only where the call can go on.
    """
    if not (mark := (yield from reader.take("'", '"'))):
        return False
    sink('"')
    while stop := (yield from reader.until((mark, "\\"), escaping(sink))):
        if stop == "\\":
            sink((yield from reader.attempt(_read_escape(reader))) or "\\\\")
        elif is_argument and not (yield from reader.attempt(_call_goes_on(reader), keep=False)):
            sink(quoted(mark)[1:-1])
        else:
            sink('"')
            break
    return True


def _read_escape(reader: Reader) -> Reading[str]:
    """What follows a backslash, as JSON; empty if it is no escape."""
    letter = yield from reader.take(*_ESCAPES, *_HEX_DIGITS)
    if letter not in _HEX_DIGITS:
        return quoted(_ESCAPES.get(letter, ""))[1:-1]
    digits = ""
    for _ in range(_HEX_DIGITS[letter]):
        digits += yield from reader.take(*"0123456789abcdefABCDEF")
    if len(digits) < _HEX_DIGITS[letter] or int(digits, 16) > sys.maxunicode:
        return ""
    # A code of four digits may be half of a surrogate pair, which only JSON's escape can hold.
    code = int(digits, 16)
    return f"\\u{code:04x}" if code <= 0xFFFF else chr(code)


def _call_goes_on(reader: Reader) -> Reading[bool]:
    """Whether another argument or the end of the call comes next."""
    has_comma = yield from reader.take_after_blanks(",")
    if (yield from reader.take_after_blanks(")")):
        yield from reader.blanks()
        return (yield from reader.peek()) in ("", ",", "]", "<")
    yield from reader.blanks()
    if not has_comma:
        return not (yield from reader.peek())
    if mark := (yield from reader.take("'", '"')):
        yield from reader.until((mark,), discard)
    else:
        yield from reader.span(_KEYWORD)
    return bool((yield from reader.take_after_blanks("=")))


def python_string_grammar(lark: Lark, text: String) -> str:
    """Patterns see through JSON's escapes, which are valid Python too."""
    if text.regex:
        as_json = JsonRules(lark).shape(text)
        if _MAY_NEED_ESCAPES.search(text.regex):
            return as_json
        return either([as_json, lark.terminal(f'"\'" {lark.limits(text)[0]} "\'"')])
    if text != String(text.min_length, text.max_length):
        return either([lark.quoted_string(text, mark) for mark in "'\""])
    options = []
    for mark in "'\"":
        character = rf"[^{mark}\\]|\\[\\'\x22\/ntrbf]|\\(u00|x)[0-9a-f]{{2}}"
        body = f"/({character}){quantifier(text.min_length, text.max_length)}/"
        options.append(lark.terminal(f"{quote(mark)} {body} {quote(mark)}"))
    return either(options)
