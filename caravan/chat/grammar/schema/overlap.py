"""Shows that the options of a `oneOf` exclude each other, so that it means what `anyOf` does."""

from collections.abc import Callable
from fractions import Fraction
from functools import cache
from itertools import permutations, product

from caravan.chat.grammar.schema.scalars import admits
from caravan.chat.grammar.schema.shapes import (
    ANY,
    Array,
    Constant,
    Numeric,
    Record,
    Shape,
    String,
    Value,
)

_MAX_DEPTH = 16


def may_overlap(options: list[Value], check_time: Callable[[], None]) -> bool:
    """False only if nothing that is written for one option is valid for another."""

    @cache
    def values_meet(written: Value, other: Value, depth: int) -> bool:
        pairs = product(written.shapes, other.shapes)
        return depth == _MAX_DEPTH or any(shapes_meet(a, b, depth + 1) for a, b in pairs)

    def shapes_meet(written: Shape, other: Shape, depth: int) -> bool:
        check_time()
        match written, other:
            case Constant() as a, Constant() as b:
                return a.key == b.key
            case (Constant(value), shape) | (shape, Constant(value)):
                return admits(shape, value, check_time)
            case Numeric() as a, Numeric() as b:
                return _ranges_meet((a.low, a.high), (b.low, b.high))
            case String() as a, String() as b:
                return _ranges_meet((a.min_length, a.max_length), (b.min_length, b.max_length))
            case Array() as a, Array() as b:
                return _ranges_meet((a.min_items, a.max_items), (b.min_items, b.max_items))
            case Record() as a, Record() as b:
                return all(
                    values_meet(_member(a, key, False), _member(b, key, True), depth)
                    for key in sorted(a.required | b.required)
                )
        return False

    shapes = [shape for option in options for shape in option.shapes]
    return not _are_tagged(shapes) and any(
        values_meet(a, b, 0) for a, b in permutations(options, 2)
    )


def _are_tagged(shapes: list[Shape]) -> bool:
    """Whether constants alone tell them apart, which spares a long union the look at each pair."""
    records = [shape for shape in shapes if isinstance(shape, Record)]
    if records and len(records) == len(shapes):
        keys = frozenset.intersection(*(record.required for record in records))
        tags = ([tag for record in records for tag in record.members[key].shapes] for key in keys)
        return any(map(_are_distinct_constants, tags))
    return _are_distinct_constants(shapes)


def _are_distinct_constants(shapes: list[Shape]) -> bool:
    return len({shape.key for shape in shapes if isinstance(shape, Constant)}) == len(shapes)


def _member(record: Record, key: str, is_validated: bool) -> Value:
    is_open = record.others or (is_validated and record.is_closed_by_default)
    return record.members.get(key, ANY if is_open else Value())


def _ranges_meet(*ranges: tuple[Fraction | int | None, Fraction | int | None]) -> bool:
    pairs = product((low for low, _ in ranges), (high for _, high in ranges))
    return all(low is None or high is None or low <= high for low, high in pairs)
