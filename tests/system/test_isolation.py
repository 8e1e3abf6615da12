"""Costly requests and bad weights, on real llama.cpp."""

import asyncio

import numpy as np
import pytest
from gguf import GGUFReader

from benchmarks.costly import beside_a_stream, failovers, memory_bytes
from tests.support.server import serve, wait_until
from tests.support.streams import Clients
from tests.support.tiny_models import write_tiny_model


@pytest.fixture(scope="module")
def server(small_model):
    with serve(small_model, "--ctx-size", 4096, "--kv-cells", 4096, "--cache-ram", 0) as server:
        yield server


def test_a_thousand_choices_share_one_bias(server):
    body = {"prompt": list("abcdefgh"), "n": 128, "max_tokens": 1}
    body["logit_bias"] = dict.fromkeys(map(str, range(16_384)), -1)
    cap_bytes = memory_bytes(server) + 300e6
    outcome = asyncio.run(beside_a_stream(server, "/v1/completions", body, cap_bytes))
    assert (outcome.status, outcome.failed, failovers(server)) == (200, False, 0)


def test_an_echoed_prompt_is_read_once_for_all_its_choices(server):
    def computed_tokens():
        [target] = server.replicas("target")
        return target["prompt_tokens"] - target["cached_tokens"], target["served"]

    before, served = computed_tokens()
    with Clients(server.url) as clients:
        request = {"prompt": list(range(100, 400)), "echo": True, "logprobs": 1, "max_tokens": 1}
        assert clients.stream(**request, n=16).wait().done
    wait_until(lambda: computed_tokens()[1] >= served + 16)
    assert 300 <= computed_tokens()[0] - before < 330


@pytest.mark.parametrize(("kind", "tensor"), [("attention", "ffn_up"), ("encoder", "attn_v")])
def test_weights_that_give_nan_are_refused_at_the_start(tmp_path, kind, tensor):
    path = write_tiny_model(tmp_path / "broken.gguf", kind)
    [found] = [t for t in GGUFReader(path, "r+").tensors if t.name == f"blk.1.{tensor}.weight"]
    found.data[:] = np.nan
    with serve(path, wait=False) as server:
        assert server.wait_exit() == 1
    assert "a target of broken cannot start: its weights give NaN" in server.output
