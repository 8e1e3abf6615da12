"""A line of slices on real llama.cpp, against the whole model."""

import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from caravan.cluster.backend import BatchEntry, BatchKind
from caravan.cluster.media import MediaPiece
from caravan.cluster.messages import Origin
from caravan.cluster.sampling.settings import LogitBias
from caravan.llama.backend import LlamaBackend
from caravan.llama.errors import DecodeError, TokenError
from tests.llama import test_media_in_engine as media
from tests.llama.test_backend import TEXT, Backend, check_logprobs, request
from tests.llama.test_memories import END_OF_MESSAGE, Oracle, walk
from tests.support import tiny_models
from tests.support.drafting import link_plugin
from tests.support.handover import Pair
from tests.support.scripted import Harness
from tests.support.sliced_models import (
    SlicedDiskHarness,
    SlicedHarness,
    TimedSlice,
    line_of,
    ragged_logits,
    spec_of,
    write_slice,
    write_slices,
)

KINDS = [
    *("llama3", "experts", "mistral3", "qwen2", "qwen2vl", "qwen3", "qwen3moe"),
    *("window", "gpt-oss", "qwen35-mtp", "qwen35moe"),
]
PICTURE_KINDS = {"mrope with a state": "qwen35", "not causal, in whole windows": "window"}
# As a slice keeps its memory: every cell of a window, and no snapshots of a state.
LIKE_A_SLICE = {"speculation": "off", "context_options": {"swa_full": True}}


def assert_equal_logits(path, files, **settings):
    settings = LIKE_A_SLICE | settings
    whole = LlamaBackend(spec_of(path, **settings))
    line = line_of([TimedSlice(file, **settings) for file in files])
    np.testing.assert_array_equal(ragged_logits(line), ragged_logits(whole))
    for name in ("weights", "vocabulary", "end_tokens", "bytes_per_cell", "kernels"):
        assert getattr(line.limits, name) == getattr(whole.limits, name)


