import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from caravan.llama.devices import list_devices, list_gpus, system_info
from caravan.llama.errors import LoadError, TokenError
from caravan.llama.library import lib
from caravan.llama.model import Model
from caravan.llama.vocabulary import cut_long_words
from tests.support.tiny_models import CHAT_TEMPLATE, KINDS


@pytest.mark.parametrize("vocab_only", [False, True])
def test_a_real_model_describes_itself(small_model, vocab_only, capfd):
    model = Model(small_model, vocab_only=vocab_only)
    assert (model.n_ctx_train, model.n_embd, model.memory_kind) == (8192, 576, "attention")
    assert model.kv_bytes_per_cell("f16", "f16") == 30 * 3 * 64 * 2 * 2
    assert 0.95 < model.size_bytes / small_model.stat().st_size < 1
    vocabulary = model.vocabulary
    assert vocabulary.size == 49152
    assert vocabulary.special_tokens["<|im_end|>"] == vocabulary.eos
    assert vocabulary.eos in vocabulary.end_tokens
    assert not vocabulary.adds_bos
    assert not vocabulary.adds_space_prefix
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("vocab_only", [False, True])
def test_memory_kinds(tiny_path, vocab_only):
    models = [Model(tiny_path(kind), vocab_only=vocab_only) for kind in (*KINDS, "encoder")]
    kinds = ["attention", "window", "recurrent", "recurrent", "none"]
    assert [model.memory_kind for model in models] == kinds


@pytest.mark.parametrize("kind", KINDS)
def test_estimates_match_the_saved_state(tiny, kind):
    context = tiny(kind)
    context.decode([5] * 20)
    estimate = 20 * context.model.kv_bytes_per_cell() + context.model.state_bytes_per_sequence()
    assert estimate <= context.state_bytes(0) <= estimate + 700


def test_chat_templates(tiny_path):
    model = Model(tiny_path())
    assert (model.chat_template(), model.chat_template("tool_use")) == (CHAT_TEMPLATE, None)


def test_fingerprints_follow_the_content(tiny_path, tmp_path, model):
    first, other = Model(tiny_path()), Model(tiny_path(seed=1))
    copy = Model(shutil.copy(tiny_path(), tmp_path / "é b.gguf"), vocab_only=True)
    assert copy.fingerprint == first.fingerprint != other.fingerprint
    assert other.vocabulary.fingerprint == first.vocabulary.fingerprint
    assert model.vocabulary.fingerprint != first.vocabulary.fingerprint


def test_a_split_model_is_the_same_model(tiny_path):
    whole, split = Model(tiny_path()), Model(tiny_path(shard_tensors=8))
    assert split.path.name.endswith("-00001-of-00003.gguf")
    assert (split.size_bytes, split.fingerprint) == (whole.size_bytes, whole.fingerprint)


def test_a_failed_load_gives_the_cause_on_one_line(tiny_path, tmp_path):
    path = tmp_path / "broken.gguf"
    with pytest.raises(LoadError, match="no such file"):
        Model(path)
    for data, cause in (b"<html>" * 9, "magic"), (tiny_path().read_bytes()[:-999], "file bounds"):
        path.write_bytes(data)
        with pytest.raises(LoadError, match=cause) as raised:
            Model(path)
        assert "\n" not in str(raised.value)


@pytest.mark.parametrize("text", ["", " two  spaces ,\r\n", "a\0b", "naïve 日本語 🐫", "=" * 300])
def test_text_survives_a_round_trip(model, text):
    assert model.detokenize(model.tokenize(text)) == text


def test_half_a_surrogate_pair_is_replaced(model):
    assert model.detokenize(model.tokenize("a\ud83db")) == "a\ufffdb"


def test_control_tokens_are_read_and_shown_only_when_asked(model):
    eos = model.vocabulary.eos
    assert eos not in model.tokenize("<|im_end|>")
    assert model.tokenize("<|im_end|>", parse_special=True) == [eos]
    assert (model.detokenize([eos]), model.detokenize([eos], special=True)) == ("", "<|im_end|>")


@pytest.mark.parametrize("token", [-1, 49152, 2**32, 1.0])
def test_a_token_outside_the_vocabulary_is_refused(model, token):
    with pytest.raises(TokenError):
        model.vocabulary.piece(token)


@pytest.mark.parametrize("unit", ["a", " ", "!", "/\n", "a\u0301"])
def test_an_endless_word_does_not_overflow_the_stack(tiny_path, unit):
    model = Model(tiny_path(pre_tokenizer="gpt-4o"), vocab_only=True)
    text = unit * 60_000
    assert model.detokenize(model.tokenize(text, add_special=True)) == text


@pytest.mark.parametrize("unit", ["Plain words. ", '{"a":[1,2]},', "中文没有空格\u3002"])
def test_ordinary_text_is_never_cut(unit):
    assert len(cut_long_words(unit * 10_000)) == 1


def test_threads_tokenise_at_once(model):
    texts = [f"text number {n} " * n for n in range(100)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model.tokenize, texts)) == list(map(model.tokenize, texts))


def test_devices():
    devices = list_devices()
    assert next(device for device in devices if device.name == "CPU").memory().total_bytes > 0
    assert bool(list_gpus()) == lib.llama_supports_gpu_offload()
    assert "CPU" in system_info()
