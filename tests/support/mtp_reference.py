"""Qwen3.5's MTP head in plain numpy, with no cache: what a drafter's guesses should be."""

import numpy as np
from gguf import GGUFReader


def head_guesses(path, tokens, hidden_rows, depth):
    """The head's logits for each of the `depth` tokens after `tokens`.

    `hidden_rows[p]` is the target's `h_nextn` row at position p, for all tokens but the last.
    Position p of the head takes token p and row p - 1, or zeros at 0. Each further position takes
    the greedy guess and the head's own row.
    """
    assert len(hidden_rows) == len(tokens) - 1
    head = _Head(path)
    tokens, rows, guesses = list(tokens), [np.zeros(head.width), *hidden_rows], []
    for _ in range(depth):
        rows.append(head.last_row(tokens, np.array(rows, np.float64)))
        guesses.append(head.weights["output"] @ rows[-1])
        tokens.append(int(guesses[-1].argmax()))
    return guesses


class _Head:
    def __init__(self, path):
        reader = GGUFReader(path)

        def setting(key):
            return reader.fields[f"qwen35.{key}"].contents()

        block = f"blk.{setting('block_count') - 1}."
        self.weights = {
            tensor.name.removeprefix(block).removesuffix(".weight"): tensor.data.astype(np.float64)
            for tensor in reader.tensors
        }
        self.width, self._heads = setting("embedding_length"), setting("attention.head_count")
        self._epsilon = setting("attention.layer_norm_rms_epsilon")
        rotated = setting("rope.dimension_count")
        self._frequencies = setting("rope.freq_base") ** -(np.arange(0, rotated, 2) / rotated)

    def last_row(self, tokens, hidden):
        embedded = self._norm(self.weights["token_embd"][tokens], "nextn.enorm")
        joined = np.hstack([embedded, self._norm(hidden, "nextn.hnorm")])
        x = self._linear(joined, "nextn.eh_proj")
        x = x[-1] + self._attend(self._norm(x, "attn_norm"))
        normed = self._norm(x, "post_attention_norm")
        gate, up = self._linear(normed, "ffn_gate"), self._linear(normed, "ffn_up")
        x = x + self._linear(gate * _sigmoid(gate) * up, "ffn_down")
        return self._norm(x, "nextn.shared_head_norm")

    def _attend(self, x):
        """For the last position, which sees all."""
        queries, keys, values = (
            self._linear(x, f"attn_{name}").reshape(len(x), self._heads, -1) for name in "qkv"
        )
        queries, gates = np.split(queries, 2, axis=-1)
        query = self._rotate(self._norm(queries, "attn_q_norm"))[-1]
        keys = self._rotate(self._norm(keys, "attn_k_norm"))
        scores = np.einsum("hd,phd->ph", query, keys) / np.sqrt(query.shape[-1])
        shares = np.exp(scores - scores.max(axis=0))
        mixed = np.einsum("ph,phd->hd", shares / shares.sum(axis=0), values)
        return self._linear((mixed * _sigmoid(gates[-1])).ravel(), "attn_output")

    def _rotate(self, x):
        """For text, all sections of M-RoPE have the same position."""
        pairs = len(self._frequencies)
        angles = np.arange(len(x))[:, None, None] * self._frequencies
        first, second, rest = np.split(x, [pairs, 2 * pairs], axis=-1)
        cos, sin = np.cos(angles), np.sin(angles)
        return np.concatenate([first * cos - second * sin, first * sin + second * cos, rest], -1)

    def _linear(self, x, name):
        return x @ self.weights[name].T

    def _norm(self, x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self._epsilon) * self.weights[name]


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))
