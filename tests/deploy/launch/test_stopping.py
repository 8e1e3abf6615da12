"""However `caravan serve` ends, it leaves no process behind."""

import shutil
import signal
from pathlib import Path

import httpx
import pytest

from tests.support.server import serve, streaming, title, wait_until

SMALL = ("--threads", 1, "--kv-cells", 4096)


def private_folder(server):
    [raylet] = [process for process in server.processes() if process.name() == "raylet"]
    [flag] = [word for word in raylet.cmdline() if word.startswith("--temp_dir=")]
    return Path(flag.partition("=")[2])


def has_started(server, name):
    assert server.process.poll() is None, server.output
    return any(name in title(process) for process in server.processes())


def test_a_second_ctrl_c_stops_at_once(small_model):
    with serve(small_model, *SMALL) as server, streaming(server, 4000) as finish:
        folder = private_folder(server)
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: "Ctrl-C again" in server.output)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 130
        with pytest.raises(httpx.TransportError):
            finish()
        assert server.processes() == []
        assert not folder.exists()
        assert "Traceback" not in server.output


def test_sigkill(small_model):
    with serve(small_model, *SMALL) as server:
        folder = private_folder(server)
        server.process.kill()
        wait_until(lambda: not server.processes())
        shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("stage", "number"),
    [
        ("fork_server", signal.SIGINT),
        ("gcs_server", signal.SIGTERM),
        ("ServeReplica", signal.SIGINT),
    ],
)
def test_a_signal_during_the_start(small_model, stage, number):
    with serve(small_model, *SMALL, wait=False) as server:
        wait_until(lambda: has_started(server, stage))
        server.process.send_signal(number)
        server.wait_exit()
        assert server.process.returncode == 130
        assert server.processes() == []
        assert "Traceback" not in server.output


def test_the_death_of_ray_ends_the_command(small_model):
    with serve(small_model, *SMALL) as server:
        [gcs] = [process for process in server.processes() if process.name() == "gcs_server"]
        gcs.kill()
        assert server.wait_exit() == 1
        assert server.output.splitlines()[-1].startswith("caravan: one of Ray's own processes")
        assert server.processes() == []


def test_a_replica_that_cannot_load_ends_the_command_with_its_cause(small_model):
    with serve(
        small_model, "--threads", 1, "--ctx-size", 9000, "--name", "m", wait=False
    ) as server:
        server.wait_exit()
        _, error = server.output.splitlines()
        assert error.startswith("caravan: a target of m cannot start: ctx_size 9000 is more than")
        assert server.process.returncode == 1
        assert server.processes() == []
