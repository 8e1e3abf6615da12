"""Text to tokens and back."""

import ctypes
import hashlib
import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import cached_property
from numbers import Integral

from caravan.llama.errors import LlamaError, TokenError
from caravan.llama.library import lib
from caravan.llama.native import Native, Owner
from caravan.llama.special_tokens import SpecialTokens
from caravan.llama.word_pieces import WordPieces

_MAX_TEXT_BYTES = 2**28  # llama.cpp counts in 32 bits, and normalising can lengthen a text
_UNCUT_CHARS = 8192  # too few for the number of special tokens to matter
_ALWAYS_PARSED = lib.LLAMA_TOKEN_ATTR_USER_DEFINED
_PARSED_IF_ASKED = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN
_STRIPPING = lib.LLAMA_TOKEN_ATTR_LSTRIP | lib.LLAMA_TOKEN_ATTR_RSTRIP
_FIM_GETTERS = {
    "prefix": lib.llama_vocab_fim_pre,
    "suffix": lib.llama_vocab_fim_suf,
    "middle": lib.llama_vocab_fim_mid,
    "repo": lib.llama_vocab_fim_rep,
    "separator": lib.llama_vocab_fim_sep,
}


class Vocabulary(Owner):
    """Safe to use from many threads. It keeps its model loaded, until that is closed."""

    def __init__(self, model: Native, metadata: Mapping[str, str]) -> None:
        self._native = model
        self._pointer = pointer = lib.llama_model_get_vocab(model.pointer)
        kind = lib.llama_vocab_type(pointer)
        self._metadata = metadata
        self._is_word_piece = kind == lib.LLAMA_VOCAB_TYPE_WPM
        self._is_bpe = kind == lib.LLAMA_VOCAB_TYPE_BPE
        # llama.cpp's BPE does not compose accents, even where the GGUF asks for it.
        self._composes = metadata.get("tokenizer.ggml.normalizer.nfc") == "true"
        self.size: int = lib.llama_vocab_n_tokens(pointer)
        self.bos = self._known(lib.llama_vocab_bos(pointer))
        self.eos = self._known(lib.llama_vocab_eos(pointer))
        self.sep = self._known(lib.llama_vocab_sep(pointer))
        # llama.cpp opens a WordPiece text with BOS whatever the file says.
        self.adds_bos: bool = lib.llama_vocab_get_add_bos(pointer) or self._is_word_piece
        by_default = "true" if kind == lib.LLAMA_VOCAB_TYPE_SPM else "false"
        self.adds_space_prefix = (
            metadata.get("tokenizer.ggml.add_space_prefix", by_default) == "true"
        )
        fim = {name: self._known(get(pointer)) for name, get in _FIM_GETTERS.items()}
        self.fim_tokens = {name: token for name, token in fim.items() if token is not None}
        self._finders: dict[bool, SpecialTokens] = {}

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The tokens that end a generation."""
        _model = self._hold()
        is_end, pointer = lib.llama_vocab_is_eog, self._pointer
        return frozenset(token for token in range(self.size) if is_end(pointer, token))

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """The control tokens, by their text."""
        return {
            text: token
            for token, text, attributes in self._specials
            if attributes & lib.LLAMA_TOKEN_ATTR_CONTROL
        }

    @cached_property
    def fingerprint(self) -> str:
        """Equal for vocabularies that give every id the same text."""
        _model = self._hold()
        texts = (lib.llama_vocab_get_text(self._pointer, token) for token in range(self.size))
        return hashlib.sha256(b"\0".join(texts)).hexdigest()[:32]

    def tokenize(
        self, text: str, *, add_special: bool = False, parse_special: bool = False
    ) -> list[int]:
        """`add_special` adds what the model expects around a text, such as BOS.

        `parse_special` reads the text of a control token as that token: not for users' text.
        """
        if self._composes:
            text = unicodedata.normalize("NFC", text)
        if self._is_word_piece:
            tokens = self._word_pieces.tokenize(_utf8(text).decode(), parse_special)
        else:
            parts = cut_long_words(text) if self._is_bpe else [text]
            if len(parts) == 1 and len(text) <= _UNCUT_CHARS:
                return self._tokenize(text, add_special, parse_special)
            tokens = [token for part in parts for token in self._tokenize_long(part, parse_special)]
        frame = self._tokenize("", add_special, False)
        return frame[: self.adds_bos] + tokens + frame[self.adds_bos :]

    def piece(self, token: int, *, special: bool = False) -> bytes:
        """The token's bytes, maybe part of a character. Control tokens have none unless asked."""
        _model = self._hold()
        if not isinstance(token, int | Integral) or not 0 <= token < self.size:
            raise TokenError(f"token {token!r} is not in the vocabulary of {self.size}")
        length = -64
        while length < 0:  # a negative answer is the room that it needs
            buffer = ctypes.create_string_buffer(-length)
            length = lib.llama_token_to_piece(self._pointer, token, buffer, -length, 0, special)
        return buffer.raw[:length]

    def detokenize(self, tokens: Iterable[int], *, special: bool = False) -> str:
        """The pieces joined, as a stream would show them: no space is added or removed."""
        pieces = (self.piece(token, special=special) for token in tokens)
        return b"".join(pieces).decode(errors="replace")

    @cached_property
    def _specials(self) -> list[tuple[int, str, int]]:
        """The id, text and attributes of each token that llama.cpp looks for before splitting."""
        _model = self._hold()
        attributes_of, pointer = lib.llama_vocab_get_attr, self._pointer
        return [
            (token, lib.llama_vocab_get_text(pointer, token).decode(errors="replace"), attributes)
            for token in range(self.size)
            if (attributes := attributes_of(pointer, token)) & (_ALWAYS_PARSED | _PARSED_IF_ASKED)
        ]

    @cached_property
    def _word_pieces(self) -> WordPieces:
        _model = self._hold()
        text_of, attributes_of = lib.llama_vocab_get_text, lib.llama_vocab_get_attr
        pointer = self._pointer
        tokens = [
            (text_of(pointer, token).decode(errors="replace"), attributes_of(pointer, token))
            for token in range(self.size)
        ]
        return WordPieces(tokens, self._metadata)

    def _finder(self, parse_special: bool) -> SpecialTokens:
        if parse_special not in self._finders:
            parsed = {
                text: attributes
                for _, text, attributes in self._specials
                if text and (parse_special or not attributes & _PARSED_IF_ASKED)
            }
            strips = any(attributes & _STRIPPING for attributes in parsed.values())
            self._finders[parse_special] = SpecialTokens(parsed, blanks_are_stripped=strips)
        return self._finders[parse_special]

    def _tokenize_long(self, text: str, parse_special: bool) -> list[int]:
        tokens: list[int] = []
        for part in self._finder(parse_special).parts(text):
            tokens[-1:] = self._tokenize(part, False, parse_special)  # parts overlap by a token
        return tokens

    def _tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        _model = self._hold()
        data = _utf8(text)
        if len(data) > _MAX_TEXT_BYTES:
            raise LlamaError(f"a text of {len(data)} bytes is over the limit of {_MAX_TEXT_BYTES}")
        count = -(len(data) + 4)
        while count < 0:
            tokens = (ctypes.c_int32 * -count)()
            count = lib.llama_tokenize(
                self._pointer, data, len(data), tokens, -count, add_special, parse_special
            )
        return tokens[:count]

    def _known(self, token: int) -> int | None:
        return token if 0 <= token < self.size else None


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:  # JSON can carry half of a surrogate pair
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


_WINDOW_CHARS = 4096
# Every pre-tokeniser ends a word between a letter or digit and a space or common punctuation.
_WORD_END = re.compile(r"[^\W_][\s!-&(-/:-@\[-`{-~\u3001\u3002\uff01-\uff0f\uff5c]")


def cut_long_words(text: str) -> list[str]:
    """Parts that join to the text, cut only where no word ends for thousands of characters.

    Many of llama.cpp's BPE tokenisers split text with std::regex, which recurses for each character
    of a match, so one long enough word overflows the stack.
    """
    cuts = [
        start + _WINDOW_CHARS // 2
        for start in range(0, len(text) - _WINDOW_CHARS + 1, _WINDOW_CHARS)
        if not _WORD_END.search(text, start, start + _WINDOW_CHARS)
    ]
    return [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
