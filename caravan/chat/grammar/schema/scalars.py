"""Reads the keywords of strings and numbers."""

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction

from caravan.chat.grammar.schema.nodes import Conjunction, Subschema, blamed, given
from caravan.chat.grammar.schema.patterns import is_found, parse_pattern
from caravan.chat.grammar.schema.shapes import Numeric, Scalar, Shape, String
from caravan.chat.grammar.schema.string_formats import format_pattern
from caravan.llama.grammar import MATCHES_NOTHING

# No reply is this long, so a larger maximum limits nothing.
MAX_COUNT = 1_000_000
# zod gives the range of a double as bounds. Without them, a number may have an exponent.
_ANY_MAGNITUDE = 10**308

Check = Callable[[String | Numeric], str]  # tries a shape's grammar, and returns its fault


class Impossible(Exception):
    """No value has this shape, which is an error only if the schema needs one."""


def counts(branch: Conjunction, noun: str) -> tuple[int, int | None]:
    """The least and the most of `Length`, `Items` or `Properties`."""
    least, most = f"min{noun}", f"max{noun}"
    low = int(max(given(branch, least), default=0))
    high = int(min([*given(branch, most), MAX_COUNT]))
    if low > high:
        words = f"is more than {f'`{most}`' if high < MAX_COUNT else MAX_COUNT}; lower it"
        raise Impossible(blamed(branch, least).fault(least, words))
    return low, high if high < MAX_COUNT else None


def is_usable(pattern: str, node: Subschema, keyword: str) -> bool:
    try:
        parse_pattern(pattern)
    except ValueError as error:
        node.refuse(keyword, str(error))
        return False
    return True


def read_text(branch: Conjunction, check: Check) -> String:
    low, high = counts(branch, "Length")
    written = [(node.get("pattern"), node) for node in branch]
    patterns = tuple(text for text, node in written if text and is_usable(text, node, "pattern"))
    names = dict.fromkeys(given(branch, "format") + given(branch, "contentEncoding"))
    formats = tuple(filter(None, (format_pattern(name, high) for name in names)))
    text = String(low, high, patterns + formats)
    if not text.patterns:
        return text
    if (fault := check(text)) and patterns and formats:
        # zod names the nearest format beside a pattern that says exactly what it takes.
        fault = check(text := replace(text, patterns=patterns))
    keyword = "pattern" if patterns else "format"
    node = blamed(branch, keyword)
    if fault == MATCHES_NOTHING:
        words = "fits no string that the other keywords there allow; loosen one of them"
        raise Impossible(node.fault(keyword, words))
    if fault:
        node.refuse(keyword, f"cannot be used, as {fault}; write a simpler one")
        return String(low, high)
    return text


def read_number(branch: Conjunction, is_integer: bool, check: Check) -> Numeric:
    steps = [exact(step) for step in given(branch, "multipleOf")] + [Fraction(1)] * is_integer
    step = None
    if steps:
        numerators, denominators = zip(*(one.as_integer_ratio() for one in steps), strict=True)
        step = Fraction(math.lcm(*numerators), math.gcd(*denominators))
    low, high = _bound(branch, "Minimum", 1, step), _bound(branch, "Maximum", -1, step)
    if low is not None and high is not None and low > high:
        keyword = "minimum" if given(branch, "minimum") else "exclusiveMinimum"
        words = "leaves no such number up to the maximum; widen the range"
        raise Impossible(blamed(branch, keyword).fault(keyword, words))
    number = Numeric(is_integer, low, high, step)
    if given(branch, "multipleOf") and check(number):
        words = "has too many digits, or too large a range; use a rounder step, or an `enum`"
        blamed(branch, "multipleOf").refuse("multipleOf", words)
        return replace(number, step=Fraction(1) if is_integer else None)
    return number


def _bound(branch: Conjunction, noun: str, sign: int, step: Fraction | None) -> Fraction | None:
    """The nearest number that is allowed. A maximum is worked out as a minimum, mirrored."""
    nearest = []
    for node in branch:
        inclusive, exclusive = node.get(noun.lower()), node.get(f"exclusive{noun}")
        if isinstance(exclusive, bool):  # draft 4, and OpenAPI 3.0
            exclusive = inclusive if exclusive else None
        for bound, is_exclusive in ((inclusive, False), (exclusive, True)):
            if bound is None or sign * bound <= -_ANY_MAGNITUDE:
                continue
            if sign * bound >= _ANY_MAGNITUDE:
                words = "is past the range of a double; write the number as a string"
                raise Impossible(node.fault(noun.lower(), words))
            edge = sign * exact(bound)
            if step:
                edge = (edge // step + 1 if is_exclusive else math.ceil(edge / step)) * step
            elif is_exclusive:
                # Any nearer number would be read as the bound itself.
                edge = exact(math.nextafter(edge, math.inf))
            nearest.append(edge)
    return sign * max(nearest) if nearest else None


def exact(number: float) -> Fraction:
    """The number as it was written, so that 0.1 is a tenth."""
    return Fraction(repr(number))


def admits(shape: Shape, value: Scalar, check_time: Callable[[], None]) -> bool:
    if isinstance(shape, String) and isinstance(value, str):
        return (
            shape.min_length <= len(value)
            and (shape.max_length is None or len(value) <= shape.max_length)
            and all(is_found(parse_pattern(one), value, check_time) for one in shape.patterns)
        )
    if (
        isinstance(shape, Numeric)
        and isinstance(value, int | float)
        and not isinstance(value, bool)
    ):
        number = value if isinstance(value, int) else exact(value)
        return (
            (shape.low is None or shape.low <= number)
            and (shape.high is None or number <= shape.high)
            and (shape.step is None or number % shape.step == 0)
        )
    return False
