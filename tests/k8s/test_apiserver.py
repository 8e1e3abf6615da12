"""The chart on a real kube-apiserver. The tests make the pods that KubeRay would."""

import contextlib

import pytest

from tests.k8s.apiserver import ControlPlane, path_of
from tests.k8s.chart import CHART, EXAMPLES, files_of, helm, render
from tests.support.server import wait_until

# What no example sets.
THE_REST = {
    "apiKeys": {"secretName": "", "values": ["sk-one"]},
    "hub": {"secretName": "", "token": "hf", "endpoint": "https://hub.test", "caConfigMap": "ca"},
    "ray": {"secretName": "ray"},
    "head": {"minAvailable": 1},
    "service": {"type": "NodePort"},
    "ingress": {"annotations": {"a": "1"}},
    "podMonitor": {"labels": {"release": "prometheus"}},
    "podAnnotations": {"a": "1"},
    "env": {"GOMP_SPINCOUNT": "0", "OTHER": "yes"},
    "extraVolumes": [{"name": "templates", "configMap": {"name": "templates"}}],
    "extraVolumeMounts": [{"name": "templates", "mountPath": "/etc/templates"}],
    "upgradeStrategy": "Recreate",
}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        plane = ControlPlane(tmp_path_factory.mktemp("kubernetes"), cleanup)
        plane.start()
        yield plane


@pytest.fixture
def namespace(plane):
    return plane.add_namespace()


@pytest.fixture
def run_helm(plane, namespace):
    def run(*arguments, values=None):
        helm(*arguments, f"--namespace={namespace}", values=values, kubeconfig=plane.kubeconfig)

    return run


@pytest.mark.parametrize(
    ("example", "values"), [*((example, None) for example in EXAMPLES), ("many-nodes", THE_REST)]
)
def test_every_object_and_pod_is_valid(plane, namespace, run_helm, example, values):
    manifest = render(example, values)
    for body in [*manifest.objects, *(manifest.pod(group, group) for group in manifest.groups)]:
        plane.create(namespace, body, dryRun="All")
    run_helm("install", "llm", CHART, *files_of(example), values=values)
    [service] = plane.list(namespace, "ray.io/v1", "RayService")
    assert service["spec"]["serveConfigV2"] == manifest.spec["serveConfigV2"]


def test_a_bad_pod_would_be_refused(plane, namespace):
    manifest = render("cpu", {"podSecurityContext": {"runAsUser": 0}})
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        plane.create(namespace, manifest.pod("head", "head"))
    manifest = render("cpu", {"head": {"affinity": {"nodeAfinity": {}}}})
    with pytest.raises(AssertionError, match="unknown field"):
        plane.create(namespace, manifest.pod("head", "head"))


@pytest.mark.parametrize("strategy", ["NewCluster", "Recreate"])
def test_upgrade_and_rollback(plane, namespace, run_helm, strategy):
    def service_after(*arguments, **values):
        run_helm(*arguments, values=values)
        [service] = plane.list(namespace, "ray.io/v1", "RayService")
        return service["metadata"]["uid"], service["spec"]

    upgrade = "upgrade", "--install", "llm", CHART, *files_of("gpu-node")
    upgrade += (f"--set=upgradeStrategy={strategy}",)
    first_id, first = service_after(*upgrade)

    same_id, reconfigured = service_after(*upgrade, config={"router": {"max_queued": 7}})
    assert "max_queued: 7" in reconfigured["serveConfigV2"]
    assert (same_id, reconfigured["rayClusterConfig"]) == (first_id, first["rayClusterConfig"])

    next_id, upgraded = service_after(*upgrade, image={"tag": "next"})
    assert upgraded["rayClusterConfig"] != first["rayClusterConfig"]
    assert (next_id != first_id) == (strategy == "Recreate")
    assert service_after("rollback", "llm", 1)[1] == first

    run_helm("uninstall", "llm")
    assert not plane.list(namespace, "ray.io/v1", "RayService")
    [claim] = plane.list(namespace, "v1", "PersistentVolumeClaim")
    assert "deletionTimestamp" not in claim["metadata"]


def start_pods(plane, namespace, manifest, names):
    node = {"metadata": {"name": namespace}}
    plane.client.post("/api/v1/nodes", json=node).raise_for_status()
    for number, name in enumerate(names, 1):
        pod = manifest.pod(name.split("-")[0], name)
        plane.create(namespace, pod | {"spec": pod["spec"] | {"nodeName": namespace}})
        ready = [{"type": "Ready", "status": "True"}]
        status = {"phase": "Running", "podIPs": [{"ip": f"10.0.0.{number}"}], "conditions": ready}
        plane.client.patch(
            f"{path_of(namespace, 'v1', 'Pod')}/{name}/status",
            json={"status": status | {"podIP": f"10.0.0.{number}"}},
            headers={"content-type": "application/merge-patch+json"},
        ).raise_for_status()


@pytest.mark.parametrize(
    ("example", "pods", "reached"),
    [
        ("cpu", ["head", "targets"], {"head"}),
        ("many-nodes", ["head", "targets", "drafts", "api-1", "api-2"], {"api-1", "api-2"}),
    ],
)
def test_connections_reach_only_the_api(plane, namespace, example, pods, reached):
    manifest = render(example, {"upgradeStrategy": "Recreate"})
    service = manifest.one("Service")
    assert render(example).spec["serveService"]["spec"]["ports"] == service["spec"]["ports"]
    start_pods(plane, namespace, manifest, pods)
    plane.create(namespace, service)

    def ports_by_pod():
        return {
            endpoint["targetRef"]["name"]: part.get("ports")
            for part in plane.list(namespace, "discovery.k8s.io/v1", "EndpointSlice")
            for endpoint in part["endpoints"] or []
        }

    wait_until(lambda: ports_by_pod().keys() >= reached | {"targets"}, 60)
    assert {pod for pod, ports in ports_by_pod().items() if ports} == reached


def test_the_last_target_is_not_evicted(plane, namespace):
    manifest = render("cpu")
    start_pods(plane, namespace, manifest, ["head", "targets-1", "targets-2"])
    plane.create(namespace, manifest.one("PodDisruptionBudget"))

    def evict(name):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        return plane.client.post(f"{path_of(namespace, 'v1', 'Pod')}/{name}/eviction", json=body)

    wait_until(lambda: evict("targets-1").is_success, 60)
    assert evict("targets-2").status_code == 429
