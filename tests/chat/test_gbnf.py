"""GBNF, against llama.cpp's own parser and grammar sampler."""

import ctypes
import random
from contextlib import contextmanager

import numpy as np
import pytest
from llama_cpp import llama_cpp as lib

from benchmarks.llama_source import llama_cpp_source
from caravan.chat.request import ChatError, Constraint
from tests.chat.helpers import allows, chat_model, compiler_of
from tests.support.templates import real_vocabulary

ALPHABET = 'ab-]["\\\t&~é^ '
ESCAPES = {"\\": r"\\", '"': r"\"", "[": r"\[", "]": r"\]", "-": r"\-", "\t": r"\t"}


@pytest.fixture(scope="module")
def vocabulary():
    return real_vocabulary("phi-3")


def ours(grammar, vocabulary):
    return chat_model(None, vocabulary).compile(Constraint("grammar", grammar, "grammar"))


@contextmanager
def theirs(grammar, vocabulary):
    """llama.cpp's sampler, or None if it refuses the grammar."""
    sampler = lib.llama_sampler_init_grammar(vocabulary._pointer, grammar.encode(), b"root")
    try:
        yield sampler or None
    finally:
        if sampler:
            lib.llama_sampler_free(sampler)


def their_mask(sampler, tokens):
    data = (lib.llama_token_data * len(tokens))(*((token, 0, 0) for token in tokens))
    array = lib.llama_token_data_array(data, len(tokens), -1, False)
    lib.llama_sampler_apply(sampler, ctypes.byref(array))
    return [one.id for one in data if one.logit == 0]


def our_mask(state, tokens, vocabulary):
    """Where text is forced, the mask holds its usual first token alone, so `accepts` is asked."""
    accepted = [token for token in tokens if state.accepts([token])]
    logits = np.zeros(vocabulary.size, np.float32)
    state.mask(logits)
    assert {token for token in tokens if logits[token] == 0} <= set(accepted)
    return accepted


def assert_same_walks(grammar, vocabulary, tokens, rng, walks=4, length=10):
    """At each step of random walks, both allow the same of these tokens, and the same ends."""
    compiled = ours(grammar, vocabulary)
    for _ in range(walks):
        state, path = compiler_of(vocabulary).compile(compiled), []
        with theirs(grammar, vocabulary) as sampler:
            for _ in range(length):
                allowed = their_mask(sampler, [*tokens, vocabulary.eos])
                assert our_mask(state, [*tokens, vocabulary.eos], vocabulary) == allowed, (
                    grammar,
                    [vocabulary.piece(token, special=True) for token in path],
                )
                if not (going_on := [token for token in allowed if token != vocabulary.eos]):
                    break
                path.append(rng.choice(going_on))
                lib.llama_sampler_accept(sampler, path[-1])
                state.advance(path[-1])


def tokens_spelling(vocabulary, texts):
    by_piece = {vocabulary.piece(token): token for token in range(vocabulary.size)}
    return [by_piece[text.encode()] for text in texts]


@pytest.fixture(scope="module")
def letters(vocabulary):
    return tokens_spelling(vocabulary, [*ALPHABET, "\n", "c", "è", "ab", "aa", "ba", '["', "--"])


class RandomGrammar:
    def __init__(self, rng, token_rules=()):
        self.rng, self.token_rules = rng, token_rules
        self.may_recurse = rng.random() < 0.7
        self.names = ["root", "start", "a-b", "aB"][: rng.randint(1, 4)]

    def text(self):
        blanks = ["", " ", "\t", "\n  ", " # note\n"]
        return "".join(
            f"{name} ::={self.rng.choice(blanks)}{self.options(2, index)}"
            + self.rng.choice(["\n", "\r\n", " # note\n\n", "\r"])
            for index, name in enumerate(self.names)
        )

    def options(self, depth, rule):
        count = self.rng.choice([1, 1, 2, 3])
        joint = self.rng.choice(["|", " | ", " |\n  "])
        return joint.join(self.series(depth, rule, index > 0) for index in range(count))

    def series(self, depth, rule, may_recurse):
        """A rule comes back to itself only after a character, and never in every option."""
        items = [self.item(depth, rule) for _ in range(self.rng.randint(1, 3))]
        if may_recurse and self.may_recurse and self.rng.random() < 0.5:
            call = f"{self.literal(1)} {self.rng.choice(self.names)}"
            items.insert(self.rng.randint(0, len(items)), call)
        return " ".join(items)

    def item(self, depth, rule):
        rng = self.rng
        match rng.choice(["literal", "literal", "class", "class", "group", "rule", "token"]):
            case "group" if depth:
                return f"( {self.options(depth - 1, rule)}\n)" + rng.choice(["", "?", "{2}"])
            case "rule" if later := self.names[rule + 1 :]:
                return rng.choice(later) + rng.choice(["", "", "?", "{0,2}"])
            case "token" if self.token_rules:
                item = rng.choice(self.token_rules)
            case "class":
                members = [self.character("]\\-^") for _ in range(rng.randint(1, 3))]
                ending = rng.choice(["", "", "-", "a-c", "&&b", "~~"])
                item = rng.choice(
                    [".", *[f"[{rng.choice(['', '', '^'])}{''.join(members)}{ending}]"] * 6]
                )
            case _:
                item = self.literal(rng.randint(1, 2))
        counts = ["", "", "", "?", "{2}", "{ 1, 3 }", "{0}"]
        # Between recursive rules, free text takes all that it can if more may follow it.
        is_exact = not item.startswith((".", "[^")) or not (self.may_recurse or self.token_rules)
        return item + rng.choice(counts + ["*", "+", "{1,}", "+?"] * is_exact)

    def literal(self, length):
        return '"' + "".join(self.character('"\\') for _ in range(length)) + '"'

    def character(self, needs_escape):
        one = self.rng.choice(ALPHABET + "aabb")
        spellings = [f"\\x{ord(one):02x}", f"\\u{ord(one):04X}", f"\\U{ord(one):08x}"]
        spellings += [ESCAPES[one]] * 3 if one in ESCAPES else []
        return self.rng.choice(spellings + ([] if one in needs_escape else [one] * 6))


