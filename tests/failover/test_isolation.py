"""A costly request, a hung part or a changed file, each beside streams that must not suffer."""

import asyncio
import os
import random
import signal
import socket
import stat
from pathlib import Path

import psutil
import pytest

from benchmarks.costly import beside_a_stream, failovers, make_request, memory_bytes
from tests.support.scripted_cluster import alive, scripted_cluster
from tests.support.server import title, wait_until
from tests.support.streams import all_go_on
from tests.support.tiny_models import write_tiny_model

LONG = [{"seed": seed, "max_tokens": 300} for seed in range(2)]


@pytest.fixture(scope="module")
def running_cluster():
    with scripted_cluster(ram_cache_mb=0) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    return running_cluster.at_rest(targets=1)


def process_of(cluster, name):
    [process] = [p for p in cluster.server.processes() if name in title(p)]
    return process


def test_costly_requests_fail_nothing_and_take_little_memory(cluster):
    server, rng = cluster.server, random.Random(1)
    cap_bytes = memory_bytes(server) + 800e6
    for _ in range(8):
        outcome = asyncio.run(beside_a_stream(server, *make_request(rng, 250), cap_bytes))
        assert not outcome.failed
    assert failovers(server) == 0


def test_rays_folder_and_sockets_are_the_owners_alone(cluster):
    [socket_path] = [
        Path(word.partition("=")[2])
        for word in process_of(cluster, "raylet/raylet ").cmdline()
        if word.startswith("--raylet_socket_name=")
    ]
    [folder] = [path for path in socket_path.parents if path.name.startswith("caravan-")]
    for path in (folder, *socket_path.parent.iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


def test_a_hung_ingress_is_replaced_once(cluster):
    [target], ingress = cluster.ready(), process_of(cluster, ":ingress")
    ingress.suspend()
    wait_until(lambda: not alive(ingress.pid), 60)
    wait_until(cluster.server.healthy)
    assert cluster.stream(max_tokens=2).wait().replica == target["id"]
    assert cluster.server.output.count("The API has hung; replacing it") == 1
    assert "cannot start" not in cluster.server.output


def test_a_hung_target_is_replaced_while_the_controller_hangs_too(cluster, disturbed):
    controller = process_of(cluster, "ServeController")
    with disturbed(LONG) as streams:
        all_go_on(streams)
        [target] = cluster.ready()
        controller.suspend()
        os.kill(target["pid"], signal.SIGSTOP)
        wait_until(lambda: not alive(target["pid"]))
        all_go_on(streams)
        assert controller.status() == psutil.STATUS_STOPPED
    assert "Serve's controller has been silent" in cluster.server.output
    events = cluster.server.get("/dashboard/data").json()["events"]
    assert any("controller" in event["detail"] for event in events)
    wait_until(lambda: "controller answers again" in cluster.server.output)
    assert not alive(controller.pid)


@pytest.mark.parametrize("seed", [1, 2], ids=["moved over", "overwritten"])
def test_a_stream_never_goes_on_with_other_weights(cluster, tmp_path, seed):
    said = cluster.server.output.count("has loaded other weights")
    cluster.cues.pace(100)
    [stream] = all_go_on([cluster.stream(max_tokens=3000)])
    other = write_tiny_model(cluster.cues.folder / "other.gguf", "attention", seed=seed)
    if seed == 1:
        other.replace(cluster.cues.model)
        all_go_on([stream], 10)  # its target still has the old file
        os.kill(cluster.ready()[0]["pid"], signal.SIGKILL)
    else:
        with cluster.cues.model.open("r+b") as file:
            file.write(other.read_bytes())
    assert "weights were replaced" in stream.wait().error["message"]
    assert cluster.stream(max_tokens=2).wait().done
    assert cluster.server.output.count("has loaded other weights") == said + 1


def test_a_half_sent_request_does_not_hold_up_the_stop(cluster, disturbed):
    address = "127.0.0.1", cluster.server.port
    with socket.create_connection(address, 15) as half, disturbed(LONG) as streams:
        half.sendall(b"POST /tokenize HTTP/1.1\r\ncontent-length: 9\r\n\r\n{")
        all_go_on(streams)
        cluster.server.process.send_signal(signal.SIGINT)
        assert half.recv(1) == b""  # and not the 408 of the usual deadline
        all_go_on(streams)
    assert cluster.server.wait_exit() == 0
