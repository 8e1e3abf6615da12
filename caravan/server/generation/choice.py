"""One sequence's tokens on their way to text: UTF-8, stop strings, parsing and counts."""

from collections import deque
from typing import Literal

from msgspec import Struct

from caravan.chat.output.parser import CallStart, Content, Delta, Reasoning, merged
from caravan.chat.output.text import StopFilter, Utf8Decoder
from caravan.cluster.messages import GUESSED, Logprob, Origin, Progress, Sequence
from caravan.server.generation.job import Job


class Scored(Struct, gc=False):
    """A token with its logprob. `start` and `end` count characters of the generated text."""

    token: int
    piece: bytes
    logprob: Logprob
    start: int
    end: int


class Update(Struct):
    """What one event added to a choice."""

    choice: "Choice"
    deltas: list[Delta]
    scored: list[Scored]
    tokens: list[int]

    @property
    def text(self) -> str:
        return "".join(delta.text for delta in self.deltas if isinstance(delta, Content))


class Choice:
    def __init__(self, index: int, sequence: Sequence, job: Job) -> None:
        self.index = index
        self.sequence = sequence
        self.finish: Literal["stop", "length"] | None = None
        self.stop_string: str | None = None
        self.has_calls = False
        self.tokens: list[int] = []
        self.origins: list[Origin] = []  # of `tokens`, and of any that a target ran on with
        self.prompt_logprobs: list[Logprob] = []
        self.embedding = b""
        self.cached_tokens = 0
        self.reasoning_tokens = 0
        self.accepted_tokens = 0
        self.rejected_tokens = 0
        self._piece = job.model.piece
        self._end_tokens = frozenset() if sequence.ignore_eos else job.model.vocabulary.end_tokens
        self._stop_tokens = job.settings.stop_tokens
        self._min_tokens = sequence.sampling.min_tokens
        self._visible = job.chat.visible_tokens if job.chat else frozenset()
        self._show_special = not job.settings.skip_special_tokens
        self._parser = job.chat.new_parser() if job.chat else None
        self._cutoff = job.new_cutoff() if job.new_cutoff else None
        self._decoder = Utf8Decoder()
        self._stops = StopFilter(job.settings.stops)
        self._decoded_chars = 0
        self._released_chars = 0
        # Logprobs spell their tokens, so they are held back for as long as the text is.
        self._held: deque[Scored] = deque()

    def advance(self, progress: Progress) -> Update:
        if progress.cached_tokens is not None and not self.tokens:
            self.cached_tokens = progress.cached_tokens
        if progress.prompt_logprobs:
            self.prompt_logprobs = progress.prompt_logprobs
        self.embedding = progress.embedding
        self.rejected_tokens += progress.rejected_tokens
        self.origins += progress.origins
        known_tokens = len(self.tokens)
        deltas: list[Delta] = []
        for i, token in enumerate(progress.tokens):
            self.tokens.append(token)
            self.accepted_tokens += progress.origins[i] in GUESSED
            deltas += self._release(self._read(token, progress.logprobs[i : i + 1]))
            if self.finish:  # a target may have run past it
                break
        if self.finish is None and progress.finish is not None:
            self.finish = "stop" if progress.finish == "stop" else "length"
        if self.finish:
            deltas += self._release(self._stops.feed(self._decoder.finish()) + self._stops.finish())
            deltas += self._noted(self._parser.finish()) if self._parser else []
        scored = self._release_scored() if self._held else []
        deltas = merged(deltas) if len(deltas) > 1 else deltas
        return Update(self, deltas, scored, self.tokens[known_tokens:])

    def _read(self, token: int, logprobs: list[Logprob]) -> str:
        """Return the text that the token lets through the stop strings."""
        # Before `min_tokens` a stop token comes only where a grammar or a bias leaves no other.
        may_stop = len(self.tokens) > self._min_tokens
        if token in self._end_tokens or (may_stop and token in self._stop_tokens):
            self.finish, self.stop_string = "stop", self._stop_tokens.get(token)
            return ""
        piece = self._piece(token, special=self._show_special or token in self._visible)
        text = self._decoder.feed(piece)
        if logprobs:
            start = self._decoded_chars
            self._decoded_chars += len(text)
            end = self._decoded_chars + bool(self._decoder.pending)
            self._held.append(Scored(token, piece, logprobs[0], start, end))
        if self._cutoff and (kept := self._cutoff(text)) is not None:
            self.finish, text = "length", text[:kept]
            self._decoder.finish()  # half a character may follow the cut
        if not may_stop:
            return text
        text = self._stops.feed(text)
        if self._stops.matched is not None:
            self.finish, self.stop_string = "stop", self._stops.matched
        return text

    def _release(self, text: str) -> list[Delta]:
        if not text:
            return []
        self._released_chars += len(text)
        return self._noted(self._parser.feed(text)) if self._parser else [Content(text)]

    def _noted(self, deltas: list[Delta]) -> list[Delta]:
        for delta in deltas:
            if isinstance(delta, Reasoning):
                self.reasoning_tokens = len(self.tokens)
            elif isinstance(delta, CallStart):
                self.has_calls = True
        return deltas

    def _release_scored(self) -> list[Scored]:
        scored = []
        while self._held and self._held[0].end <= self._released_chars:
            scored.append(self._held.popleft())
        if self.finish and self._held and self._held[0].start < self._released_chars:
            cut = self._held[0]  # the stop string begins inside this token
            cut.piece = _first_chars(cut.piece, self._released_chars - cut.start)
            scored.append(cut)
        return scored


def _first_chars(piece: bytes, chars: int) -> bytes:
    """The piece may begin with the last bytes of a character, which count as one."""
    starts = [i for i, byte in enumerate(piece) if i == 0 or byte & 0xC0 != 0x80]
    return piece[: starts[chars]] if chars < len(starts) else piece
