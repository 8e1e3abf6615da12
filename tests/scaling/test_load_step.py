"""`caravan serve` with `min: 0`, on real Ray with two logical GPUs."""

import pytest

from tests.support.scripted_cluster import scripted_cluster
from tests.support.server import wait_until

REPLICAS = {"min": 0, "max": 2, "up_delay_s": 0.5, "down_delay_s": 2}


@pytest.fixture(scope="module")
def cluster():
    with scripted_cluster(2, replicas=REPLICAS, gpus=None, parallel=2, draft=True) as cluster:
        yield cluster
        print(cluster.server.output)  # shown if a test fails


def wait_asleep(cluster):
    wait_until(lambda: [pool["wanted"] for pool in cluster.status()["scaling"]] == [0, 0], 60)
    wait_until(lambda: not cluster.actors("Target") and not cluster.actors("Draft"), 60)


def context_length(cluster):
    return cluster.server.get("/v1/models").json()["data"][0]["context_length"]


def test_a_model_that_cannot_wake_tells_its_requests_why(cluster):
    """First, while no replica has ever started: Serve would give such a pool up for good."""
    model = cluster.cues.model
    whole = model.read_bytes()
    model.unlink()
    model.write_bytes(whole[:1000])
    try:
        for request in [cluster.stream(stream=streams) for streams in (False, True)]:
            assert "model.gguf is truncated" in request.wait().error["message"]
    finally:
        model.write_bytes(whole)


def test_a_load_step_scales_from_none_to_two_and_back_and_fails_no_request(cluster):
    wait_asleep(cluster)
    assert cluster.server.healthy()
    assert not any(pool["wanted"] for pool in cluster.status()["scaling"])  # a probe wakes nothing

    cluster.cues.pace(400)
    (hold := cluster.cues.folder / "hold-None").touch()  # no replica finishes loading
    requests = [cluster.stream(max_tokens=300, seed=n // 2, stream=n < 5) for n in range(6)]
    wait_until(lambda: all(request.heartbeats for request in requests[:5]), 60)
    assert not cluster.ready()
    hold.unlink()
    wait_until(lambda: cluster.status().get("queue_wait_ms", {}).get("script", 0) > 1000)
    cluster.wait_ready(targets=2, drafts=1)
    wait_until(lambda: (cluster.total("running"), cluster.queued()) == (4, 2))
    seen = [cluster.cues.visible_gpus(target["pid"]) for target in cluster.ready()]
    assert sorted(seen) == ["0", "1"]
    assert [target["device"] for target in cluster.ready()] == [f"gpu:{card}" for card in seen]
    assert cluster.cues.visible_gpus(cluster.ready("draft")[0]["pid"]) in seen

    targets = cluster.actors("Target")
    cluster.actors("Router")[0].kill()
    wait_until(lambda: [pool["wanted"] for pool in cluster.status().get("scaling", [])] == [2, 1])
    wait_until(lambda: (cluster.total("running"), cluster.queued()) == (4, 2))
    assert cluster.actors("Target") == targets  # a new router starts from what runs

    cluster.cues.pace()
    outcomes = [request.wait().outcome for request in requests]
    assert outcomes[::2] == outcomes[1::2]
    assert {tokens for _, _, (_, tokens) in outcomes} == {300}

    wait_asleep(cluster)
    assert cluster.server.healthy()
    assert context_length(cluster) == 4096
    assert cluster.stream(max_tokens=2, stream=False).wait().done
