"""Holds a sequence to a grammar, token by token, with llguidance."""

import re
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

if TYPE_CHECKING:
    from caravan.llama.vocabulary import Vocabulary

# An endless grammar forces text up to llguidance's own limits, which takes a second each step.
MAX_FORCED_BYTES = 10_000

MATCHES_NOTHING = "no text matches it"
PARSER_LIMITS: dict[str, Any] = {
    # Verbose errors quote the text so far, which must not reach a log.
    "verbose_errors": False,
    # A mask cannot be interrupted, and its time can grow with the square of a row. This one is
    # just enough for the widest object.
    "max_items_in_row": 2500,
    # GBNF that has to be read a character at a time needs more than the default.
    "step_max_items": 200_000,
    # Intersected patterns need more than the default, the first time that each state is met.
    "step_lexer_fuel": 1_000_000,
}
# The limits above still allow a slow mask at every token, while an engine's other sequences wait.
MASK_CPU_S = 0.05  # on average
MASK_RESERVE_CPU_S = 0.5

_AMBIGUOUS = "it is too complex: too many of its parts can match the same text"
_CACHED_GRAMMARS = 32
_LIMITS = LLParserLimits(**PARSER_LIMITS)
# llguidance's messages for its own limits name settings that a client cannot change.
_OVER_A_LIMIT = re.compile(
    r"fuel|too (many|big|expensive|complex)|max is \d|limit|LexerTooComplex", re.IGNORECASE
)


class _MaskBudget:
    """Shared by a request's sequences. Slow masks use up the reserve, and quick ones refill it."""

    def __init__(self) -> None:
        self._reserve_s = MASK_RESERVE_CPU_S

    def bitmask(self, matcher: LLMatcher) -> bytes:
        if self._reserve_s < 0:
            raise ValueError(_AMBIGUOUS)
        started_s = time.thread_time()
        bits = matcher.compute_bitmask()
        spare_s = MASK_CPU_S - (time.thread_time() - started_s)
        self._reserve_s = min(self._reserve_s + spare_s, MASK_RESERVE_CPU_S)
        return bits


class GrammarMatcher:
    """One sequence's position in a grammar."""

    def __init__(self, matcher: LLMatcher, end_tokens: frozenset[int], budget: _MaskBudget) -> None:
        self._matcher = matcher
        self._end_tokens = end_tokens
        self._budget = budget
        self._ended = False  # an end token is ours to count: the matcher never sees one

    @property
    def done(self) -> bool:
        """Whether the text is complete and nothing can follow it."""
        return self._ended or (self._matcher.is_stopped() and not self._matcher.is_error())

    def copy(self) -> "GrammarMatcher":
        other = GrammarMatcher(self._matcher.deep_copy(), self._end_tokens, self._budget)
        other._ended = self._ended
        return other

    def mask(self, logits: NDArray[np.float32]) -> None:
        """Sets forbidden tokens to -inf. Raises ValueError if the grammar has run over a limit."""
        if self.done:
            allowed = np.zeros(len(logits), np.uint8)
            allowed[list(self._end_tokens)] = 1
        else:
            self._check_forced()
            bits = np.frombuffer(self._budget.bitmask(self._matcher), np.uint8)
            self._raise_error()
            allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        np.putmask(logits, allowed == 0, -np.inf)

    def advance(self, token: int) -> None:
        """Raises ValueError if the token is refused, or the grammar has run over a limit."""
        if not self.accepts([token]):
            self._raise_error()
            raise ValueError("the grammar does not allow this token")
        if token in self._end_tokens:
            self._ended = True
        else:
            self._matcher.consume_token(token)
            self._raise_error()

    def forced(self) -> list[int]:
        """The tokens that must come next. Does not advance."""
        if self.done:
            return []
        self._check_forced()
        return self._matcher.compute_ff_tokens()

    def accepts(self, tokens: Sequence[int]) -> int:
        """How many of `tokens` could follow, in order. Does not advance."""
        if self._ended or not tokens:
            return 0
        if self.done:
            return int(tokens[0] in self._end_tokens)
        return self._matcher.validate_tokens(list(tokens))

    def _check_forced(self) -> None:
        if len(self._matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
            raise ValueError(f"the grammar forces more than {MAX_FORCED_BYTES} bytes in a row")

    def _raise_error(self) -> None:
        if self._matcher.is_error():
            raise ValueError(describe_error(self._matcher.get_error()))


class GrammarCompiler:
    """Compiles grammars for one vocabulary. Thread-safe; building it reads every token.

    llguidance can crash on a hostile grammar, so a client's must first pass the ingress's trial.
    """

    def __init__(self, vocabulary: "Vocabulary") -> None:
        self._end_tokens = vocabulary.end_tokens
        tokens = _Tokens(vocabulary)
        ends = sorted(vocabulary.end_tokens) or None
        self._tokenizer = LLTokenizer(TokenizerWrapper(tokens), eos_token=ends)
        self._start = lru_cache(_CACHED_GRAMMARS)(self._build)

    def compile(self, grammar: str) -> GrammarMatcher:
        """Raises ValueError if the grammar is malformed, too complex or matches nothing."""
        return GrammarMatcher(self._start(grammar).deep_copy(), self._end_tokens, _MaskBudget())

    def _build(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        # A dead end at the first token shows only in a mask, and the lexer states that the mask
        # builds are then there for every copy.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(describe_error(matcher.get_error()))
        return matcher


def tokenize_continuation(vocabulary: "Vocabulary", text: str) -> list[int]:
    """Tokenises text that follows other text, so without SentencePiece's leading space."""
    if not vocabulary.adds_space_prefix:
        return vocabulary.tokenize(text)
    lead = "\x02"  # merges with nothing
    return vocabulary.tokenize(lead + text)[len(vocabulary.tokenize(lead)) :]


class _Tokens:
    """A vocabulary as llguidance reads one. Its real tokeniser is what allows forced tokens."""

    def __init__(self, vocabulary: "Vocabulary") -> None:
        self._vocabulary = vocabulary
        self.bos_token_id = vocabulary.bos
        self.eos_token_id = min(vocabulary.end_tokens, default=0)
        self.tokens = [vocabulary.piece(token) for token in range(vocabulary.size)]
        # A token that decodes to nothing must never stand for text in a grammar.
        silent = {token for token, piece in enumerate(self.tokens) if not piece}
        self.special_token_ids = sorted(silent | vocabulary.end_tokens)
        for token in self.special_token_ids:
            self.tokens[token] = vocabulary.piece(token, special=True) or b"<[%d]>" % token

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("llguidance offers bytes first, and text when they are refused")
        return tokenize_continuation(self._vocabulary, text)


def describe_error(error: str) -> str:
    """One line from an error of llguidance, which quotes the grammar below the cause."""
    if error.startswith("NoExtension"):
        return MATCHES_NOTHING
    if regex_cause := re.search(r"^error: (.*)", error, re.MULTILINE):
        return f"invalid regular expression: {regex_cause[1][:300]}"
    first_line = error.strip().partition("\n")[0]
    if _OVER_A_LIMIT.search(re.sub(r'".*"', "", first_line)):
        return _AMBIGUOUS
    # A Lark grammar may hold a schema, which is llguidance's to read.
    return re.sub(r"^at .*?: failed to compile JSON schema: |\. Enable '.*", "", first_line)[:300]
