"""A real Kubernetes control plane on loopback, with no nodes and no KubeRay operator."""

import contextlib
import json
import os
import secrets
import ssl
import subprocess
from pathlib import Path

import httpx
import yaml

from tests.support.programs import find_program
from tests.support.server import free_port, wait_until

_CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_CUSTOM_KINDS = {"RayService": "ray.io", "PodMonitor": "monitoring.coreos.com"}


class ControlPlane:
    def __init__(self, folder, cleanup):
        self._folder, self._cleanup = folder, cleanup
        self._processes = {}
        self.kubeconfig = folder / "kubeconfig"

    def start(self):
        folder, token = self._folder, secrets.token_hex(16)
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._run(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        key, certificate = make_certificate(folder)
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        url = f"https://127.0.0.1:{(port := free_port())}"
        self._run(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",  # it refuses a loopback address
            f"--secure-port={port}",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={folder}/tokens",
            f"--service-account-issuer={url}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--disable-admission-plugins=ServiceAccount",
        )
        cluster = {"server": url, "certificate-authority": str(certificate)}
        settings = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(settings))
        client = httpx.Client(
            base_url=url,
            headers={"authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=certificate),
            timeout=60,
            trust_env=False,
        )
        self.client = self._cleanup.enter_context(client)
        wait_until(lambda: self._has("/readyz"))
        self._run(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            "--controllers=endpointslice,disruption",
            "--leader-elect=false",
            "--secure-port=0",
        )
        self._define_custom_kinds()

    def _run(self, name, *flags):
        with (self._folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen([find_program(name), *flags], stdout=log, stderr=log)
        self._processes[name] = self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)

    def _has(self, path):
        for name, process in self._processes.items():
            assert process.poll() is None, (self._folder / f"{name}.log").read_text()[-4000:]
        with contextlib.suppress(httpx.TransportError):
            return self.client.get(path).is_success

    def _define_custom_kinds(self):
        """From the files that CARAVAN_TEST_CRDS lists, or else with any content allowed."""
        definitions = {kind: _open_definition(kind, group) for kind, group in _CUSTOM_KINDS.items()}
        for path in filter(None, os.environ.get("CARAVAN_TEST_CRDS", "").split(os.pathsep)):
            definition = yaml.load(Path(path).read_text(), yaml.CSafeLoader)
            kind = definition["spec"]["names"]["kind"]
            assert kind in definitions, f"{path} defines {kind}, which the chart does not use"
            definitions[kind] = definition
        for kind, definition in definitions.items():
            self.client.post(_CRDS, json=definition).raise_for_status()
            path = f"/apis/{_CUSTOM_KINDS[kind]}/v1/{_plural(kind)}"
            wait_until(lambda path=path: self._has(path))

    def add_namespace(self):
        """One that admits only pods of the `restricted` security standard."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        body = {"metadata": {"generateName": "test-", "labels": labels}}
        return self.client.post("/api/v1/namespaces", json=body).json()["metadata"]["name"]

    def create(self, namespace, body, **parameters):
        """Refuses unknown fields, and anything that draws a warning."""
        path = path_of(namespace, body["apiVersion"], body["kind"])
        reply = self.client.post(path, json=body, params={"fieldValidation": "Strict"} | parameters)
        assert reply.is_success, reply.text
        assert "warning" not in reply.headers, reply.headers["warning"]

    def list(self, namespace, version, kind):
        return self.client.get(path_of(namespace, version, kind)).json()["items"]


def make_certificate(folder):
    """The key and the self-signed certificate of 127.0.0.1."""
    key, certificate = folder / "key.pem", folder / "ca.crt"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [find_program("openssl"), *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    return key, certificate


def path_of(namespace, version, kind):
    return (
        f"/{'apis' if '/' in version else 'api'}/{version}/namespaces/{namespace}/{_plural(kind)}"
    )


def _plural(kind):
    name = kind.lower()
    return name[:-1] + "ies" if name.endswith("y") else name + ("es" if name.endswith("s") else "s")


def _open_definition(kind, group):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "metadata": {"name": f"{_plural(kind)}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": _plural(kind)},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }
