"""Looks up tokens' embeddings as a model's graph would, but without running one."""

import ctypes
import os
import weakref
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from caravan.cluster.backend import Hidden
from caravan.llama.batch import Tokens, check_tokens, token_array
from caravan.llama.errors import DecodeError
from caravan.llama.gguf_file import read_gguf
from caravan.llama.library import ggml


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("block_values", c_int64), ("interleave", c_int64)),
        *(("block_bytes", c_size_t), ("is_quantised", c_bool)),
        ("to_float", CFUNCTYPE(None, c_char_p, c_void_p, c_int64)),  # null for f32
    )


class TokenEmbeddings:
    """It reads single rows of the file, since llama.cpp's own copy may be packed or on a GPU."""

    def __init__(self, path: Path, scale: float) -> None:
        self._path, self._scale = path, np.float32(scale)
        kind, _, self._offset, shape = read_gguf(path).tensors["token_embd.weight"]
        self._width, self._size = shape
        traits = ggml("ggml_get_type_traits", POINTER(_TypeTraits), c_int)(kind).contents
        self._row_bytes = self._width // traits.block_values * traits.block_bytes
        self._to_float = traits.to_float
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)

    def look_up(self, tokens: Tokens) -> Hidden:
        array, size = token_array(tokens), self._row_bytes
        check_tokens(array, self._size)
        stored = b"".join(
            os.pread(self._file, size, self._offset + n * size) for n in array.tolist()
        )
        if len(stored) != len(array) * size:
            raise DecodeError(f"{self._path} has been truncated")
        rows = np.empty((len(array), self._width), np.float32)
        if self._to_float:
            self._to_float(stored, rows.ctypes.data, rows.size)
        else:
            rows.ravel()[:] = np.frombuffer(stored, np.float32)
        if self._scale != 1:
            rows *= self._scale
        return rows
