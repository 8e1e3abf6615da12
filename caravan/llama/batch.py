"""The tokens of one decode."""

import ctypes
from collections.abc import Sequence
from operator import index
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from caravan.llama.errors import BatchAddError, ClosedError, OptionError, TokenError
from caravan.llama.library import lib
from caravan.llama.native import Closeable
from caravan.llama.options import MAX_SEQUENCES, MAX_TOKENS

Tokens = Sequence[int] | NDArray[np.integer[Any]]

_MAX_POSITION = 2**30  # well inside the 32 bits in which llama.cpp adds to positions


class _Arrays:
    """numpy owns the memory, and llama.cpp's structure points into it."""

    def __init__(self, tokens: NDArray[np.int32]) -> None:
        self.tokens = tokens
        self.struct = lib.llama_batch(token=_pointer(tokens, ctypes.c_int32))

    def add_columns(self, n_seq_max: int) -> None:
        size = len(self.tokens)
        self.steps = np.arange(size, dtype=np.int32)
        self.positions = np.zeros(size, np.int32)
        self.n_seq_ids = np.zeros(size, np.int32)
        self.seq_ids = np.zeros((size, n_seq_max), np.int32)
        self.logits = np.zeros(size, np.int8)
        offsets = self.steps.astype(np.uintp) * self.seq_ids.strides[0]
        self.rows = offsets + self.seq_ids.ctypes.data
        self.struct.pos = _pointer(self.positions, ctypes.c_int32)
        self.struct.n_seq_id = _pointer(self.n_seq_ids, ctypes.c_int32)
        self.struct.seq_id = _pointer(self.rows, ctypes.POINTER(ctypes.c_int32))
        self.struct.logits = _pointer(self.logits, ctypes.c_int8)


