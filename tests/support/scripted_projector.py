"""A projector that takes any bytes. A cell's embedding is the token that stands for it."""

import os
import time

import numpy as np

from caravan.cluster.media import BadMediaError, ChunkEmbedding, MediaChunk, MediaLayout, chunk_id

BROKEN = b"broken"  # a file that begins so cannot be decoded
CRASHES = b"crashes"  # and one that begins so ends the process that encodes it
SLOW = b"slow"  # and here each chunk takes SLOW_CHUNK_S
SLOW_CHUNK_S = 1.0
OPENING, CLOSING = 5, 6


class ScriptedProjector:
    fingerprint = "script"

    def __init__(self, spec=None, *, chunks=2, cells=20, positions=None, causal=True):
        self._shapes = [(cells, positions or cells, causal)] * chunks
        self.encoded = []

    def lay_out(self, file):
        if file.data.startswith(BROKEN):
            raise BadMediaError("it is damaged")
        shapes = enumerate(self._shapes)
        chunks = (MediaChunk(chunk_id(self.fingerprint, file, n), *shape) for n, shape in shapes)
        return MediaLayout((OPENING, *chunks, CLOSING))

    def encode(self, file):
        if file.data.startswith(CRASHES):
            os._exit(1)
        self.encoded.append(file)
        for chunk in self.lay_out(file).chunks:
            if file.data.startswith(SLOW):
                time.sleep(SLOW_CHUNK_S)
            yield embedding_of(chunk)


def embedding_of(chunk):
    return ChunkEmbedding(chunk.id, np.array(chunk.tokens(), np.int32).view(np.float32)[:, None])
