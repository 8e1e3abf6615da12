"""A process that imports Ray and Caravan once, and forks each of Ray's workers from itself.

A cluster has two workers for every engine and four more, and each would spend over a second on the
same imports. Forked, they start at once and share that memory. The fork server starts no thread and
touches no device, which is what makes forking safe, on Linux alone.
"""

import contextlib
import ctypes
import gc
import importlib
import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from caravan.deploy.logs import send_logs
from caravan.deploy.processes import kill_tree

_PRELOADED = (
    "ray._private.workers.default_worker",
    "ray.serve._private.controller",
    "ray.serve._private.replica",
    "caravan.llama.backend",
    "caravan.llama.projector",
    "caravan.llama.slice_backend",
    "caravan.deploy.serve.application",
    "caravan.server.app",
    "caravan.deploy.serve.peers",
    "caravan.actors.gateway",
)
_PR_SET_PDEATHSIG = 1


class ForkServer:
    """Starts importing at once, so make it early. It ends when this process does."""

    def __init__(self, folder: Path) -> None:
        address = str(folder / "fork_server")
        launcher = str(Path(__file__).with_name("launcher.py"))
        self.worker_command = [sys.executable, "-I", "-S", launcher, address]
        with (
            socket.socket(socket.AF_UNIX) as listener,
            open(folder / "fork_server.log", "wb") as log,
        ):
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)
            self.process = subprocess.Popen(
                # -P: a module in the user's folder must not stand in for one of ours.
                [sys.executable, "-P", "-m", __name__, str(folder), str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def stop(self) -> None:
        """Ends every worker too."""
        kill_tree(self.process)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Modules are not garbage: collecting among them costs time, and unshares forked pages."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _serve(folder: Path, listener: socket.socket) -> None:
    _die_with_parent()
    with importing():
        for module in _PRELOADED:
            importlib.import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    # Standard input becomes readable only by closing, when our parent has gone.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection, connection.makefile("rb") as request:
            try:
                arguments, environment = marshal.loads(request.read())
            except EOFError:  # the launcher was killed
                continue
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _die_with_parent()
            os.setpgid(0, 0)  # the raylet kills a worker's whole group
            os.environ.update(environment)
            _work(folder, arguments)


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _work(folder: Path, arguments: list[str]) -> NoReturn:
    try:
        from ray._private.workers.default_worker import initialize_default_worker

        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        send_logs(folder)
        _, worker = initialize_default_worker(  # type: ignore[no-untyped-call]
            [argument for argument in arguments if not argument.startswith("--language")]
        )
        if "--worker-type" in " ".join(arguments):  # spills objects, from Ray's own threads
            while True:
                signal.pause()
        worker.main_loop()
    except Exception:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])))
