"""What the chart renders, read by the code that will read it in a cluster."""

import base64
import json
import re
import tomllib

import pytest
import ray
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.serve.schema import ServeDeploySchema

from caravan.config.schema import Config
from caravan.deploy.engine_environment import ENGINE_ENVIRONMENT
from caravan.deploy.serve.application import read_arguments
from caravan.deploy.serve.replicas import DRAIN_TIMEOUT_S
from tests.k8s.chart import CHART, EXAMPLES, K8S, HelmError, files_of, helm, render

OWN_KEYS = {"apiKeys": {"secretName": "", "values": ["sk-one", "sk-two"]}}
POOL = {"model": "a/b", "replicas": 1, "gpus": 0, "threads": 1}


def with_model(**settings):
    return {"config": {"models": [POOL | settings]}}


def test_every_example_is_tested():
    tested = {name for example in EXAMPLES for name in example.split("+")}
    assert tested == {path.stem for path in (K8S / "examples").iterdir()}


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_autoscaler_has_a_pod_for_every_pool(example):
    helm("lint", "--strict", CHART, *files_of(example))
    manifest = render(example)
    ServeDeploySchema.model_validate(manifest.serve_config)
    config = read_arguments(manifest.config)
    cluster = {"metadata": {"name": "llm", "namespace": "default"}, "spec": manifest.cluster}
    kinds = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"].values()

    pools = [pool for model in config.models for pool in (model, model.draft) if pool]
    for pool in pools:
        [kind] = [kind for kind in kinds if pool.node_labels.items() <= kind["labels"].items()]
        assert kind["max_workers"] > 0
        assert kind["resources"].get("GPU", 0) >= pool.gpus
        assert kind["resources"]["CPU"] >= (pool.threads or 1)


def test_pools_go_to_their_groups():
    labels = {"ray.io/accelerator-type": "L4"}
    small = {"maxPods": 1, "cpus": 2, "memory": "4Gi", "gpus": 1, "labels": labels}
    elsewhere = {"gpus": 1, "node_labels": {"caravan/group": "small"}, "accelerator_type": "L4"}
    extra = {"replicas": 1, "gpus": 0, "threads": 4, "kv_cells": 2_000_000}
    values = with_model(**elsewhere, draft=POOL, extra_pools=[extra])

    def groups_of(groups):
        [model] = read_arguments(render("cpu", values | {"groups": groups}).config).models
        assert model.extra_pools[0].kv_cells == 2_000_000
        pools = model, model.draft, *model.extra_pools
        return [pool.node_labels["caravan/group"] for pool in pools]

    assert groups_of({"small": small}) == ["small", "small", "targets"]
    assert groups_of({"small": small, "drafts": {"maxPods": 1}}) == ["small", "drafts", "targets"]


def two_lines(pods):
    """Of three GPUs each, in pods of two. One prefills for the other."""
    pool = {"replicas": 1, "gpus": 1}
    values = with_model(**pool, stages=3, extra_pools=[pool | {"role": "prefill"}])
    return values | {"groups": {"targets": {"minPods": pods, "maxPods": 4, "gpus": 2}}}


def test_lines_and_prefill_pools_reach_the_config():
    [model] = read_arguments(render("cpu", two_lines(pods=3)).config).models
    assert [(p.stages, p.prefills_only) for p in model.target_pools()] == [(3, False), (3, True)]


def test_encoders_go_to_their_group_or_stay_with_their_targets():
    values = with_model(mmproj="a/c", encoder={"gpus": 0, "image_max_tokens": 256})
    values["config"] |= {"media_hosts": ["*.Example.com:8443"]}
    for groups, group in ({}, "targets"), ({"encoders": {"maxPods": 1}}, "encoders"):
        config = read_arguments(render("cpu", values | {"groups": groups}).config)
        encoder = config.models[0].encoder_pool
        assert (encoder.node_labels, encoder.replicas) == ({"caravan/group": group}, 1)
        assert (encoder.image_max_tokens, config.media_hosts) == (256, ["*.example.com:8443"])
    assert read_arguments(render("cpu", with_model(mmproj=False)).config).models[0].mmproj == "off"


