"""Clients that leave, stop reading, or are too many."""

import http.client
import json
import os
import signal
import time

import pytest

from tests.support.scripted_cluster import scripted_cluster
from tests.support.server import wait_until
from tests.support.streams import Stream, all_go_on

SEATS, QUEUE, DEADLINE_S = 16, 3, 4


@pytest.fixture(scope="module")
def running_cluster():
    router = {"max_queued": QUEUE, "queue_timeout_s": DEADLINE_S}
    with scripted_cluster(parallel=SEATS, router=router) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    return running_cluster.at_rest(targets=1)


def fill_seats(cluster):
    cluster.cues.pace(50)
    return all_go_on([cluster.stream(max_tokens=4000) for _ in range(SEATS)])


def leave(cluster, streams):
    for stream in streams:
        stream.disconnect()
    cluster.wait_idle()


def test_a_queued_client_that_leaves_is_never_served(cluster):
    prompt_tokens = cluster.total("prompt_tokens")
    seated = fill_seats(cluster)
    queued = cluster.stream(prompt=[50] * 1000)
    wait_until(lambda: cluster.queued() == 1)
    queued.disconnect()
    wait_until(lambda: cluster.queued() == 0, DEADLINE_S / 2)  # not by its deadline
    leave(cluster, seated)
    assert cluster.total("prompt_tokens") < prompt_tokens + 1000


@pytest.mark.parametrize("prompt_tokens", [1, 3500], ids=["streaming", "in prefill"])
@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_cells_within_two_steps(cluster, prompt_tokens, stream):
    # Steps so long that each is reported, and that the way of a disconnect counts for nothing.
    before = cluster.total("steps")
    cluster.cues.pace(950)
    client = cluster.stream(prompt=[50] * prompt_tokens, max_tokens=500, stream=stream)
    steps = wait_until(lambda: cluster.total("kv_used_cells") and cluster.total("steps"))
    leave(cluster, [client])
    assert before < steps
    assert cluster.total("steps") <= steps + 2


def test_a_client_that_stops_reading_gives_up_its_seats_and_loses_nothing(cluster):
    request = {"max_tokens": 900, "n": SEATS, "logprobs": 20, "seed": 5}
    generated = cluster.total("generated_tokens")
    connection = http.client.HTTPConnection("127.0.0.1", cluster.server.port, timeout=60)
    slow = Stream(**request, stream_options={"include_usage": True})
    connection.request("POST", "/v1/completions", json.dumps(slow.body))
    wait_until(lambda: cluster.total("generated_tokens") > generated)

    def settled():
        cluster.wait_idle()
        before = cluster.total("generated_tokens")
        assert cluster.stream(max_tokens=10).wait().done
        cluster.wait_idle()
        return cluster.total("generated_tokens") == before + 10

    wait_until(settled)
    assert cluster.total("generated_tokens") - generated < SEATS * 900
    for line in connection.getresponse():
        slow.take_line(line)
    connection.close()
    expected = cluster.stream(**slow.body | {"logprobs": None}).wait()
    assert slow.outcome == expected.outcome


def test_a_full_queue_refuses_at_once_and_a_deadline_ends_the_wait(cluster):
    seated = fill_seats(cluster)
    waiting = [cluster.stream(stream=stream) for stream in (False, False, True)]
    wait_until(lambda: cluster.queued() == QUEUE)
    for refused in [cluster.stream(stream=False) for _ in range(SEATS)]:
        assert refused.wait().status == 429
        assert 1 <= int(refused.headers["retry-after"]) <= 60
    *whole, streamed = (stream.wait() for stream in waiting)
    for late in whole:
        assert late.status == 503
        assert 1 <= int(late.headers["retry-after"]) <= 60
    # Its heartbeats had begun, so the refusal can only be an event.
    assert (streamed.status, streamed.done) == (200, False)
    assert streamed.heartbeats
    assert f"had room within {DEADLINE_S} s" in streamed.error["message"]
    all_go_on(seated)
    leave(cluster, seated)


def test_later_prompts_of_a_request_wait_for_its_first_ones_without_a_deadline(cluster):
    cluster.cues.pace(1000 * (DEADLINE_S + 1) / 10)
    stream = cluster.stream(prompt=[[50], [51]], n=SEATS, max_tokens=10)
    wait_until(lambda: stream.finishes or stream.ended_s)
    cluster.cues.pace()
    assert len(stream.wait().outcome[0]) == 2 * SEATS


def test_a_stream_that_lost_its_target_has_no_queue_limit_or_deadline(cluster, disturbed):
    with disturbed([{"seed": seed} for seed in range(SEATS)]) as streams:
        all_go_on(streams)
        hidden = cluster.cues.model.rename(cluster.cues.folder / "hidden")
        os.kill(cluster.ready()[0]["pid"], signal.SIGKILL)
        wait_until(lambda: cluster.queued() == SEATS)
        assert cluster.stream(stream=False).wait().status == 429  # they are over the limit
        time.sleep(DEADLINE_S + 1)
        assert cluster.queued() == SEATS
        hidden.rename(cluster.cues.model)
