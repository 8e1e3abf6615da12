"""Brings one request's embeddings from encoders to the targets that ask for them."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection

import ray

from caravan.actors.handle import UNREACHABLE
from caravan.actors.target.channel import Channel
from caravan.cluster.failover.outbox import Key
from caravan.cluster.failover.tracker import RunTracker
from caravan.cluster.media import Attachment, BadMediaError, ChunkEmbedding, MediaFile, MediaLayout

Encode = Callable[[MediaFile, MediaLayout], Awaitable["ray.ObjectRef[list[ChunkEmbedding]]"]]

_FILES_AT_ONCE = 4  # so that a long history keeps several encoders busy, and still lets others in
_SUPPLY_ATTEMPTS = 3
_RETRY_S = 1.0  # by then a dead target's sequences have moved


class MediaFeed:
    """A target asks only for what its cache lacks, and again after it has lost that."""

    def __init__(
        self,
        attachments: Collection[Attachment],
        tracker: RunTracker,
        encode: Encode,
        channel_to: Callable[[str], Channel],
        fail_run: Callable[[Exception], None],
    ) -> None:
        self._by_chunk = {c.id: one for one in attachments for c in one.layout.chunks}
        self._tracker = tracker
        self._encode = encode
        self._channel_to = channel_to
        self._fail_run = fail_run
        self._places = asyncio.Semaphore(_FILES_AT_ONCE)
        self._waiting: dict[str, dict[Key, str]] = {}  # by file: the target of each sequence
        self._tasks: set[asyncio.Task[None]] = set()

    def update(self) -> None:
        """For whenever the tracker has changed."""
        for key, target, chunks in self._tracker.take_media_requests():
            for attachment in map(self._by_chunk.__getitem__, chunks):
                if (digest := attachment.file.digest) not in self._waiting:
                    self._waiting[digest] = {}
                    task = asyncio.create_task(self._bring(attachment))
                    self._tasks.add(task)
                    task.add_done_callback(self._tasks.discard)
                self._waiting[digest][key] = target
        if self._tracker.finished:
            for task in self._tasks:
                task.cancel()

    async def _bring(self, attachment: Attachment) -> None:
        file, layout, field = attachment
        waiting = self._waiting[file.digest]
        try:
            for _ in range(_SUPPLY_ATTEMPTS):
                async with self._places:
                    encoded = await self._encode(file, layout)
                if await self._supply(waiting, encoded):
                    return
                await asyncio.sleep(_RETRY_S)  # the embeddings may have gone with their node
            raise RuntimeError("its embeddings did not reach the target")
        except (BadMediaError, RuntimeError) as error:
            cause, is_bad = f"Could not process {file.kind} in {field}: {error}", BadMediaError
            for key in filter(self._tracker.is_placed, list(waiting)):
                self._tracker.fail(key[0], cause, bad_request=isinstance(error, is_bad))
        except Exception as error:
            self._fail_run(error)
        finally:
            del self._waiting[file.digest]

    async def _supply(
        self, waiting: dict[Key, str], encoded: "ray.ObjectRef[list[ChunkEmbedding]]"
    ) -> bool:
        """Returns whether nobody waits any more, counting those that have asked meanwhile."""
        while waiting:
            by_target: defaultdict[str, list[Key]] = defaultdict(list)
            for key in filter(self._tracker.is_placed, waiting):
                by_target[waiting[key]].append(key)
            asked = waiting.copy()
            waiting.clear()
            channel_to = self._channel_to
            calls = [channel_to(target).supply(keys, encoded) for target, keys in by_target.items()]
            try:
                await asyncio.gather(*calls)
            except UNREACHABLE:
                waiting |= asked
                return False
        return True
