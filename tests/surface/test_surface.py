"""The public surface only grows. Add lines to surface.txt; never change or remove one."""

import pkgutil
import re
from pathlib import Path

import pytest
import yaml
from ray.serve._private.build_app import build_app as deployments_of
from ray.serve.deployment import deployment_to_schema

import caravan
from caravan.deploy.placement.machine import Machine
from caravan.deploy.serve import application
from tests.surface.describe import ROOT, surface

HERE = Path(__file__).parent
PINNED = set((HERE / "surface.txt").read_text().splitlines())
SAVED_DEPLOYMENTS = yaml.safe_load((HERE / "serve_config.yaml").read_text())["deployments"]


@pytest.fixture(scope="module")
def current():
    return surface()


def test_nothing_that_was_released_has_gone(current):
    assert sorted(PINNED - current) == []


def test_whatever_is_new_has_been_pinned(current):
    assert sorted(current - PINNED) == [], "`python -m tests.surface.describe` prints the new list"


def test_the_chart_names_the_public_builder():
    templates = "".join(file.read_text() for file in (ROOT / "k8s/chart/templates").iterdir())
    assert re.findall(r"import_path: (\S+)", templates) == ["caravan:build_app"]
    assert pkgutil.resolve_name("caravan:build_app") is caravan.build_app


def policy_of(deployment):
    return (deployment.get("autoscaling_config") or {}).get("policy") or {}


def test_a_saved_serve_config_still_describes_the_application(monkeypatch):
    monkeypatch.setattr(application, "find_machine", lambda _: Machine(cpus=2, gpus=0))
    models = [
        {"model": "/a.gguf", "draft": {"model": "/b.gguf"}},
        {"model": "/c.gguf", "threads": 1, "replicas": {"min": 0, "max": 2}},
    ]
    built = deployments_of(caravan.build_app({"models": models}), name="app").deployments
    written = {d.name: deployment_to_schema(d).model_dump(exclude_unset=True) for d in built}
    assert list(written) == [deployment["name"] for deployment in SAVED_DEPLOYMENTS]
    for saved in SAVED_DEPLOYMENTS:
        policy = policy_of(saved)
        assert policy.items() <= policy_of(written[saved["name"]]).items()
        if policy:
            make = pkgutil.resolve_name(policy["policy_function"])
            assert callable(make(**policy.get("policy_kwargs", {})))
