import json

import pytest

from caravan.errors import UserError
from caravan.store.ollama import manifests
from caravan.store.ollama.manifests import find_manifest
from caravan.store.resolve import resolve_model
from tests.store.checkpoints import gguf_files, write_gguf
from tests.support.ollama_store import add_to_store, altered
from tests.support.tiny_models import write_tiny_model

pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf", "attention")


@pytest.mark.parametrize(
    ("place", "listed", "others"),
    [
        ("smol/135m", "smol:135m", "SMOL:135M library/smol:135m"),
        ("llama3.2/latest", "llama3.2:latest", "llama3.2 registry.ollama.ai/library/llama3.2"),
        ("ann/smol/q8_0", "ann/smol:q8_0", "registry.ollama.ai/Ann/smol:Q8_0"),
        ("hf.co/Org/m-GGUF/Q8_0", "hf.co/Org/m-GGUF:Q8_0", "huggingface.co/org/m-gguf:q8_0"),
        ("box:5000/library/m/latest", "box:5000/library/m:latest", "box:5000/library/m"),
    ],
)
def test_each_way_to_write_a_name(ollama, place, listed, others):
    for other_place in ("smol/latest", "bob/smol/135m", "org/m-gguf/q8_0", place):
        add_to_store(ollama, other_place, model=other_place)
    for name in (listed, *others.split()):
        manifest = find_manifest(name)
        assert (manifest.name, manifest.weights().read_text()) == (listed, place)


def test_the_users_store_goes_before_that_of_the_service(tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(manifests, "_SERVICE_STORE", tmp_path / "service")
    add_to_store(tmp_path / ".ollama/models", "a/latest", model="user")
    for place in ("a/latest", "b/latest"):
        add_to_store(tmp_path / "service", place, model="service")
    assert [find_manifest(name).weights().read_text() for name in "ab"] == ["user", "service"]


def test_a_path_goes_before_the_store_and_that_before_the_hub(ollama, hub, tiny, monkeypatch):
    blob = add_to_store(ollama, "hf.co/org/m/latest", model=tiny)["model"]
    hub.publish("org/m", files := gguf_files())
    assert resolve_model("hf.co/org/m") == blob
    assert hub.requests == []
    for source, revision in (
        ("org/m", None),
        ("https://hf.co/org/m", None),
        ("hf.co/org/m", "main"),
    ):
        assert resolve_model(source, revision=revision).read_bytes() == files["m.gguf"]
    monkeypatch.chdir(ollama.parent)
    (folder := ollama.parent / "hf.co/org/m").mkdir(parents=True)
    [file] = write_gguf(folder)
    assert resolve_model("hf.co/org/m") == file


@pytest.mark.parametrize(
    ("source", "ending"),
    [
        ("smol", "which has smol:135m, smol:360m"),
        ("smol:1.7b", "which has smol:135m, smol:360m"),
        ("ann/smol:big", "which has ann/smol:latest"),
        ("lama3", r"did you mean llama3\?"),
        ("qwen3:8b", "`caravan models` lists what it has"),
    ],
)
def test_a_name_that_is_not_in_the_store(ollama, source, ending):
    for place in ("smol/135m", "smol/360m", "llama3/latest", "ann/smol/latest"):
        add_to_store(ollama, place, model=b"")
    with pytest.raises(UserError, match=f"^model not found: .*store at {ollama}[,;] {ending}$"):
        resolve_model(source)


def test_no_store_is_mentioned_only_for_a_name_like_ollamas(ollama):
    with pytest.raises(UserError, match=f"Ollama has no readable store at {ollama}"):
        resolve_model("smol:135m")
    for source in ("org/m", "m.gguf", "./m"):
        with pytest.raises(UserError, match=r"^model not found(?!.*Ollama)"):
            resolve_model(source)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tensor": "v.blk.0.attn_q.weight"}, "own tensors, such as v.blk.0"),
        ({"keys": {"gemma3.rope.local.freq_base": 1e4}}, "own setting gemma3.rope.local"),
        ({"keys": {"general.architecture": "gptoss"}}, "unknown model architecture: 'gptoss'"),
        ({"tensor": "dense.0.weight"}, "wrong number of tensors"),
    ],
)
def test_a_blob_that_only_ollama_can_load(ollama, tiny, tmp_path, change, cause):
    add_to_store(ollama, "m/latest", model=altered(tiny, tmp_path / "m.gguf", **change))
    with pytest.raises(UserError, match=f"^Ollama's m:latest is not a stock GGUF .*{cause}"):
        resolve_model("m")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({}, "no GGUF file: .* Ollama's cloud"),
        ({"tensor": b"x"}, "no GGUF file: .* own tensor format"),
        ({"model": b"tjgg, from before GGUF"}, "cannot use Ollama's m:latest: .* not a GGUF file"),
    ],
)
def test_a_model_with_no_gguf(ollama, layers, message):
    add_to_store(ollama, "m/latest", **layers)
    with pytest.raises(UserError, match=message):
        resolve_model("m")


def test_a_damaged_store(ollama, tiny):
    blob = add_to_store(ollama, "m/latest", model=tiny)["model"]
    manifest = find_manifest("m").path
    layer = json.loads(manifest.read_text())["layers"][0]
    layers = ([layer | {"digest": f"../../{tiny}"}], [layer | {"size": None}], [7], {"a": 1})
    for harm in (
        lambda: blob.write_bytes(b"GGUF"),
        blob.unlink,
        lambda: manifest.write_text(""),
        lambda: manifest.write_text("[]"),
        *(lambda bad=bad: manifest.write_text(json.dumps({"layers": bad})) for bad in layers),
    ):
        harm()
        with pytest.raises(UserError, match=r"is damaged: .*run `ollama pull m:latest`$"):
            resolve_model("m")
