"""A pod's environment reaches a hub mirror that has a private certificate authority."""

import os
import ssl
import subprocess
from pathlib import Path

from tests.k8s.apiserver import make_certificate
from tests.k8s.chart import render
from tests.support.hub import Hub
from tests.support.server import CARAVAN
from tests.support.tiny_models import write_tiny_model


def test_a_pinned_model_comes_from_the_mirror(tmp_path):
    key, certificate = make_certificate(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    hub = Hub()
    hub._server.socket = tls.wrap_socket(hub._server.socket, server_side=True)
    hub.url = hub.url.replace("http:", "https:")
    weights = write_tiny_model(tmp_path / "tiny.gguf", "attention").read_bytes()
    hub.publish("org/tiny", {"tiny-Q8_0.gguf": weights}, branch="v1")
    hub.tokens["org/tiny"] = "hf_secret"

    def pull(**settings):
        settings |= {"endpoint": hub.url, "token": "hf_secret"}
        manifest = render("cpu", {"hub": settings, "apiKeys": {"enabled": False, "secretName": ""}})
        mounts = manifest.container("targets")["volumeMounts"]
        folders = ["/home/caravan", *(mount["mountPath"] for mount in mounts)]  # all are tmp_path
        environment = {"PATH": os.environ["PATH"]}
        for name, value in manifest.environment("targets").items():
            folder = next((folder for folder in folders if value.startswith(folder)), None)
            environment[name] = f"{tmp_path}{value.removeprefix(folder)}" if folder else value
        command = [CARAVAN, "pull", "org/tiny", "--revision", "v1"]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    with hub:
        assert "CERTIFICATE_VERIFY_FAILED" in pull().stderr
        pulled = pull(caConfigMap="ca")
    assert pulled.returncode == 0, pulled.stderr
    assert Path(pulled.stdout.strip()).read_bytes() == weights
