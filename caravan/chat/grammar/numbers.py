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
# llguidance's own schemas hold an integer in 64 bits, and a decimal in the digits of a double.
_LARGEST_INTEGER = 9 * 10**18
_LARGEST_DECIMAL = 10**15
_NEIGHBOURS = 4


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
    """A pattern for the numbers, without sign or exponent, that reach a bound above 0."""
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
    is_whole = number.step.denominator == 1
    largest = Fraction(
        _LARGEST_INTEGER if is_whole else _LARGEST_DECIMAL // number.step.denominator
    )
    low = -largest if number.low is None else max(number.low, -largest)
    high = largest if number.high is None else min(number.high, largest)
    schema = {
        "type": "integer" if is_whole else "number",
        "multipleOf": _step_as_read(min(number.step, largest)),
        "minimum": -_double_up_to(-int(low)) if is_whole else float(low),
        "maximum": _double_up_to(int(high)) if is_whole else float(high),
    }
    return lark.json(schema)


def _double_up_to(bound: int) -> int:
    """llguidance keeps bounds as doubles, and rounding must not widen one."""
    return int(float(bound) if float(bound) <= bound else math.nextafter(bound, -math.inf))


def _step_as_read(step: Fraction) -> float:
    """llguidance multiplies a step by ten until it is whole, and so reads 0.07 as 7000000000000001.

    A neighbouring double often comes out right.
    """
    nearest = float(step)
    for distance in sorted(range(-_NEIGHBOURS, _NEIGHBOURS + 1), key=abs):
        scaled = double = nearest + distance * math.ulp(nearest)
        places = 0
        while not scaled.is_integer():
            scaled, places = scaled * 10, places + 1
        if scaled == step * 10**places:
            return double
    return nearest
