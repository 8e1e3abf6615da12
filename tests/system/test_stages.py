"""A real model in two stages, on machines with their own network and disk.

The tests follow one line from its wait for a second machine until that machine leaves.
"""

import json
import os
import shlex
import shutil
import signal
from types import SimpleNamespace

import psutil
import pytest

from caravan import Context, Model, Sampler
from caravan.deploy.ports import NodeAddress
from caravan.llama.gguf_file import read_gguf
from caravan.llama.slice_info import slice_info
from tests.support.nodes import Network
from tests.support.server import CARAVAN, wait_until
from tests.support.streams import Clients, all_go_on

PROMPTS = [f"Here is what I know about {topic}:" for topic in ("rain", "bread", "chess", "owls")]
TOKENS = 60


def on_core(index, *command):
    cores = sorted(os.sched_getaffinity(0))
    return ["taskset", "-c", cores[index % len(cores)], *command]


@pytest.fixture(scope="module")
def cluster(small_model, exact_kernels):
    with Network() as network:
        head, second, third = (network.add_node(own_disk=True) for _ in range(3))
        shutil.copy(small_model, head.disk / "model.gguf")
        flags = f"--cluster --stages 2 --gpus 0 --kv-cells 1024 --kernels {exact_kernels}".split()
        server = head.serve(on_core(0, CARAVAN, "serve", network.disk / "model.gguf", *flags), 8000)
        try:
            wait_until(lambda: server.process.poll() or "waiting for" in server.output)
            [line] = [line for line in server.output.splitlines() if "caravan join" in line]
            join = on_core(1, CARAVAN, *shlex.split(line)[1:])
            with Clients(server.url) as clients:
                nodes = {"head": head, "second": second, "third": third}
                yield SimpleNamespace(**nodes, server=server, join=join, stream=clients.stream)
        finally:
            server.stop()
            print(server.output, second.output, third.output)  # shown if a test fails


@pytest.fixture(scope="module")
def whole_texts(small_model, exact_kernels):
    with Model(small_model, kernels=exact_kernels) as model:
        context = Context(model, n_threads=1, n_ctx=256)
        return [context.generate(Sampler.greedy(), model.tokenize(p), TOKENS) for p in PROMPTS]


def start_streams(cluster):
    return [cluster.stream(prompt=prompt, max_tokens=TOKENS, temperature=0) for prompt in PROMPTS]


def texts(streams):
    return [stream.wait().outcome[0][0] for stream in streams]


def stage_on(cluster, node):
    pids = {process.pid for process in node.processes()}
    stages = (stage for line in cluster.server.replicas("target") for stage in line["stages"])
    return next((stage for stage in stages if stage["pid"] in pids), None)


def layers_of(stage):
    return range(stage["first_layer"], stage["end_layer"])


def stored(node):
    return list((node.disk / "cache").rglob("*.gguf"))


def wait_for_a_machine(cluster):
    def failures():
        return cluster.server.healthy() or cluster.server.get("/cluster").json().get("failures")

    wait_until(lambda: "waiting for 1 more machine" in str(failures()))


def test_it_waits_for_a_machine_and_then_writes_the_whole_models_text(cluster, whole_texts):
    assert "waiting for 1 more machine" in cluster.server.output
    cluster.second.start(*cluster.join)
    cluster.server.wait_ready()
    assert texts(start_streams(cluster)) == whole_texts
    assert cluster.server.get("/cluster").json()["failures"] == []
    wait_until(lambda: all(s["busy_ms"] for s in cluster.server.replicas()[0]["stages"]))


def test_a_shared_prefix_gives_the_cold_reply_under_a_schema(cluster):
    schema = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}
    schema["additionalProperties"] = False
    request = {
        "messages": [{"role": "user", "content": "Is rain wet?"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        "cache_salt": "both",
    }
    cold, warm = (cluster.stream(**request).wait() for _ in range(2))
    assert isinstance(json.loads(cold.texts[0])["wet"], bool)
    assert warm.outcome == cold.outcome
    cached = [stream.usage["prompt_tokens_details"]["cached_tokens"] for stream in (cold, warm)]
    assert cached == [0, warm.usage["prompt_tokens"]]  # all, as forced text follows the prompt


def test_each_machine_stores_and_maps_only_its_slice(cluster, small_model):
    layers = []
    for node in (cluster.head, cluster.second):
        stage, [path] = stage_on(cluster, node), stored(node)
        assert slice_info(read_gguf(path).metadata).layers == layers_of(stage)
        assert path.stat().st_size < 0.8 * small_model.stat().st_size
        maps = psutil.Process(stage["pid"]).memory_maps()
        assert {os.path.basename(m.path) for m in maps if m.path.endswith(".gguf")} <= {path.name}
        layers += layers_of(stage)
    assert sorted(layers) == list(range(30))


def test_the_links_use_the_machines_blocks_of_ports_and_nothing_listens_on(cluster):
    for node in (cluster.head, cluster.second):
        ports = NodeAddress(node.address).link_ports
        rows = [row.split() for row in node.run("cat", "/proc/net/tcp").stdout.splitlines()[1:]]
        states = [row[3] for row in rows if int(row[1].split(":")[1], 16) in ports]
        assert states == ["01"]  # established


def test_another_machine_takes_the_slice_of_one_that_dies(cluster, whole_texts):
    lost, kept = stage_on(cluster, cluster.second), stored(cluster.head)
    streams = all_go_on(start_streams(cluster))
    cluster.second.kill()
    wait_for_a_machine(cluster)
    assert not any(stream.ended_s for stream in streams)
    cluster.joined = cluster.third.start(*cluster.join)
    assert texts(streams) == whole_texts
    assert layers_of(stage_on(cluster, cluster.third)) == layers_of(lost)
    assert stored(cluster.head) == kept


def test_ctrl_c_on_a_stages_machine_lets_the_streams_finish(cluster, whole_texts):
    streams = all_go_on(start_streams(cluster))
    cluster.joined.send_signal(signal.SIGINT)
    assert texts(streams) == whole_texts
    assert cluster.joined.wait(60) == 0
    assert cluster.third.processes() == []
    wait_for_a_machine(cluster)
    assert "Traceback" not in cluster.server.output + cluster.third.output
