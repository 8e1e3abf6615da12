import numpy as np
import pytest

from caravan.llama.batch import LlamaBatch
from caravan.llama.context import Context
from caravan.llama.errors import ContextFullError, DecodeError, OptionError, TokenError
from caravan.llama.sampler import Sampler
from tests.support.tiny_models import CONTEXT_TOKENS, WIDTH

GREEDY = Sampler.greedy()


def batch_of(*runs):
    batch = LlamaBatch(512)
    for run in runs:
        batch.extend(*run)
    return batch


def test_generate_returns_the_new_text_from_a_clear_sequence(model):
    context = Context(model, n_ctx=256, n_threads=1)
    prompt = model.tokenize("The capital of France is")
    assert context.generate(GREEDY, prompt, max_tokens=1) == " Paris"
    context.decode(model.tokenize("Say Berlin."))
    assert context.generate(GREEDY, prompt, max_tokens=2) == " Paris."
    assert context.generate(GREEDY, prompt, max_tokens=0) == ""


def test_generate_stops_at_an_end_token(model):
    chat = (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
        "<|im_end|>\n<|im_start|>user\nWhat is the capital of France?<|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    context = Context(model, n_ctx=256, n_threads=1)
    prompt = model.tokenize(chat, parse_special=True)
    text = context.generate(GREEDY, prompt)
    reply = model.tokenize(text)
    assert "Paris" in text
    assert context.position_range(0)[1] + 1 == len(prompt + reply)
    context.clear()
    assert context.decode(prompt + reply).argmax() == model.vocabulary.eos


def test_generate_stops_at_a_full_context(tiny):
    context = tiny(n_seq_max=2)
    only_a = Sampler(logit_bias={context.model.tokenize("a")[0]: 1000})
    assert context.generate(only_a, [5] * 250) == "a" * 6
    context.clear()
    context.decode_batch(batch_of(([5] * 250, 0, 1, 0)))
    assert context.generate(only_a, [5] * 3) == "a" * 4


def test_a_seed_fixes_the_text(tiny):
    context = tiny()
    first, again, other = (context.generate(Sampler(seed=n), [5, 6], 30) for n in (1, 1, 2))
    assert first == again != other
    unseeded = Sampler(temperature=2, logit_bias=dict.fromkeys(range(3), -np.inf))
    assert context.generate(unseeded, [5], 30) != context.generate(unseeded, [5], 30)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_the_narrowest_filters_are_greedy(tiny, narrow):
    context = tiny()
    assert context.generate(Sampler(**narrow), [5], 30) == context.generate(GREEDY, [5], 30)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repeat_penalty"])
def test_penalties_turn_from_a_repeat(penalty):
    logits = np.array([3.0, 2.0], np.float32)
    assert Sampler(temperature=0, **{penalty: 2}).sample(logits, [0], 0) == 1
    assert GREEDY.sample(logits, [0], 0) == 0


@pytest.mark.parametrize(
    "setting", [{"temperature": -1}, {"top_p": np.nan}, {"top_k": 1.5}, {"logit_bias": {-1: 1}}]
)
def test_a_bad_sampler_setting_is_refused_by_name(setting):
    with pytest.raises(OptionError, match=next(iter(setting))):
        Sampler(**setting)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repeat_penalty"])
@pytest.mark.parametrize("token", [-1, 2])
def test_a_penalty_refuses_tokens_that_have_no_logit(penalty, token):
    with pytest.raises(TokenError, match=f"tokens: {token} is not"):
        Sampler(**{penalty: 2}).sample(np.zeros(2, np.float32), [0, token], 0)


@pytest.mark.parametrize("shape", [(), (0,), (1, 5), (2, 5)])
def test_a_sampler_takes_one_row(shape):
    with pytest.raises(OptionError, match="one row"):
        GREEDY.sample(np.zeros(shape, np.float32), [], 0)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32])
def test_a_sampler_reads_any_type_and_stride(dtype):
    logits, sampler = (np.arange(1400) % 5).astype(dtype)[::-2], Sampler(top_p=0.9, seed=1)
    plain = np.ascontiguousarray(logits, np.float32)
    assert sampler.sample(logits, [], 0) == sampler.sample(plain, [], 0)


def test_decode_appends_in_batches_and_returns_a_copy(tiny):
    context = tiny(n_batch=8)
    first = context.decode(range(30))
    kept = first.copy()
    np.testing.assert_allclose(context.decode(range(30, 40)), tiny().decode(range(40)), atol=0.05)
    np.testing.assert_array_equal(first, kept)


