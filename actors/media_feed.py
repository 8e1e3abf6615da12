"""Brings one request's embeddings from encoders to the targets that ask for them."""

import asyncio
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
        self._encode_slots = asyncio.Semaphore(_FILES_AT_ONCE)
        # By file and target, so that a target that hangs does not hold up its successor.
        self._waiting: dict[tuple[str, str], set[Key]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def update(self) -> None:
        """Starts the deliveries that targets have asked for. Call it when the tracker changes."""
        for key, target, chunks in self._tracker.take_media_requests():
            for attachment in map(self._by_chunk.__getitem__, chunks):
                if (delivery := (attachment.file.digest, target)) not in self._waiting:
                    self._waiting[delivery] = set()
                    task = asyncio.create_task(self._bring(attachment, target))
                    self._tasks.add(task)
                    task.add_done_callback(self._tasks.discard)
                self._waiting[delivery].add(key)
        if self._tracker.finished:
            for task in self._tasks:
                task.cancel()

    async def _bring(self, attachment: Attachment, target: str) -> None:
        file, layout, field = attachment
        waiting = self._waiting[file.digest, target]
        try:
            for _ in range(_SUPPLY_ATTEMPTS):
                async with self._encode_slots:
                    if not self._placed(waiting):
                        return
                    encoded = await self._encode(file, layout)
                if await self._supply(target, waiting, encoded):
                    return
                await asyncio.sleep(_RETRY_S)  # the embeddings may have gone with their node
            raise RuntimeError("its embeddings did not reach the target")
        except (BadMediaError, RuntimeError) as error:
            cause = f"Could not process {file.kind} in {field}: {error}"
            for sequence_id, _ in self._placed(waiting):
                self._tracker.fail(sequence_id, cause, bad_request=isinstance(error, BadMediaError))
        except Exception as error:
            self._fail_run(error)
        finally:
            del self._waiting[file.digest, target]

    async def _supply(
        self, target: str, waiting: set[Key], encoded: "ray.ObjectRef[list[ChunkEmbedding]]"
    ) -> bool:
        """Returns whether nobody waits any more, counting those that have asked meanwhile."""
        while keys := self._placed(waiting):
            waiting.clear()
            try:
                await self._channel_to(target).supply(keys, encoded)
            except UNREACHABLE:
                waiting.update(keys)
                return False
        return True

    def _placed(self, keys: set[Key]) -> list[Key]:
        return list(filter(self._tracker.is_placed, keys))
