"""`caravan serve --cluster` and `caravan join`, on machines with their own network and disk.

The tests follow one machine from its first attempt to join until it leaves.
"""

import filecmp
import json
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.churn import post
from tests.support.nodes import Network
from tests.support.server import CARAVAN, say_hello, title, wait_until
from tests.support.streams import Clients, all_go_on
from tests.support.tiny_models import write_tiny_model

NOTICED_S = 10
TOKENS = 150
CALL_WITHOUT_TOKEN = """
import grpc, sys
for address, method in zip(sys.argv[1::2], sys.argv[2::2]):
    try:
        grpc.insecure_channel(address).unary_unary(f"/ray.rpc.{method}")(b"", timeout=30)
    except grpc.RpcError as error:
        print(error.code().name)
"""


def on_core(index, *command):
    """Or each machine's llama.cpp would spin on all of this one's cores."""
    cores = sorted(os.sched_getaffinity(0))
    return ["taskset", "-c", cores[index % len(cores)], *command]


@pytest.fixture(scope="module")
def cluster(small_model):
    with Network() as network:
        head, other = network.add_node(own_disk=True), network.add_node(own_disk=True)
        shutil.copy(small_model, head.disk / "model.gguf")
        write_tiny_model(other.disk / "model.gguf", "attention")  # alike only in its path
        flags = "--cluster", "--policy=round-robin", "--kv-cells=2048", "--log-format=json"
        server = head.serve(on_core(0, CARAVAN, "serve", network.disk / "model.gguf", *flags), 8000)
        try:
            server.wait_ready()
            [line] = [line for line in server.output.splitlines() if "caravan join" in line]
            join = [CARAVAN, *shlex.split(line)[1:]]
            with Clients(server.url) as clients:
                yield SimpleNamespace(
                    disk=network.disk,
                    head=head,
                    other=other,
                    server=server,
                    join=join,
                    stream=clients.stream,
                )
        finally:
            server.stop()
            print(server.output, other.output)  # shown if a test fails


@pytest.fixture(scope="module")
def joined(cluster):
    process = cluster.other.start(*on_core(1, *cluster.join))
    wait_until(lambda: process.poll() is not None or targets_on(cluster, cluster.other))
    assert process.poll() is None, cluster.other.output
    return process


def targets_on(cluster, node):
    pids = {process.pid for process in node.processes()}
    return [target for target in cluster.server.replicas("target") if target["pid"] in pids]


def streams_on_both(cluster):
    streams = all_go_on([cluster.stream(max_tokens=TOKENS, ignore_eos=True) for _ in range(2)])
    assert len({stream.replica for stream in streams}) == 2
    return streams


def all_end_whole(streams):
    return [stream.wait().outcome[2][1] for stream in streams] == [TOKENS] * len(streams)


def test_a_wrong_token_is_refused(cluster):
    refused = cluster.other.run(*cluster.join[:-1], "0" * 32)
    assert refused.returncode == 1
    assert refused.stdout.startswith("caravan: the token is not that of the cluster at")
    assert f"Refused {cluster.other.address}" in cluster.server.output


def test_a_firewall_is_found_and_its_fix_printed(cluster):
    rule = f"to {cluster.other.address} ipproto tcp dport 7400-7799 prohibit"
    cluster.head.ip(f"rule add {rule}")
    refused = cluster.other.run(*cluster.join)
    cluster.head.ip(f"rule delete {rule}")
    assert refused.returncode == 1
    assert f"ufw allow from {cluster.head.address} to any port 7400:7799" in refused.stdout


def test_the_machine_serves_a_model_that_only_the_head_had(cluster, joined):
    [copy] = (cluster.other.disk / "cache").rglob("*.gguf*")
    assert filecmp.cmp(copy, cluster.head.disk / "model.gguf", shallow=False)
    assert not (cluster.head.disk / "cache").exists()
    assert say_hello(cluster.server) == say_hello(cluster.server)
    wait_until(lambda: [target["served"] for target in cluster.server.replicas()] == [1, 1])
    assert f"{cluster.other.address} joined with 1 core" in cluster.server.output