@pytest.mark.parametrize("stages", [2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_the_logits_are_the_whole_models(tiny_path, tmp_path, kind, stages):
    path = tiny_path(kind, layers=6)
    assert_equal_logits(path, write_slices(path, stages, tmp_path))


@pytest.mark.parametrize(("stages", "kernels"), [(2, "auto"), (3, "auto"), (2, "stock")])
def test_so_are_those_of_a_quantised_model_with_a_tied_matrix(
    small_model, tmp_path, stages, kernels
):
    files = write_slices(small_model, stages, tmp_path)
    assert_equal_logits(small_model, files, model_options={"kernels": kernels})


def test_llama_cpp_finds_nothing_to_warn_of_in_the_dummy_vocabulary(tiny_path, tmp_path, caplog):
    TimedSlice(write_slice(tiny_path(), range(1), tmp_path))
    assert not caplog.messages


def test_a_name_for_which_llama_cpp_expects_certain_tokens_is_no_obstacle(tmp_path, monkeypatch):
    """Phi-3 is also published with Llama's architecture."""
    tokens = (*tiny_models.SPECIAL_TOKENS, "</s>", "<s>", "<unk>")
    monkeypatch.setattr(tiny_models, "SPECIAL_TOKENS", tokens)
    path = tiny_models.write_tiny_model(tmp_path / "m.gguf", "llama3")
    path.write_bytes(path.read_bytes().replace(b"tiny-llama3", b"phi3-llama3"))
    assert_equal_logits(path, write_slices(path, 2, tmp_path))


def test_the_slices_of_a_model_in_several_files_give_its_logits(tiny_path, tmp_path):
    path = tiny_path("llama3", layers=3, shard_tensors=7)
    assert_equal_logits(path, write_slices(path, 3, tmp_path))


@pytest.mark.parametrize("kind", ["qwen2", "qwen35"])
def test_a_batch_may_take_several_micro_batches(tiny_path, tmp_path, kind):
    path = tiny_path(kind, layers=4)
    assert_equal_logits(path, write_slices(path, 2, tmp_path), context_options={"n_ubatch": 16})


@pytest.mark.parametrize("kind", ["qwen2", "qwen35"])
def test_the_cache_may_be_quantised(tiny_path, tmp_path, kind):
    path, options = tiny_path(kind, layers=4), {"type_k": "q8_0", "type_v": "q8_0"}
    assert_equal_logits(path, write_slices(path, 2, tmp_path), context_options=options)


def test_gemma_3_keeps_its_window_pattern_and_the_attention_scale_of_27b(tiny_path, tmp_path):
    path = tiny_path("gemma3", layers=62, head_size=64, tied=True)
    parts = (range(2), range(2, 27), range(27, 62))  # the first has only windowed layers
    assert_equal_logits(path, [write_slice(path, layers, tmp_path) for layers in parts])


@pytest.mark.parametrize("case", PICTURE_KINDS)
def test_a_picture_gives_the_whole_models_logits(tiny_path, tmp_path, case):
    scene, path = media.Scene(tmp_path, tiny_path, case), tiny_path(PICTURE_KINDS[case], layers=4)
    [chunk] = scene.layouts[0].chunks
    piece, kind = MediaPiece(chunk, scene.embeddings[chunk.id], 0), BatchKind.PREFILL_CHUNK
    entries = [
        BatchEntry(0, kind, TEXT[:40], 0),
        BatchEntry(0, kind, [0] * chunk.cells, 40, media=piece),
        BatchEntry(0, kind, TEXT[:9], 40 + chunk.cells, 9),
    ]
    line = line_of([TimedSlice(file) for file in write_slices(path, 2, tmp_path)])
    whole = LlamaBackend(spec_of(path, **LIKE_A_SLICE))
    for entry in entries:
        np.testing.assert_array_equal(line.decode([entry]), whole.decode([entry]))


def seen_from(whole, harness):
    """A line's replies, for the checks that decode them again with `backend.model`."""
    return SimpleNamespace(backend=whole, outputs=harness.outputs, events=harness.events)


class Counting(TimedSlice):
    def __init__(self, path, seen):
        self.seen = seen
        super().__init__(path)

    def __getattribute__(self, name):
        super().__getattribute__("seen")[name] += 1
        return super().__getattribute__(name)


@pytest.mark.parametrize("kind", ["qwen2", "window", "qwen35"])
def test_whatever_happens_in_a_line_its_logits_are_those_of_a_fresh_decode(
    tiny_path, tmp_path, kind
):
    path, seen = tiny_path(kind, layers=4), Counter()
    files, whole = write_slices(path, 2, tmp_path), LlamaBackend(spec_of(path))
    for seed, gamma in enumerate([3, "auto"]):
        stages = [Counting(file, seen) for file in files]
        harness = SlicedHarness(stages, speculation=gamma, ram_bytes=1 << 26)
        peer = SlicedHarness(list(map(TimedSlice, files)), speculation="off", ram_bytes=1 << 26)
        requests = walk(harness, peer, random.Random(seed))
        check_logprobs(seen_from(whole, harness), requests)
        seen["preempted"] += harness.engine.scheduler.preemptions
        seen["rejected"] += harness.engine.totals.rejected_prediction_tokens
        seen["accepted"] += harness.engine.totals.accepted_prediction_tokens
    wanted = {"share", "save", "restore", "preempted", "rejected", "accepted"}
    wanted |= {"resume", "bookmark"} if kind == "qwen35" else set()
    assert {name for name in wanted if not seen[name]} == set()


@pytest.mark.parametrize("kind", ["qwen2", "window", "qwen35"])
def test_speculated_replies_under_grammars_are_the_whole_models_plain_ones(
    tiny_path, tmp_path, kind
):
    """The last request fails in flight, when its grammar allows no token."""
    path = tiny_path(kind, layers=6)
    whole, oracle = Harness(Backend(str(path)), speculation="off"), Oracle()
    staged = SlicedHarness(list(map(TimedSlice, write_slices(path, 3, tmp_path))), speculation=3)
    link_plugin(staged, oracle)
    rules = {
        "free": None,
        "fields": '(/[a-z]{6}/ ", and then: ")+',
        "long run": f'/[a-z]{{5}}/ "{"0123456789" * 8}" /[a-z]+/',
        "dead end": '/[a-z]{9}/ "0"',
    }
    no_zero = LogitBias.of(dict.fromkeys(whole.backend.model.vocabulary.tokenize("0"), -np.inf))
    for harness in (whole, staged):
        for n, (name, rule) in enumerate(rules.items()):
            asked = replace(request(name, TEXT[: 50 + n], 95), logprobs=None)
            if name == "dead end":
                asked = replace(asked, sampling=replace(asked.sampling, logit_bias=no_zero))
            harness.add(asked, grammar=rule and harness.backend.compile_grammar(f"start: {rule}"))
        harness.run()
        oracle.texts = [TEXT[: 50 + n] + whole.outputs[name] for n, name in enumerate(rules)]
    assert staged.outputs == whole.outputs
    assert staged.finished == dict.fromkeys(rules, "length") | {"dead end": "error"}
    totals = staged.engine.totals
    assert min(totals.accepted_prediction_tokens, totals.rejected_prediction_tokens) > 10
    assert any(Origin.GRAMMAR in event.origins for event in staged.events["long run"])


@pytest.mark.parametrize("kind", ["qwen2", "window", "qwen35"])
def test_a_restarted_line_continues_and_edits_a_conversation_from_disk(tiny_path, tmp_path, kind):
    path = tiny_path(kind, layers=4)
    files, whole = write_slices(path, 2, tmp_path), LlamaBackend(spec_of(path))

    def after_a_restart(prompt):
        line = SlicedDiskHarness(tmp_path / "cache", list(map(TimedSlice, files)), speculation=3)
        line.run(request("to learn the costs", TEXT[900:920], 2))
        [reply] = line.run(asked := request("asked", prompt))
        check_logprobs(seen_from(whole, line), [asked])
        return reply, line.cached_tokens("asked")

    system = TEXT[:150] + END_OF_MESSAGE
    prompt = system + TEXT[300:360] + END_OF_MESSAGE
    reply, _ = after_a_restart(prompt)
    assert after_a_restart(prompt + reply + TEXT[:5])[1] >= len(prompt) + len(reply) - 1
    assert after_a_restart(system + TEXT[400:460])[1] >= 150


@pytest.mark.parametrize("kind", ["qwen2", "window", "qwen35"])
def test_a_line_hands_a_prompt_over_to_another(tiny_path, tmp_path, kind):
    path = tiny_path(kind, layers=4)
    files, whole = write_slices(path, 2, tmp_path), LlamaBackend(spec_of(path))
    pair = Pair(*(SlicedHarness(list(map(TimedSlice, files)), ram_bytes=1 << 26) for _ in "ab"))
    pair.receiver._piece_tokens = lambda: 50
    for one in (request("first", TEXT[:200]), request("longer", TEXT[:150] + TEXT[400:600])):
        pair.run(one)
        check_logprobs(seen_from(whole, pair.decoder), [one])
    assert pair.decoder.engine.totals.handovers_received == 2


@pytest.mark.parametrize("case", PICTURE_KINDS)
def test_pictures_go_through_all_that_a_lines_engine_does(tiny_path, tmp_path, case):
    scene, path = media.Scene(tmp_path, tiny_path, case), tiny_path(PICTURE_KINDS[case], layers=4)
    files, whole = write_slices(path, 2, tmp_path), LlamaBackend(spec_of(path))
    harness, peer = (
        SlicedHarness(list(map(TimedSlice, files)), speculation=gamma, ram_bytes=1 << 26)
        for gamma in (3, "off")
    )
    harness.embedding_of = peer.embedding_of = lambda chunk: scene.embeddings[chunk.id]
    prompts = media.walk(scene, harness, peer, random.Random(0))
    answered = [name for name in prompts if harness.outputs.get(name)]
    assert len(answered) > 5
    for name in answered:
        scene.check(seen_from(whole, harness), name, prompts[name])


def test_bad_input_reaches_no_layer_and_a_state_fits_no_other_slice(tiny_path, tmp_path):
    first, last = map(TimedSlice, write_slices(tiny_path(), 2, tmp_path))
    entry = BatchEntry(0, BatchKind.PREFILL_CHUNK, [5, 6], 0)
    with pytest.raises(TokenError, match="9999"):
        last.look_up([BatchEntry(0, entry.kind, [9999], 0)])
    with pytest.raises(DecodeError, match="shape"):
        first.forward([entry], last.look_up([entry])[:1])
    first.forward([entry], last.look_up([entry]))
    with pytest.raises(ValueError, match="another model"):
        last.restore(0, first.save(0))
