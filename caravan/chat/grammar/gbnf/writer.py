"""Writes GBNF's rules as Lark, with as much as can be in terminals, which are far quicker."""

from bisect import bisect_left
from itertools import groupby, pairwise

from caravan.chat.grammar.expressions import (
    NO_MATCH,
    Chars,
    Expression,
    Options,
    Repeat,
    Series,
    class_regex,
    complement,
    merged,
    parts,
    quantifier,
    regex_text,
)
from caravan.chat.grammar.gbnf.lexemes import LexemeSearch
from caravan.chat.grammar.gbnf.parser import Reference, TokenSet
from caravan.chat.grammar.lark import Lark, either

_NOTHING = Options(())
_EMPTY = Series(())
_FEW_OPTIONS = 8


def gbnf_grammar(
    rules: dict[str, Expression], lark: Lark, vocabulary_size: int, end_tokens: frozenset[int]
) -> str:
    rules = _without_dead_ends(rules, lark, vocabulary_size, end_tokens)
    if rules["root"] is _NOTHING:
        raise ValueError(
            "every way through root needs an empty set of characters, a token outside the "
            "vocabulary, or a token that ends the reply, which comes by itself when root ends"
        )
    return _Writer(_used(rules), lark).grammar()


def _leaves(node: Expression) -> list[Expression]:
    """Its references and its token rules."""
    found: list[Expression] = []
    pending = [node]
    while pending:
        if not isinstance(one := pending.pop(), Chars):
            pending += parts(one)
            found += [one] if isinstance(one, Reference | TokenSet) else []
    return found


def _used(rules: dict[str, Expression]) -> dict[str, Expression]:
    used, pending = {}, ["root"]
    while pending:
        if (name := pending.pop()) not in used:
            used[name] = rules[name]
            pending += (leaf.name for leaf in _leaves(rules[name]) if isinstance(leaf, Reference))
    return used


def _without_dead_ends(
    rules: dict[str, Expression], lark: Lark, vocabulary_size: int, end_tokens: frozenset[int]
) -> dict[str, Expression]:
    """Removes what nothing matches. As in llama.cpp, no token rule matches an end token."""
    dead: set[str] = set()

    def cleaned(node: Expression) -> Expression:
        if isinstance(node, Chars):
            listed = Chars(complement(node.ranges)) if node.is_negated else node
            return _NOTHING if class_regex(listed) == NO_MATCH else node
        items = [cleaned(part) for part in parts(node)]
        match node:
            case Series():
                return _NOTHING if any(item is _NOTHING for item in items) else Series(tuple(items))
            case Options():
                living = tuple(item for item in items if item is not _NOTHING)
                return Options(living) if living else _NOTHING
            case Repeat(_, low, high) if items[0] is _NOTHING or high == 0:
                return _NOTHING if low else _EMPTY
            case Repeat(_, low, high):
                return Repeat(items[0], low, high)
            case TokenSet(ids, is_negated):
                unwanted = ids if is_negated else complement(ids, vocabulary_size - 1)
                ends = zip(end_tokens, end_tokens, strict=True)
                ids = complement(merged([*unwanted, *ends]), vocabulary_size - 1)
                return TokenSet(ids) if ids else _NOTHING
        return _NOTHING if isinstance(node, Reference) and node.name in dead else node

    while True:
        lark.check_time()
        rules = {name: cleaned(body) for name, body in rules.items()}
        if (found := {name for name, body in rules.items() if body is _NOTHING}) == dead:
            return rules
        dead = found