def test_a_model_that_is_loaded_later_runs_on_the_other_machine_too(cluster, joined):
    write_tiny_model(cluster.head.disk / "later.gguf", "attention", seed=1)
    streams = streams_on_both(cluster)
    settings = {"model": str(cluster.disk / "later.gguf"), "replicas": 2, "kv_cells": 512}
    loaded = post(cluster.server, "/models/load", **settings)
    assert loaded.is_success, loaded.text
    wait_until(lambda: len(targets_on(cluster, cluster.other)) == 2)
    assert post(cluster.server, "/v1/completions", model="later", prompt="Hi").is_success
    assert post(cluster.server, "/models/unload", model="later").is_success
    wait_until(lambda: len(cluster.server.replicas("target")) == 2)
    assert all_end_whole(streams)


def test_the_token_guards_rays_ports_and_is_in_no_command_line(cluster, joined):
    [raylet] = [process for process in cluster.other.processes() if process.name() == "raylet"]
    flags = dict(word.split("=", 1) for word in raylet.cmdline() if "=" in word)
    here = cluster.other.address
    calls = [
        *(flags["--gcs-address"], "InternalKVGcsService/InternalKVGet"),
        *(f"{here}:{flags['--node_manager_port']}", "NodeManagerService/GetNodeStats"),
        *(f"{here}:{flags['--object_manager_port']}", "ObjectManagerService/Pull"),
    ]
    answers = cluster.other.run(sys.executable, "-c", CALL_WITHOUT_TOKEN, *calls).stdout
    assert answers.split() == ["UNAUTHENTICATED"] * 3
    everyone = cluster.head.processes() + cluster.other.processes()
    assert [p for p in everyone if cluster.join[-1] in title(p)] == []


def test_a_machine_that_is_cut_off_is_missed_in_time_and_comes_back(cluster, joined):
    [lost] = targets_on(cluster, cluster.other)
    streams = streams_on_both(cluster)
    [gcs] = [process for process in cluster.head.processes() if process.name() == "gcs_server"]
    [log] = {Path(file.path) for file in gcs.open_files() if file.path.endswith("gcs_server.out")}
    cluster.other.cut_off()
    wait_until(lambda: "dead because the health check failed" in log.read_text(), NOTICED_S)
    assert all_end_whole(streams)
    assert max(stream.longest_pause_s for stream in streams) < NOTICED_S
    cluster.other.reconnect()
    wait_until(lambda: [t for t in targets_on(cluster, cluster.other) if t["id"] != lost["id"]])
    assert cluster.other.output.count("Copying model.gguf") == 1


def test_ctrl_c_there_fails_no_request_and_leaves_nothing(cluster, joined):
    streams = streams_on_both(cluster)
    joined.send_signal(signal.SIGINT)
    assert all_end_whole(streams)
    assert joined.wait(60) == 0
    assert cluster.other.processes() == []
    assert "Traceback" not in cluster.other.output
    assert cluster.other.output.splitlines()[-1].startswith("Handing over")
    assert cluster.other.output.count("Lost the cluster") == 1  # when it was cut off
    wait_until(lambda: len(cluster.server.replicas()) == 1)
    assert say_hello(cluster.server)


def test_the_head_logs_json_beside_its_banner(cluster):
    say_hello(cluster.server)
    wait_until(lambda: "caravan.requests" in cluster.server.output)
    banner = ("On each other", "  caravan join", "Serving at", "Dashboard:", "Try:")
    lines = [line for line in cluster.server.output.splitlines() if not line.startswith(banner)]
    for record in map(json.loads, lines):
        assert record.keys() >= {"time", "level", "logger", "message"}
        assert not record["message"].startswith("{")