@pytest.mark.parametrize("seed", range(3))
def test_random_grammars_match_what_llama_cpp_matches(vocabulary, letters, seed):
    rng = random.Random(seed)
    for _ in range(15):
        assert_same_walks(RandomGrammar(rng).text(), vocabulary, letters, rng)


def test_random_token_rules_match_what_llama_cpp_matches(vocabulary, letters):
    rng = random.Random(0)
    rules = ["<|user|>", "<[32006]>", "<[32001-32004,32010]>", "<[32003,32006]>", "<s>"]
    named = [1, 32001, 32003, 32006, 32010]
    for _ in range(15):
        grammar = RandomGrammar(rng, rules).text()
        # In llama.cpp, a control token that no rule names can also stand for its own text.
        grammar += f"unused ::= {' '.join(rules)}\n"
        assert_same_walks(grammar, vocabulary, letters + named, rng)


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= <[1000]> "a"',
        'root ::= !<[1000]> "a"',
        'root ::= "ab" <[1000-1001,32006]>+ "a"',
        "root ::= <|user|> thinking <|system|> [ab]*\nthinking ::= !<|system|>*",
        'root ::= !<[1000]> "a" | !<[1001]> "b" | <[999-1001]> "c"',
        'root ::= "a" | "b" <[999999]> | "c" [b-a]',
        r'root ::= "\[" "a" "\]"',
        'root ::= "a\tb"',
        "root ::= [a&&b] [a~~b] [--a] [a-] [[] [] [^] [a^]",
        'root ::= "a" (\n"b" |\n| "c") |',
        'root ::= "a"\nroot ::= "b"',
        'root ::= word "b" | "[" root "]" root\nword ::= [ab]+',
        'root ::= .* "ab" ("[" root "]" | "-")',
        'root ::= ([^[\\]]+ | "[" root "]")*',
        'root ::= item+ "a"\nitem ::= [ab]+ | "ab" "-" | "[" root "]"',
    ],
)
def test_these_grammars_match_what_llama_cpp_matches(vocabulary, letters, grammar):
    named = [token for token in (1000, 1001, 32006, 32010) if "<" in grammar]
    with theirs(grammar, vocabulary) as sampler:
        first = their_mask(sampler, letters)
    if "999999" in grammar:  # llama.cpp offers the start of a dead end, and fails after it
        state = compiler_of(vocabulary).compile(ours(grammar, vocabulary))
        assert our_mask(state, letters, vocabulary) == first[:1]
    else:
        assert_same_walks(grammar, vocabulary, letters + named, random.Random(0), walks=8)


def test_damaged_grammars_are_refused_where_llama_cpp_refuses_them(vocabulary):
    rng = random.Random(0)
    refused = 0
    for _ in range(150):
        text = RandomGrammar(rng, ["<|user|>", "!<[5-7]>"]).text()
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(["", *'"[]()|{},*\\<>!:=#\n']) + text[at + 1 :]
        with theirs(text, vocabulary) as sampler:
            is_taken = sampler is not None
        refusal = ""
        try:
            ours(text, vocabulary)
        except ChatError as error:
            refusal = str(error)
        # llama.cpp takes a grammar that nothing matches, and fails in mid-reply.
        assert bool(refusal) != is_taken or "every way through root" in refusal, (text, refusal)
        refused += bool(refusal)
    assert 30 < refused < 120


def test_llama_cpps_example_grammars_match_what_it_matches(vocabulary):
    tokens = tokens_spelling(vocabulary, [*map(chr, range(32, 127)), "\n", "int", "if", "の"])
    paths = sorted((llama_cpp_source() / "grammars").glob("*.gbnf"))
    assert len(paths) > 5
    for path in paths:
        text = path.read_text(encoding="utf-8")
        assert_same_walks(text, vocabulary, tokens, random.Random(0), walks=2, length=25)


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('root ::= "a"\nb ::= "\\d"', "line 2, column 8: expected one of the escapes"),
        ('root ::= "a" missing', "column 14: the rule 'missing' is not defined"),
        ("root ::= <no such token>", "<no such token> is not one token"),
        ('root ::= "a" <|end|>', "a token that ends the reply"),
        ('answer ::= "a"', "no rule named root"),
        ("root ::= " + "(" * 5000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_refusal_says_where_and_why(vocabulary, grammar, cause):
    with pytest.raises(ChatError, match=cause):
        ours(grammar, vocabulary)


def test_an_option_that_also_begins_a_recursive_one_stays_within_the_parsers_limits():
    vocabulary = real_vocabulary("qwen2")
    grammar = ours('root ::= [a-z] root [a-z] | [a-z] | ""', vocabulary)
    state, letter = compiler_of(vocabulary).compile(grammar), vocabulary.tokenize("a")
    for _ in range(30):
        assert our_mask(state, letter, vocabulary) == letter
        state.advance(*letter)


def test_left_recursion_and_underscores_are_taken_too():
    grammar = chat_model().compile(
        Constraint("grammar", 'root ::= root "+" a_b | a_b\na_b ::= [0-9]+', "g")
    )
    assert allows(grammar, "1+22")
