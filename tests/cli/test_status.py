import json
import re
from types import SimpleNamespace

import pytest

from caravan.cli import status
from caravan.cluster.gateway import UnavailableError
from caravan.cluster.status import ClusterStatus, PoolStatus, ReplicaStatus, StartFailure
from caravan.config.errors import validate
from caravan.server.app import create_app
from caravan.server.monitoring.health import health_of
from tests.support.api import listening
from tests.support.staged_status import line_status, prefill_status


@pytest.fixture
def target(gateway):
    target = ReplicaStatus(
        *("t0", "target", "small", "box\x1b[2J", 1, "CUDA0"),
        parallel=8,
        running=3,
        waiting=1,
        kv_total_cells=1000,
        kv_used_cells=250,
        kv_cached_cells=500,
        prompt_tokens=200,
        cached_tokens=20,
        accepted_prediction_tokens=30,
        rejected_prediction_tokens=10,
        gamma=2.5,
    )
    draft = ReplicaStatus("d0", "draft", "small", "ab" * 28, 2, "CPU")
    gateway.cluster = ClusterStatus([draft, target], {"small": 2}, queue_wait_ms={"small": 1500})
    return target


def test_the_table(caravan, url, target):
    ended = caravan("status", "--url", url)
    summary, _, model, headings, first, second, _, queue = ended.out.splitlines()
    assert summary == f"{url} is healthy: 1 target and 1 draft on 2 nodes; 3 running, 3 waiting"
    assert dict(zip(re.split("  +", headings), first.split(), strict=True)) == {
        "REPLICA": "t0",
        "NODE": r"box\x1b[2J",
        "DEVICE": "CUDA0",
        "STATE": "ready",
        "RUN": "3/8",
        "WAIT": "1",
        "KV USED": "25%",
        "CACHED": "50%",
        "HITS": "10%",
        "ACCEPTED": "75%",
        "GAMMA": "2.5",
    }
    assert (model, second.split()[:2]) == ("small", ["d0", "abababab"])
    assert queue == "small: 2 requests in the router's queue, the oldest for 1.5 s"
    assert ended.status == 0


def test_encoders_count_files_and_their_failure_does_not_fail_it(caravan, url, gateway, target):
    work = {"encoded_files": 3, "cached_files": 1, "encode_ms": 1500, "ram_cache_bytes": 7_000_000}
    encoder = ReplicaStatus("e0", "encoder", "small", "ab" * 28, 3, "CPU", waiting=4, **work)
    gateway.cluster.replicas.append(encoder)
    target.awaiting_media = 2
    gateway.cluster.failures = [StartFailure("encoder", "small", "no memory")]
    ended = caravan("status", "--url", url)
    assert "degraded: 1 target, 1 draft and 1 encoder on 2 nodes; 3 running, 3 waiting" in ended.out
    assert re.search(r"^e0 +abababab +CPU +ready +0 +4 +- +- +25% +- +-$", ended.out, re.MULTILINE)
    assert (
        "e0: 3 files encoded, in 0.50 s each; 1 served from its cache, which holds 7" in ended.out
    )
    assert "t0: 2 sequences waiting for an encoder" in ended.out
    assert "small: an encoder cannot start (1 attempt): no memory" in ended.out
    assert ended.status == 0


def test_a_line_has_a_table_and_prefill_is_counted_apart(caravan, url, gateway):
    gateway.cluster = ClusterStatus([prefill_status(), line_status()], {})
    out = caravan("status", "--url", url).out
    assert "1 target, 1 prefill replica and 0 drafts on 2 nodes; 2 running, 0 waiting" in out
    stages = out.partition("The stages of line-0\n")[2].splitlines()[1:4]
    assert [" ".join(row.split()) for row in stages] == [
        "1 far CUDA0 0-19 200 MB 60%",
        "2 near cpu 20-29 100 MB 30%",
        "links - - - - 10%",
    ]
    assert "reader: only prefills, and has handed over 5 prompts" in out
    assert "line-0: has taken over 4 prompts and 9,000 tokens; 1 hand-over failed" in out


