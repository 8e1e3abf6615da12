"""An encoder's work: whose file is next, and which results it keeps."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from caravan.cluster.media import ChunkEmbedding, MediaFile

OnEncoded = Callable[[list[ChunkEmbedding] | Exception], None]


class FileKey(NamedTuple):
    """A result is shared only under one key, so that its speed tells nobody what others sent."""

    tenant: str
    cache_salt: str
    kind: str
    digest: str

    @classmethod
    def of(cls, tenant: str, cache_salt: str, file: MediaFile) -> "FileKey":
        return cls(tenant, cache_salt, file.kind, file.digest)


class EncodeJob:
    def __init__(self, key: FileKey, chunks: Iterator[ChunkEmbedding]) -> None:
        self.key = key
        self.chunks = chunks  # each takes the device's time
        self.done: list[ChunkEmbedding] = []
        self.listeners: list[OnEncoded] = []


class EncodeQueue:
    """Tenants take turns, a chunk at a time. Each tenant's files go in the order of arrival."""

    def __init__(
        self, encode: Callable[[MediaFile], Iterator[ChunkEmbedding]], cache_bytes: int
    ) -> None:
        """`encode` does no work until its first chunk is asked for."""
        self._encode = encode
        self._capacity_bytes = cache_bytes
        self._jobs: dict[FileKey, EncodeJob] = {}
        self._turns: dict[str, deque[EncodeJob]] = {}  # by tenant, the next one first
        self._cache: dict[FileKey, list[ChunkEmbedding]] = {}  # least recently used first
        self.cache_bytes = self.encoded_files = self.cached_files = 0

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, key: FileKey, file: MediaFile, listener: OnEncoded) -> None:
        if key in self._cache:
            self.cached_files += 1
            self._cache[key] = self._cache.pop(key)
            listener(self._cache[key])
            return
        if key in self._jobs:
            self.cached_files += 1
        else:
            self._jobs[key] = EncodeJob(key, self._encode(file))
            self._turns.setdefault(key.tenant, deque()).append(self._jobs[key])
        self._jobs[key].listeners.append(listener)

    def cancel(self, key: FileKey, listener: OnEncoded) -> None:
        if (job := self._jobs.get(key)) and listener in job.listeners:
            job.listeners.remove(listener)
            if not job.listeners:
                self._drop(job)

    def next_job(self) -> EncodeJob | None:
        return next((jobs[0] for jobs in self._turns.values()), None)

    def record(self, job: EncodeJob, outcome: ChunkEmbedding | Exception | None) -> None:
        """What came of asking a job for its next chunk. None means that it has no more."""
        if (tenant := job.key.tenant) in self._turns:
            self._turns[tenant] = self._turns.pop(tenant)
        if self._jobs.get(job.key) is not job:  # cancelled meanwhile
            return
        if isinstance(outcome, ChunkEmbedding):
            job.done.append(outcome)
            return
        self._drop(job)
        if outcome is None:
            self.encoded_files += 1
            self._keep(job.key, job.done)
        for listener in job.listeners:
            listener(outcome or job.done)

    def _drop(self, job: EncodeJob) -> None:
        del self._jobs[job.key]
        self._turns[job.key.tenant].remove(job)
        if not self._turns[job.key.tenant]:
            del self._turns[job.key.tenant]

    def _keep(self, key: FileKey, chunks: list[ChunkEmbedding]) -> None:
        if _size_bytes(chunks) <= self._capacity_bytes:
            self._cache[key] = chunks
            self.cache_bytes += _size_bytes(chunks)
        while self.cache_bytes > self._capacity_bytes:
            self.cache_bytes -= _size_bytes(self._cache.pop(next(iter(self._cache))))


def _size_bytes(chunks: list[ChunkEmbedding]) -> int:
    return sum(chunk.rows.nbytes for chunk in chunks)
