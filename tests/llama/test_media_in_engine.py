"""Images and sounds through all that an engine does, against libmtmd's own decode loop."""

import ctypes
import random
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from caravan import Context, LlamaBatch
from caravan.cluster.kv.prefixes import Prefix
from caravan.cluster.media import MediaFile, MediaSpans
from caravan.cluster.messages import Origin
from caravan.llama.library import lib, mtmd_library
from caravan.llama.projector import LlamaProjector
from tests.llama.test_backend import TEXT, Backend, request
from tests.llama.test_memories import END_OF_MESSAGE, SMALL_WINDOWS, WHOLE_WINDOWS, Counting
from tests.support.drafting import link_plugin
from tests.support.pictures import noise_picture, tone
from tests.support.scripted import Harness
from tests.support.tiny_projectors import reference_chunks, write_tiny_pair

TOLERANCE = 0.03  # of a logprob
# A pair, another text model for its projector, and the target's settings.
CASES = {
    "mrope": ("mrope", None, {}),
    "mrope with a state": ("mrope-hybrid", None, {"speculation": 3}),
    "mrope with a head": ("mrope-hybrid", "qwen35-mtp", {}),
    "not causal": ("gemma3", None, SMALL_WINDOWS),
    "not causal, in whole windows": ("gemma3", None, WHOLE_WINDOWS),
    "audio": ("audio", None, {}),
}


class Scene:
    """A pair and three files. A prompt is a list of parts: token lists, and files' numbers."""

    def __init__(self, folder, tiny_path, case):
        kind, text_model, self.sizes = CASES[case]
        self.pair = write_tiny_pair(folder, kind)
        if text_model:
            self.pair = self.pair._replace(model=tiny_path(text_model))
        if kind == "audio":
            self.files = [MediaFile.of("audio", tone(hertz)) for hertz in (200, 900, 3000)]
        else:
            sizes = enumerate([(64, 48), (24, 72), (64, 48)])
            self.files = [MediaFile.of("image", noise_picture(*one)) for one in sizes]
        projector = LlamaProjector(self.pair.spec())
        self.layouts = list(map(projector.lay_out, self.files))
        self.embeddings = {e.id: e for file in self.files for e in projector.encode(file)}

    def harness(self, seen=None, **settings):
        path = str(self.pair.model)
        backend = (
            Backend(path, **self.sizes) if seen is None else Counting(path, seen, **self.sizes)
        )
        harness = Harness(backend, ram_bytes=1 << 26, **settings)
        harness.embedding_of = lambda chunk: self.embeddings[chunk.id]
        return harness

    def request(self, name, parts, max_tokens):
        runs = (part if isinstance(part, list) else self.layouts[part].tokens() for part in parts)
        media = [chunk for layout in self.layouts for chunk in layout.chunks]
        return replace(request(name, [t for run in runs for t in run], max_tokens), media=media)

    def check(self, harness, name, parts):
        ours = [lp.value for event in harness.events[name] for lp in event.logprobs]
        theirs = self._logprobs(harness.backend.model, parts, harness.outputs[name])
        np.testing.assert_allclose(ours, theirs, atol=TOLERANCE)

    def _logprobs(self, model, parts, output):
        """Of the output, after a prompt that ends in text."""
        context = Context(model, n_ctx=1024, n_threads=1, n_outputs_max=512, swa_full=True)
        position, batch = lib.llama_pos(0), LlamaBatch(512)
        for part in [*parts[:-1], parts[-1] + output[:-1]]:
            if isinstance(part, list):
                batch.clear()
                batch.extend(part, position.value, 0, len(part))
                rows = context.decode_batch(batch)[-len(output) :].astype(np.float64)
                position.value += len(part)
                continue
            found = reference_chunks(model, self.pair.projector, [self.files[part].data])
            with found as (projector, chunks), context._kernels:
                where = (position.value, 0, 512, False, ctypes.byref(position))
                evaluate = mtmd_library().mtmd_helper_eval_chunks
                assert evaluate(projector, context._hold().pointer, chunks, *where) == 0
        return rows[range(len(output)), output] - np.logaddexp.reduce(rows, axis=1)


class Oracle:
    """Knows each reply, and goes wrong now and then. Like any drafter, it sees no media."""

    def __init__(self):
        self.texts = []

    def draft_tokens(self, prefix, gamma):
        text = next((text for text in self.texts if text[: len(prefix)] == prefix), [])
        return [(token ^ (token % 5 == 0), 0.9) for token in text[len(prefix) :][:gamma]]


