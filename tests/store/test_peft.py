"""PEFT adapters from folders and from the hub, against a forward pass in numpy."""

from pathlib import Path

import numpy as np
import pytest

from caravan.config.schema import ModelConfig
from caravan.deploy.serve.preflight import on_this_node
from caravan.errors import UserError
from caravan.llama.backend import LlamaBackend
from caravan.llama.gguf_file import file_fingerprint
from caravan.store.adapters import layout_of, resolve_adapter
from caravan.store.inventory import list_cached
from caravan.store.resolve import resolve_model
from tests.llama.test_adapters import TOKENS, logits_of, scaled, spec_of
from tests.store import forward
from tests.store.checkpoints import edit_json, write_decoder, write_json, write_safetensors

PREFIX = "base_model.model."


def write_peft(folder, weights, rank_of=lambda module: 4, more=(), **settings):
    """Returns B times A for each matrix."""
    write_json(
        folder / "adapter_config.json", {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | settings
    )
    random, tensors, products = np.random.default_rng(1), dict(more), {}
    for name, values in weights.items():
        if name.endswith(("_proj.weight", "lm_head.weight")):
            rank = rank_of(module := name.removesuffix(".weight"))
            a = tensors[f"{PREFIX}{module}.lora_A.weight"] = random.normal(
                0, 0.1, (rank, values.shape[1])
            )
            b = tensors[f"{PREFIX}{module}.lora_B.weight"] = random.normal(
                0, 0.1, (len(values), rank)
            )
            products[name] = b @ a
    write_safetensors(folder / "adapter_model.safetensors", tensors, "F32")
    return products


def fetch(model, source, offline=False):
    config = ModelConfig(model=f"{model}:F32", adapters=[{"name": "mine", "model": str(source)}])
    found = on_this_node(config, offline)
    return found.model, Path(found.adapters[0].model)


@pytest.fixture
def weights(cache, tmp_path):
    return write_decoder(tmp_path / "base")[1]


@pytest.mark.parametrize(
    ("family", "rslora"), [("Llama", False), ("Llama", True), ("Qwen2", False), ("Qwen3", True)]
)
def test_logits_match_merged_weights(cache, tmp_path, family, rslora):
    config, weights = write_decoder(tmp_path / "base", architectures=[f"{family}ForCausalLM"])

    def rank_of(name):
        return 9 if "v_proj" in name else 4

    products = write_peft(
        tmp_path / "peft",
        weights,
        rank_of,
        use_rslora=rslora,
        rank_pattern={"v_proj": 9},
        alpha_pattern={"proj": 99, "layers.1.mlp.up_proj": 2},  # the first is no module's name
    )
    merged = dict(weights)
    for name, product in products.items():
        alpha = 2 if "layers.1.mlp.up_proj" in name else 8
        merged[name] = weights[name] + product * alpha / rank_of(name) ** (0.5 if rslora else 1)
    model, adapter = fetch(tmp_path / "base", tmp_path / "peft")
    found = logits_of(LlamaBackend(spec_of(model, adapter)), scaled((adapter, 1)))
    expected = forward.logits(config, merged, TOKENS)
    assert np.abs(expected - forward.logits(config, weights, TOKENS)).mean() > 0.2
    np.testing.assert_allclose(found, expected, atol=0.02)


def test_a_conversion_is_cached_until_its_folder_changes(weights, tmp_path):
    write_peft(tmp_path / "peft", weights)
    _, first = fetch(tmp_path / "base", tmp_path / "peft")
    made_ns, fingerprint = first.stat().st_mtime_ns, file_fingerprint(first)
    assert fetch(tmp_path / "base", tmp_path / "peft")[1].stat().st_mtime_ns == made_ns
    edit_json(tmp_path / "peft/adapter_config.json", lora_alpha=16)
    assert file_fingerprint(fetch(tmp_path / "base", tmp_path / "peft")[1]) != fingerprint


def test_the_hub_gives_the_same_adapter_as_peft_or_gguf_and_then_offline(hub, weights, tmp_path):
    write_peft(tmp_path / "peft", weights)
    model, local = fetch(tmp_path / "base", tmp_path / "peft")
    hub.publish("org/peft", tmp_path / "peft")
    hub.publish("org/gguf", {"a-F16.gguf": local.read_bytes(), "b-Q8_0.gguf": b"GGUF"})
    with pytest.raises(UserError, match="adapter mine: org/peft is not in the model cache"):
        fetch(tmp_path / "base", "org/peft", offline=True)
    with pytest.raises(UserError, match=r"b-Q8_0\.gguf is not an adapter"):
        fetch(tmp_path / "base", "org/gguf")
    for offline in (False, True):
        for source in ("org/peft", "org/gguf:F16"):
            found = fetch(tmp_path / "base", source, offline)[1]
            assert file_fingerprint(found) == file_fingerprint(local)
    assert "org/peft:LORA-LLAMA-4-2" in [entry.name for entry in list_cached()]
    with pytest.raises(UserError, match="it is an adapter; serve its base model"):
        resolve_model(str(tmp_path / "peft"))
    other = layout_of(Path(model))._replace(architecture="mamba")
    with pytest.raises(UserError, match="not for mamba"):
        resolve_adapter("org/peft", other)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"alora_invocation_tokens": [1]}, "aLoRA"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"bias": "all"}, "biases"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"r": 8}, "has rank 4, and adapter_config.json says 8"),
        ({"alpha_pattern": {"(": 1}}, "malformed"),
        ({"lora_alpha": float("nan")}, "NaN"),
        ({"more": {f"{PREFIX}model.embed_tokens.lora_embedding_A": np.ones((4, 9))}}, "embeddings"),
        ({"more": {f"{PREFIX}model.norm.weight": np.ones(64)}}, "norm.weight, and only low-rank"),
    ],
)
def test_what_cannot_be_applied_is_named(weights, tmp_path, settings, cause):
    write_peft(tmp_path / "peft", weights, **settings)
    with pytest.raises(UserError, match=f"^cannot use the adapter mine: .*{cause}"):
        fetch(tmp_path / "base", tmp_path / "peft")


def test_another_base_is_refused_by_its_shape_and_suspected_by_its_name(weights, tmp_path, caplog):
    write_peft(tmp_path / "wide", write_decoder(tmp_path / "other", intermediate_size=128)[1])
    with pytest.raises(UserError, match=r"another base model: its blk\.0\.ffn_down\.weight is 128"):
        fetch(tmp_path / "base", tmp_path / "wide")
    for name in ("Base", "Stranger"):
        write_peft(tmp_path / f"for{name}", weights, base_model_name_or_path=f"org/{name}")
        fetch(tmp_path / "base", tmp_path / f"for{name}")
    assert caplog.messages == [
        "Warning: the adapter mine was trained on Stranger, but its model is base"
    ]
