"""These run on the machine's GPUs, which nothing else may be using, or else on two RPC devices.

They download nothing but llama.cpp's source.
"""

import gc
import time

import pytest

from benchmarks.random_model import SHAPES, write_random_model
from caravan.llama.devices import list_gpus
from tests.support.rpc_gpus import RpcGpus
from tests.support.server import wait_until


@pytest.fixture(scope="session")
def rpc_gpus(tmp_path_factory):
    return RpcGpus(tmp_path_factory.mktemp("rpc"), count=2, gib=4)


@pytest.fixture
def gpus(request, monkeypatch):
    if not list_gpus():
        request.getfixturevalue("rpc_gpus").install(monkeypatch)
    return list_gpus()


@pytest.fixture
def two_gpus(gpus):
    return gpus[:2] if len(gpus) > 1 else pytest.skip("needs two GPUs")


@pytest.fixture
def taken(gpus):
    """The bytes of each card that have been taken since the test began."""
    gc.collect()

    def settled():
        """An earlier test's processes may still be giving theirs back."""
        earlier = [gpu.memory().free_bytes for gpu in gpus]
        time.sleep(1)
        return earlier == [gpu.memory().free_bytes for gpu in gpus]

    wait_until(settled)
    before = [gpu.memory().free_bytes for gpu in gpus]
    return lambda: [was - gpu.memory().free_bytes for was, gpu in zip(before, gpus, strict=True)]


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("random") / "random.gguf", SHAPES["100m"])
