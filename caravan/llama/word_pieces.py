"""BERT's WordPiece tokeniser, rebuilt from a GGUF's vocabulary with the `tokenizers` library.

llama.cpp's own gives other tokens than the model was trained on. It keeps only the first letter of
a Korean syllable, drops the vowel signs of Indic scripts, and has no limit on a word's length.
"""

import json
from collections.abc import Mapping, Sequence

from tokenizers import AddedToken, Tokenizer
from tokenizers.models import WordPiece
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

from caravan.llama.errors import LlamaError
from caravan.llama.library import lib

# GGUF has no keys for these settings of tokenizer.json, so only our converter writes them, as JSON.
SETTINGS_KEY = "caravan.word_pieces"
USUAL_SETTINGS = {"clean_text": True, "handle_chinese_chars": True, "max_input_chars_per_word": 100}

_WORD_START = "\u2581"
_SPECIAL = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN
_USUAL_UNKNOWN_TOKEN = 100
# An uncased vocabulary may hold a few capitals. In a cased one, a third of the words have some.
_CASED_SHARE = 0.02


class WordPieces:
    def __init__(self, tokens: Sequence[tuple[str, int]], metadata: Mapping[str, str]) -> None:
        """`tokens` has each id's text and attributes."""
        ids, added, words = {}, [], []
        for token, (text, attributes) in enumerate(tokens):
            if not text or attributes & lib.LLAMA_TOKEN_ATTR_UNUSED:
                continue
            if attributes & _SPECIAL:
                added.append(AddedToken(text, special=True, normalized=False))
            elif attributes & lib.LLAMA_TOKEN_ATTR_USER_DEFINED:
                text = text.removeprefix(_WORD_START) or text
                added.append(AddedToken(text, normalized=True))
            elif text.startswith(_WORD_START) and text != _WORD_START:
                words.append(text := text.removeprefix(_WORD_START))
            else:
                text = f"##{text}"  # a piece inside a word
            ids[text] = token

        named = metadata.get("tokenizer.ggml.unknown_token_id")
        unknown = int(named) if named else ids.get("[UNK]", _USUAL_UNKNOWN_TOKEN)
        unknown_text = next((text for text, token in ids.items() if token == unknown), None)
        if unknown_text is None:
            raise LlamaError("the model's WordPiece vocabulary has no token for unknown words")

        def flag(name: str, default: bool) -> bool:
            return metadata.get(f"tokenizer.ggml.normalizer.{name}", str(default).lower()) == "true"

        # Older files do not say whether they are cased, but their words show it.
        is_cased = sum(word != word.lower() for word in words) > _CASED_SHARE * len(words)
        lowercase = flag("lowercase", not is_cased)
        settings = USUAL_SETTINGS | json.loads(metadata.get(SETTINGS_KEY, "{}"))
        limit_chars = settings["max_input_chars_per_word"]
        model = WordPiece(ids, unk_token=unknown_text, max_input_chars_per_word=limit_chars)
        tokenizer = Tokenizer(model)
        tokenizer.normalizer = BertNormalizer(
            clean_text=settings["clean_text"],
            handle_chinese_chars=settings["handle_chinese_chars"],
            strip_accents=flag("strip_accents", lowercase),
            lowercase=lowercase,
        )
        tokenizer.pre_tokenizer = BertPreTokenizer()
        tokenizer.add_tokens(added)
        self._compiled = tokenizer.compile()

    def tokenize(self, text: str, parse_special: bool) -> list[int]:
        return self._compiled.encode(text, encode_special_tokens=not parse_special).ids
