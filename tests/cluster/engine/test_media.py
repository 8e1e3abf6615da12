"""Images and sounds in an engine: whatever happens on the way, a reply is what it is alone."""

import random
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from caravan.cluster.kv.prefixes import Prefix
from caravan.cluster.media import MediaFile, MediaSpans, text_tokens
from caravan.cluster.messages import Origin, Sequence
from caravan.cluster.sampling.sampler import adjust
from caravan.cluster.sampling.settings import Sampling
from tests.support.drafting import draft_engine, link_engine
from tests.support.scripted import BETWEEN_MESSAGES, MEMORIES, Harness, Script, ScriptedBackend
from tests.support.scripted_projector import ScriptedProjector


def picture(name, **shape):
    return ScriptedProjector(**shape).lay_out(MediaFile.of("image", name.encode()))


def request(name, *parts, max_tokens=8, **settings):
    """Each part is a picture or a list of tokens."""
    prompt = [t for part in parts for t in (part if isinstance(part, list) else part.tokens())]
    media = [chunk for part in parts if not isinstance(part, list) for chunk in part.chunks]
    return Sequence(name, prompt, max_tokens, media=media, **settings)


def test_a_second_question_reads_no_cell_of_the_picture_and_asks_no_encoder():
    for memory in MEMORIES.values():
        harness, cat = Harness(ScriptedBackend(memory=memory), ram_bytes=1 << 20), picture("cat")
        first, second = (request(str(n), [1, 2, 3], cat, [n] * 30) for n in (7, 8))
        harness.run(first)
        assert (harness.supplied_chunks, harness.backend.media_cells) == (2, 40)
        assert harness.run(second) == [Script().continuation(second)]
        assert (harness.supplied_chunks, harness.backend.media_cells) == (2, 40)


def test_another_picture_of_the_same_size_never_hits():
    harness = Harness()
    cat, dog = (request(name, [1, 2, 3], picture(name), [7]) for name in ("cat", "dog"))
    harness.run(cat), harness.run(dog)
    assert harness.cached_tokens("dog") == 4  # up to the token that opens a picture
    assert Prefix("", cat.prompt).hashes[1] != Prefix("", dog.prompt).hashes[1]


def test_sequences_that_wait_for_an_encoder_take_no_seat():
    harness = Harness(ScriptedBackend(parallel=1))
    harness.add(request("image", picture("cat"), [7]))
    assert not harness.engine.busy
    harness.add(text := Sequence("text", [1, 2], 5))
    while harness.engine.busy:
        harness.engine.step()
    assert harness.finished == {"text": "length"}
    assert harness.outputs["text"] == Script().continuation(text)
    harness.engine.cancel("image")
    assert not harness.engine.sequences
    assert not harness.engine.scheduler.awaiting_media


def test_a_picture_that_is_evicted_while_its_sequence_waits_is_asked_for_then():
    harness, cat = Harness(ScriptedBackend(cells=128, parallel=1)), picture("cat")
    harness.run(request("first", cat, [7]))
    long, again = Sequence("long", [9] * 100, 28), request("again", cat, [8])
    harness.add(long), harness.add(again)
    assert not harness.asked
    harness.run()
    assert harness.supplied_chunks == 4
    assert harness.outputs["again"] == Script().continuation(again)


