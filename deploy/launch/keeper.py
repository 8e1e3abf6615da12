"""The process behind a `Cluster`. It stops when its standard input, a socket, is closed."""

import contextlib
import logging
import os
import pickle
import signal
import socket
import threading

from caravan.deploy.launch.lifetime import run_until_stopped
from caravan.deploy.launch.local import LocalCluster
from caravan.errors import UserError


def _stop_after(owner: socket.socket) -> None:
    with contextlib.suppress(OSError):
        owner.recv(1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _keep(owner: socket.socket) -> None:
    """Reads a config from `owner`, and answers with the URL, or with why there is none."""
    started = False

    def prepare() -> LocalCluster:
        with owner.makefile("rb") as request:
            config = pickle.load(request)
        threading.Thread(target=_stop_after, args=[owner], daemon=True).start()
        return LocalCluster(config)

    def on_ready(cluster: LocalCluster) -> None:
        nonlocal started
        started = True
        owner.sendall(pickle.dumps((True, cluster.url)))

    try:
        run_until_stopped(prepare, on_ready, drain=False)
    except UserError as error:
        if started:
            raise SystemExit(f"caravan: {error}") from None
        owner.sendall(pickle.dumps((False, str(error))))


if __name__ == "__main__":
    _owner = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or Ray's processes would hold the socket open
    _warnings = logging.StreamHandler()
    _warnings.setLevel(logging.WARNING)  # a library is quiet while all is well
    logging.getLogger("caravan").addHandler(_warnings)
    with contextlib.suppress(KeyboardInterrupt, ConnectionError, EOFError):
        _keep(_owner)
