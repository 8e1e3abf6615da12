"""The converted MiniLM models against figures recorded from sentence-transformers."""

import json
from pathlib import Path

import numpy as np
import pytest

from caravan.llama.context import Context
from caravan.llama.model import Model
from caravan.server.pairs import PairEncoder

REFERENCE = json.loads(Path(__file__).with_name("minilm_reference.json").read_bytes())
OPTIONS = {"embeddings": True, "n_ctx": 1024, "n_seq_max": 8, "n_threads": 1}


def test_embeddings(embedding_model):
    cases = REFERENCE["embeddings"]
    with Model(embedding_model) as model, Context(model, **OPTIONS) as context:
        vectors = context.embed([model.tokenize(case["text"], add_special=True) for case in cases])
    for vector, case in zip(vectors, cases, strict=True):
        lengths = np.linalg.norm(vector) * np.linalg.norm(case["vector"])
        assert vector @ case["vector"] / lengths > 0.9999, case["text"]


def test_scores(rerank_model):
    cases = REFERENCE["scores"]
    with Model(rerank_model) as model, Context(model, **OPTIONS) as context:
        pairs = PairEncoder(model.vocabulary, model.metadata)
        prompts = [pairs.encoder(case["query"])(case["document"]) for case in cases]
        scores = np.concatenate(context.embed(prompts))
    assert scores == pytest.approx([case["score"] for case in cases], abs=0.03)


def test_other_models_have_no_second_segment(embedding_model):
    with Model(embedding_model, vocab_only=True) as model:
        prompt = PairEncoder(model.vocabulary, model.metadata).encoder("a")("b c")
        assert prompt[-3:] == [*model.tokenize("b c"), model.vocabulary.sep]
