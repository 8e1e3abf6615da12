"""Two nodes of Ray, each with its disk. Run as a script on one, this fetches as a replica would."""

import json
import sys

import pytest

from caravan.llama.sidecars import find_head
from tests.support.nodes import Network
from tests.support.ollama_store import add_to_store
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_projectors import write_tiny_projector

pytestmark = pytest.mark.xdist_group("waiting")


@pytest.fixture(scope="module")
def two_nodes():
    with Network() as network:
        network.environment["OLLAMA_MODELS"] = str(network.disk / "ollama")
        origin, node = (network.add_node(own_disk=True) for _ in range(2))
        origin.start_ray("--head", "--num-cpus=0")
        node.start_ray(f"--address={origin.ray_address}", "--num-cpus=0")

        def fetch_on_node(*names):
            """Returns the model's config there. A name with a tag is Ollama's."""
            sources = (name if ":" in name else network.disk / name for name in names)
            ended = node.run(sys.executable, __file__, origin.ray_address, node.address, *sources)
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


if __name__ == "__main__":
    import ray

    from caravan.config.schema import ModelConfig
    from caravan.deploy.serve.preflight import on_this_node

    cluster, own_address, source, *others = sys.argv[1:]
    ray.init(address=cluster, _node_ip_address=own_address)
    adapters = [{"name": other, "model": other} for other in others]
    found = on_this_node(ModelConfig(model=source, adapters=adapters), offline=True)
    print(found.model_dump_json())
