"""The process behind a `Cluster`. It stops when its standard input, a socket, is closed."""

import contextlib
import logging
import os
import pickle
import signal
import socket
import threading
import time

from caravan.config.keys import KEYS_VARIABLE
from caravan.deploy.launch.local import LocalCluster
from caravan.deploy.launch.signals import Interrupts
from caravan.errors import UserError


def _stop_after(owner: socket.socket) -> None:
    with contextlib.suppress(OSError):
        owner.recv(1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _keep(owner: socket.socket) -> None:
    interrupts = Interrupts()
    with owner.makefile("rb") as request:
        config = pickle.load(request)
    os.environ.pop(KEYS_VARIABLE, None)  # or every process of Ray's would inherit it
    threading.Thread(target=_stop_after, args=[owner], daemon=True).start()
    with contextlib.ExitStack() as stack, interrupts.allowed():
        try:
            cluster = stack.enter_context(LocalCluster(config))
        except UserError as error:
            owner.sendall(pickle.dumps((False, str(error))))
            return
        owner.sendall(pickle.dumps((True, cluster.url)))
        while True:
            time.sleep(5)
            cluster.check()


if __name__ == "__main__":
    _owner = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or Ray's processes would hold the socket open
    _warnings = logging.StreamHandler()
    _warnings.setLevel(logging.WARNING)  # a library is quiet while all is well
    logging.getLogger("caravan").addHandler(_warnings)
    try:
        _keep(_owner)
    except (KeyboardInterrupt, ConnectionError, EOFError):
        pass
    except UserError as _error:
        raise SystemExit(f"caravan: {_error}") from None
