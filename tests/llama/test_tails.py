"""A prompt that moves to another backend chunk by chunk."""

import shutil

import numpy as np
import pytest

from caravan import BatchEntry, BatchKind
from caravan.llama.sidecars import head_beside
from tests.llama.test_backend import TEXT, Backend
from tests.llama.test_memories import WHOLE_WINDOWS

CASES = {
    "attention": {},
    "window": WHOLE_WINDOWS,
    "glm-mtp": {},
    "gemma4": WHOLE_WINDOWS,  # with an assistant
    "minimax": {"kv_cells": 2048},
}


def read(backend, seq_id, start, end):
    entry = BatchEntry(seq_id, BatchKind.PREFILL_CHUNK, TEXT[start:end], start)
    return backend.decode([entry]).copy()


@pytest.mark.parametrize("kind", CASES)
def test_tails_add_up_to_the_sequence(tiny_path, tmp_path, kind):
    path = shutil.copy(tiny_path(kind), tmp_path / "model-F32.gguf")
    if kind == "gemma4":
        shutil.copy(tiny_path("gemma4-head"), head_beside(path))
    giver, taker = (Backend(str(path), **CASES[kind]) for _ in range(2))
    assert bool(taker.head) == (kind in ("glm-mtp", "gemma4"))
    read(giver, 0, 0, 20)
    read(taker, 1, 0, 20)
    for start, end in ((20, 70), (70, 71), (71, 130)):
        read(giver, 0, start, end)
        taker.restore_tail(1, start, giver.save_tail(0, start))
    if taker.head:
        np.testing.assert_allclose(taker.head.decode({1: 9}), giver.head.decode({0: 9}), atol=0.02)
        taker.head.reset(), giver.head.reset()
    np.testing.assert_allclose(read(taker, 1, 130, 131), read(giver, 0, 130, 131), atol=0.02)
    giver.truncate(0, 50), taker.truncate(1, 50)
    np.testing.assert_allclose(read(taker, 1, 50, 51), read(giver, 0, 50, 51), atol=0.02)


@pytest.mark.parametrize("kind", ["attention", "window"])
def test_a_tail_that_does_not_fit_leaves_the_sequence_empty(tiny_path, kind):
    backend = Backend(str(tiny_path(kind)), **CASES[kind])
    read(backend, 0, 0, 60)
    tail = backend.save_tail(0, 30)
    for length, start, state in ((20, 30, tail), (20, 20, tail), (30, 30, tail[:-9])):
        read(backend, 1, 0, length)
        with pytest.raises(ValueError, match=r"not 30|cannot follow|damaged"):
            backend.restore_tail(1, start, state)
        assert backend.context.length(1) == 0
