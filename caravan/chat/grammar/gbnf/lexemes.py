"""Finds where llguidance's lexer would refuse a text that the grammar allows.

The lexer reads on for as long as any lexeme can, and never backs up. So a lexeme must be cut into
smaller ones if it can read a byte with which the lexeme after it, or after a rival, may begin.
Lexemes of one character never do, but they make every mask slow, so the cuts are kept few.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from operator import or_
from typing import NamedTuple

from caravan.chat.grammar.expressions import (
    Chars,
    Expression,
    Options,
    Repeat,
    Series,
    complement,
)
from caravan.chat.grammar.gbnf.parser import Reference

_MAX_STEPS = 300_000  # past this, the search gives what it has found
_ANY_TOKEN = 1 << 256
_WIDE_SET = 100  # first bytes: more than any list of letters has, and fewer than `[^"]`
_LONG_REPEAT = 8


class _TooLongError(Exception):
    pass


class _Lexeme(NamedTuple):
    """The lexeme that a part of the automaton belongs to."""

    node: Expression
    end: int
    is_long: bool = False  # that part repeats many times


@dataclass(frozen=True, eq=False)
class _Edge:
    """One character, or one token."""

    first_bytes: int  # a bit for each
    target: int
    lexeme: _Lexeme

    @property
    def is_wide(self) -> bool:
        return self.first_bytes.bit_count() > _WIDE_SET


class LexemeSearch:
    """An automaton that reads all the grammar's texts, and more: a rule returns to any caller."""

    def __init__(self, rules: dict[str, Expression], is_lexeme: Callable[[Expression], bool]):
        self._rules = rules
        self._is_lexeme = is_lexeme
        self._steps = 0
        self._states = 0
        self._jumps: dict[int, list[int]] = defaultdict(list)
        self._edges: dict[int, list[_Edge]] = defaultdict(list)
        self._entries: dict[str, tuple[int, int]] = {}

    def too_greedy(self) -> set[Expression]:
        """The lexemes to cut, by what `is_lexeme` says now. All searches share one limit."""
        found: set[Expression] = set()
        spared: set[Expression] = set()
        self._entries = {name: (self._state(), self._state()) for name in self._rules}
        with suppress(_TooLongError):
            for name, (start, end) in self._entries.items():
                self._add(self._rules[name], start, end, None)
            for within, beyond in self._crossroads():
                following = reduce(or_, (edge.first_bytes for edge in beyond), 0)
                found.update(edge.lexeme.node for edge in within if edge.first_bytes & following)
                # Free text after free text can be divided anywhere. Read a character at a time,
                # the ways to do so would grow with the reply, until the parser gave up.
                if any(edge.is_wide for edge in beyond):
                    spared.update(e.lexeme.node for e in within if e.is_wide and e.lexeme.is_long)
        return found - spared

    def _crossroads(self) -> Iterator[tuple[set[_Edge], set[_Edge]]]:
        """After each text: the edges that go on with a lexeme, and those that begin the next."""
        reach = cache(self._reach)
        pending = self._by_byte(reach(self._entries["root"][0], -1)[0])
        seen = set(pending)
        while pending:
            within: set[_Edge] = set()
            beyond: set[_Edge] = set()
            for edge in pending.pop():
                edges, may_end = reach(edge.target, edge.lexeme.end)
                within |= edges
                beyond |= reach(edge.lexeme.end, -1)[0] if may_end else set()
            yield within, beyond
            pending |= (new := self._by_byte(within | beyond) - seen)
            seen |= new

    def _by_byte(self, edges: set[_Edge]) -> set[frozenset[_Edge]]:
        """For each byte, the edges that it may take."""
        self._spend(len(edges) + 1)
        by_bytes: dict[int, list[_Edge]] = defaultdict(list)
        for edge in edges:
            by_bytes[edge.first_bytes].append(edge)
        classes = [2 * _ANY_TOKEN - 1]
        for mask in by_bytes:
            classes = [part for one in classes for part in (one & mask, one & ~mask) if part]
        self._spend(len(classes) * len(by_bytes) // 8)
        return {
            frozenset(edge for mask, group in by_bytes.items() if mask & one for edge in group)
            for one in classes
        }

    def _reach(self, start: int, stop: int) -> tuple[set[_Edge], bool]:
        """The edges that may come next without passing `stop`, and whether it is reached."""
        states, pending = {start}, [start]
        while pending:
            if (state := pending.pop()) != stop:
                pending += (new := set(self._jumps[state]) - states)
                states |= new
        self._spend(len(states))
        return {edge for state in states - {stop} for edge in self._edges[state]}, stop in states

    def _add(self, node: Expression, start: int, end: int, within: _Lexeme | None) -> None:
        self._spend(2)
        if within is None and self._is_lexeme(node):
            last = self._state()
            self._add(node, start, last, _Lexeme(node, last))
            self._jumps[last].append(end)
            return
        match node:
            case Series(items):
                for item in items:
                    self._add(item, start, start := self._state(), within)
                self._jumps[start].append(end)
            case Options(items):
                for item in items:
                    self._add(item, start, end, within)
            case Repeat(item, low, high):
                if within and (high is None or high > _LONG_REPEAT):
                    within = within._replace(is_long=True)
                before, after = self._state(), self._state()
                self._add(item, before, after, within)
                self._jumps[start] += [before, end] if low == 0 else [before]
                self._jumps[after] += [end] if high == 1 else [end, before]
            case Reference(name) if within:
                self._add(self._rules[name], start, end, within)
            case Reference(name):
                self._jumps[start].append(self._entries[name][0])
                self._jumps[self._entries[name][1]].append(end)
            case _:
                mask = _first_bytes(node) if isinstance(node, Chars) else _ANY_TOKEN
                self._edges[start].append(_Edge(mask, end, within or _Lexeme(node, end)))

    def _state(self) -> int:
        self._states += 1
        return self._states

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise _TooLongError


@lru_cache(4096)
def _first_bytes(chars: Chars) -> int:
    mask = 0
    for span in complement(chars.ranges) if chars.is_negated else chars.ranges:
        codes = (chr(min(code, sys.maxunicode)) for code in span)
        low, high = (code.encode(errors="surrogatepass")[0] for code in codes)
        mask |= (2 << high) - (1 << low)
    return mask
