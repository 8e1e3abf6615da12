"""Our stages against llama.cpp's own samplers, on the same logits and tokens."""

import ctypes
import random

import numpy as np
import pytest

from caravan import Model, Sampler
from caravan.cluster.sampling.noise import Noise
from caravan.cluster.sampling.sampler import adjust, candidates, sample
from caravan.cluster.sampling.settings import LLAMA_ORDER
from caravan.llama.breakers import with_breakers
from caravan.llama.errors import OptionError
from caravan.llama.library import lib

_TOKEN = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


@pytest.fixture(scope="module")
def vocabulary(small_model):
    return Model(small_model, vocab_only=True).vocabulary


def native_stage(stage, s, vocabulary):
    if stage == "dry":
        texts = [text.encode() for text in s.dry_sequence_breakers]
        numbers = s.dry_multiplier, s.dry_base, s.dry_allowed_length, s.dry_penalty_last_n
        array = (ctypes.c_char_p * len(texts))(*texts)
        return lib.llama_sampler_init_dry(vocabulary._pointer, *numbers, array, len(texts))
    name, *arguments = {
        "penalties": (
            *("penalties", vocabulary.size, s.repeat_last_n),
            *(s.repeat_penalty, s.frequency_penalty, s.presence_penalty),
        ),
        "temperature": ("temp_ext", s.temperature, s.dynatemp_range, s.dynatemp_exponent),
        "top_n_sigma": ("top_n_sigma", s.top_n_sigma),
        "top_k": ("top_k", s.top_k),
        "typ_p": ("typical", s.typical_p, s.min_keep),
        "top_p": ("top_p", s.top_p, s.min_keep),
        "min_p": ("min_p", s.min_p, s.min_keep),
        "xtc": ("xtc", s.xtc_probability, s.xtc_threshold, s.min_keep, 0),
    }[stage]
    return getattr(lib, f"llama_sampler_init_{name}")(*arguments)


def native_logits(sampler, logits, tokens):
    """The row after one of llama.cpp's samplers has seen `tokens`."""
    lib.llama_sampler_reset(sampler)
    for token in tokens:
        lib.llama_sampler_accept(sampler, token)
    data = np.zeros(len(logits), _TOKEN)
    data["id"], data["logit"] = np.arange(len(logits)), logits
    pointer = data.ctypes.data_as(lib.llama_token_data_p)
    array = lib.llama_token_data_array(pointer, len(data), -1, False)
    lib.llama_sampler_apply(sampler, ctypes.byref(array))
    start = (ctypes.addressof(array.data.contents) - data.ctypes.data) // _TOKEN.itemsize
    kept = data[start : start + array.size]
    row = np.full(len(logits), -np.inf)
    row[kept["id"]] = kept["logit"]
    return row


def softmax(row):
    weights = np.exp(row.astype(np.float64) - row.max())
    return weights / weights.sum()


def random_settings(rng):
    options = {
        "temperature": [0, 0.4, 0.8, 1.6],
        "dynatemp_range": [0.3, 1.0],
        "dynatemp_exponent": [0.5, 2],
        "top_n_sigma": [0.7, 2.5],
        "top_k": [1, 3, 40, 2500],
        "typical_p": [0.2, 0.9],
        "top_p": [0, 0.5, 0.95],
        "min_p": [0.001, 0.1],
        "xtc_probability": [1],
        "xtc_threshold": [0.02, 0.6],
        "min_keep": [2, 30],
        "repeat_penalty": [1.4],
        "presence_penalty": [0.7],
        "dry_multiplier": [0.8],
    }
    chosen = {name: rng.choice(values) for name, values in options.items() if rng.random() < 0.4}
    order = rng.sample(LLAMA_ORDER, rng.choice([4, 9, 9]))
    # llama.cpp's typical sampling takes the logarithm of 0 for tokens that these two leave listed.
    before = order[: order.index("typ_p")] if "typ_p" in order else []
    is_cold = "temperature" in before and chosen.get("temperature", 1) < 0.8
    if is_cold or ("top_n_sigma" in before and "top_n_sigma" in chosen):
        order.remove("typ_p")
    return chosen, order


def test_any_order_of_stages_gives_llama_cpps_distribution(vocabulary):
    for case in range(400):
        rng = random.Random(case)
        chosen, order = random_settings(rng)
        logits = np.random.default_rng(case).standard_normal(rng.choice([50, 6000]), np.float32)
        logits *= rng.choice([1, 3])
        tokens = rng.choices(np.argsort(-logits)[:4].tolist(), k=30)
        unordered = Sampler(**chosen, dry_sequence_breakers=[]).settings
        chain = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
        for stage in order:
            lib.llama_sampler_chain_add(chain, native_stage(stage, unordered, vocabulary))
        expected = softmax(native_logits(chain, logits, tokens))
        lib.llama_sampler_free(chain)

        settings = Sampler(**chosen, dry_sequence_breakers=[], samplers=order).settings
        late = adjust(logits, settings, tokens, 0)
        left = candidates(logits, settings, Noise(0, 0), late)
        found = softmax(left.row() / left.temperature)
        # Sums in float32 may put a cut one token further, among thousands.
        assert np.abs(found - expected).sum() < 2e-3, (case, chosen, order)
        if len(logits) == 50:
            assert ((found > 1e-30) == (expected > 1e-30)).all(), (case, chosen, order)
        for position in range(3):
            with np.errstate(divide="ignore"):
                scores = np.log(found) + Noise(0, position).of(np.arange(len(logits)))
            assert sample(logits, settings, position, late) == scores.argmax(), case


@pytest.mark.parametrize(
    "chosen",
    [
        {},
        {"dry_allowed_length": 0, "dry_penalty_last_n": 9, "dry_base": 1},
        {"dry_allowed_length": 1, "dry_sequence_breakers": ["Bob said", "cat.", "é", "t t"]},
        {"dry_base": 1.02, "dry_penalty_last_n": 5000, "dry_sequence_breakers": []},
        {"dry_allowed_length": 4, "dry_penalty_last_n": 5000},
    ],
)
def test_dry_gives_llama_cpps_penalties(vocabulary, chosen):
    settings = with_breakers(Sampler(dry_multiplier=0.8, **chosen).settings, vocabulary)
    native = native_stage("dry", settings, vocabulary)
    words = [" the cat", " sat", " Bob said", " Bob", ".", ":", ".\n", " café", " the the the"]
    rng, penalised = random.Random(0), 0
    for _ in range(60):
        phrases = ["".join(rng.choices(words, k=rng.randint(1, 5))) for _ in range(2)]
        text = "".join(rng.choices(phrases, [3, 1], k=rng.choice([1, 6, 400])))
        tokens = vocabulary.tokenize(text)
        del tokens[len(tokens) - rng.randrange(min(4, len(tokens))) :]
        logits = np.zeros(vocabulary.size, np.float32)
        expected = native_logits(native, logits, tokens)
        adjust(logits, settings, tokens, 0)
        # Beyond this a penalty is a ban, whatever its size.
        np.testing.assert_allclose(logits.clip(-100), expected.clip(-100), rtol=1e-4)
        penalised += logits.any()
    lib.llama_sampler_free(native)
    assert penalised > 10


def test_a_sampler_asks_for_the_vocabulary_when_it_needs_one(vocabulary):
    logits = np.zeros(vocabulary.size, np.float32)
    logits[[vocabulary.eos, 500]] = 2, 1
    sampler = Sampler(temperature=0, min_tokens=2)
    assert sampler.sample(logits, [7, 7], 1, vocabulary) == 500
    assert sampler.sample(logits, [7, 7, 7], 1, vocabulary) == vocabulary.eos
    with pytest.raises(OptionError, match="min_tokens needs vocabulary"):
        sampler.sample(logits, [7], 1)
    with pytest.raises(OptionError, match="dry_sequence_breakers needs vocabulary"):
        Sampler(dry_multiplier=1).sample(logits, [7], 1)


@pytest.mark.parametrize(
    "setting", [{"samplers": ["magic"]}, {"samplers": 5}, {"dry_sequence_breakers": ":"}]
)
def test_a_sampler_names_a_wrong_list(setting):
    with pytest.raises(OptionError, match=f"^{next(iter(setting))}"):
        Sampler(**setting)
