"""Embedding models tokenise as their tokenizer.json does, in every script."""

import json
import random
import unicodedata
from functools import cache
from pathlib import Path

import pytest
from gguf import GGUFWriter
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from caravan.llama.model import Model
from caravan.server.pairs import PairEncoder
from caravan.store.convert.vocabulary import read_vocabulary
from caravan.store.inspect import SECOND_SEGMENT_KEY
from tests.support.templates import real_vocabulary

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
CASED = "google-bert/bert-base-cased"
SCRIPTS = [
    "서울 날씨",
    "Ünïcödé naïve café, Tiếng Việt, İstanbul, Straße, ǅ ﬁ",
    "नमस्ते दुनिया, क़िला, বাংলা ভাষা, தமிழ் மொழி",
    "สวัสดีครับ น้ำ ພາສາລາວ ភាសាខ្មែរ",
    "مَرْحَبًا بالعالم، می\u200cروم שָׁלוֹם",
    "東京の天気はどうですか。がぎぐ パン、北京 \U00020000 \uf900",
    "Привет, ёжик и йод. ΟΔΥΣΣΕΥΣ άλφα",
    "🦙 a🙂b 👨\u200d👩\u200d👧 ❤\ufe0f 🇰🇷 €5 ±½ “so”—a…",
    "  two  blanks\r\n\tand\xa0more\u3000 ",
    "x" * 100 + " " + "x" * 101 + " " + "é" * 100,
    "",
]
_chance = random.Random(0)
_CHARACTERS = [*" ".join(SCRIPTS), *map(chr, range(0x20))]
TEXTS = [
    *SCRIPTS,
    *(unicodedata.normalize("NFD", text) for text in SCRIPTS),
    "a\x00b\x0bc\x85d\u200be\xadf\ufeffg\ufffdh\ue000i\u2028j",
    "a\u2581b \u2581 ##ing # [unused1] [PAD40000] a[SEP]b [mask] [MASK]",
    "a" * 20_000 + " long text. " * 2000,
    *("".join(_chance.choices(_CHARACTERS, k=30)) for _ in range(200)),
    " ".join(f"a{chr(code)}b" for code in range(0xD800)),
]


@cache
def published(repository):
    return Path(hf_hub_download(repository, "tokenizer.json")).read_text(encoding="utf-8")


def reference(tokenizer_json):
    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.padding = tokenizer.truncation = None
    return tokenizer.compile()


def assert_same_tokens(vocabulary, tokenizer_json, texts=TEXTS):
    encode = reference(tokenizer_json).encode
    for text in texts:
        tokens = vocabulary.tokenize(text, add_special=True, parse_special=True)
        assert tokens == encode(text).ids, ascii(text[:100])


def converted(folder, tokenizer, without=()):
    """The vocabulary of this tokenizer.json, from a GGUF that lacks the flags in `without`."""
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    table = read_vocabulary(folder, {"vocab_size": len(tokenizer["model"]["vocab"]) + 8})
    table.flags = {flag: value for flag, value in table.flags.items() if flag not in without}
    writer = GGUFWriter(folder / "vocabulary.gguf", "bert")
    table.describe(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return Model(folder / "vocabulary.gguf", vocab_only=True).vocabulary


def test_a_converted_embedding_model(embedding_model):
    with Model(embedding_model, vocab_only=True) as model:
        assert len(model.tokenize("서울 날씨", add_special=True)) == 12
        assert_same_tokens(model.vocabulary, published(MINILM))


def test_a_ready_made_file():
    assert_same_tokens(real_vocabulary("bert-bge"), published(MINILM))  # both have BERT's words


def test_a_rerankers_pairs(rerank_model):
    encode = reference(published(RERANKER)).encode
    with Model(rerank_model, vocab_only=True) as model:
        pairs = PairEncoder(model.vocabulary, model.metadata)
        offset = int(model.metadata[SECOND_SEGMENT_KEY])
        for query, document in zip(SCRIPTS, reversed(SCRIPTS), strict=True):
            expected = encode((query, document))
            segments = zip(expected.ids, expected.type_ids, strict=True)
            assert pairs.encoder(query)(document) == [t + offset * s for t, s in segments]


@pytest.mark.parametrize(
    "without", [(), ("normalizer.lowercase", "normalizer.strip_accents")], ids=["new", "old"]
)
def test_a_cased_model_keeps_its_capitals_even_if_its_file_does_not_say_so(tmp_path, without):
    vocabulary = converted(tmp_path, json.loads(published(CASED)), without)
    assert_same_tokens(vocabulary, published(CASED))


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("normalizer", {"strip_accents": False}),
        ("normalizer", {"handle_chinese_chars": False, "clean_text": False}),
        ("model", {"max_input_chars_per_word": 200, "unk_token": "[MASK]"}),
    ],
)
def test_unusual_settings_survive_conversion(tmp_path, part, change):
    tokenizer = json.loads(published(MINILM))
    tokenizer[part] |= change
    assert_same_tokens(converted(tmp_path, tokenizer), json.dumps(tokenizer))


def test_added_words_are_found_in_any_case(tmp_path):
    tokenizer = json.loads(published(MINILM))
    added = {"id": 30522, "content": "Covid-19", "special": False, "normalized": True}
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | added)
    vocabulary = converted(tmp_path, tokenizer)
    assert vocabulary.tokenize("COVID-19") == [30522]
    assert_same_tokens(vocabulary, json.dumps(tokenizer), ["a covid-19b, Covid 19"])


def test_typed_special_tokens_and_half_characters_are_text():
    vocabulary = real_vocabulary("bert-bge")
    assert vocabulary.tokenize("[SEP]") == vocabulary.tokenize("[ sep ]")
    assert vocabulary.tokenize("a\ud83db") == vocabulary.tokenize("a\ufffdb")


def test_xlm_robertas_unigram():
    vocabulary = real_vocabulary("nomic-bert-moe")
    assert_same_tokens(vocabulary, published("FacebookAI/xlm-roberta-base"), SCRIPTS)
