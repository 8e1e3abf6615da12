"""The rules for values, objects and arrays that every notation shares."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from caravan.chat.grammar.expressions import quantifier
from caravan.chat.grammar.lark import Lark, compiled_first, either
from caravan.chat.grammar.schema.shapes import Array, Record, Scalar, Shape, String, Value


class ValueRules(ABC):
    def __init__(self, lark: Lark) -> None:
        self.lark = lark
        self._names: dict[Value, str] = {}
        self._undefined: list[Value] = []

    def value(self, value: Value) -> str:
        """Its rule is named at once and defined later, as values may nest deeply or in a circle."""
        if value not in self._names:
            self._names[value] = self.lark.new_name()
            self._undefined.append(value)
            if len(self._undefined) == 1:
                for one in self._undefined:  # which grows meanwhile
                    self.lark.define(self._names[one], either(self.options(one.shapes)))
                self._undefined.clear()
        return self._names[value]

    def options(self, shapes: list[Shape]) -> list[str]:
        return list(map(self.shape, shapes))

    @abstractmethod
    def shape(self, shape: Shape) -> str: ...

    def items(self, array: Array, joint: str, item: Callable[[Value], str] | None = None) -> str:
        item, low, high = item or self.value, array.min_items, array.max_items
        if high == 0:
            return ""
        if choices := array.unique_choices():
            return self._each_once([item(Value([one])) for one in choices], joint, low, high)
        first, later = array.first[:high], ""
        if array.rest and (high is None or high > len(first)):
            first = first or [array.rest]
            counts = max(low - len(first), 0), high and high - len(first)
            later = "" if counts[1] == 0 else f"({joint} {item(array.rest)}){quantifier(*counts)}"
        chain = []
        for at, value in reversed(list(enumerate(first))):
            chain.append(self.lark.rule(f"{joint if at else ''} {item(value)} {later}"))
            later = chain[-1] + "?" * (at >= low)
        return f"{compiled_first(chain)} {later}"

    def _each_once(self, items: list[str], joint: str, low: int, high: int | None) -> str:
        """The rules' parameter has a bit for each item that has been written."""
        one, more = self.lark.new_name(), self.lark.new_name()
        picks = (f"{x} {more}::set_bit({bit}) %if bit_clear({bit})" for bit, x in enumerate(items))
        most = min(high or len(items), len(items))
        self.lark.define(f"{one}::_", " | ".join(picks))
        self.lark.define(
            f"{more}::_",
            f'"" %if bit_count_ge(_, {low}) | {joint} {one}::_ %if bit_count_lt(_, {most})',
        )
        return self.lark.rule(f"{one}::0x0") + "?" * (low == 0)


@dataclass(frozen=True)
class Separators:
    """The grammar of what stands before a first member, between two, and in place of none."""

    first: str
    joint: str
    empty: str = ""


def members_grammar(
    lark: Lark,
    record: Record,
    member: Callable[[str | String, Value], str],
    separators: Separators,
    is_sorted: bool = False,
) -> str:
    """The members of an object: those that it lists, in order, and then any others."""
    keys = sorted(record.members, key=str.lower) if is_sorted else list(record.members)
    low, high, joint = record.min_members, record.max_members, separators.joint
    if high is not None and high >= len(keys) and not record.others:
        high = None
    # Members are counted as far as a limit needs, and at least to tell the first from the rest.
    last_count = max(low, 1) if high is None else high

    def ending_or(next_member: str, count: int, may_end: bool) -> str:
        """What may follow `count` members; empty if nothing can."""
        options = [f"{joint if count else separators.first} {next_member}"] if next_member else []
        if may_end and count >= low:
            options.append('""' if count else separators.empty or '""')
        return lark.rule(either(options)) if options else ""

    # From the last key back, by the count so far: the next member and all that follows it.
    counts = range(min(last_count, len(keys)) + 1)
    upcoming = dict.fromkeys(counts, "")
    if record.others:
        other = lark.rule(either([member(key, value) for key, value in record.others]))
        for count in (count for count in counts if count != high):
            more = max(low - count - 1, 0), high and high - count - 1
            later = "" if more[1] == 0 else f"({joint} {other}){quantifier(*more)}"
            upcoming[count] = lark.rule(f"{other} {later}")
    may_end = True
    chain: list[str] = []
    for at, key in reversed(list(enumerate(keys))):
        written, is_required = member(key, record.members[key]), key in record.required
        following, upcoming = upcoming, {}
        for count in counts[: at + 1]:
            after = min(count + 1, last_count)
            rest = "" if count == high else ending_or(following[after], after, may_end)
            options = [rest and f"{written} {rest}", "" if is_required else following[count]]
            upcoming[count] = lark.rule(" | ".join(filter(None, options))) if any(options) else ""
        may_end = may_end and not is_required
        chain += filter(None, upcoming.values())
    return f"{compiled_first(chain)} {ending_or(upcoming[0], 0, may_end)}"


def spellings(constant: Scalar) -> list[str]:
    """A constant that is not a string, as JSON writes it and as Jinja prints it."""
    is_word = constant is None or isinstance(constant, bool)
    return [json.dumps(constant), *([repr(constant)] if is_word else [])]
