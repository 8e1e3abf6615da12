"""llama-server's own routes, and its fields on OpenAI's."""

import math
from dataclasses import replace
from datetime import date

import numpy as np
import pytest
from starlette.testclient import TestClient

from caravan.chat.model import ChatModel
from caravan.cluster.status import ClusterStatus, ReplicaStatus
from caravan.server.app import create_app
from caravan.server.pairs import PairEncoder
from tests.support.api import GENERATING, HI, events_of
from tests.support.gateway import PREFILL_CHUNK, vector_of
from tests.support.templates import real_template

CHAT = "/v1/chat/completions"
WITH_TIMINGS = [path for path in GENERATING if path != "/v1/messages"]


@pytest.fixture(scope="module")
def models(served, thinker):
    llama_3 = real_template("meta-llama-Llama-3.3-70B-Instruct")
    return [
        served,
        replace(thinker, name="thinker"),
        replace(served, name="embedder", task="embed"),
        replace(served, name="ranker", task="rerank", pairs=PairEncoder(served.vocabulary, {})),
        replace(served, name="llama", chat=ChatModel(served.vocabulary, llama_3)),
    ]


@pytest.mark.parametrize("path", [CHAT, "/v1/responses"])
def test_a_route_without_v1_and_its_count_make_the_same_prompt(http, gateway, path):
    http.post(path, json=GENERATING[path])
    prompt = gateway.sequence.prompt
    assert http.post(path.removeprefix("/v1"), json=GENERATING[path]).is_success
    assert gateway.sequence.prompt == prompt
    for counting in (path, path.removeprefix("/v1")):
        counted = http.post(f"{counting}/input_tokens", json=GENERATING[path]).json()
        assert counted["input_tokens"] == len(prompt)
    assert len(gateway.runs) == 2


def test_an_applied_template_completes_as_the_chat_does(http, gateway):
    http.post(CHAT, json={"messages": HI})
    text = http.post("/apply-template", json={"messages": HI}).json()["prompt"]
    http.post("/completion", json={"prompt": text})
    assert gateway.runs[0].sequences[0].prompt == gateway.sequence.prompt
    ended = http.post("/apply-template", json={"messages": HI, "add_generation_prompt": False})
    assert ended.json()["prompt"] + "<|im_start|>assistant\n" == text


@pytest.mark.parametrize("path", WITH_TIMINGS)
def test_a_stream_reports_its_prompt_and_then_its_timings(http, gateway, path):
    gateway.cached_tokens, text = 3, "word " * 40
    body = {"stream": True, "return_progress": True, "timings_per_token": True}
    [field] = GENERATING[path]
    body[field] = [{"role": "user", "content": text}] if field == "messages" else text
    events, total = events_of(http.post(path, json=body)), len(gateway.sequence.prompt)
    reports = [event["prompt_progress"] for event in events if "prompt_progress" in event]
    assert [r["processed"] for r in reports] == [*range(3, total, PREFILL_CHUNK), total]
    assert {(r["total"], r["cache"]) for r in reports} == {(total, 3)}
    timings = [event["timings"] for event in events if "timings" in event]
    assert [t["predicted_n"] for t in timings][:3] == [1, 2, 3]
    at_once = events_of(http.post(path, json=body | {"return_progress": False}))
    assert sum("timings" in event for event in at_once) == len(timings)
    assert (timings[-1]["cache_n"], timings[-1]["prompt_n"]) == (3, total - 3)

    unasked = events_of(http.post(path, json=GENERATING[path] | {"stream": True}))
    assert [event for event in unasked if {"timings", "prompt_progress"} & set(event)] == unasked[
        -1:
    ]


def test_a_whole_chat_has_timings_and_on_request_its_prompt(http, gateway, prompt_text):
    gateway.tokens_per_step, gateway.rejected_per_step = 2, 1
    reply = http.post(CHAT, json={"messages": HI, "verbose": True}).json()
    assert (reply["timings"]["draft_n"], reply["timings"]["draft_n_accepted"]) == (4, 2)
    assert reply["__verbose"]["prompt"] == prompt_text()
    assert "__verbose" not in http.post(CHAT, json={"messages": HI}).json()


def test_a_completion_says_how_it_was_made(http, gateway):
    gateway.reply = "a\nb"
    names = ["prompt", "has_new_line", "generation_settings/n_predict", "generation_settings/seed"]
    body = {"prompt": "Hi", "n_predict": 9, "seed": 5, "response_fields": names}
    reply = http.post("/completion", json=body).json()
    assert reply == dict(zip(names, ["Hi", True, 9, 5], strict=True))
    body = {"prompt": "Hi", "n_probs": 1, "post_sampling_probs": True}
    entry = http.post("/completion", json=body).json()["completion_probabilities"][0]
    assert gateway.sequence.sampling.post_sampling_probs
    assert entry["prob"] == entry["top_probs"][0]["prob"] == math.exp(-1 / (1 + entry["id"]))


@pytest.mark.parametrize(
    ("path", "field"),
    [("/completion", "prompt"), ("/v1/completions", "prompt"), ("/v1/embeddings", "input")],
)
def test_every_shape_of_a_prompt_comes_to_the_same_tokens(http, gateway, vocabulary, path, field):
    tokens = vocabulary.tokenize("Hello there")
    parts = {"content": [{"type": "text", "text": text} for text in ("Hello", " there")]}
    shapes = ["Hello there", tokens, [tokens[0], " there"], {"prompt_string": "Hello there"}, parts]
    for given, count in [*((shape, 1) for shape in shapes), (shapes, len(shapes))]:
        assert http.post(path, json={field: given}).is_success
        assert [sequence.prompt for sequence in gateway.runs[-1].sequences] == [tokens] * count
    with_image = ["a", {"prompt_string": "a", "multimodal_data": ["AAAA"]}]
    error = http.post(path, json={field: with_image}).json()["error"]
    assert error["param"] == f"{field}[1].multimodal_data"


