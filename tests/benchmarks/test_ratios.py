from dataclasses import replace

from benchmarks.ratios import best_peer, compare_runs
from caravan.cli.bench.client import TimedReply
from caravan.cli.bench.summary import summarize
from caravan.cli.bench.workloads import Objective


def repeats(*values, failures=0):
    run = replace(summarize([TimedReply(0, 1)], Objective()), failures=failures)
    return {
        repeat: replace(run, tokens_per_s=value, inter_token_p99_ms=value)
        for repeat, value in enumerate(values)
        if value is not None
    }


def test_the_best_peer_is_the_quickest_that_served_every_request():
    runs = {
        "caravan": repeats(99),
        "llama-low": repeats(10),
        "llama-high": repeats(20),
        "llama-failing": repeats(50, failures=1),
        "llama-absent": {},
    }
    assert best_peer(runs, "tokens_per_s", "llama") == "llama-high"
    assert best_peer(runs, "inter_token_p99_ms", "llama") == "llama-low"
    assert best_peer(runs, "tokens_per_s", "ik") is None


def test_ratios_pair_the_runs_that_had_the_same_prompts():
    runs = {"caravan": repeats(None, 30, 40, 90), "llama": repeats(1, 10, 40, 45)}
    last_line = compare_runs(runs, ["tokens_per_s"]).splitlines()[-1]
    assert " ".join(last_line.split()) == "caravan / llama 2.00x (1.00x to 3.00x)"
