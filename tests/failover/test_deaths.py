"""Targets, drafts and the router die or hang under running streams."""

import os
import re
import signal

import pytest

from tests.support.metrics import Scrape
from tests.support.scripted_cluster import (
    CRASH_IN_DECODE,
    CRASH_IN_PREFILL,
    STALL_S,
    alive,
    scripted_cluster,
)
from tests.support.server import wait_until
from tests.support.streams import all_go_on

PATTERN = r"(\[fixed text\][a-z]{30}){6}"
LONG = [{"seed": seed, "max_tokens": 250} for seed in range(4)]


@pytest.fixture(scope="module")
def running_cluster():
    with scripted_cluster(replicas=2, draft=True) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    return running_cluster.at_rest(targets=2, drafts=1)


def busiest(cluster):
    wait_until(lambda: cluster.total("running"))
    return max(cluster.ready(), key=lambda target: target["running"])


def long_prompt(first=40, tokens=2000):
    return [first + position % 50 for position in range(tokens)]


def test_streams_keep_seed_grammar_stops_and_usage_through_kills(cluster, disturbed):
    text = cluster.stream(seed=9, max_tokens=250).wait().texts[0]
    requests = [
        {"seed": 1, "max_tokens": 250, "n": 3},
        {"seed": 2, "max_tokens": 250, "presence_penalty": 1.5, "repeat_penalty": 1.3},
        {"seed": 3, "max_tokens": 250, "guided_regex": PATTERN},
        {"seed": 4, "max_tokens": 250, "logprobs": 2},
        # Text is held back from its 10th character on, so the kills fall inside this stop string.
        {"seed": 9, "max_tokens": 250, "stop": text[10:250]},
    ]
    with disturbed(requests) as streams:
        wait_until(lambda: len(streams[-1].texts[0]) == 10)
        os.kill(busiest(cluster)["pid"], signal.SIGKILL)
        all_go_on(streams[:-1])
        for target in cluster.ready():  # so that only a restarted one can continue them
            os.kill(target["pid"], signal.SIGKILL)
        assert not streams[-1].ended_s
        all_go_on(streams[:-1])
    assert re.fullmatch(PATTERN, streams[2].texts[0])
    assert (streams[-1].texts[0], streams[-1].finishes[0]) == (text[:10], "stop")


def test_a_target_is_killed_in_prefill(cluster, disturbed):
    with disturbed([{"prompt": long_prompt()}], token_ms=2) as [stream]:
        os.kill(busiest(cluster)["pid"], signal.SIGKILL)
        assert not stream.texts


def test_the_watchdog_finds_a_hang_in_prefill_or_in_mid_stream(cluster, disturbed):
    with disturbed([*LONG, {"prompt": long_prompt(tokens=3500)}], 50, 1) as streams:
        all_go_on(streams[:-1])
        hung = cluster.ready()
        for target in hung:
            cluster.cues.hang(target["pid"])
        assert not streams[-1].texts
        wait_until(lambda: not any(alive(target["pid"]) for target in hung))
    for target in hung:
        assert f"{target['id']} failed: a step has taken more than" in cluster.server.output
    assert all(stream.heartbeats >= 2 for stream in streams)


def test_the_watchdog_spares_a_long_prefill(cluster, disturbed):
    before = cluster.ready()
    # Its chunks together outlast the watchdog's patience and the 3 s between its checks.
    token_ms = 1000 * (STALL_S + 3.5) / 3900
    with disturbed([{"prompt": long_prompt(tokens=3900)}], 1, token_ms) as [stream]:
        wait_until(lambda: stream.texts)
    assert stream.arrivals_s[0] - stream.started_s > STALL_S + 3
    assert stream.heartbeats >= 3
    assert [target["id"] for target in cluster.ready()] == [target["id"] for target in before]


