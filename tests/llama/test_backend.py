"""The engine on real llama.cpp, with tiny models of every kind of memory."""

import numpy as np
import pytest

from caravan import BatchEntry, BatchKind, Context
from caravan.cluster.backend import Branch
from caravan.cluster.engine.embedding import EmbeddingEngine
from caravan.cluster.kv.prefixes import Prefix
from caravan.cluster.messages import Sequence
from caravan.cluster.sampling.settings import Sampling
from caravan.cluster.specs import EngineSpec
from caravan.cluster.speculation.draft_engine import DraftEngine
from caravan.llama.backend import LlamaBackend
from caravan.llama.errors import ContextFullError, OptionError
from tests.support.drafting import link_engine
from tests.support.scripted import Clock, Harness
from tests.support.tiny_models import UNSHARED_KINDS, write_tiny_model

KINDS = ["attention", "window", "hybrid", "recurrent"]
TOLERANCE = 0.15  # of a logit or a logprob, between batch shapes
TEXT = np.random.default_rng(0).integers(10, 250, 2000).tolist()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    kinds = [*KINDS, *UNSHARED_KINDS]
    for kind in kinds:
        write_tiny_model(folder / f"{kind}.gguf", kind)
    return {kind: str(folder / f"{kind}.gguf") for kind in kinds}


class Backend(LlamaBackend):
    """With a clock that only decodes move, so that every run makes the same choices."""

    def __init__(self, path, step_ms=10.0, drafts=False, task="generate", **sizes):
        sizes = {"kv_cells": 512, "parallel": 4} | sizes
        spec = EngineSpec(id="t", router="r", model="m", path=path, threads=1, **sizes)
        super().__init__(spec, task, "draft" if drafts else "target")
        self.clock, self._step_ms = Clock(), step_ms
        self.decoded_tokens = 0

    def decode(self, entries, meanwhile=None):
        self.decoded_tokens += (n_tokens := sum(entry.n_tokens for entry in entries))
        self.clock.now_ms += self._step_ms * (1 + 0.02 * n_tokens)
        return super().decode(entries, meanwhile)


def request(name, prompt, max_tokens=12):
    sampling = Sampling(seed=len(name))
    return Sequence(name, prompt, max_tokens, sampling, ignore_eos=True, logprobs=0)


def run_checked(harness, *requests):
    outputs = harness.run(*requests)
    assert list(map(len, outputs)) == [each.max_tokens for each in requests]
    check_logprobs(harness, requests)
    return outputs


def check_logprobs(harness, requests):
    """Every token's logprob must be that of a cold context that reads the same tokens."""
    with Context(harness.backend.model, n_threads=1) as cold:
        for each in requests:
            cold.clear()
            expected, unread = [], each.prompt
            for token in harness.outputs[each.id]:
                logits = cold.decode(unread).astype(np.float64)
                expected.append(logits[token] - np.logaddexp.reduce(logits))
                unread = [token]
            ours = [lp.value for event in harness.events[each.id] for lp in event.logprobs]
            assert ours == pytest.approx(expected, abs=TOLERANCE)


def test_the_ledger_knows_the_last_free_cell(models):
    harness = Harness(Backend(models["attention"]), ram_bytes=1 << 24)
    for start in (0, 300, 600, 0):
        shared = TEXT[start : start + 170]
        run_checked(
            harness, *(request(f"r{n}", [*shared, *TEXT[n : 3 * n]], 30) for n in (1, 5, 9))
        )
    assert harness.cached_tokens("r1") >= 170  # back from RAM
    backend, ledger = harness.backend, harness.engine.cache.ledger
    spare_id, free = backend.context.n_seq_max - 1, ledger.free_cells
    assert 0 < free < 256
    backend.decode([BatchEntry(spare_id, BatchKind.PREFILL_CHUNK, TEXT[:free], 0)])
    with pytest.raises(ContextFullError):
        backend.decode([BatchEntry(spare_id, BatchKind.DECODE_STEP, [5], free)])


def test_one_sequence_can_fill_the_cache(models):
    harness = Harness(Backend(models["attention"]))
    harness.run(request("idle", TEXT[900:1000]))
    (output,) = harness.run(request("r", TEXT[:480], 100))
    assert (len(output), harness.finished["r"]) == (32, "length")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ram_bytes", [0, 1 << 24])
def test_preempted_sequences_give_right_answers(models, kind, ram_bytes):
    harness = Harness(Backend(models[kind], kv_cells=256), ram_bytes=ram_bytes)
    run_checked(harness, *(request("r" * n, TEXT[: 20 + n], 100) for n in range(1, 9)))
    assert harness.engine.scheduler.preemptions > 0


@pytest.mark.parametrize("kind", KINDS)
def test_earlier_turns_are_reused(models, kind):
    harness = Harness(Backend(models[kind], kv_cells=1024), ram_bytes=1 << 24)
    prompt = TEXT[:150]
    (reply,) = run_checked(harness, request("first", prompt, 50))
    run_checked(harness, request("next", [*prompt, *reply, 11, 12]))
    run_checked(harness, request("rewritten", [*prompt[:-3], *TEXT[500:520]]))
    run_checked(harness, request("early", [*prompt[:40], 11]))
    cached = [harness.cached_tokens(name) for name in ("next", "rewritten", "early")]
    assert cached == ([199, 147, 40] if kind == "attention" else [199, 142, 0])
    assert not harness.backend.context.options.swa_full


