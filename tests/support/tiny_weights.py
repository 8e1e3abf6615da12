"""The sizes of the tiny models, and the random tensors that they are made of."""

import numpy as np

CONTEXT_TOKENS = 4096
WINDOW_TOKENS = 32
WIDTH = 64
LAYERS = 2
FEED_FORWARD = 128
EXPERTS = 5
CONV = 4


class Weights:
    """Tensors whose names begin with one of `left_out` are drawn, but not written."""

    def __init__(self, writer, seed, head_size, left_out=(), layers=LAYERS, heads_width=WIDTH):
        self.blocks = trunk_blocks(layers)
        self.head_block = f"blk.{layers}"
        self.heads_width = heads_width
        self.writer = writer
        self.rng = np.random.default_rng(seed)
        self.head_size = head_size
        self._left_out = left_out

    def settings(self, settings):
        writer = self.writer
        adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
        for key, value in settings.items():
            adders.get(type(value), writer.add_array)(f"{writer.arch}.{key}", value)

    def add(self, name, values):
        if not name.startswith(self._left_out):
            self.writer.add_tensor(name, np.asarray(values, np.float32))

    def random(self, name, *shape, scale=1.0):
        self.add(name, self.rng.normal(0, scale, shape))

    def linear(self, name, outputs, inputs, gain=1.0):
        self.random(f"{name}.weight", outputs, inputs, scale=gain / np.sqrt(inputs))

    def norm(self, name, size=WIDTH, bias=False):
        self.add(f"{name}.weight", np.ones(size))
        if bias:
            self.add(f"{name}.bias", np.zeros(size))

    def attention(self, block, head_norms=False):
        for name in ("attn_q", "attn_k", "attn_v"):
            self.linear(f"{block}.{name}", self.heads_width, WIDTH, gain=1.5)
        self.linear(f"{block}.attn_output", WIDTH, self.heads_width, gain=2)
        if head_norms:
            self.add(f"{block}.attn_q_norm.weight", np.full(self.head_size, 2))
            self.norm(f"{block}.attn_k_norm", self.head_size)

    def feed_forward(self, block, gated=True):
        if gated:
            self.norm(f"{block}.ffn_norm")
            self.linear(f"{block}.ffn_gate", FEED_FORWARD, WIDTH)
        self.linear(f"{block}.ffn_up", FEED_FORWARD, WIDTH)
        self.linear(f"{block}.ffn_down", WIDTH, FEED_FORWARD)


def trunk_blocks(layers=LAYERS):
    return [f"blk.{layer}" for layer in range(layers)]
