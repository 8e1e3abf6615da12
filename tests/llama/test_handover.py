"""A prompt that another llama.cpp context has read gives the logprobs of a fresh decode."""

import pytest

from tests.llama.test_backend import TEXT, Backend, check_logprobs, request
from tests.llama.test_memories import CASES
from tests.support.handover import Pair
from tests.support.scripted import Harness


@pytest.mark.parametrize(
    "case",
    ["attention", "gemma3", "swa_full", "qwen35 with its head", "glm with its head", "mamba"],
)
def test_handed_over_equals_read_in_place(tiny_path, case):
    name, settings, _ = CASES[case]
    sides = (Harness(Backend(tiny_path(name), **settings), ram_bytes=1 << 26) for _ in range(2))
    pair = Pair(*sides)
    pair.receiver._piece_tokens = lambda: 50
    requests = [request("first", TEXT[:200]), request("longer", [*TEXT[:150], *TEXT[400:600]])]
    for one in requests:
        pair.run(one)
        check_logprobs(pair.decoder, [one])
    assert pair.decoder.engine.totals.handovers_received == 2
