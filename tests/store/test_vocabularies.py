import argparse
import inspect
import random
from collections import Counter
from functools import cache
from itertools import pairwise

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from caravan.llama.model import Model
from caravan.store.resolve import resolve_model
from tests.store.checkpoints import BYTE_LEVEL, BYTES, tokenizer_json, write_decoder, write_json

TEXTS = [
    "Hello, world!",
    "I'm sure they've said it's 1234567.89, or DON'T they?",
    "def f(x):\n    return x**2  # square\n\n\n\tpass\r\n",
    "trailing spaces   ",
    "Ünïcödé naïve café, 日本語のテキスト, Привет, 🦙🦙",
    "camelCaseName HTTPServer path/to/file.txt a@b.c",
]
CORPUS = [*inspect.getsource(argparse).splitlines(keepends=True)[:800], *TEXTS * 20]
WORDS = " ".join(TEXTS).split()
_random = random.Random(0)
TEXTS += [
    "".join(word + _random.choice(["", " ", "  ", "\n"]) for word in _random.sample(WORDS, 6))
    for _ in range(100)
]

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FIRST, SECOND = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
ADDS_BOS = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, FIRST],
    "pair": [FIRST, SECOND],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
}
SPECIAL = ["<unk>", "<s>", "</s>"]


def assert_same_tokens(path, encode, texts=TEXTS):
    with Model(path, vocab_only=True) as model:
        for text in texts:
            assert model.tokenize(text, add_special=True, parse_special=True) == encode(text), text


def assert_both_formats_convert(folder, published, texts=TEXTS):
    """Checks tokenizer.json as most models publish it, and as the library saves it now."""
    write_json(folder / "tokenizer.json", published)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    compiled = tokenizer.compile()
    assert_same_tokens(resolve_model(f"{folder}:F16"), lambda t: compiled.encode(t).ids, texts)
    tokenizer.save(str(folder / "tokenizer.json"))
    assert_same_tokens(resolve_model(f"{folder}:F16"), lambda t: compiled.encode(t).ids, texts)


@cache
def merges_across_words():
    """Learnt without splitting, so that a split in the wrong place changes the tokens."""
    symbols = [BYTES[byte] for byte in " ".join(TEXTS).encode()]
    merges = []
    for _ in range(300):
        (pair, _), *_ = Counter(pairwise(symbols)).most_common(1)
        merges.append(pair)
        merged = []
        for symbol in symbols:
            if merged and (merged[-1], symbol) == pair:
                merged[-1] += symbol
            else:
                merged.append(symbol)
        symbols = merged
    return merges


@pytest.fixture
def folder(cache, tmp_path):
    write_decoder(tmp_path / "m", vocab_size=1024, bos_token_id=1, eos_token_id=2)
    return tmp_path / "m"


@pytest.mark.parametrize(
    ("fixture", "repository", "special"),
    [
        ("small_model", "HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_start|>user\nHi<|im_end|>"),
        ("embedding_model", "sentence-transformers/all-MiniLM-L6-v2", "a [MASK] b"),
        ("rerank_model", "cross-encoder/ms-marco-MiniLM-L6-v2", "a [SEP] [PAD40000] b"),
    ],
)
def test_real_tokenizers(request, fixture, repository, special):
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.padding = tokenizer.truncation = None
    compiled = tokenizer.compile()
    path = request.getfixturevalue(fixture)
    assert_same_tokens(path, lambda text: compiled.encode(text).ids, [*TEXTS, special])


@pytest.mark.parametrize(
    ("pattern", "whole_words", "adds_bos", "composes"),
    [
        pytest.param(None, False, False, False, id="gpt-2"),
        pytest.param(LLAMA3, True, True, False, id="llama3"),
        pytest.param(LLAMA3, True, False, False, id="llama3 without bos"),
        pytest.param(LLAMA3, False, True, False, id="llama3 always merging"),
        pytest.param(LLAMA3.replace("{1,3}", ""), False, False, True, id="qwen"),
        pytest.param(TEKKEN, True, True, False, id="tekken"),
    ],
)
def test_byte_level_bpe(folder, pattern, whole_words, adds_bos, composes):
    merges, ordinary = merges_across_words(), ["<think>", "<|fim_prefix|>"]
    # No merge leads to "unmerged".
    texts = [*SPECIAL, *BYTES.values(), *dict.fromkeys(map("".join, merges)), "unmerged", *ordinary]
    published = tokenizer_json(texts, merges, SPECIAL, ordinary, ignore_merges=whole_words)
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    steps = [split, BYTE_LEVEL | {"use_regex": False}] if pattern else [BYTE_LEVEL]
    published["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    if composes:
        published["normalizer"] = {"type": "NFC"}
    if adds_bos:
        published["post_processor"] = {"type": "Sequence", "processors": [BYTE_LEVEL, ADDS_BOS]}

    extra = ["unmerged", "a<think>b</s> c<|fim_prefix|>", "cafe\u0301"]
    assert_both_formats_convert(folder, published, TEXTS + extra)
    with Model(resolve_model(f"{folder}:F16"), vocab_only=True) as model:
        assert {"</s>", "<|fim_prefix|>"} <= model.vocabulary.special_tokens.keys()
        assert model.detokenize([texts.index("<think>")]) == "<think>"
        assert model.metadata["tokenizer.ggml.normalizer.nfc"] == str(composes).lower()


def train_sentencepiece(folder, adds_space):
    (folder / "tokenizer.json").unlink()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=1000,
        byte_fallback=True,
        add_dummy_prefix=adds_space,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece_model(folder, adds_space):
    pieces = train_sentencepiece(folder, adds_space)
    added = {"1000": {"content": "[INST]", "special": True}}
    write_json(folder / "tokenizer_config.json", {"added_tokens_decoder": added})
    path = resolve_model(f"{folder}:F16")
    assert_same_tokens(path, lambda text: pieces.encode(text, add_bos=True))
    assert_same_tokens(path, lambda _: [1, 1000], ["[INST]"])


@pytest.mark.parametrize("style", ["normalizer", "first", "never"])
def test_sentencepiece_in_tokenizer_json(folder, style):
    pieces = train_sentencepiece(folder, adds_space=True)
    (folder / "tokenizer.model").unlink()
    # Shuffled, so that only the merges tell the order.
    texts = [pieces.id_to_piece(i) for i in range(1000)]
    shuffled = texts[:3] + random.Random(0).sample(texts[3:], 997)
    known = set(texts)
    cuts = ((text[:i], text[i:]) for text in texts for i in range(1, len(text)))
    merges = [" ".join(pair) for pair in cuts if known.issuperset(pair)]
    published = tokenizer_json(shuffled, merges, SPECIAL, unk_token="<unk>", byte_fallback=True)
    published["post_processor"] = ADDS_BOS
    if style == "normalizer":
        prepend = {"type": "Prepend", "prepend": "\u2581"}
        replace = {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}
        published["normalizer"] = {"type": "Sequence", "normalizers": [prepend, replace]}
    else:
        metaspace = {"type": "Metaspace", "replacement": "\u2581", "split": False}
        published["pre_tokenizer"] = metaspace | {"prepend_scheme": style}
    assert_both_formats_convert(folder, published)
