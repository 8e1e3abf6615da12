"""Ollama's API on the wire."""

import asyncio
import json
import math
from dataclasses import replace

import httpx
import pytest
from starlette.testclient import TestClient

from caravan.cluster.sampling.settings import LLAMA_ORDER
from caravan.config.access import AccessConfig
from caravan.config.changes import ChangeStatus, LoadModel, UnloadModel
from caravan.config.keys import keys_in_list
from caravan.config.schema import Config
from caravan.server.app import create_app
from tests.support.api import HI, WEATHER, call_text
from tests.support.server import wait_until

CHAT, GENERATE, EMBED = "/api/chat", "/api/generate", "/api/embed"
TOOLS = [{"type": "function", "function": {"name": n, "parameters": WEATHER}} for n in "ab"]


@pytest.fixture(scope="module")
def models(served, thinker):
    return [
        served,
        replace(thinker, name="thinker"),
        replace(served, name="tuned:latest", sampling={"temperature": 0.2}, system_prompt="Arr."),
        replace(served, name="embedder", task="embed", chat=None),
    ]


@pytest.fixture
def post(http):
    def post(path, **fields):
        response = http.post(path, json={"model": "small", "stream": False} | fields)
        assert response.status_code == 200, response.text
        return response.json()

    return post


def test_a_stream_is_the_default_and_each_line_is_json(http, gateway):
    response = http.post(CHAT, json={"model": "small:latest", "messages": HI})
    assert response.headers["content-type"] == "application/x-ndjson"
    *parts, last = map(json.loads, response.text.splitlines())
    assert [part["message"]["content"] for part in parts] == ["Hello", " there", "."]
    assert (last["model"], last["done"], last["done_reason"]) == ("small:latest", True, "stop")
    assert (last["prompt_eval_count"], last["eval_count"]) == (len(gateway.sequence.prompt), 4)
    assert last["total_duration"] > last["eval_duration"] > 0


def test_its_defaults_lie_beneath_the_models_and_the_options(post, gateway, prompt_text):
    def sampling(model, **options):
        post(CHAT, model=model, messages=HI, options=options)
        return gateway.sequence.sampling

    plain = sampling("small")
    assert (plain.temperature, plain.top_k, plain.top_p) == (0.8, 40, 0.9)
    assert plain.samplers == tuple(s for s in LLAMA_ORDER if s in plain.samplers)
    assert plain.samplers[-1] == "temperature"
    assert (sampling("tuned").temperature, sampling("tuned").top_k) == (0.2, 40)
    assert "Arr." in prompt_text()
    assert sampling("tuned", temperature=0, top_k=None, num_gpu=99).temperature == 0
    assert post(GENERATE, prompt="Hi", options={"stop": [" there"]})["response"] == "Hello"


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"options": {"mirostat": 2}}, "options.mirostat"),
        (CHAT, {"options": {"grammar": "root ::= [a]"}}, "options.grammar"),
        (CHAT, {"options": {"top_p": 3}}, "options.top_p"),
        (CHAT, {"keep_alive": "soon"}, "keep_alive"),
        (CHAT, {"format": "yaml"}, "format"),
        (CHAT, {"format": {"type": "hiccup"}}, "format"),
        (CHAT, {"think": True}, "does not support thinking"),
        (CHAT, {"messages": [{"role": "narrator"}]}, "messages[0].role"),
        (CHAT, {"messages": [HI[0] | {"images": ["AAAA"]}]}, "messages[0].images"),
        (CHAT, {"model": "embedder"}, "not text generation"),
        (GENERATE, {"template": "{{ .Prompt }}"}, "template"),
        (GENERATE, {"raw": True, "system": "Hi"}, "system"),
        (GENERATE, {"context": [-1]}, "context"),
        (GENERATE, {"suffix": "x"}, "suffix"),
        (EMBED, {"model": "embedder", "input": ["a", "b " * 3000], "truncate": False}, "input[1]"),
    ],
)
def test_a_refusal_is_text_that_names_the_field(http, gateway, path, fields, named):
    response = http.post(path, json={"model": "small", "messages": HI, "prompt": "Hi"} | fields)
    assert (response.status_code, gateway.runs) == (400, [])
    assert named in response.json()["error"]


def test_results_with_no_id_pair_up_with_their_calls(http, post, models, monkeypatch):
    seen, chat = [], models[1].chat
    prepare = chat.prepare
    monkeypatch.setattr(chat, "prepare", lambda r, *rest: seen.append(r) or prepare(r, *rest))
    calls = [{"function": {"name": name, "arguments": {"city": "Oslo"}}} for name in "aba"]
    results = [{"role": "tool", "content": "x"} | named for named in ({"tool_name": "b"}, {}, {})]
    messages = [*HI, {"role": "Assistant", "tool_calls": calls}, *results]
    post(CHAT, model="thinker", messages=messages, tools=TOOLS)
    ids = [call["id"] for call in seen[0].messages[1]["tool_calls"]]
    assert len(set(ids)) == 3
    assert [m["tool_call_id"] for m in seen[0].messages[2:]] == [ids[1], ids[0], ids[2]]


def test_a_call_that_is_cut_off_is_text_and_never_a_call(post, gateway):
    gateway.reply = call_text("a", city="Oslo") + "\n" + call_text("b", city="Rome")[:-16]
    message = post(CHAT, model="thinker", messages=HI, tools=TOOLS)["message"]
    assert [call["function"]["arguments"] for call in message["tool_calls"]] == [{"city": "Oslo"}]
    assert message["content"].startswith('b({"city"')


