"""LoRA adapters behind the whole stack, on tiny random weights."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx

from caravan.deploy.in_use import is_in_use
from tests.support.adapters import random_pairs, write_adapter
from tests.support.metrics import Scrape
from tests.support.server import serve, wait_until
from tests.support.tiny_models import write_tiny_model


def test_an_adapter_is_a_model_name_and_an_id_in_the_lora_field(tmp_path):
    model = write_tiny_model(tmp_path / "m.gguf", "attention")
    a, b = (write_adapter(tmp_path / f"{n}.gguf", model, random_pairs(model, ord(n))) for n in "ab")
    draft = shutil.copy(model, tmp_path / "draft.gguf")
    flags = "--lora", f"sql={a}", "--lora-scaled", f"{b}:0.5", "--draft", draft, "--speculation", 2
    with serve(model, *flags, "--threads", 1, "--replicas", 1) as server:

        def complete(fields):
            body = {"prompt": "The same words " * 9, "max_tokens": 24, "temperature": 0} | fields
            url = f"{server.url}/v1/completions"
            return httpx.post(url, json=body, timeout=60, trust_env=False).json()

        assert all(map(is_in_use, (model, a, b, draft)))  # so `models remove` warns of each
        names = ["m", "sql", "b"]
        listed = httpx.get(f"{server.url}/v1/models", trust_env=False).json()["data"]
        assert [entry["id"] for entry in listed] == names
        alone = [complete({"model": name}) for name in names]
        by_id = [
            {"model": "sql", "lora": [{"id": 0, "scale": 0}]},
            {"model": "m", "lora": [{"id": 0, "scale": 1}]},
            {"model": "sql", "lora": [{"id": 1, "scale": 0.5}]},
        ]
        with ThreadPoolExecutor(3) as clients:
            together = list(clients.map(complete, by_id))
        error = complete({"lora": [{"id": 2, "scale": 1}]})["error"]
        wait_until(lambda: server.replicas("target")[0]["adapter_switches"] >= 3)
        assert Scrape(server.get("/metrics"))("adapter_switches_total", model_name="m") >= 3
        swap = {"model": str(draft), "name": "m"}
        said = httpx.post(f"{server.url}/models/load", json=swap, timeout=120, trust_env=False)
    assert said.json()["message"] == "Swapped m. Unloaded b, sql."
    assert [reply["model"] for reply in alone] == names
    texts = [reply["choices"][0]["text"] for reply in alone + together]
    assert len(set(texts)) == 3
    assert texts[:3] == texts[3:]
    cached = [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in alone + together]
    assert cached == [0] * 3 + [alone[0]["usage"]["prompt_tokens"] - 1] * 3
    assert error["param"] == "lora"
    assert "has no adapter 2: its ids are 0 to 1" in error["message"]
