"""Turns images and sounds into a model's embeddings, with libmtmd and without the text weights."""

import hashlib
import os
import threading
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_void_p
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caravan.cluster.media import (
    BadMediaError,
    ChunkEmbedding,
    MediaChunk,
    MediaFile,
    MediaLayout,
    chunk_id,
)
from caravan.cluster.specs import EncoderSpec
from caravan.llama.devices import gpus_given
from caravan.llama.errors import LlamaError, LoadError
from caravan.llama.gguf_file import file_fingerprint
from caravan.llama.library import explain, forget_errors, lib, mtmd_library, quietly
from caravan.llama.native import Native, Owner
from caravan.llama.options import ModelOptions
from caravan.llama.params import model_params
from caravan.llama.projector_file import check_pair, read_projector
from caravan.llama.projector_input import read_bitmaps
from caravan.llama.vocabulary import Vocabulary
from caravan.llama.weights import Weights
from caravan.media.limits import MAX_FILE_TOKENS

_DECODING_VERSION = 1  # raise it when the same file would give other pixels or samples
_FAR_POSITION = 2**20
_PROBE_SIDES = (64, 2048)  # an image of one tile, and one of several


class LlamaProjector(Owner):
    """A `Projector`. Loading raises LoadError, or OptionError for its token settings."""

    def __init__(self, spec: EncoderSpec) -> None:
        self._mtmd = mtmd = mtmd_library()
        path, model_path = Path(spec.projector_path), Path(spec.path)
        check_pair(path, model_path)
        header = read_projector(path)
        self.modalities = header.modalities
        self._noncausal_tokens = spec.noncausal_tokens
        self._encoding = threading.Lock()  # libmtmd has one buffer for its output

        params = mtmd.mtmd_context_params_default()
        gpus = [] if spec.gpu_bytes == 0 else gpus_given(spec.gpu_ids or range(ceil(spec.gpus)))
        params.use_gpu, params.device = bool(gpus), gpus[0].pointer if gpus else None
        params.n_threads, params.print_timings = spec.threads, False
        limits = header.token_limits(
            spec.image_min_tokens, spec.image_max_tokens, spec.noncausal_tokens
        )
        params.image_min_tokens, params.image_max_tokens = limits
        with quietly():
            text = _without_weights(model_path)
            model = text._hold()
            forget_errors()
            pointer = mtmd.mtmd_init_from_file(os.fsencode(path), model.pointer, params)
        if not pointer:
            raise LoadError(explain(f"cannot load {path}"))
        self._native = Native(pointer, mtmd.mtmd_free, model)
        self._width: int = lib.llama_model_n_embd_inp(model.pointer)
        self._has_mrope: bool = mtmd.mtmd_decode_use_mrope(pointer)
        vocabulary = Vocabulary(model, text.metadata).fingerprint
        facts = (file_fingerprint(path), vocabulary, self._has_mrope, limits, _DECODING_VERSION)
        self.fingerprint = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
        if "image" in self.modalities and self._lacks_markers():
            reason = "its vocabulary lacks the tokens that go around an image"
            raise LoadError(f"cannot use {path.name} with {model_path.name}: {reason}")

    def lay_out(self, file: MediaFile) -> MediaLayout:
        return self._lay_out(file, self._read(file)[1])

    def encode(self, file: MediaFile) -> Iterator[ChunkEmbedding]:
        bitmap, empty = self._read(file)
        layout = self._lay_out(file, empty)  # so that the limits hold before any preprocessing
        chunks = self._tokenize(bitmap)
        del bitmap
        sources = [part for part in self._parts(chunks) if isinstance(part, c_void_p)]
        for chunk, source in zip(layout.chunks, sources, strict=True):
            yield ChunkEmbedding(chunk.id, self._rows(source, chunk), *self._grid(source, chunk))

    def _read(self, file: MediaFile) -> tuple[Native, Native]:
        if file.kind not in self.modalities:
            raise BadMediaError(f"this model takes no {file.kind} input")
        return read_bitmaps(self._hold(), file)

    def _tokenize(self, bitmap: Native) -> Native:
        mtmd, projector = self._mtmd, self._hold()
        chunks = Native(mtmd.mtmd_input_chunks_init(), mtmd.mtmd_input_chunks_free, projector)
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), add_special=False, parse_special=True)
        bitmaps = (c_void_p * 1)(bitmap.pointer)
        forget_errors()
        if mtmd.mtmd_tokenize(projector.pointer, chunks.pointer, byref(text), bitmaps, 1):
            raise BadMediaError(explain("the model's projector cannot take this file"))
        return chunks

    def _parts(self, chunks: Native) -> Iterator[int | c_void_p]:
        """Text tokens, and pointers into `chunks` for those of its chunks that have cells."""
        mtmd, count = self._mtmd, c_size_t()
        for index in range(mtmd.mtmd_input_chunks_size(chunks.pointer)):
            source = c_void_p(mtmd.mtmd_input_chunks_get(chunks.pointer, index))
            if mtmd.mtmd_input_chunk_get_type(source) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                tokens = mtmd.mtmd_input_chunk_get_tokens_text(source, byref(count))
                yield from tokens[: count.value]
            elif mtmd.mtmd_input_chunk_get_n_tokens(source):
                yield source

    def _lay_out(self, file: MediaFile, bitmap: Native) -> MediaLayout:
        mtmd, projector, chunks = self._mtmd, self._hold(), self._tokenize(bitmap)
        parts: list[int | MediaChunk] = []
        n_chunks = 0
        for part in self._parts(chunks):
            if isinstance(part, int):
                parts.append(part)
                continue
            chunk = MediaChunk(
                chunk_id(self.fingerprint, file, n_chunks),
                cells=mtmd.mtmd_input_chunk_get_n_tokens(part),
                positions=mtmd.mtmd_input_chunk_get_n_pos(part),
                causal=not mtmd.mtmd_decode_use_non_causal(projector.pointer, part),
            )
            if not chunk.causal and chunk.cells > self._noncausal_tokens:
                limit = f"n_ubatch ({self._noncausal_tokens})"
                raise BadMediaError(f"the image makes {chunk.cells} tokens, more than {limit}")
            parts.append(chunk)
            n_chunks += 1
        layout = MediaLayout(tuple(parts))
        if not n_chunks:
            raise BadMediaError("the file is too small for the model's projector")
        if layout.n_tokens > MAX_FILE_TOKENS:
            limit = f"the limit is {MAX_FILE_TOKENS:,}"
            raise BadMediaError(f"the file makes {layout.n_tokens:,} tokens, and {limit}")
        return layout

    def _rows(self, source: c_void_p, chunk: MediaChunk) -> NDArray[np.float32]:
        mtmd, projector = self._mtmd, self._hold()
        if (cells := mtmd.mtmd_input_chunk_get_n_tokens(source)) != chunk.cells:
            raise LlamaError(f"libmtmd counted {chunk.cells} cells in a chunk that has {cells}")
        with self._encoding:
            forget_errors()
            if mtmd.mtmd_encode_chunk(projector.pointer, source):
                raise LlamaError(explain("libmtmd could not encode the file"))
            output = mtmd.mtmd_get_output_embd(projector.pointer)
            rows = np.array(np.ctypeslib.as_array(output, (cells, self._width)), np.float32)
        # In a cache that sequences share, a NaN would pass through the mask into the others.
        if not np.isfinite(rows).all():
            raise BadMediaError("the model's projector overflows on this file")
        return rows

    def _grid(self, source: c_void_p, chunk: MediaChunk) -> tuple[Any, Any]:
        """The `grid` and `grid_moves` of a ChunkEmbedding."""
        mtmd = self._mtmd
        image = mtmd.mtmd_input_chunk_get_tokens_image(source)
        if not (self._has_mrope and image):
            return None, None

        def positions(start: int) -> NDArray[np.int32]:
            cells = (mtmd.mtmd_decoder_pos * chunk.cells)()
            mtmd.mtmd_helper_image_get_decoder_pos(image, start, cells)
            time, column, row, spare = np.frombuffer(cells, np.int32).reshape(-1, 4).T
            return np.stack([time, row, column, spare])

        grid = positions(0)
        return grid, (positions(_FAR_POSITION) - grid) // np.int32(_FAR_POSITION)

    def _lacks_markers(self) -> bool:
        """libmtmd puts -1 for a token that it does not find, which would pass for a cell."""
        mtmd = self._mtmd
        for side in _PROBE_SIDES:
            empty = Native(mtmd.mtmd_bitmap_init(side, side, None), mtmd.mtmd_bitmap_free)
            if any(isinstance(p, int) and p < 0 for p in self._parts(self._tokenize(empty))):
                return True
        return False


def _without_weights(path: Path) -> Weights:
    params = model_params(ModelOptions(load_mode="none"), [])
    params.no_alloc, params.use_extra_bufts = True, False
    return Weights(path, params)
