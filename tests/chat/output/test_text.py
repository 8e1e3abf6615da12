from itertools import accumulate

from hypothesis import given, settings
from hypothesis import strategies as st

from caravan.chat.output.text import StopFilter, Utf8Decoder


def test_a_character_arrives_with_its_last_byte():
    decoder = Utf8Decoder()
    assert [decoder.feed(bytes([byte])) for byte in "a🦙".encode()] == ["a", "", "", "", "🦙"]
    assert decoder.finish() == ""


@settings(derandomize=True, deadline=None)
@given(st.lists(st.binary(max_size=3) | st.sampled_from([b"\xf0\x9f", b"\xa6", b"\x99", b"\xed"])))
def test_any_pieces_read_as_their_bytes_would_at_once(pieces):
    decoder = Utf8Decoder()
    text = "".join(map(decoder.feed, pieces)) + decoder.finish()
    assert text == b"".join(pieces).decode(errors="replace")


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
