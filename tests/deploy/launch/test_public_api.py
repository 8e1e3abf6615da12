"""Ray started through `ray.init` alone, on a machine whose network leads nowhere."""

import os
import signal
import sys
from pathlib import Path

import grpc
import psutil
import pytest

from caravan.deploy.launch.ray_node import PUBLIC_API_VARIABLE, uses_public_api
from caravan.errors import UserError
from tests.support.nodes import Network
from tests.support.server import CARAVAN, is_loopback, say_hello, streaming, title, wait_until

PUBLIC = {PUBLIC_API_VARIABLE: "1"}


@pytest.fixture(scope="module")
def node():
    with Network() as network:
        yield network.add_node()


def test_it_is_as_private_as_our_own_start_and_leaves_as_little(node, small_model, tmp_path):
    command = CARAVAN, "serve", small_model, "--threads", 1, "--kv-cells", 4096
    careless = {"HOME": str(tmp_path), "RAY_AUTH_MODE": "disabled", "RAY_USAGE_STATS_ENABLED": "1"}
    server = node.serve(command, 8000, PUBLIC | careless)
    try:
        server.wait_ready()
        assert say_hello(server)
        processes = server.processes()
        assert not any("fork_server" in title(process) for process in processes)
        [gcs] = [process for process in processes if process.name() == "gcs_server"]
        settings = gcs.environ()
        assert (settings["RAY_AUTH_MODE"], settings["RAY_USAGE_STATS_ENABLED"]) == ("token", "0")
        assert settings["RAY_AUTH_TOKEN"] != node.environment["RAY_AUTH_TOKEN"]
        home = Path(settings["HOME"])
        assert (home / "ray_bootstrap_config.yaml").exists()  # so it asks no cloud where it is
        assert "--node-ip-address=127.0.0.1" in title(gcs)
        assert open_to_others(node) == ["ServeReplica:UNAUTHENTICATED"] * 3

        [target] = server.replicas("target")
        psutil.Process(target["pid"]).kill()
        wait_until(lambda: f"{target['id']} died" in server.output)  # workers' logs arrive
        wait_until(server.healthy)
        with streaming(server, 200) as finish:
            server.process.send_signal(signal.SIGTERM)
            assert finish() == 200
        assert server.wait_exit() == 0, server.output
        assert server.processes() == []
        assert not home.exists()
        assert not (tmp_path / ".ray").exists()
    finally:
        server.stop()


def open_to_others(node):
    """Who has a socket that is not on loopback. Only the node itself can list them."""
    return sorted(node.run(sys.executable, __file__).stdout.split())


def test_workers_have_the_users_home_and_the_death_of_ray_ends_it(node, small_model, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os, pathlib, caravan\n"
        "def drafter():\n"
        "    (pathlib.Path.home() / 'seen').touch()\n"
        "    return caravan.SimpleDraftModel([1], 0.5)\n"
    )
    command = CARAVAN, "serve", small_model, "--kv-cells", 512, "--drafter", "mine:drafter"
    server = node.serve(command, 8000, PUBLIC | {"HOME": str(tmp_path)}, cwd=tmp_path)
    try:
        server.wait_ready()
        assert (tmp_path / "seen").exists()
        [gcs] = [process for process in server.processes() if process.name() == "gcs_server"]
        gcs.kill()
        assert server.wait_exit() == 1
        assert server.output.splitlines()[-1].startswith("caravan: one of Ray's own processes")
        assert server.processes() == []
    finally:
        server.stop()


def test_it_is_refused_for_a_cluster_of_several_machines(node, small_model):
    ended = node.run(CARAVAN, "serve", small_model, "--cluster", env=PUBLIC)
    assert ended.returncode == 1
    assert f"{PUBLIC_API_VARIABLE} is for one machine" in ended.stdout


def test_it_is_always_on_in_macos_and_takes_no_other_value(monkeypatch):
    monkeypatch.setenv(PUBLIC_API_VARIABLE, "0")
    monkeypatch.setattr(sys, "platform", "linux")
    assert not uses_public_api()
    monkeypatch.setattr(sys, "platform", "darwin")
    assert uses_public_api()
    monkeypatch.setenv(PUBLIC_API_VARIABLE, "yes")
    with pytest.raises(UserError, match="should be 0 or 1"):
        uses_public_api()


def answer_without_token(port):
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary("/ray.serve.ASGIService/HandleRequest")
        return call.future(b"", timeout=60).code().name


if __name__ == "__main__":
    for connection in psutil.net_connections("inet"):
        if not all(map(is_loopback, filter(None, (connection.laddr, connection.raddr)))):
            name = title(psutil.Process(connection.pid or os.getpid()))
            if "ServeReplica" in name:
                name = f"ServeReplica:{answer_without_token(connection.laddr.port)}"
            print(name.replace(" ", "_")[:200])
