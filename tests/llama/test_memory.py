import numpy as np
import pytest

from caravan.llama.batch import LlamaBatch
from caravan.llama.context import Context
from caravan.llama.errors import SequenceError
from caravan.llama.model import Model
from tests.support.tiny_models import KINDS

TOKENS = np.random.default_rng(0).integers(3, 290, 100).tolist()


def step(context, seq_id, token=7):
    batch = LlamaBatch(1)
    batch.add(token, context.position_range(seq_id)[1] + 1, [seq_id], True)
    return context.decode_batch(batch)[0].copy()


@pytest.mark.parametrize("kind", KINDS)
def test_tiny_models_remember_their_first_tokens(tiny, kind):
    changed = [50] * 10 + TOKENS[10:]
    assert np.abs(tiny(kind).decode(TOKENS) - tiny(kind).decode(changed)).max() > 0.3


@pytest.mark.parametrize("kind", KINDS)
def test_a_restored_sequence_continues_identically(tiny, kind):
    first, second = tiny(kind, n_seq_max=2), tiny(kind, n_seq_max=2)
    first.decode(TOKENS)
    saved = first.save(0)
    assert len(saved) == first.state_bytes(0)
    step(second, 1, token=9)
    second.restore(1, saved)
    for token in (7, 8, 9):
        np.testing.assert_allclose(step(second, 1, token), step(first, 0, token), atol=0.02)


@pytest.mark.parametrize(
    ("kind", "n_tokens", "unified"),
    [("attention", 40, True), ("attention", 40, False), ("window", 40, True)]
    + [(kind, 100, unified) for kind in KINDS for unified in (True, False)],
)
def test_a_shared_prefix_replaces_a_sequence_and_outlives_its_source(tiny, kind, n_tokens, unified):
    context = tiny(kind, n_seq_max=2, kv_unified=unified)
    context.decode(TOKENS)
    step(context, 1, token=9)
    context.share(0, 1, n_tokens)
    context.truncate(0, 0)
    expected = tiny(kind).decode([*TOKENS[:n_tokens], 7])
    np.testing.assert_allclose(step(context, 1), expected, atol=0.1)


@pytest.mark.parametrize("kind", ["attention", "window"])
def test_a_truncated_sequence_continues_from_its_prefix(tiny, kind):
    context = tiny(kind)
    context.decode(TOKENS)
    context.truncate(0, 60)
    np.testing.assert_allclose(step(context, 0), tiny(kind).decode([*TOKENS[:60], 7]), atol=0.1)


@pytest.mark.parametrize("kind", ["window", "hybrid", "recurrent"])
def test_what_the_memory_has_lost_cannot_be_returned_to(tiny, kind):
    context = tiny(kind, n_seq_max=2)
    context.decode(TOKENS)
    context.restore(0, context.save(0))  # of a window, only its last cells are saved
    assert context.can_rewind(0, 100)
    assert not context.can_rewind(0, 90)
    with pytest.raises(SequenceError, match="cannot go back"):
        context.truncate(0, 90)
    with pytest.raises(SequenceError, match="cannot go back"):
        context.share(0, 1, 90)
    assert (context.position_range(0)[1], context.position_range(1)) == (99, (-1, -1))


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("position_range", (2,)),
        ("truncate", (-1, 0)),
        ("truncate", (0, -1)),
        ("save", (300,)),
        ("state_bytes", (2,)),
        ("share", (0, 2, 1)),
        ("share", (2, 0, 0)),
        ("share", (0, 0, 1)),
        ("share", (0, 1, 4)),
        ("restore", (0, b"")),
    ],
)
def test_impossible_requests_change_nothing(tiny, method, arguments):
    context = tiny(n_seq_max=2)
    context.decode([5, 6, 7])
    with pytest.raises(SequenceError):
        getattr(context, method)(*arguments)
    assert context.position_range(0) == (0, 2)


def test_damaged_and_foreign_states_are_refused(tiny, tiny_path):
    context = tiny()
    context.decode(TOKENS)
    saved = context.save(0)
    flipped = saved.copy()
    flipped[20] ^= 0x40
    for target, data in [
        (context, saved[:-100]),
        (context, flipped),
        (tiny(rope_freq_base=500.0), saved),
        (Context(Model(tiny_path(seed=1)), n_threads=1), saved),
    ]:
        with pytest.raises(SequenceError, match="damaged, or from another"):
            target.restore(0, data)
    assert tiny(n_ctx=512, n_seq_max=4, n_threads=2).fingerprint == context.fingerprint


def test_a_state_that_does_not_fit_leaves_an_empty_sequence(tiny):
    large, small = tiny(n_ctx=512), tiny()
    large.decode(TOKENS * 3)
    small.decode([5])
    with pytest.raises(SequenceError, match="cannot restore sequence 0: "):
        small.restore(0, large.save(0))
    assert small.position_range(0) == (-1, -1)
