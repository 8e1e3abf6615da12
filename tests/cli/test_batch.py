import asyncio
import json
import signal
import socket
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import openai
import pytest

from caravan.cli.batch import runner
from caravan.cli.batch.results import Results
from caravan.cluster.gateway import UnavailableError
from caravan.cluster.status import ClusterStatus, ReplicaStatus
from caravan.deploy.sdk import connection
from tests.support.server import CARAVAN, wait_until


def line(number, **changes):
    request = {"custom_id": f"r{number}", "method": "POST", "url": "/v1/completions"}
    return json.dumps(request | {"body": {"prompt": f"né {number}"}} | changes, ensure_ascii=False)


def lines(count):
    return "".join(f"{line(number)}\n" for number in range(count))


def read(file):
    return [json.loads(text) for text in file.read_text().splitlines()]


def assert_answered_once(output, count):
    texts = [(r["custom_id"], r["response"]["body"]["choices"][0]["text"]) for r in read(output)]
    assert sorted(texts) == sorted((f"r{number}", f"né {number}") for number in range(count))


@pytest.fixture(autouse=True)
def echo(gateway, monkeypatch):
    gateway.reply = lambda sequence: sequence.prompt
    monkeypatch.setattr(runner, "FIRST_BACKOFF_S", 0.01)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(caravan, url, tmp_path, output):
    def run(content, *flags):
        file = tmp_path / "in.jsonl"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return caravan("batch", file, output, "--url", url, *flags)

    return run


def test_results_are_in_openais_format(batch, output, gateway):
    gateway.reply = "a\u2028b"
    chat = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Hi"}]}
    ended = batch(line(0, url="/v1/chat/completions", body=chat), "--json")
    [result] = read(output)
    assert result.keys() == {"id", "custom_id", "response", "error"}
    assert result["id"].startswith("batch_req_")
    assert (result["custom_id"], result["error"]) == ("r0", None)
    assert result["response"]["status_code"] == 200
    assert result["response"]["request_id"].startswith("req_")
    reply = openai.types.chat.ChatCompletion.model_validate(result["response"]["body"])
    assert reply.choices[0].message.content == "a\u2028b"
    assert json.loads(ended.out)["completion_tokens"] == reply.usage.completion_tokens
    assert (ended.status, "1/1" in ended.err) == (0, True)


@pytest.mark.parametrize(
    "content",
    [
        lines(3).encode("utf-8-sig"),
        lines(3).encode("utf-16"),
        lines(3).replace("\n", "\r\n"),
        lines(3).replace("\n", "\r"),
        lines(3).replace("\n", " \t\n\n\ufeff").rstrip() + "\x1a",
        lines(3).replace("custom_id", "Custom-ID").replace("POST", "post"),
        lines(3).replace('"method": "POST", ', "").replace("/v1", ""),
        lines(3).replace('{"prompt"', '{"max_tokens": "99", "n": 1.0, "prompt"'),
    ],
    ids=range(8),
)
def test_ordinary_files_read_as_the_clean_one(batch, output, content):
    assert batch(content).status == 0
    assert_answered_once(output, 3)


def test_standard_input(caravan, url, output):
    assert caravan("batch", "-", output, "--url", url, piped=lines(3).encode()).status == 0
    assert_answered_once(output, 3)


def test_bad_lines_are_reported_by_number_and_the_rest_run(batch, output):
    faults = {
        line(7)[:-4]: "is not JSON: Unterminated string starting at column",
        line(7).replace("custom_id", "custom"): "unknown key 'custom'; did you mean custom_id?",
        line(7, body=None): "body is required",
        line(0): "custom_id 'r0' is also on line 1",
        line(7, custom_id=""): "custom_id should be",
        line(7, method="GET"): "method should be POST",
        line(7, url="/v1/embedding"): "url '/v1/embedding' cannot be batched; did you mean /v1/e",
        line(7, body={"stream": True}): "body.stream cannot be true",
        line(7, body="Hi"): "body should be a JSON object",
        line(7, body={"top_p": float("nan")}): "is not JSON, which has no NaN",
        "# a note": "is not JSON: a batch file has no comments",
        line(7).replace("é", "\udce9"): "is not UTF-8",
        line(7, body={"prompt": "a" * (16 << 20)}): "is over the limit of 16 MB",
        "[" * 100_000: "is not JSON",
        "[1]": "should be one JSON object",
    }
    ended = batch("\n".join([line(0), "", *faults, line(1)]).encode(errors="surrogateescape"))
    for number, message in enumerate(faults.values(), 3):
        assert f"in.jsonl:{number}: {message}" in ended.err
    assert ended.status == 1
    assert_answered_once(output, 2)


