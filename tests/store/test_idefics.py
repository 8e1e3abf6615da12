"""SmolVLM's conversion, against forward passes that follow transformers' own."""

import numpy as np
import pytest
from PIL import Image

from caravan.errors import UserError
from caravan.llama.library import mtmd_library
from caravan.llama.model import Model
from caravan.store.inventory import list_cached, remove_cached
from caravan.store.projectors import find_projector, has_projector
from caravan.store.resolve import resolve_model
from tests.store.checkpoints import edit_json, write_decoder, write_json, write_safetensors
from tests.store.test_decoders import relative_error
from tests.support.pictures import saved
from tests.support.tiny_projectors import reference_chunks

pytestmark = pytest.mark.usefixtures("cache")

WIDTH, HIDDEN, HEADS, LAYERS, SIDE, PATCH, SCALE = 32, 48, 2, 2, 32, 4, 2
MEAN, DEVIATION = [0.4, 0.5, 0.6], [0.2, 0.3, 0.5]
VISION = {
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "image_size": SIDE,
    "patch_size": PATCH,
}
CONNECTOR = "model.connector.modality_projection.proj.weight"


def write_smolvlm(folder, architecture="Idefics3ForConditionalGeneration"):
    """Returns the text model's config and weights, and the vision encoder's weights."""
    text_config, text = write_decoder(folder)
    matrices = {"embeddings.patch_embedding": (WIDTH, 3, PATCH, PATCH), "post_layernorm": (WIDTH,)}
    for index in range(LAYERS):
        layer = {f"self_attn.{x}_proj": (WIDTH, WIDTH) for x in ("q", "k", "v", "out")}
        layer |= {"layer_norm1": (WIDTH,), "layer_norm2": (WIDTH,)}
        layer |= {"mlp.fc1": (HIDDEN, WIDTH), "mlp.fc2": (WIDTH, HIDDEN)}
        matrices |= {f"encoder.layers.{index}.{name}": shape for name, shape in layer.items()}
    shapes = {"embeddings.position_embedding.weight": ((SIDE // PATCH) ** 2, WIDTH)}
    for name, shape in matrices.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    shapes = {f"model.vision_model.{name}": shape for name, shape in shapes.items()}
    shapes[CONNECTOR] = (text_config["hidden_size"], WIDTH * SCALE**2)
    random = np.random.default_rng(2)
    vision = {
        name: random.integers(-32, 33, shape) / 128 + ("norm" in name and "weight" in name)
        for name, shape in shapes.items()
    }
    renamed = {name.replace("model.", "model.text_model."): value for name, value in text.items()}
    write_safetensors(folder / "model.safetensors", renamed | vision, "BF16")
    config = {"text_config": text_config, "vision_config": VISION, "scale_factor": SCALE}
    write_json(folder / "config.json", config | {"architectures": [architecture]})
    pixels = {"image_mean": MEAN, "image_std": DEVIATION, "size": {"longest_edge": SIDE}}
    write_json(folder / "preprocessor_config.json", pixels)
    return text_config, text, vision


def embeddings(weights, pixels):
    def get(name):
        return weights[f"model.vision_model.{name}"]

    def linear(name, x):
        return x @ get(f"{name}.weight").reshape(-1, x.shape[-1]).T + get(f"{name}.bias")

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * get(f"{name}.weight") + get(f"{name}.bias")

    n = SIDE // PATCH
    x = ((pixels / 255 - MEAN) / DEVIATION).reshape(n, PATCH, n, PATCH, 3)
    x = linear("embeddings.patch_embedding", x.transpose(0, 2, 4, 1, 3).reshape(n * n, -1))
    x += get("embeddings.position_embedding.weight")
    for layer in (f"encoder.layers.{index}" for index in range(LAYERS)):
        h = norm(f"{layer}.layer_norm1", x)
        q, k, v = (
            linear(f"{layer}.self_attn.{name}_proj", h).reshape(n * n, HEADS, -1).swapaxes(0, 1)
            for name in "qkv"
        )
        scores = np.exp(q @ k.swapaxes(1, 2) / np.sqrt(WIDTH / HEADS))
        mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(n * n, -1)
        x += linear(f"{layer}.self_attn.out_proj", mixed)
        h = linear(f"{layer}.mlp.fc1", norm(f"{layer}.layer_norm2", x))
        h *= (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) / 2
        x += linear(f"{layer}.mlp.fc2", h)
    x = norm("post_layernorm", x).reshape(n // SCALE, SCALE, n // SCALE, SCALE, WIDTH)
    return x.swapaxes(1, 2).reshape((n // SCALE) ** 2, -1) @ weights[CONNECTOR].T


def test_both_files_compute_what_the_checkpoint_does(tmp_path):
    config, text, vision = write_smolvlm(tmp_path / "vlm")
    path = resolve_model(source := f"{tmp_path / 'vlm'}:F32")
    assert relative_error(path, config, text) < 1e-4

    pixels = np.random.default_rng(3).integers(0, 256, (SIDE, SIDE, 3), np.uint8)
    expected, mtmd = embeddings(vision, pixels), mtmd_library()
    parts = [saved(Image.fromarray(pixels))]
    with (
        Model(path, n_gpu_layers=0) as model,
        reference_chunks(model, find_projector(source, path), parts) as (projector, chunks),
    ):
        every = [
            mtmd.mtmd_input_chunks_get(chunks, i)
            for i in range(mtmd.mtmd_input_chunks_size(chunks))
        ]
        image = next(chunk for chunk in every if mtmd.mtmd_input_chunk_get_tokens_image(chunk))
        assert mtmd.mtmd_input_chunk_get_n_tokens(image) == len(expected)
        assert mtmd.mtmd_encode_chunk(projector, image) == 0
        rows = np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(projector), expected.shape)
        assert np.linalg.norm(rows - expected) / np.linalg.norm(expected) < 5e-3


def test_one_download_gives_both_and_a_removed_projector_is_made_again(hub, tmp_path):
    write_smolvlm(tmp_path / "vlm", "SmolVLMForConditionalGeneration")
    hub.publish("org/vlm", tmp_path / "vlm")
    assert has_projector("org/vlm") is has_projector(str(tmp_path / "vlm")) is True
    assert hub.transfers == []
    model = resolve_model("org/vlm:F16")
    hub.requests.clear()
    made = find_projector("org/vlm:F16", model).read_bytes()
    assert hub.requests == []
    assert [entry.name for entry in list_cached()] == ["org/vlm:F16", "org/vlm:MMPROJ-F16"]
    for mmproj in "auto", "org/vlm":
        remove_cached("org/vlm:MMPROJ-F16")
        assert find_projector("org/vlm:F16", model, mmproj).read_bytes() == made


def test_a_text_checkpoint_has_none(hub, checkpoint):
    hub.publish("org/text", checkpoint)
    for source in "org/text:F16", f"{checkpoint}:F16":
        assert has_projector(source) is False
        assert find_projector(source, resolve_model(source), required=True) is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"vision_config": VISION | {"hidden_act": "relu"}}, "relu activation"),
        ({"vision_config": VISION | {"intermediate_size": WIDTH}}, "square"),
        ({"vision_config": VISION | {"num_hidden_layers": 1}}, "unknown tensor"),
        ({"text_config": {"model_type": "qwen2"}}, "not a Llama"),
        ({"scale_factor": 4}, "config.json implies"),
    ],
)
def test_what_cannot_be_carried_over_is_refused(tmp_path, change, cause):
    write_smolvlm(tmp_path / "vlm")
    edit_json(tmp_path / "vlm" / "config.json", **change)
    with pytest.raises(UserError, match=cause):
        resolve_model(f"{tmp_path / 'vlm'}:F16")
    assert list_cached() == []