class LlamaBatch(Closeable):
    """Room for `n_tokens` tokens, each in up to `n_seq_max` sequences.

    Whatever cannot be added raises BatchAddError and leaves the batch as it was.
    """

    _arrays: _Arrays | None
    _n_tokens: int
    _n_outputs: int
    # Kept as tokens are added, so that a context can check the batch without reading it.
    _max_seq_id: int
    _end_position: int
    _has_shared_tokens: bool

    def __init__(self, n_tokens: int, n_seq_max: int = 1) -> None:
        if not 1 <= index(n_tokens) <= MAX_TOKENS:
            raise OptionError(f"n_tokens should be from 1 to {MAX_TOKENS}, not {n_tokens}")
        if not 1 <= index(n_seq_max) <= MAX_SEQUENCES:
            raise OptionError(f"n_seq_max should be from 1 to {MAX_SEQUENCES}, not {n_seq_max}")
        arrays = _Arrays(np.zeros(n_tokens, np.int32))
        arrays.add_columns(n_seq_max)
        self._start(arrays, n_seq_max, borrowed=False)

    @classmethod
    def get_one(cls, tokens: Tokens) -> Self:
        """A batch that continues sequence 0, with logits for its last token.

        It borrows a contiguous int32 array without copying it, and cannot be added to.
        """
        array = token_array(tokens)
        if not len(array):
            raise BatchAddError("a batch needs at least one token")
        batch = cls.__new__(cls)
        batch._start(_Arrays(array), 1, borrowed=True)
        batch._n_tokens, batch._n_outputs = len(array), 1
        return batch

    @property
    def n_tokens(self) -> int:
        return self._n_tokens

    @property
    def n_outputs(self) -> int:
        """How many of the tokens have logits."""
        return self._n_outputs

    @property
    def capacity(self) -> int:
        return len(self._hold().tokens)

    def add(self, token: int, pos: int, seq_ids: Sequence[int], logits: bool) -> None:
        ids = [_checked_seq_id(seq_id) for seq_id in seq_ids]
        if not 1 <= len(ids) <= self._n_seq_max or len(set(ids)) < len(ids):
            raise BatchAddError(
                f"a token takes 1 to {self._n_seq_max} different sequence ids, not {ids}"
            )
        self.extend([token], pos, max(ids), 1 if logits else 0)
        arrays, row = self._hold(), self._n_tokens - 1
        arrays.n_seq_ids[row] = len(ids)
        arrays.seq_ids[row, : len(ids)] = ids
        self._has_shared_tokens |= len(ids) > 1

    def add_sequence(self, tokens: Tokens, seq_id: int, logits_all: bool = False) -> None:
        """A sequence from position 0. Its last token always has logits."""
        self.extend(tokens, 0, seq_id, len(tokens) if logits_all else min(1, len(tokens)))

    def extend(self, tokens: Tokens, first_pos: int, seq_id: int, n_logits: int) -> None:
        """A run of one sequence, with logits for its last `n_logits` tokens."""
        arrays, count = self._hold(), len(tokens)
        start, end = self._n_tokens, self._n_tokens + count
        if self._borrowed:
            raise BatchAddError("a batch from get_one borrows its tokens and cannot be added to")
        if end > len(arrays.tokens):
            raise BatchAddError(
                f"the batch holds {start} of {len(arrays.tokens)} tokens: no room for {count} more"
            )
        if not 0 <= index(first_pos) <= _MAX_POSITION:
            raise BatchAddError(f"position {first_pos} is not from 0 to {_MAX_POSITION}")
        if not 0 <= index(n_logits) <= count:
            raise BatchAddError(f"{count} tokens cannot have {n_logits} rows of logits")
        seq_id = _checked_seq_id(seq_id)
        if count == 1 and type(token := tokens[0]) is int and 0 <= token < 2**31:
            # A decode step: scalars are several times cheaper than slices.
            arrays.tokens[start] = token
            arrays.positions[start] = first_pos
            arrays.n_seq_ids[start] = 1
            arrays.seq_ids[start, 0] = seq_id
            arrays.logits[start] = n_logits
        else:
            try:
                arrays.tokens[start:end] = token_array(tokens)
            except TokenError as error:
                raise BatchAddError(str(error)) from None
            arrays.positions[start:end] = arrays.steps[:count] + first_pos
            arrays.n_seq_ids[start:end] = 1
            arrays.seq_ids[start:end, 0] = seq_id
            arrays.logits[start:end] = 0
            arrays.logits[end - n_logits : end] = 1
        self._n_tokens = end
        self._n_outputs += n_logits
        if count:
            self._max_seq_id = max(self._max_seq_id, seq_id)
            self._end_position = max(self._end_position, int(first_pos) + count)

    def clear(self) -> None:
        """Empty the batch and keep its memory."""
        self._n_tokens = self._n_outputs = self._max_seq_id = self._end_position = 0
        self._has_shared_tokens = False

    def close(self) -> None:
        self.clear()
        self._arrays = None

    def __len__(self) -> int:
        return self._n_tokens

    def __repr__(self) -> str:
        if self._arrays is None:
            return "LlamaBatch(closed)"
        return (
            f"LlamaBatch(n_tokens={self._n_tokens}, capacity={self.capacity}, "
            f"n_outputs={self._n_outputs}, n_seq_max={self._n_seq_max})"
        )

    def _start(self, arrays: _Arrays, n_seq_max: int, *, borrowed: bool) -> None:
        self._arrays = arrays
        self._n_seq_max = n_seq_max
        self._borrowed = borrowed
        self.clear()

    def _hold(self) -> _Arrays:
        arrays = self._arrays
        if arrays is None:
            raise ClosedError("this LlamaBatch is closed")
        arrays.struct.n_tokens = self._n_tokens
        return arrays


def token_array(tokens: Tokens) -> NDArray[np.int32]:
    """The tokens as llama.cpp reads them. numpy alone would round floats and wrap large ids."""
    array = np.asarray(tokens)
    if array.ndim != 1 or (len(array) and array.dtype.kind not in "iu"):
        raise TokenError("tokens should be a flat sequence of 32-bit integers")
    narrow = np.ascontiguousarray(array, np.int32)
    if array.dtype != np.int32 and (narrow != array).any():
        raise TokenError(f"token {array[narrow != array][0]} is not in any vocabulary")
    return narrow


def check_tokens(tokens: NDArray[np.int32], vocabulary_size: int) -> None:
    unsigned = tokens.view(np.uint32)  # negative ids become the largest
    if unsigned.max(initial=0) >= vocabulary_size:
        token = tokens[unsigned.argmax()]
        raise TokenError(f"token {token} is not in the vocabulary of {vocabulary_size}")


def _checked_seq_id(seq_id: int) -> int:
    if not 0 <= index(seq_id) < MAX_SEQUENCES:
        raise BatchAddError(f"sequence id {seq_id} is not from 0 to {MAX_SEQUENCES - 1}")
    return index(seq_id)


def _pointer(array: NDArray[Any], element: Any) -> Any:
    return ctypes.cast(array.ctypes.data, ctypes.POINTER(element))