def test_failures_go_to_their_own_file_and_only_they_are_tried_again(batch, output, gateway):
    ended = batch(lines(2) + line(2, body={"prompt": "x", "top_p": 7}))
    assert ended.status == 1
    assert "in.jsonl:3: HTTP 400: top_p" in ended.err
    [failure] = read(errors := output.with_name("out.errors.jsonl"))
    assert (failure["custom_id"], failure["response"]["status_code"]) == ("r2", 400)
    assert batch(lines(3)).status == 0
    assert (len(gateway.runs), errors.exists()) == (3, False)
    assert_answered_once(output, 3)


def test_a_server_error_is_tried_three_times(batch, gateway):
    gateway.fail_after = 0
    assert "in.jsonl:1: HTTP 500" in batch(lines(1)).err
    assert len(gateway.runs) == 3


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_resumes(batch, url, output, gateway, tmp_path, stop):
    def reply(sequence):
        if len(gateway.runs) > 20:
            gateway.hold_after = 1
        return sequence.prompt

    gateway.reply = reply
    (tmp_path / "in.jsonl").write_text(lines(40))
    process = subprocess.Popen(
        [CARAVAN, "batch", tmp_path / "in.jsonl", output, "--url", url, "--concurrency", "4"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        wait_until(lambda: gateway.hold_after, 60)
        process.send_signal(stop)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    finally:
        process.kill()
    wait_until(lambda: all(run.closed for run in gateway.runs), 60)
    kept = output.read_bytes()
    assert 0 < (done := kept.count(b"\n")) < 40
    gateway.reset()
    gateway.reply = lambda sequence: sequence.prompt
    assert json.loads(batch(lines(40), "--json").out)["resumed"] == done
    assert len(gateway.runs) == 40 - done
    assert output.read_bytes().startswith(kept)
    assert_answered_once(output, 40)


def test_the_last_line_may_be_torn_anywhere(batch, output, gateway):
    batch(lines(2))
    whole = output.read_bytes()
    start = whole.index(b"\n") + 1
    for end in [*range(start, start + 24), *range(len(whole) - 24, len(whole) - 1)]:
        output.write_bytes(whole[:end] + b"\0" * (end % 2))
        with Results(output):
            assert output.read_bytes() == whole[:start]
    for end, runs in ((-20, 3), (-1, 3)):  # the second lacks only its newline
        output.write_bytes(whole[:end])
        assert batch(lines(2)).status == 0
        assert len(gateway.runs) == runs
        assert_answered_once(output, 2)


def test_other_files_are_never_harmed(batch, caravan, url, output, tmp_path):
    for notes in ("my notes", "my notes\n", line(0)):
        output.write_text(notes)
        assert "out.jsonl:1 is not a result" in batch(lines(1)).err
        assert output.read_text() == notes
    assert "is the input" in caravan("batch", output, output, "--url", url).err
    output.unlink()
    (tmp_path / "out.errors.jsonl").write_text("my notes")
    assert "is in the way" in batch(lines(1)).err
    assert (tmp_path / "out.errors.jsonl").read_text() == "my notes"
    with Results(output):
        assert "another `caravan batch` is writing" in batch(lines(1)).err


def test_a_result_is_not_taken_for_a_changed_request(batch):
    batch(lines(1))
    ended = batch("\n" + line(0, body={"prompt": "other"}))
    assert "out.jsonl:1 answers another request than the one now on line 2" in ended.err


def test_it_keeps_twice_the_clusters_capacity_under_way(batch, output, gateway, monkeypatch):
    def targets(count):
        target = ReplicaStatus("t", "target", "small", "node", 1, "CPU", parallel=20)
        return ClusterStatus([target] * count, {})

    def grow():
        try:
            wait_until(lambda: len(gateway.runs) == 40, 60)
            gateway.cluster = targets(2)
            wait_until(lambda: len(gateway.runs) == 80, 60)
        finally:
            gateway.release()

    monkeypatch.setattr(runner, "_PROBE_PERIOD_S", 0.05)
    gateway.cluster, gateway.hold_after = targets(1), 0
    with ThreadPoolExecutor() as threads:
        growing = threads.submit(grow)
        batch(lines(100))
        growing.result()
    assert_answered_once(output, 100)


def test_prompts_that_begin_alike_go_together(batch, output):
    bodies = [{"prompt": f"{'ab'[n % 2]} " * 200 + str(n), "max_tokens": 1} for n in range(4)]
    batch("\n".join(line(n, body=body) for n, body in enumerate(bodies)), "--concurrency", 1)
    assert [result["custom_id"] for result in read(output)] == ["r0", "r2", "r1", "r3"]


def test_a_rate_limit_is_waited_out_and_a_wrong_key_is_not(batch, guarded_url, output, gateway):
    assert "refuses the API key" in batch(lines(3), "--url", guarded_url, "--api-key", "no").err
    gateway.hold_after = 0
    threading.Timer(0.5, gateway.release).start()
    assert batch(lines(3), "--url", guarded_url, "--api-key", "sk-right").status == 0
    assert_answered_once(output, 3)


def test_an_outage_is_waited_out_but_not_for_ever(batch, output, gateway, monkeypatch):
    gateway.refusal = UnavailableError("no replica", retry_after_s=0)
    with monkeypatch.context() as patch:
        patch.setattr(runner, "PATIENCE_S", 0.05)
        ended = batch(lines(2))
    assert ended.status == 1
    assert "has not served for 0.05 s: no replica" in ended.err
    assert "The same command resumes" in ended.err

    tries, start = Counter(), gateway.start

    def refuse_thrice(model, sequences, files):
        tries[key := tuple(sequences[0].prompt)] += 1
        if tries[key] <= 3:
            raise UnavailableError("no replica", retry_after_s=0)
        return start(model, sequences, files)

    gateway.refusal = None
    monkeypatch.setattr(gateway, "start", refuse_thrice)
    assert batch(lines(2)).status == 0
    assert_answered_once(output, 2)


def test_a_slow_request_is_waited_for_and_a_silent_server_is_not(
    batch, output, gateway, monkeypatch
):
    """Each probe moves the clock on by a minute."""
    clock = SimpleNamespace(skipped_s=0, monotonic=lambda: time.monotonic() + clock.skipped_s)
    monkeypatch.setattr(runner, "time", clock)
    monkeypatch.setattr(runner, "_PROBE_PERIOD_S", 0.01)

    async def refusing():
        clock.skipped_s += 60
        if clock.skipped_s > 3 * runner.PATIENCE_S:
            gateway.release()
        raise UnavailableError("a refusal is an answer too")

    async def silent():
        clock.skipped_s += 60
        while gateway.hold_after is not None:
            await asyncio.sleep(0.005)
        return ClusterStatus([], {})

    async def first_answers():  # /v1/models, with which a run begins
        gateway.status = then
        return ClusterStatus([], {})

    then, gateway.hold_after = refusing, -1
    monkeypatch.setattr(gateway, "status", first_answers)
    assert batch(lines(1)).status == 0

    then, gateway.hold_after, gateway.status = silent, -1, first_answers
    monkeypatch.setattr(runner, "_PROBE_TIMEOUT_S", 0.05)
    try:
        ended = batch(lines(2), "--concurrency", 1)
    finally:
        gateway.release()
    assert ended.status == 1
    assert "has not served for 120 s: it does not answer" in ended.err
    assert_answered_once(output, 1)


def test_every_connection_would_notice_a_dead_machine(batch, monkeypatch):
    idle_s, notice = {}, connection.notice_dead_peer
    option = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE

    def note(module, held):
        notice(held)
        if held.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE):
            idle_s[module] = held.getsockopt(socket.IPPROTO_TCP, option)

    for module in (runner, connection):
        monkeypatch.setattr(module, "notice_dead_peer", partial(note, module))
    assert batch(lines(1)).status == 0
    assert idle_s == {runner: 30, connection: 30}


def test_patience_starts_again_when_another_request_is_served(batch, output, gateway, monkeypatch):
    """One request is refused before the other is served, and again long after."""
    start, read, tries, late_tries = gateway.start, runner._read, Counter(), Counter()

    def refuse(model, sequences, files):
        tries[key := tuple(sequences[0].prompt)] += 1
        late_tries[key] += bool(clock.skipped_s)
        first = next(iter(tries))
        waits_for = late_tries if key == first else tries
        if waits_for[first] < 2:
            raise UnavailableError("waited too long", retry_after_s=0)
        return start(model, sequences, files)

    def read_and_skip(*answer):
        # On the client's side, so that no refusal can come between the answer and the skip.
        clock.skipped_s = 2 * runner.PATIENCE_S
        return read(*answer)

    clock = SimpleNamespace(skipped_s=0, monotonic=lambda: time.monotonic() + clock.skipped_s)
    monkeypatch.setattr(runner, "time", clock)
    monkeypatch.setattr(runner, "_read", read_and_skip)
    monkeypatch.setattr(gateway, "start", refuse)
    assert batch(lines(2)).status == 0
    assert_answered_once(output, 2)