def test_the_chart_follows_the_code():
    manifest = render("cpu", OWN_KEYS)
    project = tomllib.loads((K8S.parent / "pyproject.toml").read_text())["project"]
    assert manifest.container("head")["image"].endswith(f":{project['version']}")
    assert manifest.cluster["rayVersion"] == ray.__version__
    assert ENGINE_ENVIRONMENT.items() <= manifest.environment("targets").items()
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    assert schema["config"]["properties"].keys() == Config.model_fields.keys() - {"host", "port"}
    assert schema.keys() - {"global"} == yaml.safe_load((CHART / "values.yaml").read_text()).keys()


def test_every_wait_outlasts_what_it_waits_for():
    manifest = render("cpu", OWN_KEYS | {"longestStreamSeconds": 4000, "ingress": {"host": "a.b"}})
    for name, group in manifest.groups.items():
        drain_s = int(manifest.environment(name)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        grace_s = group["template"]["spec"]["terminationGracePeriodSeconds"]
        assert DRAIN_TIMEOUT_S + 10 < drain_s < grace_s
    assert manifest.spec["rayClusterDeletionDelaySeconds"] > 4000
    annotations = manifest.one("Ingress")["metadata"]["annotations"]
    assert annotations["nginx.ingress.kubernetes.io/proxy-read-timeout"] == "4000"
    assert annotations["nginx.ingress.kubernetes.io/proxy-buffering"] == "off"


def test_secrets_stay_in_secrets():
    values = OWN_KEYS | {"hub": {"token": "hf_secret\n"}, "podMonitor": {"enabled": True}}
    manifest = render("cpu", values)
    for group in manifest.groups:
        environment = manifest.environment(group)
        assert environment["CARAVAN_API_KEY"] == "sk-one,sk-two"
        assert environment["HF_TOKEN"] == "hf_secret"
    assert not re.search("sk-one|hf_secret", json.dumps(manifest.objects))

    monitor = manifest.one("PodMonitor")["spec"]
    [endpoint] = monitor["podMetricsEndpoints"]
    wanted = endpoint["authorization"]["credentials"]
    [secret] = [s for s in manifest.all("Secret") if s["metadata"]["name"] == wanted["name"]]
    assert base64.b64decode(secret["data"][wanted["key"]]) == b"sk-one"
    head_labels = manifest.pod("head", "head")["metadata"]["labels"]
    assert monitor["selector"]["matchLabels"].items() <= head_labels.items()
    assert endpoint["port"] in [port["name"] for port in manifest.container("head")["ports"]]


def test_only_the_api_is_open_to_strangers():
    manifest = render("cpu")
    policy = manifest.one("NetworkPolicy")["spec"]
    for group in manifest.groups:
        labels = manifest.pod(group, group)["metadata"]["labels"]
        assert policy["podSelector"]["matchLabels"].items() <= labels.items()
    [open_to_all] = [rule for rule in policy["ingress"] if "from" not in rule]
    assert [port["port"] for port in open_to_all["ports"]] == [8000]
    [every_port] = [rule for rule in policy["ingress"] if "ports" not in rule]
    assert every_port["from"] == [{"podSelector": policy["podSelector"]}]
    assert all(
        rule["from"] for rule in render("many-nodes").one("NetworkPolicy")["spec"]["ingress"]
    )


def test_a_private_registry_is_the_only_one():
    digest = "sha256:" + "0" * 64
    manifest = render("many-nodes+air-gapped", {"image": {"digest": digest}})
    for name, group in manifest.groups.items():
        assert manifest.container(name)["image"] == f"registry.internal:5000/caravan@{digest}"
        assert group["template"]["spec"]["imagePullSecrets"] == [{"name": "registry-internal"}]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"imge": {}}, "imge"),
        ({"groups": {"targets": {"gpu": 1}}}, "gpu"),
        ({"groups": {"api": {"minPods": 1}}}, "minPods"),
        ({"config": {"port": 80}}, "port"),
        ({"image": {"repository": "caravan:latest"}}, "repository"),
        ({"terminationGracePeriodSeconds": 30}, "terminationGracePeriodSeconds"),
        ({"apiKeys": {"secretName": "", "values": ["a,b"]}}, "apiKeys"),
        ({"image": {"repository": ""}}, "image.repository is required"),
        ({"apiKeys": {"secretName": ""}}, "apiKeys.enabled=false for an open API"),
        ({"apiKeys": {"enabled": False}}, "would guard nothing"),
        ({"config": {"offline": True}}, "offline needs a modelVolume"),
        ({"modelVolume": {"readOnly": True}}, "needs a modelVolume.source"),
        ({"ingress": {"className": "nginx"}}, "needs ingress.host"),
        ({"groups": {"targets": {"minPods": 5}}}, "groups.targets.minPods cannot exceed maxPods"),
        (with_model(replicas=None), "config.models[0].replicas is required"),
        (with_model(draft={"model": "a/c", "replicas": 1}), "[0].draft.gpus is required"),
        (with_model(encoder={"threads": 1}), "[0].encoder.gpus is required"),
        (with_model(encoder={"gpus": 0, "threads": 5}), "encoder.threads is more than groups"),
        (with_model(mmproj=False, encoder={"gpus": 0}), "encoder is of no use with mmproj off"),
        ({"config": {"media_hosts": ["https://example.com"]}}, "media_hosts"),
        (with_model(extra_pools=[{"replicas": 1, "gpus": 0}]), "extra_pools[0].threads is req"),
        (with_model(gpus=0.5), "gpus is more than groups.targets.gpus"),
        (with_model(stages=3, replicas={"min": 2, "max": 3}), "targets.minPods to be 6 or more"),
        (two_lines(pods=2), "extra_pools[0].stages needs groups.targets.minPods to be 3 or more"),
        (with_model(stages=0), "stages"),
        (with_model(extra_pools=[{"role": "decode"}]), "role"),
        (with_model(threads=5), "threads is more than groups.targets.cpus"),
        (with_model(node_labels={"caravan/group": "big"}), "groups.big has no maxPods"),
        (with_model(accelerator_type="A100"), "not among groups.targets.labels"),
    ],
)
def test_bad_values_are_named(values, message):
    with pytest.raises(HelmError, match=re.escape(message)):
        render("cpu", values)


@pytest.mark.parametrize("release", ["1st", "a.b", "x" * 39])
def test_a_name_that_kuberay_would_refuse(release):
    with pytest.raises(HelmError, match="release name"):
        render("cpu", release=release)


def test_only_an_empty_model_volume_asks_for_the_nodes_disk():
    def asked(**volume):
        resources = render("cpu", {"modelVolume": volume}).container("targets")["resources"]
        assert "ephemeral-storage" not in resources["limits"]  # a limit would evict the pod
        return resources["requests"].get("ephemeral-storage")

    assert (asked(), asked(storageRequest="80Gi")) == ("10Gi", "80Gi")
    assert asked(storageRequest="") is None
    assert asked(claim={"size": "1Ti"}) is None
    assert asked(source={"hostPath": {"path": "/models"}}) is None


def test_a_new_service_type_takes_effect():
    def cluster(strategy, kind):
        return render("cpu", {"upgradeStrategy": strategy, "service": {"type": kind}}).cluster

    # KubeRay's Service follows a new cluster; the chart's own needs none.
    assert cluster("NewCluster", "LoadBalancer") != cluster("NewCluster", "ClusterIP")
    assert cluster("Recreate", "LoadBalancer") == cluster("Recreate", "ClusterIP")
