"""A request's sequences share their settings, on the wire and in a target."""

import asyncio

import numpy as np
import pytest
from msgspec import msgpack
from msgspec.structs import replace

from caravan.actors.target.settings import SharedSettings
from caravan.cluster.costs import warm_up
from caravan.cluster.groups import RequestGroup, SettingsCache, settings_of
from caravan.cluster.messages import Sequence
from caravan.cluster.sampling.settings import LogitBias, Sampling
from tests.support.scripted import Harness, Script, ScriptedBackend

SAMPLING = Sampling(logit_bias=LogitBias.of(dict.fromkeys(range(3, 60), 0.5)))
FIRST = Sequence("0", [5, 6] * 500, 4, SAMPLING, prediction=[7] * 1000, tenant="ann")


def choices(count, **fields):
    return [
        replace(FIRST, id=str(n), sampling=replace(SAMPLING, seed=n), **fields)
        for n in range(count)
    ]


def start(harness, requests):
    for request in requests:
        harness.events[request.id], harness.times_ms[request.id] = [], []
        harness.outputs[request.id] = []
    harness.engine.add_group(requests, None, None)


def test_a_group_arrives_whole_and_a_choice_adds_only_a_few_bytes():
    sent = choices(128)
    sent[1] = replace(sent[1], prompt=[9], output=[8], attempt=2, alone=True, weights="w")
    sent[0] = replace(sent[0], prompt_logprobs=True, max_tokens=9)
    packed = msgpack.encode(RequestGroup.of(sent))
    assert msgpack.decode(packed, type=RequestGroup).sequences(settings_of(sent[0])) == sent
    assert len(packed) < 2 * len(FIRST.prompt) + 128 * 20


def test_choices_take_memory_only_when_they_have_a_seat():
    harness, requests = Harness(ScriptedBackend(parallel=4)), choices(40)
    start(harness, requests)
    harness.engine.cancel("39")
    while harness.engine.busy:
        assert len(harness.engine.sequences) <= 4
        harness.engine.step()
    expected = [Script().continuation(request) for request in requests[:-1]]
    assert list(harness.outputs.values()) == [*expected, []]
    assert harness.backend.decoded_tokens < 1.2 * len(FIRST.prompt)


def test_a_grammar_is_compiled_once_for_all_of_a_requests_groups():
    class Counting(ScriptedBackend):
        compiled = 0

        def compile_grammar(self, source):
            self.compiled += 1
            return {"a grammar": source}  # which has `copy`

    async def unpack_all():
        groups = (msgpack.encode(RequestGroup.of([one])) for one in choices(20))
        return await asyncio.gather(*map(shared.unpack, groups))

    backend = Counting()
    shared = SharedSettings(msgpack.encode(settings_of(replace(FIRST, grammar="g"))), backend)
    grammars = [grammar for _, grammar in asyncio.run(unpack_all())]
    assert (backend.compiled, len(set(map(id, grammars)))) == (1, 20)


def test_settings_are_kept_while_they_are_in_use():
    cache, in_use = SettingsCache(), {0}
    cache.put("in use", in_use)
    for number in range(100):
        cache.put(str(number), {number})
    assert [cache.get(key) for key in ("in use", "0", "99")] == [in_use, None, {99}]


@pytest.mark.parametrize("field", ["weights", "vocabulary"])
def test_a_sequence_of_another_model_is_refused(field):
    harness = Harness(ScriptedBackend(weights="ours", vocabulary="ours"))
    harness.run(replace(FIRST, **{field: "theirs"}), replace(FIRST, id="1", **{field: "ours"}))
    assert field in harness.events["0"][0].error
    assert (len(harness.outputs["1"]), harness.events["1"][0].weights) == (4, "ours")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_give_no_numbers_are_found_at_load(value):
    harness = Harness()
    harness.backend.script._table[:, 9] = -np.inf
    warm_up(harness.backend, harness.engine.costs, harness.clock)
    harness.backend.script._table[:, 9] = value
    with pytest.raises(ValueError, match="weights give NaN"):
        warm_up(harness.backend, harness.engine.costs, harness.clock)
