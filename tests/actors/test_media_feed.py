import asyncio
from types import SimpleNamespace

import pytest

from caravan.actors import media_feed
from caravan.actors.media_feed import MediaFeed
from caravan.cluster.failover.tracker import RunTracker
from caravan.cluster.media import Attachment, MediaFile
from caravan.cluster.messages import Progress, Sequence
from caravan.cluster.routing.messages import Assignment
from tests.support.scripted_projector import ScriptedProjector


class Request:
    """One sequence with pictures. A target's name says what it does with their embeddings."""

    def __init__(self, n_files=1):
        files = [MediaFile.of("image", bytes([n])) for n in range(n_files)]
        attachments = [Attachment(f, ScriptedProjector().lay_out(f), "part") for f in files]
        self.chunks = [chunk.id for one in attachments for chunk in one.layout.chunks]
        self.encoded, self.supplied = [], []
        self.tracker = RunTracker("m", [Sequence("r", [1], 5)], lambda: self.feed.update())
        self.feed = MediaFeed(attachments, self.tracker, self.encode, self.channel_to, pytest.fail)

    async def encode(self, file, layout):
        self.encoded.append(file)
        await asyncio.sleep(0)

    def channel_to(self, target):
        async def supply(keys, encoded):
            self.supplied.append(target)
            if target == "hangs":
                await asyncio.Event().wait()
            if target == "unreachable":
                raise TimeoutError

        return SimpleNamespace(supply=supply)

    def ask_from(self, target):
        self.tracker.route_request()
        [sequence] = self.tracker.place(Assignment(target), lambda keys: None, 0)
        self.tracker.receive(
            Progress(sequence.id, attempt=sequence.attempt, wants_media=self.chunks)
        )
        return sequence.id


async def settle():
    for _ in range(50):
        await asyncio.sleep(0)


def test_a_target_that_hangs_does_not_hold_up_its_successor():
    async def run():
        request = Request()
        sequence_id = request.ask_from("hangs")
        await settle()
        request.tracker.lose(sequence_id, crashed=True)
        request.ask_from("takes")
        await settle()
        assert request.supplied == ["hangs", "takes"]
        request.tracker.stop()
        await settle()
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(run())


def test_no_more_is_encoded_for_a_target_that_is_lost():
    async def run():
        request = Request(n_files=9)
        sequence_id = request.ask_from("takes")
        await asyncio.sleep(0)
        request.tracker.lose(sequence_id, crashed=True)
        await settle()
        assert (len(request.encoded), request.supplied) == (4, [])

    asyncio.run(run())


def test_embeddings_that_never_arrive_end_the_request(monkeypatch):
    async def run():
        request = Request()
        request.ask_from("unreachable")
        await settle()
        return request.supplied, request.tracker.take_events()

    monkeypatch.setattr(media_feed, "_RETRY_S", 0)
    supplied, [event] = asyncio.run(run())
    assert (len(supplied), event.finish, event.bad_request) == (3, "error", False)
    assert "image in part: its embeddings did not reach" in event.error
