"""Tokenises a rendered prompt so that only the template's own special tokens are special.

Before rendering, a mark goes inside each special token that the request spells out. The marks are
lone surrogates, which valid text never holds, and which pass through a template's string filters.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import TYPE_CHECKING, Any

from caravan.chat.files import FILE_EDGE, MEDIA_MARKER, file_mark, split_at_files, without_files
from caravan.chat.request import ChatError
from caravan.llama.grammar import tokenize_continuation
from caravan.llama.special_tokens import by_first, longest_of

if TYPE_CHECKING:
    from caravan.llama.vocabulary import Vocabulary

_TYPED = "\udb71"  # inside a control token, which llama.cpp can be told to read as text
_SPLIT = "\udb72"  # inside a token that llama.cpp always matches, unless it is given in halves
CURSOR = "\udb73"  # where a continued message ends

# llama.cpp counts some turn markers, such as gpt-oss's <|start|>, as ordinary added tokens. The bar
# tells them from <think> and <tool_call>, which clients write on purpose and templates look for.
_TURN_MARKER = re.compile(r"<[|\uff5c][^<>\s]+>|<[^<>\s]+[|\uff5c]>")
_UNKNOWN_TOKENS = ("<unk>", "[UNK]")
# Templates look these up, so they stay whole even in a vocabulary that has, say, <function>.
_STRUCTURAL_KEYS = frozenset(
    {"role", "content", "reasoning_content", "reasoning", "thinking", "tool_calls", "tool_call_id"}
    | {"id", "function", "name", "description", "arguments", "parameters"}
    | {"type", "properties", "required", "items", "enum"}
)


class PromptTokenizer:
    def __init__(self, vocabulary: "Vocabulary", template_source: str) -> None:
        self._vocabulary = vocabulary
        self.control = dict(vocabulary.special_tokens)
        added = set()
        for text in {*_TURN_MARKER.findall(template_source), *_UNKNOWN_TOKENS} - set(self.control):
            tokens = vocabulary.tokenize(text, parse_special=True)
            if len(tokens) == 1 and vocabulary.piece(tokens[0], special=True) == text.encode():
                if vocabulary.tokenize(text) == tokens:
                    added.add(text)
                else:
                    self.control[text] = tokens[0]
        self.control.pop("", None)
        self._special = {*self.control, *added}
        self._control = re.compile(f"({longest_of(self.control)})(?!{_TYPED})")
        self._starts = [(_starts(self.control), _TYPED), (_starts(added), _SPLIT)]

    def split(self, text: str) -> list[str]:
        """Plain text at the even positions, control tokens at the odd ones."""
        return self._control.split(text)

    def protect(self, value: Any, field: str, *, has_files: bool = False) -> Any:
        """A copy of JSON-like data in which every special token is marked as text."""
        try:
            return self._protect(value, has_files)
        except UnicodeEncodeError:
            raise ChatError(f"{field} holds text that is not valid Unicode", field) from None
        except RecursionError:
            raise ChatError(f"{field} is nested too deeply", field) from None

    def tokenize(self, text: str) -> list[int]:
        """The tokens of a rendered prompt, with BOS once if the model or the template wants it."""
        tokens = self._tokenize(_with_marks_restored(text))
        bos = self._vocabulary.bos
        if self._vocabulary.adds_bos and bos is not None and tokens[:1] != [bos]:
            tokens.insert(0, bos)
        return tokens

    def tokenize_around_files(self, text: str) -> tuple[list[list[int]], list[int]]:
        """As in llama-server, the text on each side of a file is tokenised alone."""
        (first, *others), indices = split_at_files(_with_marks_restored(text))
        return [self.tokenize(first), *map(self._tokenize, others)], indices

    def _tokenize(self, text: str) -> list[int]:
        if _TYPED in text or _SPLIT in text:
            return self._tokenize_marked(text)
        return self._vocabulary.tokenize(text, parse_special=True)

    def _protect(self, value: Any, has_files: bool = False) -> Any:
        if isinstance(value, str):
            if has_files and FILE_EDGE in value:
                texts, indices = split_at_files(value)
                pairs = zip(texts, [*map(file_mark, indices), ""], strict=True)
                return "".join(self._protect(text) + mark for text, mark in pairs)
            value.encode()
            for starts, mark in self._starts:
                value = starts.sub(rf"\g<0>{mark}", value)
            # Text that happens to spell a mark out must not turn into one.
            return value.replace("\\udb7", f"\\{_TYPED}udb7")
        if isinstance(value, Mapping):
            return {self._protect_key(k): self._protect(v, has_files) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._protect(item, has_files) for item in value]
        return value

    def _protect_key(self, key: str) -> Any:
        if key in _STRUCTURAL_KEYS:
            return key
        # Some templates write a schema's keys as tags.
        for tag in (f"<{key}>", f"</{key}>"):
            if tag in self._special:
                return key[:1] + (_TYPED if tag in self.control else _SPLIT) + key[1:]
        return self._protect(key)

    def _tokenize_marked(self, text: str) -> list[int]:
        tokens: list[int] = []
        before = ""
        for marked, group in groupby(self.split(text), lambda p: _TYPED in p or _SPLIT in p):
            run = list(group)
            if not marked:
                tokens += self._vocabulary.tokenize("".join(run), parse_special=True)
                before = run[-1]
                continue
            first, *others = "".join(run).replace(_TYPED, "").split(_SPLIT)
            if before and len(self._vocabulary.tokenize(before + "\n", parse_special=True)) == 1:
                first = first.lstrip(" \t\n\r\f\v")  # this control token swallows blanks
            tokens += self._vocabulary.tokenize(first)
            for other in others:
                tokens += tokenize_continuation(self._vocabulary, other)
        return tokens


def unmarked(text: str) -> str:
    """With llama-server's marker for each file."""
    text = without_files(_with_marks_restored(text), MEDIA_MARKER)
    return text.replace(_TYPED, "").replace(_SPLIT, "")


def _with_marks_restored(text: str) -> str:
    """A template that prints a whole dict or list spells the marks out."""
    for mark in (_TYPED, _SPLIT, FILE_EDGE):
        text = text.replace(ascii(mark)[1:-1], mark)
    return text


def _starts(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each of `texts`, so that overlapping ones are all found."""
    branches = [f"{re.escape(first)}(?={longest_of(rests)})" for first, rests in by_first(texts)]
    return re.compile("|".join(branches) or "(?!)")
