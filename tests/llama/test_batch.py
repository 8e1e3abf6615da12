import numpy as np
import pytest

from caravan.llama.batch import LlamaBatch
from caravan.llama.errors import BatchAddError, ClosedError, OptionError


def rows(batch):
    """What llama.cpp would read."""
    raw = batch._hold().struct
    return [
        (raw.token[n], raw.pos[n], raw.seq_id[n][: raw.n_seq_id[n]], raw.logits[n])
        for n in range(raw.n_tokens)
    ]


def test_every_way_of_adding():
    batch = LlamaBatch(9, 2)
    batch.add(7, 5, [3, 1], True)
    batch.add_sequence([8, 9], 1, False)
    batch.add_sequence(np.array([10, 11]), 2, True)
    batch.extend([12, 13, 14], 20, 0, 2)
    batch.extend([15], 6, 4, 0)
    assert rows(batch) == [
        (7, 5, [3, 1], 1),
        *[(8, 0, [1], 0), (9, 1, [1], 1)],
        *[(10, 0, [2], 1), (11, 1, [2], 1)],
        *[(12, 20, [0], 0), (13, 21, [0], 1), (14, 22, [0], 1)],
        (15, 6, [4], 0),
    ]
    assert repr(batch) == "LlamaBatch(n_tokens=9, capacity=9, n_outputs=6, n_seq_max=2)"


def test_clear_keeps_the_memory_and_nothing_else():
    batch = LlamaBatch(2, 2)
    memory = batch._hold().tokens
    batch.add(1, 0, [0, 1], True)
    batch.clear()
    assert (batch.n_tokens, batch.n_outputs) == (0, 0)
    batch.extend([5, 6], 3, 1, 0)
    assert rows(batch) == [(5, 3, [1], 0), (6, 4, [1], 0)]
    assert batch._hold().tokens is memory


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("add_sequence", ([1, 2, 3], 0, True)),
        ("add_sequence", ([1, 2**32 + 1], 0, True)),
        ("add_sequence", ([1, 2.5], 0, True)),
        ("add", (2**70, 0, [0], True)),
        ("add", (1, -1, [0], True)),
        ("add", (1, 2**31, [0], True)),
        ("add", (1, 0, [], True)),
        ("add", (1, 0, [0, 0], True)),
        ("add", (1, 0, [0, 1, 2], True)),
        ("add", (1, 0, [-1], True)),
        ("add", (1, 0, [256], True)),
        ("extend", ([1], 0, 0, 2)),
    ],
)
def test_a_refusal_leaves_the_batch_unchanged(method, arguments):
    batch = LlamaBatch(3, 2)
    batch.add(9, 0, [0], True)
    with pytest.raises(BatchAddError):
        getattr(batch, method)(*arguments)
    assert (rows(batch), batch.n_outputs) == ([(9, 0, [0], 1)], 1)


def test_a_full_batch_refuses():
    batch = LlamaBatch(1, 1)
    batch.add(9, 0, [0], True)
    with pytest.raises(BatchAddError, match="1 of 1"):
        batch.add(9, 1, [0], True)


def test_get_one_borrows_and_continues_sequence_zero(tiny):
    tokens = np.array([5, 6, 7], np.int32)
    batch = LlamaBatch.get_one(tokens)
    tokens[2] = 8
    context = tiny()
    context.decode([4])
    (logits,) = context.decode_batch(batch)
    np.testing.assert_allclose(logits, tiny().decode([4, 5, 6, 8]), atol=0.05)
    batch.clear()
    with pytest.raises(BatchAddError, match="borrows"):
        batch.add(1, 0, [0], True)


@pytest.mark.parametrize("sizes", [(0, 1), (-1, 1), (2**40, 1), (1, 0), (1, 257)])
def test_impossible_sizes(sizes):
    with pytest.raises(OptionError):
        LlamaBatch(*sizes)


def test_a_closed_batch_refuses():
    with LlamaBatch(4, 1) as batch:
        batch.add(1, 0, [0], True)
    with pytest.raises(ClosedError):
        batch.add(1, 1, [0], True)
