"""What a model takes from Ollama's manifest, and what it is said to leave out."""

import logging
from pathlib import Path

import pytest

from caravan.cluster.sampling.settings import LLAMA_ORDER
from caravan.config.schema import ModelConfig
from caravan.deploy.serve.preflight import on_this_node
from caravan.errors import UserError
from caravan.server.models import ServedModel
from caravan.store.ollama import stock
from tests.store.conftest import cache, ollama  # noqa: F401
from tests.support.ollama_store import add_to_store, altered
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_projectors import write_tiny_projector
from tests.support.tiny_weights import CONTEXT_TOKENS

# ruff: noqa: F811 (fixtures)

ORDER = {"samplers": list(LLAMA_ORDER)}
PARAMETERS = {"temperature": 0.25, "top_k": 7, "stop": ["A", "B"], "num_predict": 9, "num_ctx": 300}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf", "attention")


@pytest.fixture
def fetch(ollama, tiny, monkeypatch, caplog):
    """The config of a model with these layers, and the warnings about it."""
    monkeypatch.setattr(stock, "_refusal_of", lambda _: "")  # slow, and tested with the store

    def fetch(settings=(), source="m", **layers):
        add_to_store(ollama, "m/latest", **{"model": tiny} | layers)
        caplog.clear()
        with caplog.at_level(logging.INFO, "caravan"):
            found = on_this_node(ModelConfig(model=source, **dict(settings)), offline=True)
        return found, "\n".join(r.message for r in caplog.records if r.levelname == "WARNING")

    return fetch


def test_a_manifest_equals_the_same_settings_in_the_config(fetch, caplog):
    layers = {"params": PARAMETERS, "system": "Sé breve.", "template": "{{ .Prompt }}"}
    found, warning = fetch(source="m:latest", license="MIT", **layers)
    own = {"system_prompt": "Sé breve.", "stop": ["A", "B"], "max_tokens": 9, "ctx_size": 300}
    own["mmproj"] = "off"  # it has no projector layer
    sampling = {"temperature": 0.25, "top_k": 7} | ORDER
    written = ModelConfig(model=found.model, name="m", task="generate", sampling=sampling, **own)
    assert (found.model_dump(), warning) == (written.model_dump(), "")
    assert "not Ollama's Go template" in caplog.text
    assert on_this_node(found, offline=True).model_dump() == written.model_dump()  # as a replica


def test_the_config_goes_before_the_manifest_and_that_before_the_gguf(fetch, tiny, tmp_path):
    recommended = {"general.sampling.top_k": 3, "general.sampling.min_p": 0.5}
    model = altered(tiny, tmp_path / "m.gguf", recommended)
    own = {"system_prompt": "", "stop": [], "max_tokens": 99, "ctx_size": 256}
    found, _ = fetch(
        own | {"sampling": {"temperature": 0}}, model=model, params=PARAMETERS, system="Be brief."
    )
    assert found.model_dump(include=set(own)) == own
    served = ServedModel.load(found, model)
    assert served.sampling == {"temperature": 0, "top_k": 7, "min_p": 0.5} | ORDER


def test_a_blob_named_by_its_path_is_only_a_file(fetch):
    blob = fetch(system="Be brief.")[0].model
    assert fetch(source=blob, system="Be brief.")[0].system_prompt is None


@pytest.mark.parametrize(
    ("settings", "num_ctx"), [({}, CONTEXT_TOKENS + 1), ({"kv_cells": 256}, 300), ({}, 0)]
)
def test_a_context_that_cannot_be_had_is_left_to_caravan(fetch, settings, num_ctx):
    assert fetch(settings, params={"num_ctx": num_ctx})[0].ctx_size is None


def test_values_that_mean_off(fetch):
    parameters = {"num_predict": -1, "top_k": -1, "mirostat": 0, "seed": -1, "stop": None}
    found, warning = fetch(params=parameters)
    assert (found.max_tokens, found.sampling.top_k, found.stop, warning) == (None, 0, None, "")


def test_an_embedder_takes_only_its_context(fetch, tmp_path):
    encoder = write_tiny_model(tmp_path / "e.gguf", "encoder")
    found, _ = fetch(model=encoder, params=PARAMETERS, system="Be brief.")
    assert (found.task, found.ctx_size, found.unused_setting()) == ("embed", 300, None)


def test_all_that_is_left_out_is_named(fetch):
    parameters = {"mirostat": 2, "seed": 1, "top_p": 7, "stop": [{}], "num_gpu": 0, "min_p": 0.5}
    layers = dict.fromkeys(["projector", "messages", "draft", "adapter", "novelty"], b"x")
    found, warning = fetch(params=parameters, **layers)
    assert (
        found.sampling.model_dump(exclude_none=True) == {"min_p": parameters.pop("min_p")} | ORDER
    )
    assert [name for name in [*parameters, *layers] if name not in warning] == []
    assert "min_p" not in warning


def test_the_projector_layer_is_used_unless_it_is_off(fetch, tmp_path):
    projector = write_tiny_projector(tmp_path / "projector", "gemma3")
    found, warning = fetch(projector=projector)
    assert (Path(found.mmproj).read_bytes(), warning) == (projector.read_bytes(), "")
    assert on_this_node(found, offline=True).mmproj == found.mmproj  # as a replica
    assert fetch({"mmproj": "off"}, projector=projector)[0].mmproj == "off"


def test_a_gguf_with_no_template_of_its_own(fetch, tiny, tmp_path):
    model = altered(tiny, tmp_path / "m.gguf", {"tokenizer.chat_template": None})
    assert "so chats use ChatML" in fetch(model=model, template="{{ .Prompt }}")[1]
    assert fetch({"chat_template": "mine.jinja"}, model=model, template="{{ .Prompt }}")[1] == ""


def test_a_llama_3_whose_tokeniser_ollama_repairs(fetch, tiny, tmp_path):
    keys = {"tokenizer.ggml.tokens": ["<|eot_id|>"]}
    assert fetch(model=altered(tiny, tmp_path / "m.gguf", keys))[1] == ""
    keys["tokenizer.ggml.pre"] = None
    assert "its tokeniser" in fetch(model=altered(tiny, tmp_path / "m.gguf", keys))[1]


def test_damaged_parameters(fetch):
    with pytest.raises(UserError, match="damaged: its parameters"):
        fetch(params="[1]")
