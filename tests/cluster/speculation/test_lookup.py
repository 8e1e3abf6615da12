import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from caravan.cluster.messages import Sequence
from caravan.cluster.sampling.settings import Sampling
from caravan.cluster.speculation.lookup import Lookup, OutputStore, as_text, search
from tests.support.scripted import Harness, Script, ScriptedBackend


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.sampled_from([0, 1, 0xD800, 200_000]), min_size=1, max_size=30))
def test_search_finds_the_latest_of_the_longest_matches(tokens):
    matches = [
        (length, end)
        for end in range(1, len(tokens))
        for length in range(1, end + 1)
        if tokens[end - length : end] == tokens[-length:]
    ]
    text = as_text(tokens)
    found = search(text, text)
    assert (found and (found.matched_tokens, found.end)) == max(matches, default=None)


def test_a_loop_is_continued_past_the_end_of_the_sequence():
    text = as_text([9, 1, 2, 1, 2])
    assert search(text, text).continuation(5) == [1, 2, 1, 2, 1]


@pytest.mark.parametrize("edit", [[], [90], [90, 91, 92]], ids=["dropped", "changed", "added"])
def test_a_copy_is_taken_up_again_after_an_edit(edit):
    prompt = [*range(1, 20), 50, 11, 51, 52]  # the latest 11 is not the one being copied
    tokens, lookup = [*prompt], Lookup("", [], OutputStore())
    for token in [*range(1, 10), *edit, 11]:
        tokens.append(token)
        found = lookup.find(tokens)
    assert found.resumed
    assert found.continuation(3) == [12, 13, 14]


def test_the_store_drops_its_oldest_outputs():
    store = OutputStore(capacity_tokens=20)
    for start in (0, 100, 200):
        store.add("", as_text(list(range(start, start + 10))))
    assert store.tokens == 20
    assert store.search("", as_text([1, 2, 3])) is None
    assert store.search("", as_text([101, 102, 103])).continuation(2) == [104, 105]


@pytest.mark.parametrize(
    ("salt", "predicted", "helped"), [("a", False, True), ("b", False, False), ("b", True, True)]
)
def test_earlier_outputs_of_the_same_salt_and_predictions_give_long_drafts(salt, predicted, helped):
    harness = Harness(ScriptedBackend(Script(vocabulary=2000, habit=0)))
    request = Sequence("first", [1], 200, Sampling(), cache_salt="a")
    (output,) = harness.run(request)
    again = replace(request, id="again", cache_salt=salt, prediction=output if predicted else [])
    assert harness.run(again) == [output]
    steps = len(harness.events["again"])
    assert steps < 25 if helped else steps > 180
