import contextlib

import pytest

SLOW_STEP_MS = 200  # a stream outlasts whatever a test does to it, until the pace is quick again


@pytest.fixture
def disturbed(cluster):
    """`with disturbed(requests) as streams:` runs them slowly while the block does its harm.

    Each must then end exactly as it does when nothing happens to it.
    """

    @contextlib.contextmanager
    def run(requests, step_ms=SLOW_STEP_MS, token_ms=0.0):
        undisturbed = [cluster.stream(**request) for request in requests]
        expected = [stream.wait().outcome for stream in undisturbed]
        cluster.wait_idle()
        cluster.cues.pace(step_ms, token_ms)
        streams = [cluster.stream(**request) for request in requests]
        try:
            yield streams
            cluster.cues.pace()
            assert [stream.wait().outcome for stream in streams] == expected
        finally:
            for stream in streams:
                stream.disconnect()

    return run
