from xml.etree import ElementTree

import pytest

from caravan.cli.bench.client import TimedReply
from caravan.cli.bench.report import plot, table
from caravan.cli.bench.summary import summarize
from caravan.cli.bench.workloads import Objective


def reply(sent_s, *arrivals_s, tokens=None, **fields):
    tokens = tokens or len(arrivals_s)
    return TimedReply(sent_s, arrivals_s[-1], list(arrivals_s), completion_tokens=tokens, **fields)


def test_one_stream_leaves_prefill_out_of_its_decode_rate():
    summary = summarize([reply(10, 12, 12.5, 13), reply(13, 17, 17.5, 18)], Objective())
    assert summary.duration_s == 8
    assert summary.tokens_per_s == 6 / 8
    assert summary.requests_per_s == 2 / 8
    assert summary.decode_tokens_per_s == 2
    assert summary.first_token_median_ms == 3000
    assert summary.first_token_p99_ms == pytest.approx(3980)
    assert summary.inter_token_median_ms == 500


def test_time_in_which_streams_overlap_counts_once():
    replies = [reply(0, 1, 3, 5), reply(0, 2, 3), reply(0, 4, 6)]
    assert summarize(replies, Objective()).decode_tokens_per_s == 4 / 5


def test_a_burst_scores_the_same_in_one_chunk_as_in_several():
    packed, apart = reply(0, 1, 2, 3, tokens=7), reply(0, 1, 2, 2, 2, 3, 3, 3)
    assert summarize([packed], Objective()) == summarize([apart], Objective())


def test_a_stall_shows_in_the_p99_and_not_in_the_median():
    arrivals_s = [1 + 0.01 * n + 4 * (n // 40) for n in range(101)]
    summary = summarize([reply(0, *arrivals_s)], Objective())
    assert summary.inter_token_median_ms == pytest.approx(10)
    assert summary.inter_token_p99_ms == pytest.approx(4010)


def test_goodput_needs_both_limits():
    good, late, slow = reply(0, 1, 1.5, 2), reply(0, 3, 3.5, 4), reply(0, 1, 2, 3)
    summary = summarize([good, late, slow], Objective(first_token_ms=2000, inter_token_ms=500))
    assert summary.goodput_per_s == 1 / 4


def test_a_failure_costs_its_time_and_earns_nothing():
    summary = summarize([reply(0, 0.5, 0.6), reply(0, 2, 3, 4, error="cut")], Objective())
    assert (summary.requests, summary.failures, summary.errors) == (2, 1, {"cut": 1})
    assert (summary.tokens_per_s, summary.requests_per_s) == (2 / 4, 1 / 4)
    assert (summary.goodput_per_s, summary.first_token_median_ms) == (1 / 4, 500)


def test_a_server_that_does_not_report_its_cache_is_not_scored_zero():
    summary = summarize([reply(0, 1, prompt_tokens=9, reusable_tokens=5)], Objective())
    assert (summary.cached_share, summary.reusable_cached_share) == (None, None)


def test_a_run_of_failures_can_be_reported():
    summaries = {"<a&b>": summarize([TimedReply(0, 1, error="HTTP 500")], Objective())}
    assert "<a&b>: 1 failed: 'HTTP 500'" in table(summaries)
    assert "<a&b>" in ElementTree.fromstring(plot({"chat": summaries})).itertext()


def test_bars_are_in_proportion():
    runs = {"fast": reply(0, 1, 2), "slow": reply(0, 2, 4)}
    svg = plot({"chat": {name: summarize([run], Objective()) for name, run in runs.items()}})
    _, fast, slow, *_ = ElementTree.fromstring(svg).iterfind("{*}rect")
    assert int(fast.get("width")) == 2 * int(slow.get("width")) > 0
