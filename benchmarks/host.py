"""The host's share of a step, which decides the speed on a GPU, where a decode takes 5 to 10 ms.

The logits are a script. Everything else is what a target runs: the engine, the filling of
llama.cpp's batch, sampling, and the messages to the ingresses. Times are this thread's CPU time,
except on the asynchronous device, where they are real.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean, median
from typing import Any, Literal

import numpy as np
from msgspec import msgpack

from benchmarks import curves
from caravan import BatchEntry, LlamaBatch
from caravan.cluster.backend import BatchSampler, Draw, Limits, Logits, Meanwhile
from caravan.cluster.costs import BatchShape, shape_of, warm_up
from caravan.cluster.engine.engine import Engine
from caravan.cluster.engine.protocol import Emit
from caravan.cluster.failover.outbox import Outbox
from caravan.cluster.messages import Progress, Sequence
from caravan.cluster.sampling.sampler import sample
from caravan.cluster.sampling.settings import Sampling
from caravan.llama.batch_sampler import choose_sampler
from caravan.llama.host import usable_cpus

_SEQUENCES = 64
_VOCABULARY = 150_000
_PROMPT_TOKENS = 500
_INGRESSES = 2
_SETTLING_STEPS = 150  # in which a new engine learns its costs
_DEVICE_STEP_MS = 10.0  # for one token of each sequence
_SETTINGS = {
    "greedy": Sampling(temperature=0),
    "unfiltered": Sampling(),
    "top-p 0.95": Sampling(top_p=0.95),
    "top-p 0.9 at 0.7": Sampling(temperature=0.7, top_p=0.9),
    "top-k 40, top-p 0.95, min-p 0.05": Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05),
    "top-k 1,000, top-p 0.95": Sampling(top_k=1000, top_p=0.95),
    "top-k 20,000, top-p 0.95": Sampling(top_k=20_000, top_p=0.95),
}


def cpu_ms() -> float:
    return 1000 * time.thread_time()


def language_like(rows: int) -> Logits:
    """Probabilities that fall as a power of their rank, from nearly certain rows to open ones."""
    rng = np.random.default_rng(0)
    ranks = np.log(np.arange(1, _VOCABULARY + 1, dtype=np.float32))
    powers = rng.permutation(np.geomspace(1.2, 4, rows)).astype(np.float32)
    return np.stack([rng.permutation(20 - power * ranks) for power in powers])


def sampling_ratio(
    logits: Logits, settings: Sampling, sampler: BatchSampler | None, repeats: int
) -> tuple[float, float]:
    """Milliseconds to sample every row, and that over one `max` of the same logits."""
    pairs = []
    for step in range(repeats):
        started_ms = cpu_ms()
        logits.max()
        middle_ms = cpu_ms()
        draws = [Draw(row, settings, step * len(logits) + n) for n, row in enumerate(logits)]
        tokens = sampler.sample(draws) if sampler else [None] * len(draws)
        for draw, token in zip(draws, tokens, strict=True):
            if token is None:
                sample(*draw)
        pairs.append((cpu_ms() - middle_ms, middle_ms - started_ms))
    return median(ours for ours, _ in pairs), median(ours / base for ours, base in pairs)


class _Text:
    """Tokens that repeat as a text's do. As a sampler, it takes nearly no time."""

    def __init__(self) -> None:
        self._words = iter((np.random.default_rng(0).zipf(1.2, 1 << 20) % _VOCABULARY).tolist())

    def take(self, count: int) -> list[Any]:
        return [next(self._words) for _ in range(count)]

    def sample(self, draws: list[Draw]) -> list[int | None]:
        return self.take(len(draws))


class _Device:
    """Fills a batch as the real backend does, and adds a GPU's time to the engine's clock."""

    head = None

    def __init__(self, logits: Logits, sampler: BatchSampler | None) -> None:
        self.limits = Limits(
            cells=1 << 17,
            sequence_ids=254,
            ctx_size=4096,
            parallel=_SEQUENCES,
            batch_tokens=2048,
            output_rows=len(logits),
            vocabulary_size=_VOCABULARY,
            end_tokens=frozenset(),
        )
        self.sampler = sampler
        self.busy_ms = self.own_ms = 0.0
        self._logits = logits
        self._rng = np.random.default_rng(0)
        full_step = curves.nearly_flat(1.0)(BatchShape(_SEQUENCES, _SEQUENCES))
        self._cost = curves.nearly_flat(_DEVICE_STEP_MS / full_step)
        self._batch = LlamaBatch(self.limits.batch_tokens)

    def clock_ms(self) -> float:
        return self.busy_ms + 1000 * time.perf_counter()

    def decode(self, entries: list[BatchEntry], meanwhile: Meanwhile = None) -> Logits:
        self._batch.clear()
        for entry in entries:
            tokens, rows = entry.input_tokens, entry.output_rows
            self._batch.extend(tokens, entry.cached_len, entry.seq_id, rows)
        launched_s, started_ms = time.perf_counter(), cpu_ms()
        cost_ms = self._cost(shape_of(entries))
        # Other rows each time, or every sequence would repeat one token.
        first = self._rng.integers(len(self._logits) - self._batch.n_outputs + 1)
        self.own_ms += cpu_ms() - started_ms
        if meanwhile:
            meanwhile()
        self._wait(launched_s, cost_ms)
        return self._logits[first : first + self._batch.n_outputs]

    def _wait(self, launched_s: float, cost_ms: float) -> None:
        self.busy_ms += cost_ms

    def truncate(self, seq_id: int, n_tokens: int) -> None:
        pass


