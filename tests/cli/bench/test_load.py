import asyncio
from itertools import islice

import numpy as np
import pytest

from caravan.cli.bench.load import arrival_times_s, run_workload
from caravan.cli.bench.summary import summarize
from caravan.cli.bench.workloads import Conversation, Interruption, Objective, RunSettings, Workload

HELLO = Conversation("Be brief.", ("Say hello.",), max_tokens=8)
THREE_TURNS = Conversation("a b", ("c d e", "f", "g"), max_tokens=8)
TEXT = b'data: {"choices": [{"delta": {"content": "hi"}}]}\n\n'
FINISH = b'data: {"choices": [{"finish_reason": "stop"}]}\n\n'
USAGE = b'data: {"usage": {"prompt_tokens": 4, "completion_tokens": 1}}\n\n'


def play(server, *conversations, clients=1, timeout_s=30, **options):
    workload = Workload(conversations, clients, **options)
    return asyncio.run(run_workload([server.url], workload, RunSettings(timeout_s=timeout_s)))


def test_tokens_are_counted_from_usage_and_only_text_is_timed(server):
    (reply,) = play(server, HELLO)
    assert (reply.text, reply.prompt_tokens, reply.completion_tokens) == ("one two three", 4, 3)
    assert len(reply.arrivals_s) == 2
    assert reply.sent_s < reply.arrivals_s[0] <= reply.arrivals_s[1] <= reply.ended_s


def test_no_sampling_setting_is_left_to_the_server(server):
    play(server, HELLO)
    (body,) = server.bodies
    assert body["model"] == "fake"
    assert body.keys() >= {"temperature", "top_k", "top_p", "min_p", "seed", "max_tokens"}
    assert body.keys() >= {"repeat_penalty", "presence_penalty", "frequency_penalty"}


def test_drafts_are_read_in_both_dialects(start_server):
    openai, llama = start_server(), start_server()
    counts = {"accepted_prediction_tokens": 2, "rejected_prediction_tokens": 5}
    openai.usage = {"completion_tokens_details": counts}
    llama.beside_usage = {"timings": {"draft_n": 7, "draft_n_accepted": 2}}
    for server in (openai, llama):
        (reply,) = play(server, HELLO)
        assert (reply.drafted_tokens, reply.accepted_tokens) == (7, 2)


def test_a_turn_carries_the_history_and_knows_what_was_reusable(server):
    server.usage = {"prompt_tokens_details": {"cached_tokens": 3}}
    replies = play(server, THREE_TURNS)
    said = [message["content"] for message in server.bodies[-1]["messages"]]
    assert said == ["a b", "c d e", "one two three", "f", "one two three", "g"]
    assert [reply.reusable_tokens for reply in replies] == [0, 5 + 2, 9 + 2]
    summary = summarize(replies, Objective())
    assert summary.cached_share == 9 / (5 + 9 + 13)
    assert summary.reusable_cached_share == 6 / 18


def test_requests_go_round_the_urls(start_server):
    first, second = start_server(), start_server()
    asyncio.run(run_workload([first.url, second.url], Workload((THREE_TURNS,), 1), RunSettings()))
    assert [len(body["messages"]) for body in first.bodies] == [2, 6]
    assert [len(body["messages"]) for body in second.bodies] == [4]


@pytest.mark.parametrize("clients", [3, 110])
def test_a_closed_loop_keeps_exactly_its_clients_in_flight(server, clients):
    server.gather = clients
    replies = play(server, *[HELLO] * (2 * clients), clients=clients)
    assert [reply.error for reply in replies] == [None] * (2 * clients)
    assert server.most_running == clients


def test_poisson_arrivals_do_not_wait_for_replies(server):
    server.gather = 12
    replies = play(server, *[HELLO] * 12, arrivals_per_s=500)
    assert [reply.error for reply in replies] == [None] * 12


def test_poisson_gaps_are_exponential():
    gaps_s = np.diff(list(islice(arrival_times_s(4, seed=1), 20_000)))
    assert gaps_s.mean() == pytest.approx(0.25, rel=0.03)
    assert np.median(gaps_s) == pytest.approx(0.25 * np.log(2), rel=0.03)


def test_an_interruption_arrives_in_the_middle_of_a_stream(server):
    server.hold_first = True
    replies = play(server, HELLO, interruptions=(Interruption(10, HELLO),))
    stream, interruption = sorted(replies, key=lambda reply: reply.sent_s)
    assert stream.error is None
    assert stream.arrivals_s[1] < interruption.sent_s < stream.ended_s


def test_an_interruption_is_sent_even_when_the_streams_end_early(server):
    assert len(play(server, HELLO, interruptions=(Interruption(10_000, HELLO),))) == 2


def test_a_stream_may_have_comments_crlf_and_characters_split_over_packets(server):
    stream = b": ping\n\n" + TEXT.replace(b"hi", "né".encode()) + FINISH + USAGE
    server.raw = stream.replace(b"\n", b"\r\n").replace(b"data: ", b"data:")
    (reply,) = play(server, HELLO)
    assert (reply.error, reply.text, reply.completion_tokens) == (None, "né", 1)


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        (TEXT, "without a finish_reason"),
        (TEXT + FINISH, "no usage"),
        (TEXT + b'data: {"error": {"message": "cache full"}}\n\n', "cache full"),
        (b"error: cache full\n\n", "cache full"),
        (b"data: {broken\n\n", "unreadable"),
    ],
)
def test_a_broken_stream_is_a_failure_and_ends_its_conversation(server, stream, cause):
    server.raw = stream
    (reply,) = play(server, THREE_TURNS)
    assert cause in reply.error


def test_a_refusal_and_a_silence_are_failures(start_server):
    refusing, silent = start_server(), start_server()
    refusing.status, silent.gather = 503, 2
    assert play(refusing, HELLO)[0].error == "HTTP 503: no room"
    settings = RunSettings(model="fake", timeout_s=0.05)
    (reply,) = asyncio.run(run_workload([silent.url], Workload((HELLO,), 1), settings))
    assert reply.error == "timed out"


@pytest.mark.parametrize(
    ("text", "fails"), [('{"city": "Lyon"}', False), ('{"city": "Ly', True), ("{}", True)]
)
def test_an_extraction_must_be_whole(server, text, fails):
    server.pieces = [text]
    (reply,) = play(server, Conversation("Extract.", ("Lyon",), 8, schema={"required": ["city"]}))
    assert (reply.error is not None) == fails
    assert server.bodies[0]["response_format"]["json_schema"]["schema"] == {"required": ["city"]}
