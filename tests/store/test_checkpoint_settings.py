import json

import numpy as np
import pytest

from caravan.errors import UserError
from caravan.llama.model import Model
from caravan.store.inventory import list_cached
from caravan.store.resolve import resolve_model
from tests.store.checkpoints import edit_json, write_decoder, write_json, write_safetensors


def load(folder):
    return Model(resolve_model(f"{folder}:F16"), vocab_only=True)


def refusal(source):
    with pytest.raises(UserError) as caught:
        resolve_model(str(source))
    assert "\n" not in str(caught.value)
    assert list_cached() == []
    return str(caught.value)


NAMED = [{"name": "default", "template": "A\nB"}, {"name": "tool_use", "template": "T"}]


@pytest.mark.parametrize(
    ("files", "tool_template"),
    [
        ({"tokenizer_config.json": json.dumps({"chat_template": "A\nB"})}, None),
        ({"tokenizer_config.json": json.dumps({"chat_template": NAMED})}, "T"),
        ({"chat_template.json": "\ufeff" + json.dumps({"chat_template": "A\nB"})}, None),
        ({"chat_template.jinja": "\ufeffA\r\nB"}, None),
        ({"chat_template.jinja": "A\nB", "tokenizer_config.json": '{"chat_template": "X"}'}, None),
        ({"chat_template.jinja": "A\nB", "additional_chat_templates/tool_use.jinja": "T"}, "T"),
    ],
)
def test_chat_templates(checkpoint, files, tool_template):
    for name, text in files.items():
        (checkpoint / name).parent.mkdir(exist_ok=True)
        (checkpoint / name).write_bytes(text.encode())
    model = load(checkpoint)
    assert (model.chat_template(), model.chat_template("tool_use")) == ("A\nB", tool_template)


def test_generation_config(checkpoint):
    settings = {"temperature": 0.5, "top_k": 20, "top_p": 1, "repetition_penalty": 1.25}
    settings |= {"min_p": None, "eos_token_id": [259, 258]}
    write_json(checkpoint / "generation_config.json", settings)
    model = load(checkpoint)
    sampling = {
        key.removeprefix("general.sampling."): float(value)
        for key, value in model.metadata.items()
        if key.startswith("general.sampling.")
    }
    assert sampling == {"temp": 0.5, "top_k": 20, "top_p": 1, "penalty_repeat": 1.25}
    assert model.vocabulary.end_tokens == {258, 259}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"hidden_act": "relu"}, "relu"),
        ({"num_hidden_layers": 1}, "layers.1."),
        ({"architectures": ["BertForSequenceClassification"]}, "2 labels"),
    ],
)
def test_what_cannot_be_converted_is_named_with_a_way_out(checkpoint, changes, named):
    edit_json(checkpoint / "config.json", **changes)
    message = refusal(checkpoint)
    assert named in message
    assert "convert_hf_to_gguf.py" in message


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_hidden_layers": 3}, "lack layers.2."),
        ({"intermediate_size": 32}, "config.json implies (32, 64)"),
        ({"vocab_size": 100}, "more than the model's 100 tokens"),
        ({"num_attention_heads": 0}, "malformed"),
        ({"max_position_embeddings": -1}, "malformed"),
    ],
)
def test_config_that_contradicts_the_weights(checkpoint, changes, named):
    edit_json(checkpoint / "config.json", **changes)
    assert named in refusal(checkpoint)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("kept", [slice(0), slice(20), slice(-1)])
def test_truncated_file_is_named(checkpoint, file, kept):
    (checkpoint / file).write_bytes((checkpoint / file).read_bytes()[kept])
    assert file in refusal(checkpoint)


@pytest.mark.parametrize(
    "file", ["config.json", "tokenizer.json", "model-00002-of-00002.safetensors"]
)
def test_missing_file_is_named(cache, tmp_path, file):
    write_decoder(tmp_path / "m", shards=2)
    (tmp_path / "m" / file).unlink()
    assert file in refusal(tmp_path / "m")


def test_unknown_quantisation_lists_the_known(checkpoint):
    assert "Q4_K_M" in refusal(f"{checkpoint}:Q9")


def test_unknown_pretokenizer_is_not_guessed(checkpoint):
    edit_json(checkpoint / "tokenizer.json", pre_tokenizer={"type": "Whitespace"})
    assert "splits text" in refusal(checkpoint)


@pytest.mark.parametrize(
    ("dtype", "value", "quant", "named"),
    [("I8", 1, "F16", "I8"), ("F32", 1e6, "F16", "BF16"), ("F32", np.nan, "Q8_0", "quantise")],
)
def test_unusable_weights(cache, tmp_path, dtype, value, quant, named):
    _, weights = write_decoder(tmp_path / "m")
    weights["lm_head.weight"][0, 0] = value
    write_safetensors(tmp_path / "m/model.safetensors", weights, dtype)
    assert named in refusal(f"{tmp_path}/m:{quant}")
