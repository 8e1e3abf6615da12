from caravan.cluster.encoding import EncodeQueue, FileKey
from caravan.cluster.media import BadMediaError, MediaFile
from tests.support.scripted_projector import BROKEN, ScriptedProjector

FILE_BYTES = 2 * 20 * 4


class Encoder:
    def __init__(self, cache_bytes=1 << 20):
        self.projector = ScriptedProjector()
        self.queue = EncodeQueue(self.projector.encode, cache_bytes)
        self.results = []

    def add(self, data, tenant="", salt=""):
        file = MediaFile.of("image", data)
        call = FileKey.of(tenant, salt, file), lambda outcome: self.results.append((data, outcome))
        self.queue.add(call[0], file, call[1])
        return call

    def run(self):
        """Returns the files that were encoded since the last run."""
        while job := self.queue.next_job():
            try:
                self.queue.record(job, next(job.chunks, None))
            except BadMediaError as error:
                self.queue.record(job, error)
        encoded, self.projector.encoded = self.projector.encoded, []
        return [file.data for file in encoded]


def test_a_file_is_encoded_once_for_each_tenant_and_salt():
    encoder = Encoder()
    encoder.add(b"cat"), encoder.add(b"cat")
    assert encoder.run() == [b"cat"]
    encoder.add(b"cat")
    assert [len(chunks) for _, chunks in encoder.results] == [2, 2, 2]
    encoder.add(b"cat", tenant="other"), encoder.add(b"cat", salt="own")
    assert encoder.run() == [b"cat", b"cat"]
    assert (encoder.queue.encoded_files, encoder.queue.cached_files) == (3, 2)


def test_the_least_recently_used_result_gives_way():
    encoder = Encoder(2 * FILE_BYTES)
    for data in (b"a", b"b", b"a", b"c"):
        encoder.add(data), encoder.run()
    encoder.add(b"a"), encoder.add(b"b")
    assert encoder.run() == [b"b"]
    assert encoder.queue.cache_bytes == 2 * FILE_BYTES


def test_a_tenant_does_not_wait_for_all_the_files_of_another():
    encoder = Encoder()
    for data in (b"1", b"2", b"3"):
        encoder.add(data, tenant="many")
    encoder.add(b"one", tenant="few")
    encoder.run()
    assert [data for data, _ in encoder.results] == [b"1", b"one", b"2", b"3"]


def test_a_file_that_nobody_waits_for_is_dropped_even_during_a_chunk():
    encoder = Encoder()
    first, second, _ = encoder.add(b"cat"), encoder.add(b"cat"), encoder.add(b"dog")
    job = encoder.queue.next_job()
    encoder.queue.cancel(*first)
    assert len(encoder.queue) == 2
    encoder.queue.cancel(*second)
    encoder.queue.record(job, next(job.chunks))
    encoder.run()
    assert [data for data, _ in encoder.results] == [b"dog"]


def test_a_bad_file_fails_alone_and_is_not_cached():
    encoder = Encoder()
    encoder.add(BROKEN), encoder.add(b"cat"), encoder.run()
    assert [type(outcome) for _, outcome in encoder.results] == [BadMediaError, list]
    assert encoder.queue.cache_bytes == FILE_BYTES
