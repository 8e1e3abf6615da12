"""Token bytes to text as they arrive, up to the first stop string."""

import codecs
from collections.abc import Iterable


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


class StopFilter:
    """Lets text through up to the first stop string, holding back what may begin one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._initials = {stop[0] for stop in self._stops}
        self._held = ""
        self._starts = [0] * len(self._stops)  # in what is held, before which each cannot begin
        self.matched: str | None = None

    def feed(self, text: str) -> str:
        """Return the text that is now known to come before any stop string."""
        if self.matched is not None:
            return ""
        text = self._held + text
        if self._initials.isdisjoint(text):
            return text
        begun = list(zip(self._stops, self._starts, strict=True))
        found = [(at, len(s), s) for s, start in begun if (at := text.find(s, start)) >= 0]
        if found:
            cut, _, self.matched = min(found)
            self._held = ""
        else:
            starts = [_start_of_unfinished(stop, text, start) for stop, start in begun]
            cut = min(starts)
            self._held, self._starts = text[cut:], [start - cut for start in starts]
        return text[:cut]

    def finish(self) -> str:
        """Return what was held back for a stop string that never came."""
        held, self._held = self._held, ""
        return held


def _start_of_unfinished(stop: str, text: str, earliest: int) -> int:
    """Where the longest ending of `text` that begins `stop` starts, or else `len(text)`."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
