"""Window and hybrid models behind the whole stack, on tiny random weights."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.metrics import Scrape
from tests.support.server import CARAVAN, serve, wait_until
from tests.support.tiny_models import write_tiny_model

SYSTEM = {"role": "system", "content": "You keep the accounts of a small shop. " * 20}


def usage_of(server, question):
    # At this temperature the noise that all drafters share decides, so even these models agree.
    body = {"messages": [SYSTEM, {"role": "user", "content": question}], "temperature": 100}
    body |= {"max_tokens": 30, "ignore_eos": True}
    url = f"{server.url}/v1/chat/completions"
    return httpx.post(url, json=body, timeout=60, trust_env=False).json()["usage"]


@pytest.mark.parametrize(
    ("kind", "draft", "memory"), [("qwen35-mtp", None, "state"), ("window", "hybrid", "window")]
)
def test_a_system_prompt_is_computed_once_and_guesses_are_kept(tmp_path, kind, draft, memory):
    arguments = [
        write_tiny_model(tmp_path / "m.gguf", kind),
        "--speculation",
        "3",
        "--threads",
        "1",
    ]
    if draft:
        arguments += "--draft", write_tiny_model(tmp_path / "d.gguf", draft)
    planned = json.loads(subprocess.check_output([CARAVAN, "plan", *arguments, "--json"]))["pools"]
    with serve(*arguments, "--replicas", 1) as server, ThreadPoolExecutor(8) as clients:
        wait_until(lambda: len(server.replicas()) == len(planned))
        usages = list(clients.map(lambda n: usage_of(server, f"{n}" * 60), range(8)))
        later = usage_of(server, "And now?")
        [target], metrics = server.replicas("target"), Scrape(server.get("/metrics"))
    for said in (planned[0], target):
        assert (said["memory"], said["mtp"]) == (memory, not draft)
    assert metrics("replica_memory_info", memory=memory) == 1
    cached = sorted(usage["prompt_tokens_details"]["cached_tokens"] for usage in (*usages, later))
    assert cached[0] == 0
    assert cached[1] > 0.9 * later["prompt_tokens"]
    assert later["completion_tokens_details"]["accepted_prediction_tokens"] > 10
