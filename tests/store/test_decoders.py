import numpy as np
import pytest
from gguf import GGUFReader

from caravan.errors import UserError
from caravan.llama.batch import LlamaBatch
from caravan.llama.context import Context
from caravan.llama.model import Model
from caravan.llama.quantize import BITS_PER_WEIGHT
from caravan.store.inspect import inspect_model
from caravan.store.resolve import resolve_model
from tests.store import forward
from tests.store.checkpoints import write_decoder, write_json, write_safetensors

pytestmark = pytest.mark.usefixtures("cache")

TOKENS = np.random.default_rng(1).integers(0, 256, 48).tolist()
EXACT = {"n_ctx": 256, "n_threads": 1, "type_k": "f32", "type_v": "f32", "flash_attn": "disabled"}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
QWEN2 = {"architectures": ["Qwen2ForCausalLM"]}
MISTRAL = {"architectures": ["MistralForCausalLM"]}
VARIANTS = {
    "llama": {},
    "float16": {"dtype": "F16"},
    "float32": {"dtype": "F32"},
    "sharded": {"shards": 3},
    "tied": {"tie_word_embeddings": True},
    "ungrouped": {"num_key_value_heads": 4},
    "biased": {"attention_bias": True},
    "llama3 rope": {"rope_scaling": LLAMA3},
    "rope_parameters": {"rope_parameters": LLAMA3 | {"rope_theta": 900.0}},
    "linear rope": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "mistral": MISTRAL | {"head_dim": 32},
    "qwen2": QWEN2,
    "qwen2 yarn": QWEN2 | {"rope_scaling": YARN},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "head_dim": 32, "tie_word_embeddings": True},
}


def relative_error(path, config, weights):
    """The file's own error. Our kernels would add theirs, which differs by instruction set."""
    with Model(path, n_gpu_layers=0, kernels="stock") as model, Context(model, **EXACT) as context:
        batch = LlamaBatch(len(TOKENS))
        batch.add_sequence(TOKENS, 0, logits_all=True)
        expected = forward.logits(config, weights, TOKENS)
        return np.linalg.norm(context.decode_batch(batch) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_the_reference(tmp_path, variant):
    config, weights = write_decoder(tmp_path / "m", **VARIANTS[variant])
    assert relative_error(resolve_model(f"{tmp_path}/m:F32"), config, weights) < 1e-4


@pytest.mark.parametrize("ones", [["attention_factor"], ["mscale", "mscale_all_dim"]])
def test_yarn_without_its_scaling_of_attention_is_refused(tmp_path, ones):
    write_decoder(tmp_path / "m", **QWEN2, rope_scaling=YARN | dict.fromkeys(ones, 1.0))
    with pytest.raises(UserError, match=f"its RoPE sets {ones[-1]};"):
        resolve_model(f"{tmp_path}/m:F32")


def test_tensors_that_span_several_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("caravan.store.convert.checkpoint._BLOCK_ITEMS", 64 * 23)
    config, weights = write_decoder(tmp_path / "m")
    assert relative_error(resolve_model(f"{tmp_path}/m:F32"), config, weights) < 1e-4


@pytest.mark.parametrize(
    ("suffix", "stored", "tolerance"),
    [("", "Q8_0", 0.05), (":f16", "F16", 0.005), (":BF16", "BF16", 0.03), (":q5_0", "Q5_0", 0.3)],
)
def test_quantised_models_stay_close(tmp_path, suffix, stored, tolerance):
    config, weights = write_decoder(tmp_path / "m", dtype="F32")
    path = resolve_model(f"{tmp_path}/m{suffix}")
    types = {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(path).tensors}
    assert (types["blk.0.attn_q.weight"], types["blk.0.attn_norm.weight"]) == (stored, "F32")
    assert relative_error(path, config, weights) < tolerance


def test_every_offered_quantisation_is_made_quietly(tmp_path, capfd):
    write_decoder(tmp_path / "m", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    file_types = set()
    for quant in BITS_PER_WEIGHT:
        with Model(resolve_model(f"{tmp_path}/m:{quant}")) as model:
            file_types.add(model.metadata["general.file_type"])
    assert len(file_types) == len(BITS_PER_WEIGHT)
    out, err = capfd.readouterr()
    assert not out
    assert {line.split()[0] for line in err.splitlines() if line} == {"Converting", "Quantising"}


@pytest.mark.parametrize(
    ("changes", "context_tokens"),
    [
        (MISTRAL | {"sliding_window": 100}, 100),
        (MISTRAL | {"sliding_window": None}, 256),
        (QWEN2 | {"sliding_window": 100, "use_sliding_window": False}, 256),
        (QWEN2 | {"rope_scaling": YARN | {"original_max_position_embeddings": 256}}, 1024),
    ],
)
def test_context_length(tmp_path, changes, context_tokens):
    write_decoder(tmp_path / "m", **changes)
    assert Model(resolve_model(f"{tmp_path}/m:F16"), vocab_only=True).n_ctx_train == context_tokens


def test_decoder_with_a_pooling_module_embeds(tmp_path):
    folder = tmp_path / "m"
    config, weights = write_decoder(folder, architectures=["Qwen3Model"], tie_word_embeddings=True)
    bare = {name.removeprefix("model."): values for name, values in weights.items()}
    write_safetensors(folder / "model.safetensors", bare, "BF16")
    write_json(folder / "modules.json", [{"type": "models.Pooling", "path": "1_Pooling"}])
    modes = {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}
    write_json(folder / "1_Pooling/config.json", modes)
    path = resolve_model(f"{folder}:F32")
    assert inspect_model(path) == "embed"
    with Model(path, n_gpu_layers=0) as model, Context(model, embeddings=True, **EXACT) as context:
        expected = forward.hidden_states(config, weights, TOKENS)[-1]
        np.testing.assert_allclose(context.embed([TOKENS])[0], expected, atol=1e-3)
