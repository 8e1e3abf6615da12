"""KV that moves between replicas, and a user's own drafter, on real Ray and real llama.cpp."""

import httpx
import pytest

from tests.support.server import serve

TOKEN = 777
DRAFTER = f"from caravan import SimpleDraftModel\nmine = SimpleDraftModel([{TOKEN}], 0.9)\n"


@pytest.fixture(scope="module")
def client(small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    (folder / "my_drafter.py").write_text(DRAFTER)
    flags = "--replicas 2 --threads 1 --parallel 1 --kv-cells 2048"
    flags += " --speculation 3 --drafter my_drafter:mine"
    with (
        serve(small_model, *flags.split(), cwd=folder) as server,
        httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client,
    ):
        yield client


def test_a_drafter_named_by_import_path_has_its_guesses_accepted(client):
    body = {"prompt": [5, 6], "max_tokens": 3, "logit_bias": {TOKEN: 100}}
    usage = client.post("/v1/completions", json=body).json()["usage"]
    # The token has not occurred before, so no lookup could have guessed it.
    assert usage["completion_tokens_details"]["accepted_prediction_tokens"] == 1


def test_kv_moves_from_a_busy_replica_to_an_idle_one(client):
    prefix = list(range(1000, 1200))
    long = {"prompt": prefix, "max_tokens": 1500, "ignore_eos": True, "stream": True}
    with client.stream("POST", "/v1/completions", json=long) as busy:
        lines = busy.iter_lines()
        next(line for line in lines if line.startswith("data: "))
        moved = client.post("/v1/completions", json={"prompt": [*prefix, 9, 9], "max_tokens": 1})
    assert moved.headers["x-caravan-replica"] != busy.headers["x-caravan-replica"]
    assert moved.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == len(prefix)
