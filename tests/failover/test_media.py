"""Pictures on real Ray, while encoders and targets die. Engines and the projector are scripted."""

import base64
import os
import signal

import pytest

from tests.support.scripted_cluster import SPREAD, scripted_cluster
from tests.support.scripted_projector import BROKEN, CRASHES, SLOW
from tests.support.server import wait_until
from tests.support.streams import all_go_on
from tests.support.tiny_projectors import write_tiny_projector


@pytest.fixture(scope="module")
def _cluster(tmp_path_factory):
    projector = write_tiny_projector(tmp_path_factory.mktemp("media") / "mmproj.gguf", "gemma3")
    with scripted_cluster(replicas=2, mmproj=str(projector), router=SPREAD) as running:
        yield running


@pytest.fixture
def cluster(_cluster):
    wait_until(lambda: _cluster.ready("encoder"))
    return _cluster.at_rest(targets=2)


def about(data, **settings):
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url}}]
    return {"messages": [{"role": "user", "content": parts}]} | settings


def test_a_reply_about_a_picture_survives_its_target_without_a_second_encoding(cluster, disturbed):
    with disturbed([about(b"cat", n=2), about(b"dog")]) as streams:
        all_go_on(streams)
        encoded = cluster.total("encoded_files", "encoder")
        [victim] = [target for target in cluster.ready() if target["id"] == streams[0].replica]
        os.kill(victim["pid"], signal.SIGKILL)
    assert streams[0].texts[0] != streams[1].texts[0]
    wait_until(lambda: cluster.total("cached_files", "encoder"))
    assert cluster.total("encoded_files", "encoder") == encoded


def test_a_file_that_kills_its_encoder_fails_alone(cluster, disturbed):
    targets = {target["pid"] for target in cluster.ready()}
    with disturbed([{}]):
        slow = cluster.stream(**about(SLOW))
        wait_until(lambda: cluster.total("running", "encoder"))
        [encoder] = cluster.ready("encoder")
        poison = cluster.stream(**about(CRASHES, stream=False))
        wait_until(lambda: cluster.total("waiting", "encoder"))
        os.kill(encoder["pid"], signal.SIGKILL)  # so that both become suspects
        broken = cluster.stream(**about(BROKEN))
        assert slow.wait().outcome
        for stream, cause in ((poison, "crashed every encoder"), (broken, "it is damaged")):
            assert cause in stream.wait().error["message"]
            assert "messages[0].content[1]" in stream.error["message"]
    assert {target["pid"] for target in cluster.ready()} == targets


def test_a_client_that_leaves_frees_the_encoder_and_the_target(cluster):
    encoded = cluster.total("encoded_files", "encoder")
    stream = cluster.stream(**about(SLOW))
    wait_until(lambda: cluster.total("running", "encoder") and cluster.total("awaiting_media"))
    stream.disconnect()
    wait_until(lambda: not cluster.total("running", "encoder") + cluster.total("awaiting_media"))
    assert cluster.total("encoded_files", "encoder") == encoded
