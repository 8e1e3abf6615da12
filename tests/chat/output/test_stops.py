from itertools import accumulate

from hypothesis import given, settings
from hypothesis import strategies as st

from caravan.chat.output.stops import StopFilter

WORDS = st.text("abc", max_size=4)


def test_only_what_may_begin_a_stop_string_is_held_back():
    stops = StopFilter(["fourteen"])
    assert [stops.feed(piece) for piece in ("a fo", "ur", "th, f")] == ["a ", "", "fourth, "]
    assert (stops.finish(), stops.matched) == ("f", None)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(WORDS, max_size=3), st.lists(WORDS, max_size=8))
def test_text_ends_before_the_first_stop_string_that_is_completed(strings, pieces):
    stops = StopFilter(strings)
    released = "".join(map(stops.feed, pieces)) + stops.finish()
    for text in accumulate(pieces):
        if starts := [text.index(string) for string in strings if string and string in text]:
            assert released == text[: min(starts)]
            assert text.startswith(released + stops.matched)
            return
    assert (released, stops.matched) == ("".join(pieces), None)
