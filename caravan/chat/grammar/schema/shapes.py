"""What a schema allows, with references, unions and intersections worked out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction

from caravan.chat.grammar.values import type_name

Scalar = str | int | float | bool | None

MAX_UNIQUE_CHOICES = 63  # llguidance can count this many bits of a rule's parameter


@dataclass(eq=False)
class Value:
    """Any one of its shapes. Values may contain each other."""

    shapes: list["Shape"] = field(default_factory=list)
    why_empty: str = ""


@dataclass(frozen=True, eq=False)
class Constant:
    value: Scalar

    @property
    def key(self) -> tuple[bool, Scalar]:
        """Equal where JSON's values are, so not for `true` and 1."""
        return isinstance(self.value, bool), self.value


@dataclass(frozen=True)
class String:
    min_length: int = 0
    max_length: int | None = None
    patterns: tuple[str, ...] = ()  # each is found in it
    avoided_patterns: tuple[str, ...] = ()
    avoided_texts: tuple[str, ...] = ()
    regex: str = ""  # a custom tool's, in Rust's syntax; it stands alone, and matches the whole


@dataclass(frozen=True)
class Numeric:
    """The bounds are inclusive."""

    is_integer: bool = False
    low: Fraction | None = None
    high: Fraction | None = None
    step: Fraction | None = None


@dataclass(eq=False)
class Array:
    first: list[Value]
    rest: Value | None
    min_items: int = 0
    max_items: int | None = None
    is_unique: bool = False

    def unique_choices(self) -> list[Constant] | None:
        """What the items are drawn from, where a grammar can keep them from repeating."""
        if not self.is_unique or self.first or self.rest is None:
            return None
        choices = [shape for shape in self.rest.shapes if isinstance(shape, Constant)]
        return choices if len(self.rest.shapes) == len(choices) <= MAX_UNIQUE_CHOICES else None


@dataclass(eq=False)
class Record:
    members: dict[str, Value]
    required: frozenset[str] = frozenset()
    others: list[tuple[String, Value]] = field(default_factory=list)  # by their keys
    min_members: int = 0
    max_members: int | None = None
    is_closed_by_default: bool = False  # the schema allows other members, but none are written


Shape = Constant | String | Numeric | Array | Record

ANY = Value()
ANY_OBJECT = Record({}, others=[(String(), ANY)])
ANY.shapes += [String(), Numeric(), *map(Constant, (True, False, None)), Array([], ANY), ANY_OBJECT]


def type_of(shape: Shape) -> str:
    """Its `type` in a schema."""
    if isinstance(shape, Constant):
        return type_name(shape.value)
    if isinstance(shape, Numeric):
        return "integer" if shape.is_integer else "number"
    return {String: "string", Array: "array", Record: "object"}[type(shape)]


def prune(values: list[Value], check_time: Callable[[], None]) -> None:
    """Removes whatever no finite value fits, so that a reply never walks into a dead end."""
    possible, doubtful = {ANY}, values[::-1]  # parts first, so that one round settles most
    while True:
        for value in doubtful:
            check_time()
            if not all(_obstacle(shape, possible) for shape in value.shapes):
                possible.add(value)
        if possible.isdisjoint(doubtful):
            break
        doubtful = [value for value in doubtful if value not in possible]
    for value in doubtful:
        causes = [_obstacle(shape, possible) for shape in value.shapes]
        if deeper := [cause for cause in causes if isinstance(cause, Value)]:
            endless = "it must contain itself, so no value of it ever ends; make that part optional"
            value.why_empty = endless if deeper[0].shapes else deeper[0].why_empty
        value.shapes = []
    for value in values:
        value.shapes = [shape for shape in value.shapes if not _obstacle(shape, possible)]
        for shape in value.shapes:
            _trim(shape, possible)


def _obstacle(shape: Shape, possible: set[Value]) -> Value | bool:
    """The part that it cannot do without, or else whether it cannot be filled."""
    if isinstance(shape, Array):
        needed = [*shape.first, shape.rest][: shape.min_items]
        if missing := [item for item in needed if item not in possible]:
            return missing[0] or True
        return (choices := shape.unique_choices()) is not None and len(choices) < shape.min_items
    if isinstance(shape, Record):
        absent = [key for key, value in shape.members.items() if value not in possible]
        if missing_keys := [key for key in absent if key in shape.required]:
            return shape.members[missing_keys[0]]
        has_others = any(value in possible for _, value in shape.others)
        return not has_others and len(shape.members) - len(absent) < shape.min_members
    return False


def _trim(shape: Shape, possible: set[Value]) -> None:
    if isinstance(shape, Record):
        shape.members = {key: value for key, value in shape.members.items() if value in possible}
        shape.others = [(key, value) for key, value in shape.others if value in possible]
    elif isinstance(shape, Array):
        fits = [item in possible for item in [*shape.first, shape.rest]]
        if not all(fits):
            shape.first, shape.rest = shape.first[: fits.index(False)], None
