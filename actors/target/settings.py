"""A request's settings on a target: read, checked and compiled once, off its event loop."""

import asyncio
import threading

from msgspec import msgpack

from caravan.cluster.backend import Backend, Grammar
from caravan.cluster.engine.protocol import chunk_refusal, settings_refusal
from caravan.cluster.groups import RequestGroup
from caravan.cluster.messages import Sequence

_INLINE_BYTES = 32 << 10  # so little is read in less time than it takes to wake a thread

_decode_settings = msgpack.Decoder(Sequence).decode
_decode_group = msgpack.Decoder(RequestGroup).decode

Unpacked = tuple[list[Sequence], Grammar | ValueError | None]


class RequestError(ValueError):
    """The request's own fault, unlike settings that no longer fit this target's model."""


class SharedSettings:
    def __init__(self, payload: bytes, backend: Backend) -> None:
        self._backend = backend
        self._payload = payload
        self._settings = _decode_settings(payload) if len(payload) <= _INLINE_BYTES else None
        self._prepared = False
        self._start: Grammar | ValueError | None = None
        self._lock = threading.Lock()

    async def unpack(self, group: bytes) -> Unpacked:
        """Its sequences, and their grammar after the output that they share, or why they fail."""
        if self._settings and not self._settings.grammar and len(group) <= _INLINE_BYTES:
            return self._unpack(group)
        return await asyncio.to_thread(self._unpack, group)

    def _unpack(self, group: bytes) -> Unpacked:
        with self._lock:
            if not self._prepared:
                settings = self._settings or _decode_settings(self._payload)
                self._start = self._prepare(settings)
                self._settings, self._payload, self._prepared = settings, b"", True
        assert self._settings is not None
        sequences, grammar = _decode_group(group).sequences(self._settings), self._start
        if grammar is None or isinstance(grammar, ValueError):
            return sequences, grammar
        with self._lock:
            grammar = grammar.copy()
        try:
            for token in sequences[0].output:
                grammar.advance(token)
        except ValueError as error:
            return sequences, RequestError(error)
        return sequences, grammar

    def _prepare(self, settings: Sequence) -> Grammar | ValueError | None:
        if cause := chunk_refusal(settings, self._backend.limits):
            return RequestError(cause)
        if cause := settings_refusal(settings, self._backend.limits):
            return ValueError(cause)
        try:
            return self._backend.compile_grammar(settings.grammar) if settings.grammar else None
        except ValueError as error:
            return RequestError(error)
