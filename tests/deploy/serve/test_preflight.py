import socket
import sys

import pytest

from caravan.config.schema import ModelConfig
from caravan.deploy.serve.preflight import on_this_node
from caravan.deploy.sockets import listen, reserve
from caravan.errors import UserError
from tests.support.tiny_models import LAYERS, write_tiny_model


@pytest.mark.skipif(sys.platform != "linux", reason="other systems share no bound port")
def test_a_reserved_port_is_kept_for_the_ingress():
    with reserve("127.0.0.1", 0) as holder:
        address = holder.getsockname()
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(address)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        with listen(*address), pytest.raises(UserError, match="in use"):
            reserve(*address)


def test_a_model_that_turns_out_to_embed_refuses_the_settings_of_generation(embedding_model):
    model = ModelConfig(model=str(embedding_model), speculation="off", ram_cache_mb=0)
    assert on_this_node(model, offline=True).task == "embed"
    model.sampling = model.sampling.model_copy(update={"top_k": 5})
    with pytest.raises(UserError, match="does not generate text, so sampling is of no use"):
        on_this_node(model, offline=True)


@pytest.mark.parametrize(
    ("kind", "stages", "refusal"),
    [
        ("recurrent", 2, "mamba"),
        ("attention", LAYERS + 1, f"{LAYERS} stages at most"),
        ("encoder", 2, "does not generate text"),
    ],
)
def test_stages_that_a_model_cannot_have_are_refused(kind, stages, refusal, tmp_path):
    path = str(write_tiny_model(tmp_path / "m.gguf", kind))
    on_this_node(ModelConfig(model=path), offline=True)
    with pytest.raises(UserError, match=refusal):
        on_this_node(ModelConfig(model=path, extra_pools=[{"stages": stages}]), offline=True)
