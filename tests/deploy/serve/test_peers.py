"""Two nodes of Ray, each with its disk. Run as a script on one, this fetches as a replica would."""

import sys

import pytest

from caravan.llama.sidecars import find_head
from tests.support.nodes import Network
from tests.support.tiny_models import write_tiny_model


@pytest.mark.xdist_group("waiting")
def test_a_head_travels_with_its_model():
    with Network() as network:
        origin, node = (network.add_node(own_disk=True) for _ in range(2))
        origin.start_ray("--head", "--num-cpus=0")
        node.start_ray(f"--address={origin.ray_address}", "--num-cpus=0")
        (origin.disk / "MTP").mkdir()
        model = write_tiny_model(origin.disk / "qwen.gguf", "qwen35")
        head = write_tiny_model(origin.disk / "MTP" / "qwen.gguf", "qwen35-head")

        source = network.disk / model.name
        ended = node.run(sys.executable, __file__, origin.ray_address, node.address, source)
        assert ended.returncode == 0, ended.stdout
        [copy] = node.disk.glob("cache/models/*/*/qwen.gguf")
        assert copy.read_bytes() == model.read_bytes()
        assert find_head(copy).read_bytes() == head.read_bytes()


if __name__ == "__main__":
    import ray

    from caravan.config.schema import ModelConfig
    from caravan.deploy.serve.preflight import fetch

    cluster, own_address, source = sys.argv[1:]
    ray.init(address=cluster, _node_ip_address=own_address)
    fetch(ModelConfig(model=source), offline=True)
