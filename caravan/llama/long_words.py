"""Cuts the words that are too long for llama.cpp's BPE tokenisers.

Many of them split text with std::regex, which recurses for each character of a match, so one
long enough word overflows the stack.
"""

import re

_WINDOW_CHARS = 4096
# Every pre-tokeniser ends a word between a letter or digit and a space or common punctuation.
_WORD_END = re.compile(r"[^\W_][\s!-&(-/:-@\[-`{-~\u3001\u3002\uff01-\uff0f\uff5c]")


def cut_long_words(text: str) -> list[str]:
    """Parts that join to the text, cut only where no word ends for thousands of characters."""
    cuts = [
        start + _WINDOW_CHARS // 2
        for start in range(0, len(text) - _WINDOW_CHARS + 1, _WINDOW_CHARS)
        if not _WORD_END.search(text, start, start + _WINDOW_CHARS)
    ]
    return [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