def test_a_prefill_pool_neither_serves_a_model_nor_stops_it(caravan, url, gateway):
    reading = PoolStatus("r", "target", "small", 0, 1, 1, prefills_only=True)
    gateway.cluster = ClusterStatus([prefill_status()], {}, scaling=[reading])
    assert caravan("status", "--url", url).status == 1

    failure = StartFailure("target", "small", "no memory", prefills_only=True)
    asleep = PoolStatus("p", "target", "small", 0, 1, 0)
    gateway.cluster = ClusterStatus([], {}, [failure], scaling=[asleep, reading])
    ended = caravan("status", "--url", url)
    assert "small: a prefill replica cannot start" in ended.out
    assert ended.status == 0


def test_a_model_that_cannot_serve_fails_the_command(caravan, url, gateway):
    gateway.cluster = ClusterStatus([], {}, [StartFailure("target", "small", "no\nmemory\a", 3)])
    ended = caravan("status", "--url", url)
    assert "is not ready" in ended.out
    assert r"small: a target cannot start (3 attempts): no memory\x07" in ended.out
    assert ended.status == 1
    assert json.loads(caravan("status", "--json", "--url", url).out)["failures"][0]["attempts"] == 3


@pytest.mark.parametrize(
    ("failing", "exit_status", "state"),
    [([], 0, "asleep"), (["draft"], 0, "asleep"), (["target"], 1, "down")],
)
def test_a_sleeping_model_fails_it_only_if_it_cannot_wake(
    caravan, url, gateway, failing, exit_status, state
):
    failures = [StartFailure(role, "small", "no memory") for role in failing]
    pool = PoolStatus("p", "target", "small", 0, 1, 0)
    gateway.cluster = ClusterStatus([], {}, failures, scaling=[pool])
    for flags in ([], ["--json"]):
        assert caravan("status", "--url", url, *flags).status == exit_status
    assert health_of("small", gateway.cluster, None).state == state


def test_a_failing_replica_beside_a_ready_one_does_not_fail_it(caravan, url, gateway, target):
    gateway.cluster.failures = [StartFailure("target", "small", "no memory")]
    ended = caravan("status", "--url", url)
    assert (ended.status, f"{url} is degraded" in ended.out) == (0, True)


def test_a_missing_replica_is_not_healthy(caravan, models, gateway, target):
    config = validate({"models": [{"model": "m.gguf", "name": "small", "replicas": 2}]})
    with listening(create_app(models, gateway, config=config)) as url:
        ended = caravan("status", "--url", url)
    assert f"{url} is degraded" in ended.out
    assert "small: 1 of 2 targets ready" in ended.out
    assert ended.status == 0


def test_something_else_at_the_address(caravan, url):
    assert "is not a Caravan server" in caravan("status", "--url", f"{url}/elsewhere").err


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_watching_outlasts_an_outage(caravan, url, gateway, target, monkeypatch, flags):
    clock_s = 0

    async def away():
        raise UnavailableError("the router does not answer")

    def sleep(period_s):
        nonlocal clock_s
        clock_s += period_s
        target.generated_tokens += 120
        if clock_s == 4:
            gateway.status = away
        else:
            vars(gateway).pop("status", None)
        if clock_s == 12:
            raise KeyboardInterrupt

    time = SimpleNamespace(sleep=sleep, monotonic=lambda: clock_s, strftime=lambda _: "now")
    monkeypatch.setattr(status, "time", time)
    ended = caravan("status", "--watch", 4, "--url", url, *flags)
    assert ended.status == 0
    assert "the router does not answer" in ended.out
    if flags:
        first, _, last = map(json.loads, ended.out.splitlines())
        assert [frame["replicas"][1]["generated_tokens"] for frame in (first, last)] == [0, 240]
    else:
        assert [line.split()[-1] for line in ended.out.splitlines() if line.startswith("t0 ")] == [
            "-",
            "30",
        ]
