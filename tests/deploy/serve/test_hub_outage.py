"""Replicas fetch their own models where there is no `caravan serve` to do it first."""

import asyncio
from types import SimpleNamespace

import pytest

from caravan.config.schema import Config
from caravan.deploy.placement.machine import Machine
from caravan.deploy.placement.one_machine import place
from caravan.deploy.registry.entries import Registry
from caravan.deploy.serve import engine_replicas, registry_follower, replicas
from caravan.deploy.serve.preflight import fetch
from caravan.errors import UserError
from tests.store.conftest import cache, hub  # noqa: F401
from tests.support.tiny_models import write_tiny_model

CONFIG = Config(models=[{"model": "org/m"}])


@pytest.fixture
def failing_hub(hub, tmp_path):  # noqa: F811
    hub.publish("org/m", {"m.gguf": write_tiny_model(tmp_path / "m", "attention").read_bytes()})
    hub.troubles = [(503, {})] * 12  # more than two downloads' attempts
    return hub


def start_a_replica(monkeypatch):
    """Returns the failures that it told the router of."""
    told = []

    async def tell_router(_method, _role, _model, _pool, cause):
        told.append(cause)
        return 0.001

    async def start():
        fetch(CONFIG.models[0], offline=False)

    monkeypatch.setattr(replicas, "tell_router", tell_router)
    monkeypatch.setattr(engine_replicas, "pool_name", lambda: "pool")
    asyncio.run(
        engine_replicas.keep_trying(start, "target", "m", SimpleNamespace(fewest_replicas=1))
    )
    return told


def test_a_replica_waits_for_the_hub(failing_hub, monkeypatch):
    assert ["HTTP 503" in cause for cause in start_a_replica(monkeypatch)] == [True, True]


def test_a_replica_does_not_wait_for_a_model_that_is_not_there(hub, monkeypatch):  # noqa: F811
    with pytest.raises(UserError, match="model not found"):
        start_a_replica(monkeypatch)


def test_the_api_waits_for_the_hub(failing_hub, monkeypatch):
    monkeypatch.setattr(registry_follower, "_HUB_RETRY_S", 0)
    [entry] = Registry.of(CONFIG, place(CONFIG, Machine(cpus=2, gpus=0))).entries
    model, [mark] = registry_follower._open(entry, CONFIG)
    mark.close()
    assert (model.name, failing_hub.troubles) == (CONFIG.models[0].name, [])