def test_think_and_format_reach_the_prompt_and_the_grammar(post, prompt_text, allows):
    post(CHAT, model="thinker", messages=HI, think=False)
    assert prompt_text().endswith("</think>\n\n")
    for path in (CHAT, GENERATE):
        post(path, messages=HI, prompt="Hi", format="json", raw=True)
        assert (allows('{"a"'), allows("Hello")) == (True, False)
    assert prompt_text() == "Hi"


@pytest.mark.parametrize(
    ("keep_alive", "idle_s"),
    [(0, 0), ("0", 0), ("0s", 0), (90, 90), ("1h30m", 5400), ("1.5ms", 0.0015)]
    + [(forever, math.inf) for forever in (-1, "-1", "-1m")],
)
def test_keep_alive_counts_from_the_end_of_the_request(post, gateway, keep_alive, idle_s):
    gateway.reply = lambda _: "Early" if gateway.kept_alive else "Hello"
    assert post(GENERATE, prompt="Hi", keep_alive=keep_alive)["response"] == "Hello"
    assert gateway.kept_alive == [("small", idle_s)]


def test_keep_alive_holds_when_the_client_leaves(http, gateway):
    gateway.hold_after = 1
    with http.stream("POST", GENERATE, json={"model": "SMALL", "prompt": "Hi", "keep_alive": 0}):
        assert not gateway.kept_alive
    assert wait_until(lambda: gateway.kept_alive, 10) == [("small", 0)]


def test_an_empty_request_loads_or_unloads(post, gateway):
    assert post(GENERATE, model="embedder")["done_reason"] == "load"
    assert (gateway.woken, gateway.kept_alive) == (["embedder"], [])
    assert post(CHAT, messages=[], keep_alive=0)["done_reason"] == "unload"
    assert (gateway.woken, gateway.kept_alive) == (["embedder"], [("small", 0)])
    assert post(EMBED, model="embedder", input=[])["embeddings"] == []
    assert not gateway.runs


def test_a_context_is_cut_by_half_and_then_grows_again(post, gateway):
    context, cuts = [], 0
    for _ in range(30):
        reply = post(GENERATE, prompt="word " * 20, context=context, options={"num_ctx": 512})
        prompt, is_cut = gateway.sequence.prompt, "truncation_report" in reply
        assert len(prompt) <= 512
        assert is_cut != (prompt[: len(context)] == context)
        context, cuts = reply["context"], cuts + is_cut
    assert 0 < cuts <= 10


class Registrar:
    def __init__(self):
        self.changes = []

    async def apply(self, change):
        self.changes.append(change)
        yield ChangeStatus("progress", "Downloading")
        yield (
            ChangeStatus("unknown", "absent")
            if "absent" in repr(change)
            else ChangeStatus("done", "Done")
        )


def test_only_an_admin_changes_models_but_anyone_may_pull_one_that_is_served(models, gateway):
    access, registrar = AccessConfig(), Registrar()
    access.add_keys(keys_in_list("user", "keys"))
    access.add_keys(keys_in_list("admin", "keys"), admin=True)
    transport = httpx.ASGITransport(create_app(models, gateway, access, registrar=registrar))

    def ask(key, method, model):
        client = httpx.AsyncClient(transport=transport, base_url="http://test")
        path, headers = "/api/pull" if method == "POST" else "/api/delete", {"x-api-key": key}
        response = asyncio.run(
            client.request(method, path, json={"model": "", "name": model}, headers=headers)
        )
        return response.status_code, list(map(json.loads, response.text.splitlines()))

    assert ask("user", "POST", "small:latest") == (200, [{"status": "success"}])
    assert ask("wrong", "POST", "small")[0] == 401
    assert ask("user", "POST", "hf.co/org/new")[0] == ask("user", "DELETE", "small")[0] == 403
    assert not registrar.changes
    pulled = [{"status": "Downloading"}, {"status": "success"}]
    assert ask("admin", "POST", "hf.co/org/new") == (200, pulled)
    assert ask("admin", "DELETE", "small:latest") == (200, [])
    loaded = LoadModel({"model": "hf.co/org/new", "name": "hf.co/org/new"}, for_request=True)
    assert registrar.changes == [loaded, UnloadModel("small")]
    assert ask("admin", "POST", "absent")[1][-1] == {"error": "absent"}
    assert ask("admin", "DELETE", "absent") == (404, [{"error": "absent"}])


def test_describing_a_model_on_offer_does_not_load_it(
    models, gateway, small_model, tmp_path, monkeypatch
):
    monkeypatch.delattr("caravan.server.models.Model")  # a file that is unchecked could abort it
    (tmp_path / "offered.gguf").symlink_to(small_model)
    (tmp_path / "broken.gguf").write_bytes(b"GGUF")
    config, registrar = Config(models_dir=str(tmp_path)), Registrar()
    client = TestClient(create_app(models, gateway, config=config, registrar=registrar))
    names = [card["name"] for card in client.get("/api/tags").json()["models"]]
    assert names[-2:] == ["broken:latest", "offered:latest"]
    shown = client.post("/api/show", json={"model": "", "name": "offered:latest"}).json()
    own = client.post("/api/show", json={"model": "hf.co/small"}).json()
    assert (shown["parameters"], own["parameters"]) == ("num_ctx 8192", "num_ctx 2048")
    assert (shown["model_info"], shown["template"]) == (own["model_info"], own["template"])
    assert shown["capabilities"] == own["capabilities"] == ["completion", "tools"]
    assert client.post("/api/show", json={"model": "broken"}).json()["capabilities"] == []
    assert not registrar.changes
