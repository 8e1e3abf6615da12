"""A model's own MTP head: found with no setting, and right through all that moves a sequence."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFReader
from msgspec.structs import replace

from caravan import LlamaBatch
from caravan.cluster.kv.prefixes import Prefix
from caravan.cluster.messages import Origin
from caravan.llama.engine_context import EngineContext, EngineModel
from caravan.llama.heads import locate_head
from caravan.llama.library import lib
from caravan.llama.sidecars import head_beside
from tests.llama.test_backend import TEXT, Backend, request, run_checked
from tests.llama.test_memories import END_OF_MESSAGE, SMALL_WINDOWS
from tests.support.mtp_reference import head_guesses
from tests.support.scripted import Harness
from tests.support.tiny_weights import WIDTH

LOGIT_TOLERANCE = 0.05


@pytest.fixture
def with_sidecar(tiny_path, tmp_path):
    def copy(kind):
        path = shutil.copy(tiny_path(kind), tmp_path / "model-F32.gguf")
        shutil.copy(tiny_path(f"{kind}-head"), head_beside(path))
        return str(path)

    return copy


def hidden_rows(path, tokens):
    with EngineModel(path) as model:
        context, batch = EngineContext(model, n_threads=1), LlamaBatch(len(tokens))
        lib.llama_set_embeddings_nextn(context.pointer, True, False)
        batch.add_sequence(tokens, 0)
        context.decode_batch(batch)
        return context.hidden_rows(len(tokens), WIDTH)


def record_drafts(harness):
    """For each draft, the sequence's tokens and the head's logits at each depth."""
    head, drafts = harness.backend.head, []
    decode, reset, current = head.decode, head.reset, {}

    def recording(tokens):
        logits = decode(tokens)
        running = {s.slot.seq_id: s for s in harness.engine.scheduler.running}
        for seq_id, row in zip(tokens, logits, strict=True):
            current.setdefault(seq_id, (running[seq_id].tokens.copy(), []))[1].append(row.copy())
        return logits

    def end():
        drafts.extend(current.values())
        current.clear()
        reset()

    head.decode, head.reset = recording, end
    return drafts


def greedy(name, prompt, max_tokens):
    asked = request(name, prompt, max_tokens)
    asked.sampling = replace(asked.sampling, temperature=0)
    return asked


@pytest.mark.parametrize("place", ["in the model's file", "in a sidecar"])
def test_guesses_are_those_of_a_numpy_reference_whatever_moves_the_sequence(
    tiny_path, with_sidecar, place
):
    reference = tiny_path("qwen35-mtp")
    path = with_sidecar("qwen35") if place == "in a sidecar" else str(reference)
    harness, other = (
        Harness(Backend(path, speculation=3, kv_cells=256), speculation=3, ram_bytes=1 << 26)
        for _ in range(2)
    )
    drafts, moved_drafts = record_drafts(harness), record_drafts(other)
    system = TEXT[:70] + END_OF_MESSAGE
    prompts = [system + TEXT[100 * n :][:40] + END_OF_MESSAGE for n in (1, 2, 3)]
    run_checked(harness, *(greedy("r" * n, prompts[n % 3], 70) for n in range(1, 5)))
    run_checked(harness, greedy("evicts", TEXT[900:1140], 5))
    run_checked(harness, greedy("restored", prompts[1], 10))
    other.add(
        greedy("moved", prompts[1], 10), offered=harness.engine.export(Prefix("", prompts[1]))
    )
    other.run()
    assert harness.engine.scheduler.preemptions > 0
    assert min(harness.cached_tokens("restored"), other.cached_tokens("moved")) >= 70

    assert len(drafts) > 100
    for tokens, rows in drafts[::5] + drafts[-5:] + moved_drafts:
        expected = head_guesses(reference, tokens, hidden_rows(reference, tokens[:-1]), len(rows))
        for ours, theirs in zip(rows, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=LOGIT_TOLERANCE)
            if ours.argmax() != theirs.argmax():
                break  # a near tie, after which the two guess on from different tokens


@pytest.mark.parametrize("kind", ["glm-mtp", "gemma4", "gemma4 with whole windows"])
def test_a_sequence_gets_the_same_guesses_in_a_batch_as_alone(tiny_path, with_sidecar, kind):
    path = str(tiny_path(kind)) if kind == "glm-mtp" else with_sidecar("gemma4")
    sizes = SMALL_WINDOWS if kind == "gemma4" else {}
    requests = [greedy("r" * n, TEXT[100 * n :][: 50 + n], 40) for n in (1, 2, 3)]
    alone, batched = (Harness(Backend(path, **sizes), speculation=2) for _ in range(2))
    expected, found = record_drafts(alone), record_drafts(batched)
    for each in requests:
        run_checked(alone, each)
    run_checked(batched, *requests)
    expected = {tuple(tokens): rows[0] for tokens, rows in expected}
    compared = [(rows[0], expected[key]) for t, rows in found if (key := tuple(t)) in expected]
    assert len(compared) > 50
    np.testing.assert_allclose(*zip(*compared, strict=True), atol=LOGIT_TOLERANCE)
    assert np.ptp([ours for ours, _ in compared], axis=0).max() > 1  # they do depend on the text


def test_the_head_shares_the_targets_noise_and_changes_no_token(tiny_path):
    """At this temperature the noise alone decides, so even a random head is right."""
    path, asked = str(tiny_path("qwen35-mtp")), request("r", TEXT[:40], 200)
    asked.sampling = replace(asked.sampling, temperature=100)
    plain = Harness(Backend(path, speculation="off"), speculation="off")
    harness = Harness(Backend(path))
    assert run_checked(harness, asked) == plain.run(asked)
    origins = [origin for event in harness.events["r"] for origin in event.origins]
    assert origins.count(Origin.DRAFT) > 100


@pytest.mark.parametrize(
    "setting", [{"speculation": "off"}, {"has_draft_pool": True}, {"drafter": "some:Drafter"}]
)
def test_the_head_is_not_loaded_beside_another_drafter_or_without_speculation(tiny_path, setting):
    path = str(tiny_path("qwen35-mtp"))
    assert Backend(path).limits.has_head
    assert Backend(path, **setting).head is None


def test_a_damaged_sidecar_does_not_keep_the_model_from_serving(with_sidecar):
    path = with_sidecar("qwen35")
    os.truncate(head := head_beside(Path(path)), head.stat().st_size - 100)
    harness = Harness(Backend(path))
    run_checked(harness, request("r", TEXT[:40]))
    assert harness.backend.head is None


@pytest.mark.parametrize("sizes", [{}, SMALL_WINDOWS])
def test_an_assistant_drafts_while_idle_prefixes_fill_the_cache(with_sidecar, sizes):
    harness = Harness(Backend(with_sidecar("gemma4"), **sizes), speculation=2)
    for start in range(0, 1800, 150):
        run_checked(harness, request("r", TEXT[start:][:100], 90))


def test_a_head_that_llama_cpp_cannot_build_is_left_out(tiny_path, tmp_path):
    path = shutil.copy(tiny_path("glm-mtp"), tmp_path / "two.gguf")
    assert locate_head(path) == path
    field = GGUFReader(path, "r+").fields["glm4moe.nextn_predict_layers"]
    field.parts[field.data[0]][0] = 2
    assert locate_head(path) is None


def test_snapshots_give_way_to_a_small_micro_batch(tiny_path):
    backend = Backend(str(tiny_path("qwen35-mtp")), context_options={"n_ubatch": 4})
    run_checked(Harness(backend), request("r", TEXT[:40]))