class _AsynchronousDevice(_Device):
    """Its time really passes, while the engine's thread sleeps and other threads may run."""

    is_real_time = False
    _covered_ms = 0.0  # the real time that `busy_ms` stands for

    def clock_ms(self) -> float:
        return super().clock_ms() - self._covered_ms

    def _wait(self, launched_s: float, cost_ms: float) -> None:
        """Host work that outlasts the decode counts as waiting. A sleep's overshoot does not."""
        waiting_s = time.perf_counter()
        hidden_ms = min(1000 * (waiting_s - launched_s), cost_ms)
        if self.is_real_time:
            time.sleep((cost_ms - hidden_ms) / 1000)
        self.busy_ms += cost_ms
        self._covered_ms += hidden_ms + 1000 * (time.perf_counter() - waiting_s)


class _Ingresses:
    """A target's channels, over which each sequence's events go to one of the ingresses."""

    def __init__(self) -> None:
        self._outbox, self._channels = Outbox(), [str(n) for n in range(_INGRESSES)]
        for channel in self._channels:
            self._outbox.open(channel, 0.0)
        for n in range(_SEQUENCES):
            self._outbox.expect(self._channels[n % _INGRESSES], [(str(n), 0)], 0)
        self.messages = 0

    def send(self, events: list[Progress]) -> None:
        self._outbox.deliver(events)
        waiting = map(self._outbox.take, self._channels)
        self.messages += len([msgpack.encode(events) for events in waiting if events])


def _settled_engine(
    device: Any, emit: Emit, speculation: Literal["auto", "off"], text: _Text
) -> Engine:
    engine = Engine(device, emit, device.clock_ms, speculation=speculation)
    warm_up(device, engine.costs, device.clock_ms)
    for n in range(_SEQUENCES):
        prompt = [n, *text.take(_PROMPT_TOKENS)]
        engine.add(Sequence(str(n), prompt, 4000, Sampling(seed=n, top_p=0.95)))
    while not all(sequence.generating for sequence in engine.sequences.values()):
        engine.step()
    for _ in range(_SETTLING_STEPS):
        engine.step()
    return engine


def step_ms(
    logits: Logits, speculation: Literal["auto", "off"], steps: int
) -> tuple[float, float, int]:
    """The host's mean and p99 time for a step apart from sampling, and the messages of a step."""
    text, ingresses = _Text(), _Ingresses()
    device = _Device(logits, text)
    engine = _settled_engine(device, ingresses.send, speculation, text)

    def step() -> tuple[float, int]:
        device.own_ms, ingresses.messages, started_ms = 0.0, 0, cpu_ms()
        engine.step()
        return cpu_ms() - started_ms - device.own_ms, ingresses.messages

    times_ms, messages = zip(*(step() for _ in range(steps)), strict=True)
    return fmean(times_ms), float(np.percentile(times_ms, 99)), max(messages)


def busy_share(logits: Logits, sampler: BatchSampler | None, steps: int) -> tuple[float, float]:
    """The share of time that the device works, and the milliseconds that it waits in a step."""
    device, ingresses = _AsynchronousDevice(logits, sampler), _Ingresses()
    with ThreadPoolExecutor(1) as loop:  # as in a target, another thread sends the events

        def emit(events: list[Progress]) -> None:
            loop.submit(ingresses.send, events)

        engine = _settled_engine(device, emit, "auto", _Text())
        device.is_real_time = True
        started_ms, before_ms = device.clock_ms(), device.busy_ms
        for _ in range(steps):
            engine.step()
        elapsed_ms, busy_ms = device.clock_ms() - started_ms, device.busy_ms - before_ms
    return busy_ms / elapsed_ms, (elapsed_ms - busy_ms) / steps


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--threads", type=int, default=usable_cpus(), help="beside the device")
    options = parser.parse_args()
    logits, steps = language_like(4 * _SEQUENCES), 20 * options.repeats
    print(f"{_SEQUENCES} sequences, a vocabulary of {_VOCABULARY}, {_INGRESSES} ingresses")
    for speculation in ("off", "auto"):
        ms, p99_ms, messages = step_ms(logits, speculation, steps)
        print(f"a step, {speculation}: {ms:.2f} ms (p99 {p99_ms:.2f}), {messages} messages")
    samplers: dict[str, tuple[BatchSampler | None, ...]] = {"numpy": (None, None)}
    if kernel := choose_sampler("auto", 1):
        samplers["the kernel"] = kernel, choose_sampler("auto", options.threads)
    for way, (on_one_thread, on_all) in samplers.items():
        for name, settings in _SETTINGS.items():
            ms, ratio = sampling_ratio(
                logits[:_SEQUENCES], settings, on_one_thread, options.repeats
            )
            print(f"{way} on one thread, {name}: {ms:.1f} ms, {ratio:.2f} times one max")
        share, idle_ms = busy_share(logits, on_all, steps)
        print(
            f"{way}, top-p 0.95: the device is busy {share:.0%}, and waits {idle_ms:.2f} ms a step"
        )


if __name__ == "__main__":
    main()
