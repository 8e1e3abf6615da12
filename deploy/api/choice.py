"""One sequence's tokens on their way to text: UTF-8, stop strings, parsing and counts."""

from collections import deque
from typing import Literal

from msgspec import Struct

from caravan.cluster.messages import Logprob, Origin, Progress, Sequence
from caravan.cluster.text.decoding import Utf8Decoder
from caravan.cluster.text.replies import CallStart, Content, Delta
from caravan.cluster.text.stops import StopFilter
from caravan.deploy.api.job import Job

_PREDICTED = (Origin.DRAFT, Origin.LOOKUP)


class Scored(Struct):
    """A token with its logprob. `start` and `end` count characters of the generated text."""

    token: int
    piece: bytes
    logprob: Logprob
    start: int
    end: int


class Update(Struct):
    """What one batch of events added to a choice."""

    choice: "Choice"
    deltas: list[Delta]
    scored: list[Scored]
    tokens: list[int]


class Choice:
    def __init__(self, index: int, sequence: Sequence, job: Job) -> None:
        self.index = index
        self.sequence = sequence
        self.finish: Literal["stop", "length"] | None = None
        self.stop_string: str | None = None
        self.has_calls = False
        self.tokens: list[int] = []
        self.prompt_logprobs: list[Logprob] = []
        self.cached_tokens = 0
        self.accepted_tokens = 0
        self.rejected_tokens = 0
        self._piece = job.model.piece
        self._end_tokens = frozenset() if sequence.ignore_eos else job.model.vocabulary.end_tokens
        self._stop_tokens = job.stop_tokens
        self._visible = job.chat.visible_tokens if job.chat else frozenset()
        self._show_special = not job.body.skip_special_tokens
        self._parser = job.chat.new_parser() if job.chat else None
        self._decoder = Utf8Decoder()
        self._stops = StopFilter(job.stops)
        self._decoded_chars = 0
        self._released_chars = 0
        # Logprobs spell their tokens, so they are held back for as long as the text is.
        self._held: deque[Scored] = deque()

    def advance(self, progress: Progress) -> Update:
        if progress.cached_tokens is not None and not self.tokens:
            self.cached_tokens = progress.cached_tokens
        if progress.prompt_logprobs:
            self.prompt_logprobs = progress.prompt_logprobs
        self.rejected_tokens += progress.rejected_tokens
        known_tokens = len(self.tokens)
        text = self._read(progress)
        if self.finish is None and progress.finish is not None:
            self.finish = "stop" if progress.finish == "stop" else "length"
        if self.finish:
            text += self._stops.feed(self._decoder.finish()) + self._stops.finish()
        self._released_chars += len(text)
        scored = self._release_scored() if self._held else []
        return Update(self, self._parse(text), scored, self.tokens[known_tokens:])

    def _read(self, progress: Progress) -> str:
        """Take tokens up to the one that completes a stop; a target may have run past it."""
        released = ""
        for i, token in enumerate(progress.tokens):
            self.tokens.append(token)
            self.accepted_tokens += progress.origins[i] in _PREDICTED
            visible = token in self._visible
            if token in self._stop_tokens or (token in self._end_tokens and not visible):
                self.finish, self.stop_string = "stop", self._stop_tokens.get(token)
                break
            piece = self._piece(token, special=visible or self._show_special)
            text = self._decoder.feed(piece)
            if progress.logprobs:
                start = self._decoded_chars
                self._decoded_chars += len(text)
                end = self._decoded_chars + bool(self._decoder.pending)
                self._held.append(Scored(token, piece, progress.logprobs[i], start, end))
            released += self._stops.feed(text)
            if self._stops.matched is not None:
                self.finish, self.stop_string = "stop", self._stops.matched
                break
        return released

    def _release_scored(self) -> list[Scored]:
        scored = []
        while self._held and self._held[0].end <= self._released_chars:
            scored.append(self._held.popleft())
        if self.finish and self._held and self._held[0].start < self._released_chars:
            cut = self._held[0]  # the stop string begins inside this token
            cut.piece = _first_chars(cut.piece, self._released_chars - cut.start)
            scored.append(cut)
        return scored

    def _parse(self, text: str) -> list[Delta]:
        if self._parser is None:
            return [Content(text)] if text else []
        deltas = self._parser.feed(text) if text else []
        if self.finish:
            deltas = [*deltas, *self._parser.finish()]
        for delta in deltas:
            if isinstance(delta, CallStart):
                self.has_calls = True
        return deltas


def _first_chars(piece: bytes, chars: int) -> bytes:
    """The piece may begin with the last bytes of a character, which count as one."""
    starts = [i for i, byte in enumerate(piece) if i == 0 or byte & 0xC0 != 0x80]
    return piece[: starts[chars]] if chars < len(starts) else piece