@pytest.mark.parametrize(("options", "cached"), [({}, 100), ({"rope_freq_base": 500.0}, 0)])
def test_kv_moves_only_between_like_contexts(models, options, cached):
    donor = Harness(Backend(models["attention"], context_options=options))
    taker, moved = Harness(Backend(models["attention"])), request("moved", [*TEXT[:100], 5, 6])
    donor.run(request("r", TEXT[:120]))
    taker.add(moved, offered=donor.engine.cache.export(Prefix("", moved.prompt)))
    taker.run()
    assert taker.cached_tokens("moved") == cached
    run_checked(taker, moved)


@pytest.mark.parametrize("kept", [None, 0, 1])
def test_branches_have_the_logits_of_their_own_paths(models, kept):
    backend, prompt = Backend(models["attention"]), TEXT[:30]

    def cold(*tokens):
        with Context(backend.model, n_threads=1) as context:
            return pytest.approx(context.decode([*prompt, *tokens]), abs=TOLERANCE)

    backend.decode([BatchEntry(0, BatchKind.PREFILL_CHUNK, prompt, 0)])
    branches = Branch(31, 70), Branch(32, 80)
    rows = backend.decode([BatchEntry(0, BatchKind.DECODE_STEP, [20, 21, 22], 30, 3, branches)])
    paths = [20], [20, 21], [20, 21, 22], [20, 70], [20, 21, 80]
    for row, path in zip(rows.copy(), paths, strict=True):
        assert row == cold(*path)
    path = paths[1 if kept is None else 3 + kept]
    backend.truncate(0, 30 + len(path) - (kept is not None))
    backend.graft(0, kept)
    entry = BatchEntry(0, BatchKind.DECODE_STEP, [9], 30 + len(path))
    assert backend.decode([entry])[0] == cold(*path, 9)


def test_a_model_that_drafts_for_itself_is_nearly_always_right(models):
    harness = Harness(Backend(models["attention"]))
    drafter = Backend(models["attention"], step_ms=0.3, drafts=True)
    link_engine(harness, DraftEngine(drafter, drafter.clock), drafter)
    run_checked(harness, request("sampled", TEXT[:20], 200))
    assert harness.engine.totals.accepted_prediction_tokens > 140


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"ctx_size": 600}, "ctx_size 600 does not fit in kv_cells 512"),
        ({"ctx_size": 5000, "kv_cells": None}, "trained on"),
        ({"parallel": 300}, "parallel 300"),
        ({"context_options": {"kv_unified": False}}, "kv_unified"),
    ],
)
def test_sizes_that_cannot_work_are_named(models, sizes, cause):
    with pytest.raises(OptionError, match=cause):
        Backend(models["attention"], **sizes)


def test_the_context_defaults_to_the_trained_one_as_far_as_it_fits(models):
    assert Backend(models["attention"], kv_cells=None).limits.ctx_size == 4096
    assert Backend(models["attention"], kv_cells=1000).limits.ctx_size == 1000
    assert Backend(models["attention"], kv_cells=None, memory_share=1e-9).limits.ctx_size == 512


@pytest.mark.parametrize("kind", UNSHARED_KINDS)
def test_some_models_get_a_cache_for_each_sequence(models, caplog, kind):
    backend = Backend(models[kind], kv_cells=2048)
    assert (backend.limits.ctx_size, backend.context.n_ctx_seq) == (512, 512)
    harness = Harness(backend)
    run_checked(harness, *(request("abc"[:n], TEXT[: 150 + 10 * n]) for n in (1, 2, 3)))
    run_checked(harness, request("again", TEXT[:100] + TEXT[500:520]))
    assert harness.cached_tokens("again") == (100 if kind == "minimax" else 0)
    assert "DENSE" not in caplog.text
    unasked = Backend(models[kind], kv_cells=None, parallel=None).limits
    assert (unasked.ctx_size, unasked.cells) == (4096, 4096 * unasked.parallel)
    with pytest.raises(OptionError, match="ctx_size 1000 needs kv_cells of 1000 times parallel"):
        Backend(models[kind], kv_cells=2048, ctx_size=1000)


def test_more_separate_caches_than_llama_cpp_can_build_are_refused(models):
    with pytest.raises(OptionError, match="at most 8 sequences at once, not 32"):
        Backend(models["minimax"], kv_cells=None, parallel=32)


def test_damaged_kv_is_computed_again(models):
    donor, taker = Harness(Backend(models["attention"])), Harness(Backend(models["attention"]))
    donor.run(request("r", TEXT[:120]))
    saved = donor.engine.cache.export(Prefix("", TEXT[:120]))
    saved.state[100] ^= 1
    taker.add(request("r", TEXT[:120]), offered=saved)
    taker.run()
    assert (taker.outputs, taker.cached_tokens("r")) == (donor.outputs, 0)


@pytest.mark.parametrize(
    ("options", "steps"),
    [({}, 2), ({"n_ubatch": 64}, 6), ({"n_outputs_max": 64, "pooling_type": "cls"}, 6)],
)
def test_embeddings_are_batched_across_requests_as_far_as_they_fit(tmp_path, options, steps):
    write_tiny_model(tmp_path / "e.gguf", "encoder")
    backend = Backend(str(tmp_path / "e.gguf"), task="embed", context_options=options)
    events = []
    engine = EmbeddingEngine(backend, events.extend, backend.clock)
    inputs = [TEXT[n : 50 + 2 * n] for n in range(6)]
    for n, tokens in enumerate(inputs):
        engine.add_group([Sequence(str(n), tokens)])
    while engine.sequences:
        engine.step()
    assert engine.totals.steps == steps
    for event, tokens in zip(events, inputs, strict=True):
        alone = backend.embed([tokens])[0]
        assert np.frombuffer(event.embedding, np.float32) == pytest.approx(alone, abs=0.05)
