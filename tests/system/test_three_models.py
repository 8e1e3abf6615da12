"""Chat, embedding and reranking in one guarded cluster, on real Ray and real models."""

import json
import re
import secrets
from pathlib import Path

import anthropic
import httpx
import jsonschema
import numpy as np
import openai
import psutil
import pytest

from caravan.config.keys import KEYS_VARIABLE
from tests.support.server import serve, title

REFERENCE = json.loads((Path(__file__).parents[1] / "store/minilm_reference.json").read_bytes())
FLAG_KEY, VARIABLE_KEY, FILE_KEY, WRONG_KEY, PRIVATE = (secrets.token_hex(8) for _ in range(5))
QUESTION = [{"role": "user", "content": f"I am {PRIVATE}. What is the weather in Oslo?"}]
PLACE = {
    "$defs": {"city": {"enum": ["Oslo", "Lima"]}},
    "type": "object",
    "description": PRIVATE,
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"enum": [1, 2, 3]}},
    "required": ["city", "days"],
}


@pytest.fixture(scope="module")
def server(small_model, embedding_model, rerank_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    models = [
        {"model": str(small_model), "name": "chat", "kv_cells": 1024, "parallel": 2},
        {"model": str(embedding_model), "name": "embedder"},
        {"model": str(rerank_model), "name": "ranker"},
    ]
    config = {"access": {"api_key_file": "keys"}, "models": [m | {"threads": 1} for m in models]}
    (folder / "c.yaml").write_text(json.dumps(config))
    (folder / "keys").write_text(FILE_KEY)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(KEYS_VARIABLE, VARIABLE_KEY)
        with serve("--config", folder / "c.yaml", "--api-key", FLAG_KEY) as running:
            patch.undo()
            yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=FLAG_KEY, max_retries=0) as client:
        yield client


def test_a_required_call_parses(server):
    with anthropic.Anthropic(base_url=server.url, api_key=FILE_KEY, max_retries=0) as claude:
        reply = claude.messages.create(
            model="chat",
            messages=QUESTION,
            max_tokens=64,
            tools=[{"name": "weather", "input_schema": PLACE}],
            tool_choice={"type": "any", "disable_parallel_tool_use": True},
        )
    [call] = reply.content
    assert (reply.stop_reason, call.name) == ("tool_use", "weather")
    jsonschema.validate(call.input, PLACE)


def test_a_reply_follows_its_schema(client):
    answer = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    reply = client.chat.completions.create(model="chat", messages=QUESTION, response_format=answer)
    jsonschema.validate(json.loads(reply.choices[0].message.content), PLACE)


def test_embeddings_agree_with_sentence_transformers(client):
    cases = REFERENCE["embeddings"]
    reply = client.embeddings.create(model="embedder", input=[case["text"] for case in cases])
    for item, case in zip(reply.data, cases, strict=True):
        assert np.dot(item.embedding, case["vector"]) / np.linalg.norm(case["vector"]) > 0.999


def test_scores_agree_with_sentence_transformers(client):
    for query in {case["query"] for case in REFERENCE["scores"]}:
        cases = [case for case in REFERENCE["scores"] if case["query"] == query]
        body = {"model": "ranker", "query": query, "documents": [c["document"] for c in cases]}
        results = client.post("/rerank", body=body, cast_to=object)["results"]
        scores = {result["index"]: result["relevance_score"] for result in results}
        assert scores == pytest.approx(dict(enumerate(c["score"] for c in cases)), abs=0.03)


def test_a_prefix_is_cached_for_its_key_alone(client):
    def cached_tokens(key):
        reply = client.with_options(api_key=key).chat.completions.create(
            model="chat", messages=QUESTION, max_tokens=1, extra_body={"cache_salt": "fresh"}
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached_tokens(key) > 0 for key in (FLAG_KEY, VARIABLE_KEY, FLAG_KEY)] == [0, 0, 1]
    with pytest.raises(openai.AuthenticationError):
        cached_tokens(WRONG_KEY)


def test_no_prompt_or_key_is_in_a_log_a_title_or_an_error(server):
    def post(key, **fields):
        body = {"model": "chat", "messages": QUESTION, "max_tokens": 2} | fields
        url = f"{server.url}/v1/chat/completions"
        return httpx.post(url, json=body, headers={"x-api-key": key}, timeout=60, trust_env=False)

    assert post(FILE_KEY, stream=True).status_code == 200
    errors = [
        post(WRONG_KEY),
        post(FILE_KEY, messages=QUESTION * 100),
        post(FILE_KEY, messages=[PRIVATE]),
        post(FILE_KEY, model="embedder"),
        post(FILE_KEY, guided_choice=["a"], logit_bias={"-1": 1}),
    ]
    assert [error.status_code for error in errors] == [401, 400, 400, 400, 400]

    workers = server.processes()
    titles = [title(process) for process in (psutil.Process(server.process.pid), *workers)]
    folder = Path(re.search(r"/\S*/caravan-\w{8}(?=/)", " ".join(titles))[0])
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert any("ingress" in path.name for path in files)
    places = {str(path): path.read_text(errors="replace") for path in files} | {
        "the terminal": server.output,
        "titles": " ".join(titles),
        "environments": str([process.environ() for process in workers]),
        "errors": " ".join(error.text for error in errors),
    }
    hidden = FLAG_KEY, VARIABLE_KEY, FILE_KEY, WRONG_KEY, PRIVATE
    assert [place for place, text in places.items() if any(s in text for s in hidden)] == []
