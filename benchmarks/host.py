"""The host's share of a step, which decides the speed on a GPU, where a decode takes 5 to 10 ms.

The logits are a script. Everything else is what a target runs: the engine, the filling of
llama.cpp's batch, and the messages to the ingresses. Times are this thread's CPU time.
"""

import argparse
import time
from collections.abc import Callable
from statistics import fmean, median
from typing import Any, Literal
from unittest.mock import patch

import numpy as np
from msgspec import msgpack

from benchmarks import curves
from caravan import BatchEntry, LlamaBatch
from caravan.cluster.backend import Limits, Logits
from caravan.cluster.costs import shape_of, warm_up
from caravan.cluster.engine.engine import Engine
from caravan.cluster.failover.outbox import Outbox
from caravan.cluster.messages import Sequence
from caravan.cluster.sampling.sampler import sample
from caravan.cluster.sampling.settings import Sampling

_SEQUENCES = 64
_VOCABULARY = 150_000
_PROMPT_TOKENS = 500
_INGRESSES = 2
_SETTLING_STEPS = 150  # in which a new engine learns its costs
_SETTINGS = {
    "greedy": Sampling(temperature=0),
    "unfiltered": Sampling(),
    "top-p 0.95": Sampling(top_p=0.95),
    "top-p 0.9 at 0.7": Sampling(temperature=0.7, top_p=0.9),
    "top-k 40, top-p 0.95, min-p 0.05": Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05),
}


def cpu_ms() -> float:
    return 1000 * time.thread_time()


def language_like(rows: int) -> Logits:
    """Probabilities that fall as a power of their rank, from nearly certain rows to open ones."""
    rng = np.random.default_rng(0)
    ranks = np.log(np.arange(1, _VOCABULARY + 1, dtype=np.float32))
    powers = rng.permutation(np.geomspace(1.2, 4, rows)).astype(np.float32)
    return np.stack([rng.permutation(20 - power * ranks) for power in powers])


def sampling_ratio(logits: Logits, settings: Sampling, repeats: int) -> tuple[float, float]:
    """Milliseconds to sample every row, and that over one `max` of the same logits."""
    pairs = []
    for position in range(repeats):
        started_ms = cpu_ms()
        logits.max()
        middle_ms = cpu_ms()
        for row, each in enumerate(logits):
            sample(each, settings, position * len(logits) + row)
        pairs.append((cpu_ms() - middle_ms, middle_ms - started_ms))
    return median(ours for ours, _ in pairs), median(ours / base for ours, base in pairs)


class _Device:
    """Fills a batch as the real backend does, and adds a GPU's time to the engine's clock."""

    head = None

    def __init__(self, logits: Logits) -> None:
        self.limits = Limits(
            cells=1 << 16,
            sequence_ids=254,
            ctx_size=4096,
            parallel=_SEQUENCES,
            batch_tokens=2048,
            output_rows=len(logits),
            vocabulary_size=_VOCABULARY,
            end_tokens=frozenset(),
        )
        self.now_ms = self.own_ms = 0.0
        self._logits = logits
        self._cost = curves.nearly_flat(8.0)
        self._batch = LlamaBatch(self.limits.batch_tokens)

    def clock_ms(self) -> float:
        return self.now_ms + 1000 * time.perf_counter()

    def decode(self, entries: list[BatchEntry]) -> Logits:
        self._batch.clear()
        for entry in entries:
            tokens, rows = entry.input_tokens, entry.output_rows
            self._batch.extend(tokens, entry.cached_len, entry.seq_id, rows)
        started_ms = cpu_ms()
        self.now_ms += self._cost(shape_of(entries))
        self.own_ms += cpu_ms() - started_ms
        return self._logits[: self._batch.n_outputs]

    def truncate(self, seq_id: int, n_tokens: int) -> None:
        pass


def step_ms(
    logits: Logits, speculation: Literal["auto", "off"], steps: int
) -> tuple[float, float, int]:
    """The host's mean and p99 time for a step apart from sampling, and the messages of a step."""
    device: Any = _Device(logits)
    outbox, channels = Outbox(), [str(n) for n in range(_INGRESSES)]
    for channel in channels:
        outbox.open(channel, 0.0)
    engine = Engine(device, outbox.deliver, device.clock_ms, speculation=speculation)
    warm_up(device, engine.costs, device.clock_ms)
    rng = np.random.default_rng(0)
    words = iter((rng.zipf(1.2, 1 << 20) % _VOCABULARY).tolist())  # repeats as a text's do
    for n in range(_SEQUENCES):
        outbox.expect(channels[n % _INGRESSES], [(str(n), 0)], 0)
        engine.add(Sequence(str(n), [n, *(next(words) for _ in range(_PROMPT_TOKENS))], 4000))

    def step() -> tuple[float, int]:
        device.own_ms, started_ms = 0.0, cpu_ms()
        engine.step()
        messages = [msgpack.encode(events) for events in map(outbox.take, channels) if events]
        return cpu_ms() - started_ms - device.own_ms, len(messages)

    stand_in: Callable[..., int] = lambda *_: next(words)  # noqa: E731
    with patch("caravan.cluster.engine.next_token.sample", stand_in):
        while not all(sequence.generating for sequence in engine.sequences.values()):
            step()
        for _ in range(_SETTLING_STEPS):
            step()
        times_ms, messages = zip(*(step() for _ in range(steps)), strict=True)
    return fmean(times_ms), float(np.percentile(times_ms, 99)), max(messages)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    logits = language_like(4 * _SEQUENCES)
    print(f"{_SEQUENCES} sequences, a vocabulary of {_VOCABULARY}, {_INGRESSES} ingresses")
    for speculation in ("off", "auto"):
        ms, p99_ms, messages = step_ms(logits, speculation, 20 * options.repeats)
        print(f"a step, {speculation}: {ms:.2f} ms (p99 {p99_ms:.2f}), {messages} messages")
    for name, settings in _SETTINGS.items():
        ms, ratio = sampling_ratio(logits[:_SEQUENCES], settings, options.repeats)
        print(f"sampling, {name}: {ms:.1f} ms, {ratio:.2f} times one max")


if __name__ == "__main__":
    main()