@pytest.mark.parametrize("fault", ["dies", "hangs"])
def test_streams_go_on_without_their_draft_and_speculate_again(cluster, disturbed, fault):
    [old] = cluster.ready("draft")
    with disturbed(LONG) as streams:
        all_go_on(streams)
        if fault == "dies":
            os.kill(old["pid"], signal.SIGKILL)
        else:
            cluster.cues.hang(old["pid"])
        all_go_on(streams)
        assert fault == "dies" or alive(old["pid"])  # nobody waited for the watchdog
        wait_until(lambda: not alive(old["pid"]) and cluster.total("generated_tokens", "draft"))
        accepted = cluster.total("accepted_prediction_tokens")
        wait_until(lambda: cluster.total("accepted_prediction_tokens") > accepted + 30)
        all_go_on(streams)


def test_the_router_dies_unnoticed_by_streams_and_comes_back_knowing_the_caches(cluster, disturbed):
    known = {"prompt": long_prompt(first=60), "max_tokens": 1, "cache_salt": "known"}
    holder = cluster.stream(**known).wait().replica
    with disturbed(LONG) as streams:
        all_go_on(streams)
        prompt_tokens = cluster.total("prompt_tokens")
        [router] = cluster.actors("Router")
        router.suspend()
        newcomer = cluster.stream(max_tokens=1)
        all_go_on(streams)
        assert not newcomer.texts
        router.kill()
        assert newcomer.wait().done
    cluster.wait_ready(targets=2, drafts=1)
    cluster.wait_idle()
    # No stream was read a second time.
    assert cluster.total("prompt_tokens") == prompt_tokens + newcomer.usage["prompt_tokens"]
    again = cluster.stream(**known).wait()
    assert again.replica == holder
    assert again.usage["prompt_tokens_details"]["cached_tokens"] == 1999


def test_counters_outlast_a_target_and_start_again_with_the_router(cluster, disturbed):
    def scrape():
        return Scrape(cluster.server.get("/metrics"))

    def grown(name, **labels):
        return scrape()(name, **labels) - before(name, **labels)

    with disturbed(LONG[:1]) as [stream]:
        all_go_on([stream])
        before = scrape()
        os.kill(
            next(t["pid"] for t in cluster.ready() if t["id"] == stream.replica), signal.SIGKILL
        )
        wait_until(lambda: grown("failovers_total", cause="lost") == 1)
    wait_until(lambda: grown("replica_losses_total", role="target") == 1)
    after = scrape().counters()
    assert all(after[series] >= value for series, value in before.counters().items())
    events = cluster.server.get("/dashboard/data").json()["events"]
    assert {"failover", "lost"} <= {e["kind"] for e in events if e["replica"] == stream.replica}
    line = f"id={stream.headers['x-request-id']} .* generated_tokens=250 .* failovers=1 "
    wait_until(lambda: re.search(line, cluster.server.output))

    cluster.at_rest(targets=2, drafts=1).actors("Router")[0].kill()
    started = "router_start_time_seconds"
    wait_until(lambda: (now := scrape())("router_up") and now(started) > before(started))
    cluster.wait_ready(targets=2, drafts=1)
    assert not any(scrape().counters().values())
    tokens = cluster.stream().wait().usage["completion_tokens"]
    wait_until(lambda: scrape()("generation_tokens_total") == tokens, 30)


@pytest.mark.parametrize(("token", "choices"), [(CRASH_IN_PREFILL, 1), (CRASH_IN_DECODE, 4)])
def test_a_poisoned_request_fails_alone(cluster, disturbed, token, choices):
    # Two are in mid-stream, and four are in a prefill that they never finish before a crash.
    mates = [*LONG[:2], *({"prompt": long_prompt(first, 1500)} for first in range(40, 44))]
    with disturbed(mates, token_ms=1) as streams:
        wait_until(lambda: cluster.total("running") == len(mates))
        poisoned = cluster.stream(prompt=[token], n=choices)
        wait_until(lambda: (cluster.cues.folder / "crashes").exists())
        assert not all(stream.ended_s for stream in streams)
        wait_until(lambda: len((cluster.cues.folder / "crashes").read_text().split()) >= 2)
    poisoned.wait()
    assert "crashed every replica that ran it" in poisoned.error["message"]
    assert not poisoned.done
    assert not poisoned.finishes
    crashes = cluster.cues.take_crashes()
    assert max(crashes[:2]) > choices
    assert crashes[2:] == [1, 1]