class _Writer:
    def __init__(self, rules: dict[str, Expression], lark: Lark) -> None:
        self._lark = lark
        leaves = {name: set(_leaves(body)) for name, body in rules.items()}
        # A regular rule has no token rule and no recursion, however far down.
        self._regular_rules: set[str] = set()
        self._regular_nodes: dict[Expression, bool] = {}
        self._cut: set[Expression] = set()
        needs = {
            name: {leaf.name for leaf in found if isinstance(leaf, Reference)}
            for name, found in leaves.items()
            if not any(isinstance(leaf, TokenSet) for leaf in found)
        }
        while ready := [name for name, names in needs.items() if names <= self._regular_rules]:
            self._regular_rules.update(ready)
            needs = {name: needs[name] for name in needs.keys() - ready}
        self._rules = {name: self._grouped(body) for name, body in rules.items()}
        self._names = {name: lark.new_name() for name in rules}
        sets = {leaf for found in leaves.values() for leaf in found if isinstance(leaf, TokenSet)}
        self._token_lexemes = _disjoint_lexemes(sets, lark)

    def grammar(self) -> str:
        search = LexemeSearch(self._rules, self._is_lexeme)
        while "root" not in self._regular_rules and (found := search.too_greedy() - self._cut):
            self._cut |= found
        for name, body in self._rules.items():
            if name in self._regular_rules:
                self._lark.define(self._names[name].upper(), self._text(body, is_terminal=True))
            if not self._is_lexeme(Reference(name)):
                self._lark.define(self._names[name], self._text(body, is_terminal=False))
        return self._lark.finish(self._text(Reference("root"), is_terminal=False))

    def _is_regular(self, node: Expression) -> bool:
        if isinstance(node, Chars | TokenSet):
            return isinstance(node, Chars)
        if isinstance(node, Reference):
            return node.name in self._regular_rules
        if node not in self._regular_nodes:
            self._regular_nodes[node] = all(map(self._is_regular, parts(node)))
        return self._regular_nodes[node]

    def _is_lexeme(self, node: Expression) -> bool:
        return node not in self._cut and self._is_regular(node)

    def _grouped(self, node: Expression) -> Expression:
        """Regular neighbours become one node, which can be one lexeme."""
        if isinstance(node, Repeat):
            return Repeat(self._grouped(node.item), node.low, node.high)
        if not isinstance(node, Series | Options) or self._is_regular(node):
            return node
        items: list[Expression] = []
        for is_regular, group in groupby(node.items, self._is_regular):
            run = tuple(group)
            # An option often begins a recursive one too, and masks are several times quicker where
            # the two have the same lexeme.
            is_joined = is_regular and (isinstance(node, Series) or len(run) > _FEW_OPTIONS)
            items += [type(node)(run)] if is_joined else map(self._grouped, run)
        return type(node)(tuple(items))

    def _text(self, node: Expression, is_terminal: bool) -> str:
        self._lark.check_time()
        if isinstance(node, Series) and not node.items:
            return '""'  # as a lexeme, it would make every mask slow
        if not is_terminal and self._is_lexeme(node):
            return self._lark.terminal(self._text(node, is_terminal=True))
        if is_terminal and not _leaves(node):
            return f"/{regex_text(node, class_regex)}/"
        texts = [self._named(part, is_terminal) for part in parts(node)]
        match node:
            case Reference(rule):
                return self._names[rule].upper() if is_terminal else self._names[rule]
            case TokenSet():
                return self._token_lexemes[node]
            case Repeat(_, low, high):
                return texts[0] + quantifier(low, high)
        return (" | " if isinstance(node, Options) else " ").join(texts)

    def _named(self, node: Expression, is_terminal: bool) -> str:
        """As one word, because Lark allows only a few brackets within each other."""
        text = self._text(node, is_terminal)
        if not parts(node) or (not is_terminal and self._is_lexeme(node)):
            return text
        return self._lark.terminal(text) if is_terminal else self._lark.rule(text)


def _disjoint_lexemes(sets: set[TokenSet], lark: Lark) -> dict[TokenSet, str]:
    """Each set as a choice of sets that do not overlap: a token goes to the first that holds it."""
    edges = sorted({edge for one in sets for low, high in one.ids for edge in (low, high + 1)})
    holders: list[list[TokenSet]] = [[] for _ in edges]
    for one in sorted(sets, key=lambda tokens: tokens.ids):
        for low, high in one.ids:
            lark.check_time()
            for index in range(bisect_left(edges, low), bisect_left(edges, high + 1)):
                holders[index].append(one)
    spans: dict[tuple[TokenSet, ...], list[str]] = {}
    for (low, end), group in zip(pairwise(edges), holders, strict=False):
        spans.setdefault(tuple(group), []).append(f"{low}-{end - 1}")
    lexemes: dict[TokenSet, list[str]] = {}
    for members, texts in spans.items():
        for one in members:
            lexemes.setdefault(one, []).append(lark.rule(f"<[{','.join(texts)}]>"))
    return {one: lark.rule(either(options)) for one, options in lexemes.items()}
