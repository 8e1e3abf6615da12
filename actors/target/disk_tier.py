"""A target's disk tier: the threads that keep its files off the engine's thread and event loop."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from weakref import WeakValueDictionary

from caravan.actors.target.disk_store import DiskStore
from caravan.cluster.backend import Clock
from caravan.cluster.engine.engine import Engine
from caravan.cluster.kv.disk_index import DiskHit, DiskIndex, Turn
from caravan.cluster.kv.disk_reads import ReadPolicy
from caravan.cluster.kv.prefixes import Prefix
from caravan.cluster.kv.ram_tier import Checkpoint, SavedState
from caravan.cluster.kv.write_behind import Tier, WriteBehind
from caravan.cluster.messages import Sequence
from caravan.cluster.specs import DiskCacheSpec

WRITE_RETRY_MS = 30_000.0  # After the disk refuses a write, nothing is copied for this long.
_LEAST_PATIENCE_S = 1.0

logger = logging.getLogger(__name__)


class DiskTier(Tier):
    def __init__(
        self, spec: DiskCacheSpec, engine: Engine, clock_ms: Clock, wake_engine: Callable[[], None]
    ) -> None:
        self._spec = spec
        self._engine = engine
        self._clock_ms = clock_ms
        self._wake_engine = wake_engine
        limits = engine.limits
        # Files outlive an upgrade, and llama.cpp may change how it lays a state out.
        fingerprint = f"{limits.fingerprint} llama-cpp-python {version('llama-cpp-python')}"
        self._store = DiskStore(spec, fingerprint, limits.memory.keeps_history)
        self._reads = ReadPolicy(limits, engine.costs, engine.cache.block_index)
        self._write_behind = WriteBehind(engine.cache, self, clock_ms)
        # Each has a thread, so that a miss waits for no read, and a read for no write.
        self._finder, self._reader, self._writer = (
            ThreadPoolExecutor(1, f"disk-{job}") for job in ("finder", "reader", "writer")
        )
        # Requests that come together share one copy of what was read.
        self._in_use: WeakValueDictionary[tuple[str, int], SavedState] = WeakValueDictionary()
        self._retry_at_ms = 0.0
        self._finder.submit(self._store.refresh)
        self._start_job(self._store.tidy)

    @property
    def used_bytes(self) -> int:
        return self._store.used_bytes

    async def fetch(self, sequence: Sequence, offered: SavedState | None) -> SavedState | None:
        """A state from disk if that should be quicker, and otherwise the one already on offer."""
        prompt = Prefix(sequence.cache_key, sequence.prompt + sequence.output)
        n_held, n_wanted = self._reads.held_tokens(prompt, offered), len(prompt.tokens) - 1
        if n_held >= n_wanted or (sequence.prompt_logprobs and not sequence.output):
            return offered
        run = asyncio.get_running_loop().run_in_executor
        patience_s = max(_LEAST_PATIENCE_S, self._reads.recompute_ms(n_held, n_wanted) / 1000)
        try:
            async with asyncio.timeout(patience_s):
                if hit := await run(self._finder, self._find, prompt, n_held):
                    return await run(self._reader, self._read, hit, prompt.salt) or offered
        except TimeoutError:
            self._store.warn_once("slow", f"in {self._spec.path} is too slow to wait for")
        return offered

    def _find(self, prompt: Prefix, n_held: int) -> DiskHit | None:
        self._store.refresh()
        return self._reads.choose(self._store.index, prompt, n_held)

    def _read(self, hit: DiskHit, salt: str) -> SavedState | None:
        if saved := self._in_use.get((hit.entry.name, hit.checkpoint)):
            return saved
        started_ms = self._clock_ms()
        if (parts := self._store.read(hit)) is None:
            return None
        self._reads.observe(hit.size_bytes, self._clock_ms() - started_ms)
        tokens, fingerprint = hit.entry.tokens, self._engine.limits.fingerprint
        saved = SavedState(Prefix(salt, tokens), parts[0], fingerprint)
        if hit.checkpoint:
            before = Prefix(salt, tokens[: hit.n_tokens])
            saved.checkpoint = Checkpoint(before, parts[1], fingerprint)
        self._in_use[hit.entry.name, hit.checkpoint] = saved
        return saved

    def _write(self, turn: Turn, states: list[SavedState]) -> None:
        if not self._store.write(turn, states):
            self._retry_at_ms = self._clock_ms() + WRITE_RETRY_MS

    def _start_job(self, job: Callable[[], None]) -> None:
        self._job = self._writer.submit(job)
        self._job.add_done_callback(self._end_job)

    def _end_job(self, job: Future[None]) -> None:
        if error := job.exception():
            logger.error("the disk cache has failed", exc_info=error)
        self._wake_engine()

    # The rest runs on the engine's thread.

    def step(self) -> bool:
        """Copy one ended sequence, if there is time. Returns whether another could follow now."""
        return self._write_behind.step(self._engine.busy)

    def is_flushed(self) -> bool:
        """Whether all that can be written has been."""
        return self._job.done() and not (self._engine.cache.unsaved and self.accepts_write)

    @property
    def capacity_bytes(self) -> int:
        return self._spec.size_bytes

    @property
    def index(self) -> DiskIndex:
        return self._store.index

    @property
    def accepts_write(self) -> bool:
        return self._job.done() and self._clock_ms() >= self._retry_at_ms

    def write(self, turn: Turn, states: list[SavedState]) -> None:
        self._start_job(partial(self._write, turn, states))

    def touch(self, name: str) -> None:
        self._start_job(partial(self._store.touch, name))
