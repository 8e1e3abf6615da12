"""One model's prefill replicas, and when a prompt is better read on one of them than in place."""

from zlib import crc32

import numpy as np

from caravan.cluster.routing.messages import Report, RouteRequest
from caravan.cluster.routing.pool import (
    CTX,
    FINGERPRINT,
    MOVE_BYTES_PER_MS,
    MOVE_OVERHEAD_MS,
    PREFILL,
    READY,
    TOKEN_MS,
    InPlaceRead,
    Pool,
)

_LEAST_TOKENS = 64
# The wait of each stream that a prompt stalls counts as much as the prompt's own, up to so many.
_MOST_STALLED_STREAMS = 8


class PrefillPool(Pool):
    """Its replicas have prefixes and queues like any target, but are never assigned a request."""

    def choose(self, request: RouteRequest, reading: InPlaceRead, now_ms: float) -> str | None:
        """The one that should read the prompt, which is reserved. None is for reading in place."""
        decoder, missing = reading.report, request.prompt_tokens - reading.cached_tokens
        if not (self._targets and request.may_hand_over) or missing < _LEAST_TOKENS:
            return None
        table, cached = self._table, self._cached_tokens(request)
        able = (table[READY] > 0) & (table[CTX] >= request.prompt_tokens)
        able &= table[FINGERPRINT] == crc32(decoder.fingerprint.encode())
        if request.adapters:
            able &= self._having(request.adapters)
        streams = min(reading.sequences, _MOST_STALLED_STREAMS)
        in_place_ms = (reading.queued_tokens + missing * (1 + streams)) * decoder.token_ms

        queued = table[PREFILL] + self._reserved[PREFILL]
        read_ms = (queued + request.prompt_tokens - cached) * table[TOKEN_MS]
        move_ms, restore_ms = _copy_ms(decoder, request.prompt_tokens, missing)
        # Cells leave while later ones are computed. A window or a state is only ready at the end.
        overlaps = decoder.status.memory == "attention"
        apart_ms = np.maximum(read_ms, move_ms) if overlaps else read_ms + move_ms
        apart_ms += MOVE_OVERHEAD_MS + decoder.step_ms + restore_ms * (1 + streams)
        apart_ms[~able] = np.inf
        column = int(apart_ms.argmin())
        target = self._columns[column]
        if target is None or apart_ms[column] >= in_place_ms:
            return None
        self._reserve(request, target, int(cached[column]), now_ms)
        return target.report.status.id


def _copy_ms(decoder: Report, prompt_tokens: int, missing_tokens: float) -> tuple[float, float]:
    """On the way to the decoder, and into its cache."""
    tokens = missing_tokens if decoder.status.memory == "attention" else prompt_tokens
    size_bytes = tokens * decoder.bytes_per_cell + decoder.checkpoint_bytes
    move_ms = size_bytes / (decoder.pull_bytes_per_ms or MOVE_BYTES_PER_MS)
    return move_ms, size_bytes / decoder.copy_bytes_per_ms
