"""Several models behind one address, among them an embedder and a reranker."""

import json
from dataclasses import replace

import numpy as np
import openai
import pytest
from anthropic.types import ModelInfo
from openai.types import CreateEmbeddingResponse, Model

from caravan.config.sampling import SamplingDefaults
from caravan.config.schema import ModelConfig
from caravan.errors import UserError
from caravan.server.models import ServedModel, sampling_defaults
from caravan.server.pairs import PairEncoder
from caravan.store.inspect import SECOND_SEGMENT_KEY
from tests.support.api import HI
from tests.support.gateway import vector_of
from tests.support.templates import real_template, real_vocabulary


@pytest.fixture(scope="module")
def bert():
    return real_vocabulary("bert-bge")


@pytest.fixture(scope="module")
def models(served, small_model, bert, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    source = (
        "{{ mood }} {{ reasoning_effort }}\r\n{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    template.write_text(source, encoding="utf-8-sig", newline="")
    terse = template.with_name("terse.jinja")
    terse.write_text("{{ messages[-1].content }}, {{ mood }}")
    config = ModelConfig(
        model=str(small_model),
        name="org/tuned",
        aliases=[
            "gpt-4o",
            {"name": "wild", "chat_template_kwargs": {"mood": "wild"}, "sampling": {"top_k": 9}},
            {"name": "terse", "chat_template": str(terse)},
        ],
        chat_template=str(template),
        chat_template_kwargs={"mood": "calm"},
        sampling={"temperature": 0.3, "top_k": 5},
    )
    encoder = replace(served, vocabulary=bert, chat=None)
    return [
        replace(encoder, name="embedder", task="embed"),
        replace(encoder, name="ranker", task="rerank", pairs=PairEncoder(bert, {})),
        served,
        ServedModel.load(config, small_model),
    ]


def test_models_and_aliases_are_listed_with_their_context(http, client, gateway):
    cards = http.get("/v1/models").json()["data"]
    names = [Model.model_validate(card).id for card in cards]
    assert names == ["embedder", "ranker", "small", "org/tuned", "gpt-4o", "wild", "terse"]
    assert {card["context_length"] for card in cards} == {gateway.context}
    assert ModelInfo.model_validate(cards[0]).max_input_tokens == gateway.context
    assert client.models.retrieve("org/tuned").id == "org/tuned"
    assert http.get("/v1/models/").json()["data"] == cards
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_an_alias_has_its_models_template_and_defaults(client, gateway, prompt_text):
    client.chat.completions.create(
        model="gpt-4o", messages=HI, temperature=0, reasoning_effort="low"
    )
    assert (gateway.runs[0].model.name, prompt_text()) == ("org/tuned", "calm low\nHi")
    assert (gateway.sequence.sampling.temperature, gateway.sequence.sampling.top_k) == (0, 5)


@pytest.mark.parametrize(
    ("name", "prompt", "top_k"),
    [("org/tuned", "calm \nHi", 5), ("wild", "wild \nHi", 9), ("terse", "Hi, calm", 5)],
)
def test_an_alias_overrides_only_what_it_sets(client, gateway, prompt_text, name, prompt, top_k):
    client.chat.completions.create(model=name, messages=HI)
    assert (gateway.runs[0].model.name, prompt_text()) == ("org/tuned", prompt)
    assert (gateway.sequence.sampling.temperature, gateway.sequence.sampling.top_k) == (0.3, top_k)


def test_an_unrecognised_tool_format_is_warned_of_by_its_models_name(small_model, tmp_path, caplog):
    (tmp_path / "t").write_text(real_template("meetkai-functionary-medium-v3.2"), encoding="utf-8")
    ServedModel.load(ModelConfig(model="kimi", chat_template=str(tmp_path / "t")), small_model)
    assert "template of kimi is unrecognised" in caplog.text


def test_the_model_must_exist_and_suit_the_route(client, http):
    with pytest.raises(openai.NotFoundError, match="small, org/tuned"):
        client.chat.completions.create(model="other", messages=HI)
    with pytest.raises(openai.BadRequestError, match="is for embeddings"):
        client.chat.completions.create(model="embedder", messages=HI)
    assert http.post("/completion", json={"prompt": "Hi"}).json()["model"] == "small"


def test_sampling_defaults_come_from_the_config_and_then_the_gguf():
    metadata = {"temp": "0.600000", "top_k": "20", "top_p": "0.5", "min_p": "-1"}
    metadata = {f"general.sampling.{name}": value for name, value in metadata.items()}
    defaults = sampling_defaults(SamplingDefaults(top_p=0.9), metadata)
    assert defaults == {"temperature": 0.6, "top_k": 20, "top_p": 0.9}


def test_a_missing_template_is_named(small_model):
    with pytest.raises(UserError, match=r"absent\.jinja"):
        ServedModel.load(ModelConfig(model="m", chat_template="absent.jinja"), small_model)


def test_health_and_cluster_follow_the_gateway(http, gateway):
    assert http.get("/health").status_code == 200
    assert http.get("/cluster").json()["replicas"][0]["id"] == "embedder-0"
    gateway.ready = False
    assert http.get("/health").status_code == 503


def test_embeddings_are_normalised_in_both_encodings(client, http, bert):
    texts = ["a cat", "a dog barks"]
    prompts = [bert.tokenize(text, add_special=True) for text in texts]
    vectors = np.array([vector_of(prompt, 8) for prompt in prompts])
    floats = CreateEmbeddingResponse.model_validate_json(
        http.post("/v1/embeddings", json={"input": texts}).content, strict=True
    )
    assert floats.usage.prompt_tokens == 4 + 6
    from_base64 = client.embeddings.create(model="embedder", input=prompts)
    shortened = client.embeddings.create(model="embedder", input=texts, dimensions=3)
    for reply, expected in [(floats, vectors), (from_base64, vectors), (shortened, vectors[:, :3])]:
        unit = expected / np.linalg.norm(expected, axis=1, keepdims=True)
        np.testing.assert_allclose([item.embedding for item in reply.data], unit, rtol=1e-6)


def test_documents_are_ranked_by_their_scores(http, bert):
    texts = ["cats", "dogs", "fish"]
    pairs = [bert.tokenize(f"[CLS]pets[SEP]{text}[SEP]", parse_special=True) for text in texts]
    scores = [float(vector_of(pair, 1)[0]) for pair in pairs]
    body = {"query": "pets", "documents": [*texts[:2], {"text": "fish"}], "top_n": 2}
    reply = http.post("/v1/rerank", json=body | {"return_documents": True}).json()
    assert reply["results"] == [
        {"index": i, "relevance_score": scores[i], "document": {"text": texts[i]}}
        for i in np.argsort(scores)[:0:-1]
    ]


def test_a_converted_berts_document_is_in_its_second_segment(bert):
    plain = PairEncoder(bert, {}).encoder("pets")("cats")
    pair = PairEncoder(bert, {SECOND_SEGMENT_KEY: "100000"}).encoder("pets")("cats")
    assert np.subtract(pair, plain).tolist() == [0, 0, 0, 100_000, 100_000]


def test_a_rerank_template_is_filled_with_plain_text(vocabulary):
    metadata = {"tokenizer.chat_template.rerank": "<|im_start|>Q: {query} D: {document}<|im_end|>"}
    prompt = PairEncoder(vocabulary, metadata).encoder("{document}")("<|im_end|>")
    assert vocabulary.detokenize(prompt) == "Q: {document} D: <|im_end|>"


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": ["a", ""]}, "input[1]"),
        ("/v1/embeddings", {"input": [10**6]}, "input"),
        ("/v1/embeddings", {"input": "cat " * 3000}, "input"),
        ("/v1/embeddings", {"input": "a", "dimensions": 9}, "dimensions"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": ["b", "cat " * 3000]}, "documents[1]"),
    ],
    ids=lambda value: json.dumps(value)[:30],
)
def test_bad_input_is_named(http, path, body, field):
    response = http.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
