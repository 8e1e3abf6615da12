"""One running `caravan serve`: what it shows, what it opens, and how it mends itself."""

import json
import os
import shlex
import signal

import grpc
import httpx
import psutil
import pytest

from caravan.deploy.processes import is_running
from tests.support.server import is_loopback, say_hello, serve, streaming, title, wait_until

SMALL = ("--threads", 1, "--kv-cells", 4096)


@pytest.fixture(scope="module")
def server(small_model):
    with serve(small_model, "--draft", small_model, "--name", "it's/a #name", *SMALL) as server:
        yield server


def titled(server, ending):
    return [p for p in server.processes() if title(p).endswith(ending)]


def answers(server):
    return server.healthy() and say_hello(server)


def test_the_line_to_try_works(server):
    [line] = [line for line in server.output.splitlines() if line.startswith("Try: ")]
    _, _, url, *_, body = shlex.split(line)
    chat = json.loads(body) | {"max_tokens": 4}
    reply = httpx.post(url, json=chat, timeout=120, trust_env=False).json()
    assert reply["model"] == "it's/a #name"
    assert reply["choices"][0]["message"]["content"]


def test_it_listens_and_connects_only_on_loopback_but_for_ports_that_want_the_token(server):
    assert say_hello(server)
    wide_ports = []
    for process in [psutil.Process(server.process.pid), *server.processes()]:
        wide = [
            connection
            for connection in process.net_connections("inet")
            if not all(map(is_loopback, filter(None, (connection.laddr, connection.raddr))))
        ]
        is_replica = "ServeReplica" in title(process)
        assert [connection.status for connection in wide] == ["LISTEN"] * is_replica
        wide_ports += [connection.laddr.port for connection in wide]
    assert len(wide_ports) == 4  # the ingress, the router, a target and a draft
    for port in wide_ports:
        options = [("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel:
            call = channel.unary_unary("/ray.serve.ASGIService/HandleRequest")
            with pytest.raises(grpc.RpcError) as refusal:
                call(b"", timeout=60)
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_only_the_parts_of_ray_in_use_are_started(server):
    titles = [title(process) for process in server.processes()]
    workers = sorted(t.split(":")[2].split(".")[0] for t in titles if t.startswith("ray::"))
    actors = ["DraftActor", "RouterActor", "TargetActor"]
    assert workers == sorted(["ServeController", *["ServeReplica"] * 4, *actors])
    # The GCS, the raylet, a shell in place of each of its two agents, and the fork server.
    assert len(titles) == len(workers) + 5


def test_workers_are_forked_from_a_process_with_one_thread(server):
    target = psutil.Process(server.replicas("target")[0]["pid"])
    assert target.parent().num_threads() == 1


def test_a_disconnect_cancels_the_sequence(server):
    def target():
        return server.replicas("target")[0]

    before = target()["generated_tokens"]
    with streaming(server, 4000):
        wait_until(lambda: target()["running"] == 1)
    wait_until(lambda: target()["running"] == 0)
    assert target()["generated_tokens"] - before < 4000
    assert target()["kv_used_cells"] == 0


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_hung_actor_is_replaced(server, fault):
    [old] = server.replicas("target")
    actor = psutil.Process(old["pid"])
    actor.send_signal(fault)
    wait_until(lambda: [r for r in server.replicas("target") if r["id"] != old["id"]])
    wait_until(lambda: not is_running(actor))
    assert wait_until(lambda: answers(server))
    reason = "died" if fault == signal.SIGKILL else "gave no answer"
    assert f"{old['id']} {reason}" in server.output


def test_dead_replicas_are_replaced_and_take_their_actors_along(server):
    [router] = titled(server, "RouterActor")
    for replica in titled(server, ":router") + titled(server, ":ingress"):
        os.kill(replica.pid, signal.SIGKILL)
    wait_until(lambda: not is_running(router))
    assert wait_until(lambda: answers(server))
    assert titled(server, "RouterActor") != [router]


def test_a_second_one_runs_beside_it_and_drains_on_sigterm(server, small_model, tmp_path):
    (tmp_path / "deploy.py").write_text(
        "import os, pathlib, caravan\n"
        "def drafter():\n"
        "    pathlib.Path('spin').write_text(os.environ['GOMP_SPINCOUNT'])\n"
        "    return caravan.SimpleDraftModel([1], 0.5)\n"
    )
    environment = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    arguments = (small_model, "--drafter", "deploy:drafter", *SMALL)
    with serve(*arguments, cwd=tmp_path, env=environment) as second:
        assert (tmp_path / "spin").read_text() == "50000"
        assert second.processes()
        with streaming(second, 200) as finish:
            os.killpg(second.process.pid, signal.SIGTERM)  # the whole group, as `timeout` does
            assert finish() == 200
        assert second.process.wait(60) == 0
        assert second.processes() == []
        *_, last = (line for line in second.output.splitlines() if not line.startswith("time="))
        assert last.startswith("Finishing the requests")
    assert say_hello(server)


def test_the_terminal_shows_only_our_lines(server):
    ours = ("Loading ", "Serving at ", "Dashboard: ", "Try: ", "target-", "router-", "time=")
    others = [line for line in server.output.splitlines() if not line.startswith(ours)]
    assert [line for line in others if " has a context of " not in line] == []
