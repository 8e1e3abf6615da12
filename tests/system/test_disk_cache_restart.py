"""A conversation's cache outlives `caravan serve`."""

import signal

import httpx

from caravan.deploy.processes import kill_tree
from tests.support.server import serve, wait_until


def ask(server, **fields):
    text = " ".join(f"Box {n} is in aisle {n * n % 17}." for n in range(25))
    messages = [{"role": "user", "content": f"{text} Where is box 3?"}]
    body = {"messages": messages, "max_tokens": 4, "temperature": 0, **fields}
    url = f"{server.url}/v1/chat/completions"
    reply = httpx.post(url, json=body, timeout=120, trust_env=False).raise_for_status().json()
    usage = reply["usage"]
    computed = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["message"]["content"], computed


def test_a_prompt_is_not_computed_again_after_a_kill_or_a_stop(small_model, tmp_path):
    flags = small_model, "--threads", 1, "--ctx-size", 1024, "--disk-cache", tmp_path / "cache"
    with serve(*flags) as server:
        text, computed = ask(server)
        assert computed > 200
        wait_until(lambda: server.replicas("target")[0]["disk_cache_bytes"])
        server.processes()
        kill_tree(server.process)
    with serve(*flags) as server:
        assert ask(server) == (text, 1)
        assert ask(server, cache_salt="another") == (text, computed)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0
    assert len(list((tmp_path / "cache").glob("*.caravan-kv"))) == 2
