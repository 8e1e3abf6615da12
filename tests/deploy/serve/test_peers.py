"""Two nodes of Ray, each with its disk. Run as a script on one, this fetches as a replica would."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from caravan.errors import UserError
from caravan.llama.gguf_file import shard_paths
from caravan.llama.sidecars import find_head
from caravan.llama.slicing import ModelSlice
from caravan.store.inspect import inspect_model
from tests.support.nodes import Network
from tests.support.ollama_store import add_to_store
from tests.support.tiny_models import LAYERS, write_tiny_model
from tests.support.tiny_projectors import write_tiny_projector


@pytest.fixture(scope="module")
def two_nodes():
    with Network() as network:
        network.environment["OLLAMA_MODELS"] = str(network.disk / "ollama")
        origin, node = (network.add_node(own_disk=True) for _ in range(2))
        origin.start_ray("--head", "--num-cpus=0")
        node.start_ray(f"--address={origin.ray_address}", "--num-cpus=0")

        def fetch_on_node(*names, wanted="whole", on=node):
            """Returns the model's config there. A name with a tag is Ollama's."""
            sources = (name if ":" in name else network.disk / name for name in names)
            script = sys.executable, __file__, wanted
            ended = on.run(*script, origin.ray_address, on.address, *sources)
            assert ended.returncode == 0, ended.stdout
            return json.loads(next(line for line in ended.stdout.split("\n") if line[:1] == "{"))

        yield origin, node, fetch_on_node


def test_a_head_and_a_projector_travel_with_their_model(two_nodes):
    origin, node, fetch_on_node = two_nodes
    (origin.disk / "MTP").mkdir()
    model = write_tiny_model(origin.disk / "qwen.gguf", "qwen35")
    head = write_tiny_model(origin.disk / "MTP" / "qwen.gguf", "qwen35-head")
    projector = write_tiny_projector(origin.disk / "mmproj-qwen-F16.gguf", "mrope-hybrid")

    found = fetch_on_node(model.name)
    [copy] = node.disk.glob("cache/models/*/*/qwen.gguf")
    assert copy.read_bytes() == model.read_bytes()
    assert find_head(copy).read_bytes() == head.read_bytes()
    [copy] = node.disk.glob(f"cache/models/*/*/{projector.name}")
    assert copy.read_bytes() == projector.read_bytes()
    assert found["mmproj"].endswith(f"{copy.parent.name}/{copy.name}")


def test_an_adapter_is_converted_where_its_folder_is_and_then_travels(two_nodes):
    from tests.store.checkpoints import write_decoder
    from tests.store.test_peft import write_peft

    origin, node, fetch_on_node = two_nodes
    write_peft(origin.disk / "peft", write_decoder(origin.disk / "base")[1])

    fetch_on_node("base", "peft")
    [made], [copy] = (one.disk.glob("cache/models/*/*/adapter.gguf") for one in (origin, node))
    assert copy.read_bytes() == made.read_bytes()


def test_a_model_of_ollamas_travels_with_its_defaults(two_nodes):
    origin, node, fetch_on_node = two_nodes
    model = write_tiny_model(origin.disk / "m.gguf", "attention")
    layers = {"model": model, "system": "Be brief.", "params": {"top_k": 7}}
    layers["projector"] = write_tiny_projector(origin.disk / "eyes", "gemma3")
    blobs = add_to_store(origin.disk / "ollama", "ann/m/small", **layers)

    found = fetch_on_node("ann/m:small")
    assert (found["system_prompt"], found["sampling"]["top_k"]) == ("Be brief.", 7)
    assert found["mmproj"].endswith(blobs["projector"].name)
    [copy] = node.disk.glob(f"cache/models/*/*/{blobs['model'].name}")
    assert copy.read_bytes() == model.read_bytes()


def test_a_stage_gets_its_slice_and_an_encoder_the_header_alone(two_nodes):
    origin, node, fetch_on_node = two_nodes
    (origin.disk / "staged").mkdir()
    model = write_tiny_model(origin.disk / "staged" / "big.gguf", "attention", shard_tensors=8)
    projector = write_tiny_projector(origin.disk / "staged" / "mmproj-big-F16.gguf", "gemma3")
    name = f"staged/{model.name}"

    found = fetch_on_node(name, wanted="parts")
    assert found["layers"] == LAYERS
    assert found["mmproj"].endswith(projector.name)
    assert found["modalities"] == ["image"]
    assert found["held"] == ["HEADER", "SLICE-0-0"]
    assert found["header_bytes"] < sum(s.stat().st_size for s in shard_paths(model)) / 2
    [copy] = node.disk.glob("cache/models/*/SLICE-0-0-*/*.gguf")
    cut = ModelSlice(model, range(1))
    assert copy.read_bytes() == cut.read(0, cut.size_bytes)

    written = copy.stat().st_mtime_ns
    assert fetch_on_node(name, wanted="parts")["copied"] == []
    assert copy.stat().st_mtime_ns == written

    shutil.rmtree(copy.parent)
    fetch_on_node(name)
    assert fetch_on_node(name, wanted="parts")["copied"] == []  # it is cut from the node's own copy
    assert copy.read_bytes() == cut.read(0, cut.size_bytes)

    for shard in [*shard_paths(model), *node.disk.glob("cache/models/*/COPY-*/big-*")]:
        shard.unlink()
    assert "model not found" in fetch_on_node(name, wanted="slices", on=origin)["refusal"]
    [returned] = origin.disk.glob("cache/models/*/SLICE-*/*.gguf")
    assert returned.read_bytes() == copy.read_bytes()
    with pytest.raises(UserError, match="slice of a model"):
        inspect_model(returned)


def _fetch_slices(model):
    """One that another node has, and one that none has."""
    from caravan.deploy.serve.slice_files import fetch_slice

    fetch_slice(model, True, range(1))
    with pytest.raises(UserError) as refusal:
        fetch_slice(model, True, range(1, 2))
    return {"refusal": str(refusal.value)}


def _fetch_parts(model):
    from caravan.deploy.serve import peers, slice_files
    from caravan.llama.projector import _without_weights
    from caravan.server.models import ServedModel
    from caravan.store.inventory import list_cached

    copied, read_from = [], peers.read_from
    peers.read_from = lambda *asked: copied.append(asked[2].name) or read_from(*asked)
    found = slice_files.without_weights(model, offline=True)
    _without_weights(Path(found.model))  # as an encoder loads it
    served = ServedModel.load(found, Path(found.model))  # and the API of a staged model
    slice_files.fetch_slice(model, True, range(1))
    held = {m.name.rpartition(":")[2]: m for m in list_cached() if m.name.startswith(model.model)}
    return {
        "layers": slice_files.remote_layer_table(model, True).layers,
        "mmproj": found.mmproj,
        "modalities": list(served.modalities),
        "held": sorted(held),
        "header_bytes": held["HEADER"].size_bytes,
        "copied": copied,
    }


if __name__ == "__main__":
    import ray

    from caravan.config.schema import ModelConfig
    from caravan.deploy.serve.preflight import on_this_node

    wanted, cluster, own_address, source, *others = sys.argv[1:]
    ray.init(address=cluster, _node_ip_address=own_address)
    adapters = [{"name": other, "model": other} for other in others]
    config = ModelConfig(model=source, adapters=adapters)
    if fetch := {"parts": _fetch_parts, "slices": _fetch_slices}.get(wanted):
        print(json.dumps(fetch(config)))
    else:
        print(on_this_node(config, offline=True).model_dump_json())
