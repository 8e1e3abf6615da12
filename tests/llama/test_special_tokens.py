import random

import pytest

from caravan.llama import special_tokens, vocabulary
from caravan.llama.special_tokens import SpecialTokens
from tests.support.templates import real_vocabulary

PLAIN = ["a", "word", " ", "  ", " " * 9, "\n", "\n\n", "\t", "<", "|>", "é", "日本"]


# Phi-3's tokens swallow blanks, MPT's are runs of spaces, and BERT frames its texts.
@pytest.mark.parametrize("name", ["phi-3", "mpt", "bert-bge", "refact"])
def test_a_text_cut_at_every_chance_has_the_same_tokens(name, monkeypatch):
    words, rng = real_vocabulary(name), random.Random(0)
    specials = list(words.special_tokens)
    texts = [
        "".join(rng.choice(rng.choice([PLAIN, specials])) for _ in range(40)) for _ in range(50)
    ]

    def tokenize_all():
        return [
            words.tokenize(text, add_special=True, parse_special=parse)
            for text in texts
            for parse in (False, True)
        ]

    whole = tokenize_all()
    monkeypatch.setattr(vocabulary, "_UNCUT_CHARS", 0)
    monkeypatch.setattr(special_tokens, "_PART_CHARS", 1)
    assert tokenize_all() == whole


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("..<a>..", ["..<a>", "<a>.."]),
        ("..[<a>]..", ["..[<a>]", "[<a>].."]),
        ("[<a>]..", ["[<a>].."]),
        ("..<a>>>>..", ["..<a>>>>.."]),
    ],
)
def test_no_cut_is_made_where_tokens_overlap(text, parts, monkeypatch):
    monkeypatch.setattr(special_tokens, "_PART_CHARS", 1)
    finder = SpecialTokens(["<a>", "[<a>]", "a>>>>"], blanks_are_stripped=False)
    assert list(finder.parts(text)) == parts


def test_llama_cpp_never_sees_many_special_tokens_at_once(model, monkeypatch):
    words, sizes = model.vocabulary, []
    native = words._tokenize

    def counting(text, *options):
        sizes.append(text.count("<|im_end|>"))
        return native(text, *options)

    monkeypatch.setattr(words, "_tokenize", counting)
    tokens = words.tokenize("Hi<|im_end|>" * 5000, parse_special=True)
    assert tokens == [*words.tokenize("Hi"), words.eos] * 5000
    assert max(sizes) < 200
