"""Runs Helm on the chart."""

import base64
import json
import os
import subprocess
from pathlib import Path

import yaml

from tests.support.programs import find_program

K8S = Path(__file__).parents[2] / "k8s"
CHART = K8S / "chart"
EXAMPLES = ["cpu", "gpu-node", "many-nodes", "cpu+air-gapped", "gpu-node+air-gapped"]


class HelmError(Exception):
    pass


def helm(*arguments, values=None, kubeconfig=os.devnull):
    """`values` go over those of the files among the arguments."""
    command = [find_program("helm"), *map(str, arguments), *(["-f", "-"] if values else [])]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HELM_")}
    ended = subprocess.run(
        command,
        input=json.dumps(values),
        env=environment | {"KUBECONFIG": str(kubeconfig)},
        capture_output=True,
        text=True,
    )
    if ended.returncode:
        raise HelmError(ended.stdout + ended.stderr)
    return ended.stdout


def files_of(example):
    return [f"--values={K8S}/examples/{name}.yaml" for name in example.split("+")]


def render(example, values=None, release="llm"):
    return Manifest(helm("template", release, CHART, *files_of(example), values=values))


class Manifest:
    def __init__(self, text):
        self.objects = [found for found in yaml.safe_load_all(text) if found]
        self.spec = self.one("RayService")["spec"]
        self.cluster = self.spec["rayClusterConfig"]
        self.serve_config = yaml.safe_load(self.spec["serveConfigV2"])
        self.config = self.serve_config["applications"][0]["args"]
        workers = {group["groupName"]: group for group in self.cluster["workerGroupSpecs"]}
        self.groups = {"head": self.cluster["headGroupSpec"]} | workers

    def all(self, kind):
        return [found for found in self.objects if found["kind"] == kind]

    def one(self, kind):
        [found] = self.all(kind)
        return found

    def container(self, group):
        return self.groups[group]["template"]["spec"]["containers"][0]

    def environment(self, group, secrets=None):
        """As a kubelet would set it. `secrets` maps (name, key) to those that the chart lacks."""
        known = dict(secrets or {})
        for secret in self.all("Secret"):
            for key, value in secret["data"].items():
                known[secret["metadata"]["name"], key] = base64.b64decode(value).decode()

        def value_of(variable):
            if "value" in variable:
                return variable["value"]
            reference = variable["valueFrom"]["secretKeyRef"]
            return known[reference["name"], reference["key"]]

        return {variable["name"]: value_of(variable) for variable in self.container(group)["env"]}

    def pod(self, group, name):
        """The group's pod, with the labels that KubeRay gives one that may take requests."""
        template = self.groups[group]["template"]
        serves = not (group == "head" and self.spec["excludeHeadPodFromServeSvc"])
        labels = template["metadata"]["labels"] | self.groups[group]["labels"]
        labels |= {"ray.io/serve": json.dumps(serves)}
        metadata = template["metadata"] | {"name": name, "labels": labels}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