@pytest.mark.parametrize("kind", ["attention", "hybrid"])
@pytest.mark.parametrize("unified", [True, False])
def test_rows_of_logits_are_in_batch_order(tiny, kind, unified):
    context = tiny(kind, n_seq_max=3, kv_unified=unified)
    logits = context.decode_batch(batch_of(([5, 6, 7], 0, 2, 2), ([8], 0, 1, 0), ([9], 0, 0, 1)))
    expected = [tiny(kind).decode(tokens) for tokens in ([5, 6], [5, 6, 7], [9])]
    np.testing.assert_allclose(logits, expected, atol=0.05)
    assert logits.dtype == np.float32
    assert logits.flags.writeable
    assert not logits.flags.owndata
    assert context.decode_batch(batch_of(([8], 1, 1, 0))).shape == (0, logits.shape[1])


@pytest.mark.parametrize(
    ("options", "run", "error", "cause"),
    [
        ({}, ([], 0, 0, 0), DecodeError, "empty"),
        ({"n_batch": 4}, ([5] * 5, 1, 0, 1), DecodeError, "n_batch"),
        ({"n_ctx": 4, "n_batch": 64}, ([5] * 5, 1, 0, 1), DecodeError, "n_batch"),
        ({"n_outputs_max": 2}, ([5] * 3, 1, 0, 3), DecodeError, "n_outputs_max"),
        ({"n_outputs_max": 2, "embeddings": True}, ([5] * 3, 1, 0, 0), DecodeError, "n_outputs"),
        ({"n_ubatch": 2, "attention_type": "non_causal"}, ([5] * 3, 1, 0, 1), DecodeError, "n_ub"),
        ({}, ([5], 0, 1, 1), DecodeError, "n_seq_max"),
        ({}, ([5, 10_000], 1, 0, 1), TokenError, "10000"),
        ({}, ([-1], 1, 0, 1), TokenError, "-1"),
        ({}, ([5], 9, 0, 1), DecodeError, "consecutive"),
        ({}, ([5] * 256, 1, 0, 1), ContextFullError, "no room"),
    ],
)
def test_a_bad_batch_raises_and_leaves_the_context_usable(tiny, options, run, error, cause):
    context = tiny(**options)
    context.decode([5])
    with pytest.raises(error, match=cause):
        context.decode_batch(batch_of(run))
    context.decode([6])
    assert context.position_range(0) == (0, 1)


def test_decode_checks_everything_before_its_first_batch(tiny):
    context = tiny(n_batch=8)
    with pytest.raises(ContextFullError):
        context.decode([5] * 257)
    with pytest.raises(TokenError):
        context.decode([5] * 20 + [10_000])
    with pytest.raises(DecodeError, match="no tokens"):
        context.decode([])
    assert context.position_range(0) == (-1, -1)


def test_learned_positions_end_with_the_trained_context(tiny):
    with pytest.raises(DecodeError, match="positions"):
        tiny("encoder", embeddings=True).decode_batch(batch_of(([5], CONTEXT_TOKENS, 0, 1)))


@pytest.mark.parametrize(
    ("kind", "pooling", "width"),
    [
        ("encoder", "unspecified", WIDTH),
        ("encoder", "cls", WIDTH),
        ("reranker", "unspecified", 1),
        ("attention", "mean", WIDTH),
        ("attention", "last", WIDTH),
    ],
)
def test_inputs_embed_together_as_they_do_alone(tiny, kind, pooling, width):
    # Three sequences do not divide the micro-batch, which mean pooling needs.
    context = tiny(kind, embeddings=True, pooling_type=pooling, n_seq_max=3)
    inputs = [[5, 6, 7], [8], [5, 9, 10, 11]]
    together = np.array(context.embed(inputs))
    assert together.shape == (3, width)
    np.testing.assert_allclose(together, [context.embed([x])[0] for x in inputs], atol=0.02)
    assert np.abs(together[0] - together[2]).max() > 0.05


def test_what_cannot_be_embedded_is_refused(tiny):
    context = tiny(embeddings=True, pooling_type="mean", n_ubatch=8)
    for inputs, cause in ([[5] * 9], "n_ubatch"), ([[5], [6]], "n_seq_max"), ([[]], "no tokens"):
        with pytest.raises(DecodeError, match=cause):
            context.embed(inputs)
    with pytest.raises(DecodeError, match="cannot generate"):
        context.generate(GREEDY, [5])
    with pytest.raises(DecodeError, match="pooling_type"):
        tiny(embeddings=True).embed([[5]])