def walk(scene, harness, peer, rng):
    """Returns each request's parts."""
    oracle, prompts = Oracle(), {"": [TEXT[:40], 0]}
    if not harness.backend.head:
        link_plugin(harness, oracle)
    for _ in range(7):
        added = [rng.randrange(3), TEXT[rng.randrange(1500) :][: rng.choice([1, 10, 50])]]
        kept = rng.choice(list(prompts.values()))[: rng.choice([0, 1, 2, 3, 4])]
        parts = kept + added[rng.random() < 0.3 :] + [END_OF_MESSAGE]
        moves = rng.random() < 0.3
        for _ in range(rng.randint(1, 3)):
            new = scene.request("r" * len(prompts), parts, rng.choice([1, 20, 110, 110]))
            prompts[new.id] = parts
            oracle.texts.append([t for t in new.prompt if t >= 0] + peer.run(new)[0])
            harness.add(new, offered=peer.engine.export(Prefix("", new.prompt)) if moves else None)
        for _ in range(rng.choice([1, 3, 10, 60])):
            harness.supply()
            harness.engine.step()
        if harness.engine.sequences and rng.random() < 0.3:
            harness.engine.cancel(rng.choice(list(harness.engine.sequences)))
    harness.run()
    return prompts


@pytest.mark.parametrize("case", [case for case in CASES if case != "audio"])
def test_whatever_happens_to_a_sequence_its_logits_are_libmtmds(tmp_path, tiny_path, case):
    scene, seen = Scene(tmp_path, tiny_path, case), Counter()
    for seed, gamma in enumerate([3, "auto"]):
        harness = scene.harness(seen, speculation=gamma, inter_token_ms=25)
        peer = scene.harness(speculation="off")
        for name, parts in walk(scene, harness, peer, random.Random(seed)).items():
            if harness.outputs.get(name):
                scene.check(harness, name, parts)
        seen["preempted"] += harness.engine.scheduler.preemptions
        seen["rejected"] += harness.engine.totals.rejected_prediction_tokens
    wanted = {"share", "save", "restore", "preempted", "rejected"}
    assert {name for name in wanted if not seen[name]} == set()


@pytest.mark.parametrize("case", CASES)
def test_a_second_question_reads_nothing_again_and_another_file_never_hits(
    tmp_path, tiny_path, case
):
    scene = Scene(tmp_path, tiny_path, case)
    harness = scene.harness()
    for name, file, question in [("a", 0, 100), ("b", 0, 200), ("c", 2, 100)]:
        parts = [TEXT[:30], file, TEXT[question:][:40]]
        harness.run(asked := scene.request(name, parts, 4))
        scene.check(harness, name, parts)
    assert scene.layouts[0].n_tokens == scene.layouts[2].n_tokens
    [span] = MediaSpans(asked.prompt, asked.media).spans
    assert harness.cached_tokens("c") <= span.start < span.end <= harness.cached_tokens("b")
    assert harness.supplied_chunks == 2


def test_a_head_drafts_with_the_targets_noise_after_a_picture(tmp_path, tiny_path):
    """At this temperature the noise alone decides, so even a random head is right."""
    scene = Scene(tmp_path, tiny_path, "mrope with a head")
    harness, asked = scene.harness(), scene.request("r", [TEXT[:9], 0, TEXT[:9]], 100)
    asked.sampling = replace(asked.sampling, temperature=100)
    assert harness.run(asked) == scene.harness(speculation="off").run(asked)
    origins = [origin for event in harness.events["r"] for origin in event.origins]
    assert origins.count(Origin.DRAFT) > 50


@pytest.mark.parametrize("case", ["mrope", "mrope with a head"])
def test_a_state_that_ends_in_a_picture_goes_on_elsewhere(tmp_path, tiny_path, case):
    scene = Scene(tmp_path, tiny_path, case)
    first, second, parts = scene.harness(), scene.harness(speculation=3), [TEXT[:40], 0, TEXT[:9]]
    whole = scene.request("whole", parts, 20)
    [span] = MediaSpans(whole.prompt, whole.media).spans
    cut = replace(whole, id="cut", prompt=whole.prompt[: span.end], max_tokens=1)
    first.run(cut)
    second.add(whole, offered=first.engine.export(Prefix("", whole.prompt)))
    second.run()
    assert (second.cached_tokens("whole"), second.supplied_chunks) == (len(cut.prompt), 0)
    scene.check(second, "whole", parts)