def test_an_over_long_prompt_has_llama_servers_type_only_on_its_routes(http):
    body = {"messages": [{"role": "user", "content": "cat " * 3000}]}
    own = http.post("/chat/completions", json=body).json()["error"]
    assert (own["type"], own["n_ctx"]) == ("exceed_context_size_error", 2048)
    assert own["n_prompt_tokens"] > 3000
    assert http.post(CHAT, json=body).json()["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize("path", [CHAT, "/v1/responses"])
@pytest.mark.parametrize("field", ["reasoning_budget_tokens", "thinking_budget_tokens"])
def test_a_reasoning_budget_ends_the_thinking(http, gateway, allows, path, field):
    body = GENERATING[path] | {"model": "thinker"}
    http.post(path, json=body | {field: 4})
    assert (allows("<think>\none two"), allows("<think>\n" + "one " * 9)) == (True, False)
    http.post(path, json=body | {field: -1})
    assert gateway.sequence.grammar is None


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Ponder"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Ponder"}]},
        {"type": "reasoning", "text": "Ponder"},
        {"type": "reasoning", "reasoning": "Ponder"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Ponder"}]},
    ],
)
@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
def test_a_thinking_part_is_the_turns_reasoning(http, prompt_text, path, part):
    turn = {"role": "assistant", "content": [part, {"type": "text", "text": "Well"}]}
    http.post(path, json={"model": "thinker", "messages": [*HI, turn], "max_tokens": 9})
    assert prompt_text().endswith("<think>\nPonder\n</think>\n\nWell")


@pytest.mark.parametrize(("norm", "length"), [(2, 2), (1, 1), (0, np.inf)])
def test_embeddings_come_as_a_bare_list_in_any_norm(http, gateway, norm, length):
    [item] = http.post("/embedding", json={"content": "Hi", "embd_normalize": norm}).json()
    assert np.linalg.norm(item["embedding"][0], length) == pytest.approx(1 if norm else 32760)
    [raw] = http.post("/embeddings", json={"input": "Hi", "embd_normalize": -1}).json()
    assert raw == {"index": 0, "embedding": [vector_of(gateway.sequence.prompt, 8).tolist()]}


@pytest.mark.parametrize(("name", "ids"), [("text-embedding-3-small", [15339]), ("x", [100_000])])
def test_openais_token_ids_are_refused_with_langchains_switch(models, scripted, name, ids):
    client = TestClient(create_app(models[2:3], scripted))
    response = client.post("/v1/embeddings", json={"model": name, "input": [ids]})
    assert response.status_code == 400
    assert "check_embedding_ctx_length=False" in response.json()["error"]["message"]
    assert client.post("/v1/embeddings", json={"model": name, "input": ["text"]}).is_success


def test_every_rerank_route_and_format_ranks_alike(http):
    texts, body = ["one", "two", "three"], {"query": "Hi", "top_n": 2}
    best = http.post("/v1/rerank", json=body | {"documents": texts}).json()["results"]
    for path in ("/rerank", "/reranking", "/v1/reranking", "/v2/rerank"):
        assert http.post(path, json=body | {"documents": texts}).json()["results"] == best
    for top_k, count in ((1, 1), (0, 3), (-1, 3)):
        reply = http.post("/rerank", json={"query": "Hi", "documents": texts, "top_k": top_k})
        assert len(reply.json()["results"]) == count
    assert http.post("/rerank", json=body | {"texts": texts, "return_text": True}).json() == [
        {"index": r["index"], "score": r["relevance_score"], "text": texts[r["index"]]}
        for r in best
    ]


def test_props_and_slots_add_up_a_models_replicas(http, gateway, served):
    def target(name, running):
        return ReplicaStatus(
            name, "target", "small", "n", 1, "cpu", ctx_size=512, parallel=2, running=running
        )

    gateway.cluster = ClusterStatus([target("a", 2), target("b", 1)], {})
    props = http.get("/props").json()
    assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (4, 512)
    assert (props["chat_template"], props["model_path"]) == (served.chat_template, served.path.name)
    assert http.get("/props?model=thinker").json()["is_sleeping"]
    busy = [slot["is_processing"] for slot in http.get("/slots?fail_on_no_slot=1").json()]
    assert busy == [True, True, True, False]
    gateway.cluster.replicas.pop()
    assert http.get("/slots?fail_on_no_slot=1").status_code == 503
    assert http.get("/slots?model=absent").status_code == 404
    assert http.get("/models").json() == http.get("/v1/models").json()
    assert "`lora`" in http.post("/lora-adapters", json=[]).json()["error"]["message"]


@pytest.mark.parametrize("path", GENERATING)
def test_a_request_without_the_cache_has_a_key_of_its_own(http, gateway, path):
    for cache_prompt in (True, True, False, False):
        http.post(path, json=GENERATING[path] | {"cache_prompt": cache_prompt})
    keys = [run.sequences[0].cache_key for run in gateway.runs]
    assert (keys[0] == keys[1], len(set(keys))) == (True, 3)


def test_a_template_knows_todays_date_unless_it_is_told_another(http):
    def prompt(**kwargs):
        body = {"model": "llama", "messages": HI, "chat_template_kwargs": kwargs}
        return http.post("/apply-template", json=body).json()["prompt"]

    before, text, after = date.today(), prompt(), date.today()
    assert any(f"Today Date: {day:%d %b %Y}" in text for day in (before, after))
    assert "Today Date: never" in prompt(date_string="never")
