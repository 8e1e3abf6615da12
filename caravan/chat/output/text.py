"""Token bytes to text, as they arrive."""

import codecs


class Utf8Decoder:
    """Holds back a character until its last byte comes. Invalid bytes read as U+FFFD."""

    def __init__(self) -> None:
        self.pending = b""

    def feed(self, piece: bytes) -> str:
        data = self.pending + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self.pending = data[used:]
        return text

    def finish(self) -> str:
        data, self.pending = self.pending, b""
        return data.decode(errors="replace")