@pytest.mark.parametrize("memory", MEMORIES)
def test_whatever_happens_to_a_sequence_its_reply_is_the_same(memory):
    seen = Counter()
    for seed in range(4):
        rng, limits = random.Random(seed), {"cells": 400, "parallel": 4, "batch_tokens": 64}
        backend = ScriptedBackend(memory=MEMORIES[memory], sequence_ids=6, **limits)
        harness = Harness(backend, speculation=2, inter_token_ms=25, ram_bytes=seed % 2 << 20)
        link_engine(harness, *draft_engine())
        peer = Harness(ScriptedBackend(memory=MEMORIES[memory], **limits), ram_bytes=1 << 20)
        pictures = [
            picture(str(n), cells=11 * n, chunks=n % 2 + 1, causal=n < 4) for n in range(1, 5)
        ]
        choices = [*pictures, [1, 2, BETWEEN_MESSAGES], [3] * 20, [4, 5], pictures[0].tokens()[:1]]
        histories, requests = [[]], []
        for number in range(14):
            parts = rng.choice(histories)[: rng.randint(0, 3)] + rng.choices(choices, k=2)
            histories.append(parts)
            sampling = Sampling(seed=number, repeat_penalty=rng.choice([1.0, 1.3]))
            new = request(
                str(number), *parts, max_tokens=rng.choice([1, 40, 150]), sampling=sampling
            )
            if new.prompt[-1] == 6 and rng.random() < 0.5:  # it ends in a chunk
                new.prompt.pop()
            offered = None
            if rng.random() < 0.2:
                peer.run(new)
                offered = peer.engine.export(Prefix("", new.prompt))
            requests.append(new)
            harness.add(new, offered=offered)
            for _ in range(rng.choice([0, 1, 3, 20])):
                if rng.random() < 0.7:
                    harness.supply()
                harness.engine.step()
            if harness.engine.sequences and rng.random() < 0.3:
                harness.engine.cancel(rng.choice(list(harness.engine.sequences)))
        harness.run()
        for one in requests:
            expected, output = Script().continuation(one, 400), harness.outputs[one.id]
            assert output == (expected if one.id in harness.finished else expected[: len(output)])
        seen["preempted"] += harness.engine.scheduler.preemptions
        seen["restored"] += backend.restores
        seen["cached"] += harness.engine.totals.cached_tokens
        seen["accepted"] += harness.engine.totals.accepted_prediction_tokens
    assert min(seen.values()) > 0, seen


def test_a_drafter_reads_the_text_alone_and_draws_the_targets_noise():
    script = Script(habit=1.0)  # so that a drafter without the picture can still be right
    harness = Harness(ScriptedBackend(script), speculation=3)
    link = link_engine(harness, *draft_engine(script))
    asked = request("r", [1], picture("cat"), [2], max_tokens=40, sampling=Sampling(temperature=3))
    [output] = harness.run(asked)
    assert link.requests[0].items[0].tokens == text_tokens(asked.prompt) + output[:1]
    origins = [origin for event in harness.events["r"] for origin in event.origins]
    assert origins.count(Origin.DRAFT) >= 24


@pytest.mark.parametrize("settings", [{"repeat_penalty": 2.0}, {"dry_multiplier": 1.0}])
def test_penalties_read_the_text_on_both_sides_of_a_picture(settings):
    prompt = request("r", [1, 2, 3, 4], picture("cat", cells=100), [1, 2, 3]).prompt
    rows = np.ones((2, 64), np.float32)
    for row, tokens in zip(rows, (prompt, text_tokens(prompt)), strict=True):
        adjust(row, Sampling(**settings), tokens, len(tokens))
    assert rows[0, 4] < 1
    np.testing.assert_array_equal(*rows)


@pytest.mark.parametrize(
    ("change", "limits", "cause"),
    [
        (lambda r: replace(r, media=[]), {}, "outside the vocabulary"),
        (lambda r: replace(r, prompt=r.prompt[:9]), {}, "only a part"),
        (lambda r: replace(r, prompt=[*r.prompt, 64]), {}, "outside the vocabulary"),
        (lambda r: replace(r, prompt_logprobs=True), {}, "no logprobs"),
        (replace, {"noncausal_tokens": 19}, "n_ubatch is 19"),
        (replace, {"embedding_width": 0}, "takes no images"),
        (replace, {"embedding_width": 2}, "does not fit"),
    ],
)
def test_what_llama_cpp_could_not_read_fails_alone(change, limits, cause):
    harness, other = Harness(ScriptedBackend(**limits)), Sequence("other", [1], 5)
    harness.run(change(request("r", picture("cat", causal=False), [7])), other)
    assert cause in harness.events["r"][-1].error
    assert harness.outputs["other"] == Script().continuation(other)


def test_spans_round_to_the_ends_of_chunks():
    asked = request("r", picture("cat"), [7])
    spans = MediaSpans(asked.prompt, asked.media)
    assert [(span.start, span.end) for span in spans.spans] == [(1, 21), (21, 41)]
    assert [spans.whole(n) for n in (1, 2, 21, 40, 41, 43)] == [1, 1, 21, 21, 41, 43]
    assert [spans.completed(n) for n in (1, 2, 21, 22, 42)] == [1, 21, 21, 41, 42]
    assert [spans.cells_after(n) for n in (0, 30, 41)] == [40, 11, 0]
