"""Runs a model."""

import ctypes
from collections.abc import Sequence
from operator import index
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caravan.llama.batch import LlamaBatch, Tokens, check_tokens, token_array
from caravan.llama.errors import ContextFullError, DecodeError, OptionError
from caravan.llama.library import explain, forget_errors, lib
from caravan.llama.memory import Memory
from caravan.llama.model import Model
from caravan.llama.native import Native
from caravan.llama.params import POOLING_TYPES
from caravan.llama.sampler import Sampler

_NO_ROOM, _BAD_BATCH = 1, -1


class Context(Memory):
    """A cache of sequences over a model. Takes the fields of `ContextOptions`.

    `n_ctx`, `n_batch` and `n_ubatch` are what llama.cpp made of the options of those names.
    """

    def __init__(self, model: Model, **options: Any) -> None:
        super().__init__(model, **options)
        context = self._hold()
        self.n_batch: int = lib.llama_n_batch(context.pointer)
        self.n_ubatch: int = lib.llama_n_ubatch(context.pointer)
        pooling = lib.llama_pooling_type(context.pointer)
        self.pooling_type = next(name for name, code in POOLING_TYPES.items() if code == pooling)
        self._causal = bool(self._memory and lib.llama_get_causal_attn(context.pointer))
        self._has_logits = bool(self._memory) and not self.options.embeddings
        self._vocabulary_size = model.vocabulary.size
        self._kernels = model.kernels.computing(self._memory)

    def decode_batch(self, batch: LlamaBatch) -> NDArray[np.float32]:
        """A row of logits for each token that asked for one, in the batch's order.

        The result is a writable view of llama.cpp's buffer: copy what must outlast the next
        decode. It has no rows in a context for embeddings.
        """
        with self._lock:
            self._launch(batch)
            return self._wait_for_logits(batch)

    def decode(self, tokens: Tokens) -> NDArray[np.float32]:
        """Append to sequence 0, in as many batches as it takes, and return the next logits."""
        array = token_array(tokens)
        check_tokens(array, self._vocabulary_size)
        if not len(array):
            raise DecodeError("there are no tokens to decode")
        with self._lock:
            held = self.position_range(0)[1] + 1
            if held + len(array) > self.n_ctx_seq:
                raise ContextFullError(
                    f"the sequence holds {held} of {self.n_ctx_seq} tokens: "
                    f"no room for {len(array)} more"
                )
            step = self.n_batch if self._causal else len(array)
            for start in range(0, len(array), step):
                try:
                    logits = self.decode_batch(LlamaBatch.get_one(array[start : start + step]))
                except DecodeError as error:
                    error.partial |= start > 0
                    raise
            return logits.flatten()

    def generate(self, sampler: Sampler, tokens: Tokens, max_tokens: int = 256) -> str:
        """The text that follows the tokens, up to an end token, `max_tokens` or a full context.

        Whatever sequence 0 held is replaced.
        """
        if index(max_tokens) < 0:
            raise OptionError(f"max_tokens should not be negative, and is {max_tokens}")
        if not self._has_logits:
            raise DecodeError("a context for embeddings cannot generate")
        vocabulary = self.model.vocabulary
        history: list[int] = token_array(tokens).tolist()
        prompt_tokens = len(history)
        with self._lock:
            self.truncate(0, 0)
            logits = self.decode(history)
            limit = min(prompt_tokens + max_tokens, self.n_ctx_seq)
            while len(history) < limit:
                token = sampler.sample(logits, history, prompt_tokens, vocabulary)
                if token in vocabulary.end_tokens:
                    break
                history.append(token)
                if len(history) < limit:
                    try:
                        logits = self.decode([token])
                    except ContextFullError:  # other sequences hold the rest of the cache
                        break
        return vocabulary.detokenize(history[prompt_tokens:])

    def embed(self, inputs: Sequence[Tokens]) -> list[NDArray[np.float32]]:
        """One pooled vector for each input, not normalised, from one decode. Clears the cache.

        With rank pooling a vector holds the score of each of the model's labels.
        """
        if not self.options.embeddings or self.pooling_type == "none":
            raise DecodeError("embed needs embeddings=True, and a pooling_type other than none")
        if not inputs:
            return []
        if len(inputs) > self.n_seq_max:
            raise DecodeError(f"{len(inputs)} inputs are more than n_seq_max ({self.n_seq_max})")
        if not all(len(tokens) for tokens in inputs):
            raise DecodeError("an input has no tokens")
        total = sum(map(len, inputs))
        # llama.cpp pools each micro-batch alone, which is right only for the last token.
        if total > self.n_ubatch and self.pooling_type != "last":
            raise DecodeError(f"{total} tokens are more than n_ubatch ({self.n_ubatch})")
        batch = LlamaBatch(total)
        for seq_id, tokens in enumerate(inputs):
            batch.add_sequence(tokens, seq_id, logits_all=True)
        with self._lock:
            context = self._hold()
            self.clear()
            self.decode_batch(batch)
            ranks = self.pooling_type == "rank"
            measure = lib.llama_model_n_cls_out if ranks else lib.llama_model_n_embd_out
            width = measure(lib.llama_get_model(context.pointer))
            vectors = [lib.llama_get_embeddings_seq(context.pointer, n) for n in range(len(inputs))]
            return [np.array(_View(context, vector, width)) for vector in vectors]

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"n_ctx={self.n_ctx}, n_seq_max={self.n_seq_max}"
        return f"Context({self.model.path.name!r}, {state})"

    def _launch(self, batch: LlamaBatch) -> None:
        """On a GPU, this returns before the decode has finished."""
        context, arrays = self._hold(), batch._hold()
        self._check_batch(batch)
        check_tokens(arrays.tokens[: batch.n_tokens], self._vocabulary_size)
        forget_errors()
        with self._kernels:
            status = lib.llama_decode(context.pointer, arrays.struct)
        if status == _NO_ROOM:
            raise ContextFullError(f"the cache has no room for {batch.n_tokens} more tokens")
        if status:
            message = explain(f"llama.cpp could not decode the batch (status {status})")
            raise DecodeError(message, partial=status != _BAD_BATCH)

    def _wait_for_logits(self, batch: LlamaBatch) -> NDArray[np.float32]:
        n_outputs = batch.n_outputs if self._has_logits else 0
        if not n_outputs:
            # A GPU is still at work, and only a call for its outputs would wait for it.
            lib.llama_synchronize(self._hold().pointer)
        return self._logits(n_outputs)

    def _logits(self, n_outputs: int) -> NDArray[np.float32]:
        if not n_outputs:
            return np.empty((0, self._vocabulary_size), np.float32)
        context = self._hold()
        logits = lib.llama_get_logits(context.pointer)
        return np.asarray(_View(context, logits, n_outputs, self._vocabulary_size))

    def _check_batch(self, batch: LlamaBatch) -> None:
        n_tokens = batch.n_tokens
        n_outputs = batch.n_outputs if self._has_logits else n_tokens
        if not n_tokens:
            raise DecodeError("the batch is empty")
        if n_tokens > self.n_batch:
            raise DecodeError(f"{n_tokens} tokens are more than n_batch ({self.n_batch})")
        if n_tokens > self.n_ubatch and not self._causal:
            raise DecodeError(
                f"{n_tokens} tokens are more than n_ubatch ({self.n_ubatch}), "
                "and non-causal attention needs them all at once"
            )
        if n_outputs > self.options.n_outputs_max:
            raise DecodeError(
                f"{n_outputs} outputs are more than n_outputs_max ({self.options.n_outputs_max})"
            )
        if batch._max_seq_id >= self.n_seq_max:
            raise DecodeError(
                f"sequence id {batch._max_seq_id} is out of range for n_seq_max {self.n_seq_max}"
            )
        if limit := self.model.position_limit:
            end = (
                self.position_range(0)[1] + 1 + n_tokens if batch._borrowed else batch._end_position
            )
            if end > limit:
                raise DecodeError(f"this model has only {limit} positions, not {end}")
        if batch._has_shared_tokens and not self.options.kv_unified:
            raise DecodeError("a token can be in several sequences only with kv_unified")


class _View:
    """Floats in a context's buffer. An array made from this keeps the context from being freed."""

    def __init__(self, context: Native, floats: Any, *shape: int) -> None:
        if not floats:
            raise DecodeError(explain("llama.cpp gave no output"), partial=True)
        self._context = context
        self.__array_interface__ = {
            "version": 3,
            "typestr": "=f4",
            "shape": shape,
            "data": (ctypes.addressof(floats.contents), False),
        }
