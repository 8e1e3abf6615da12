"""The stages of two lines die or hang under sixteen streams."""

import os
import signal

import pytest

from tests.support.scripted_cluster import alive, scripted_cluster
from tests.support.server import title, wait_until
from tests.support.streams import all_go_on

SIXTEEN = [{"seed": seed, "max_tokens": 50} for seed in range(16)]


@pytest.fixture(scope="module")
def running_cluster():
    with scripted_cluster(replicas=2, stages=2, router={"policy": "round-robin"}) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    return running_cluster.at_rest(targets=2)


def pids(line):
    return [stage["pid"] for stage in line["stages"]]


def harm(cluster, fault, pid):
    if fault == "hang":
        cluster.cues.hang(pid)
    else:
        os.kill(pid, getattr(signal, fault))


@pytest.mark.parametrize(
    "faults",
    [[("SIGKILL", 1)], [("SIGKILL", 1), ("SIGKILL", 2)], [("SIGSTOP", 1), ("hang", 1)]],
    ids=["killed", "both lines killed", "both lines stuck"],
)
def test_no_stream_fails_and_no_text_changes(cluster, disturbed, faults):
    """With one fault the other line takes the streams, and with two only a mended one can."""
    lines = cluster.ready()[: len(faults)]
    slices = {path: path.stat().st_mtime_ns for path in cluster.cues.folder.rglob("*.gguf")}
    with disturbed(SIXTEEN, step_ms=150) as streams:
        assert {line["id"] for line in lines} <= {s.replica for s in all_go_on(streams)}
        for line, (fault, stage) in zip(lines, faults, strict=True):
            harm(cluster, fault, pids(line)[stage - 1])
        wait_until(lambda: not any(alive(line["pid"]) for line in lines))
        all_go_on([stream for stream in streams if stream.replica == lines[0]["id"]])
    wait_until(lambda: not any(alive(pid) for line in lines for pid in pids(line)))
    cluster.wait_ready(targets=2)
    assert len(cluster.actors("Stage")) == 2
    assert {path: path.stat().st_mtime_ns for path in cluster.cues.folder.rglob("*.gguf")} == slices
    for line, (_, stage) in zip(lines, faults, strict=True):
        assert f"{line['id']}: stage {stage} on 127.0.0.1" in cluster.server.output


def test_an_idle_line_is_mended_too(cluster):
    line = cluster.ready()[0]
    os.kill(pids(line)[0], signal.SIGKILL)
    wait_until(lambda: not alive(line["pid"]))
    cluster.wait_ready(targets=2)


def test_no_stage_outlives_its_owner_and_the_next_owner_gets_the_devices(cluster):
    stages = [pid for line in cluster.ready() for pid in pids(line)]
    owners = [p for p in cluster.server.processes() if ":target-" in title(p)]
    assert len(owners) == 2
    for owner in owners:
        owner.kill()
    wait_until(lambda: not any(map(alive, stages)))
    cluster.wait_ready(targets=2)
    assert cluster.stream(max_tokens=5).wait().done
