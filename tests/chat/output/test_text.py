from hypothesis import given, settings
from hypothesis import strategies as st

from caravan.chat.output.text import Utf8Decoder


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
