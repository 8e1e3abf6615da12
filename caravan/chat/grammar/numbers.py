"""A range of numbers as Lark, exact to the last digit of a 64-bit integer and beyond."""

import math
from fractions import Fraction

from caravan.chat.grammar.lark import Lark, either
from caravan.chat.grammar.schema.shapes import Numeric

# Digits are counted, so that a model cannot write them without end or overflow a double.
_WHOLE_DIGITS = 40
_PLACES = 20
_SIGNIFICANT_DIGITS = 17
_SMALLEST_BOUND = Fraction(1, 10**300)  # a nearer one is what "more than 0" has become
_ANY_NUMBER = (
    rf"/-?(0|[1-9][0-9]{{0,{_WHOLE_DIGITS - 1}}})(\.[0-9]{{1,{_PLACES}}})?"
    r"([eE](-[0-9]{1,3}|\+?([01]?[0-9]{1,2}|2[0-5][0-9])))?/"
)
_LARGEST_MULTIPLE = 10**15  # llguidance keeps bounds as doubles


def number_grammar(lark: Lark, number: Numeric) -> str:
    if number == Numeric():
        return _ANY_NUMBER
    places = _places(number)
    if number.step not in (None, Fraction(1, 10**places)):
        return _multiples(lark, number)
    low = None if number.low is None else math.ceil(number.low * 10**places)
    high = None if number.high is None else math.floor(number.high * 10**places)
    signs = [
        ("", max(low or 0, 0), high),
        ('"-"', max(-(high or 0), 1), None if low is None else -low),
    ]
    options = [
        f"{sign} ({_magnitudes(least, most, places)})"
        for sign, least, most in signs
        if most is None or least <= most
    ]
    return lark.terminal(either(options))


def _places(number: Numeric) -> int:
    """How many digits may follow the point."""
    if number.step:
        return len(str(number.step.denominator)) - 1
    bounds = [abs(bound) for bound in (number.low, number.high) if bound]
    zeros = [len(str(int(1 / bound))) for bound in bounds if bound > _SMALLEST_BOUND]
    return max(_PLACES, _SIGNIFICANT_DIGITS + max(zeros, default=0))


def _magnitudes(least: int, most: int | None, places: int) -> str:
    """The bounds are counted in units of the last place."""
    digits = max(_WHOLE_DIGITS, len(str(most or 10 * least)) - places)
    fraction = rf"(\.[0-9]{{1,{places}}})?" if places else ""
    limits = [f"/(0|[1-9][0-9]{{0,{digits - 1}}}){fraction}/"]
    limits += [_at_least(least, places)] if least else []
    limits += [] if most is None else [f"~{_at_least(most + 1, places)}"]
    return " & ".join(limits)


def _at_least(bound: int, places: int) -> str:
    """Of the numbers without a sign or an exponent, those that reach a bound above 0."""
    digits = str(bound).zfill(places + 1)
    whole = len(digits) - places

    def beginning(start: str, last: str) -> str:
        """Numbers as long as the bound that begin with these digits, and then one of `last`."""
        if len(start) < whole:
            return rf"{start}{last}[0-9]{{{whole - len(start) - 1}}}(\.[0-9]*)?"
        return rf"{start[:whole]}\.{start[whole:]}{last}[0-9]*"

    significant = digits.rstrip("0")
    leading, final = significant[:-1], significant[-1]
    options = [rf"[0-9]{{{whole + 1},}}(\.[0-9]*)?", beginning(leading, f"[{final}-9]")]
    options += [
        beginning(digits[:at], f"[{int(digit) + 1}-9]")
        for at, digit in enumerate(leading)
        if digit != "9"
    ]
    return f"/{'|'.join(options)}/"


def _multiples(lark: Lark, number: Numeric) -> str:
    """Only llguidance's own schemas can ask its lexer for a remainder."""
    assert number.step is not None
    largest = Fraction(_LARGEST_MULTIPLE // number.step.denominator)
    schema = {
        "type": "integer" if number.step.denominator == 1 else "number",
        "multipleOf": float(min(number.step, Fraction(_LARGEST_MULTIPLE))),
        "minimum": float(-largest if number.low is None else max(number.low, -largest)),
        "maximum": float(largest if number.high is None else min(number.high, largest)),
    }
    return lark.json(schema)
