"""`caravan.Cluster`: a cluster on this machine, for the length of a `with` block."""

import contextlib
import os
import pickle
import secrets
import socket
import subprocess
import sys
import weakref
from collections.abc import Iterator
from typing import Any, Self

from caravan.config.entry import read_settings
from caravan.config.keys import digest
from caravan.config.schema import Config
from caravan.deploy.sdk import calls
from caravan.deploy.sdk.calls import Json, TextOrChat
from caravan.deploy.sdk.connection import Connection
from caravan.errors import ClusterError, UserError

_STOP_TIMEOUT_S = 30


class Cluster:
    """Serves once it is made, and until `close()`, the end of a `with` block, or this process.

    `Cluster(model, **settings)` takes one model's settings, and `Cluster(config=...)` a config
    file or its mapping. The cluster runs in a process of its own, so it leaves this one's Ray,
    environment and signals alone.
    """

    url: str

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        config: str | os.PathLike[str] | Json | None = None,
        **settings: Any,
    ) -> None:
        try:
            if (model is None) == (config is None):
                raise UserError("give either a model or config=")
            whole = read_settings(
                settings | ({"config": config} if model is None else {"model": model})
            )
        except UserError as error:
            raise ClusterError(str(error)) from None
        if "port" not in whole.model_fields_set:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                whole.port = probe.getsockname()[1]
        own_key = None
        if whole.access.key_digests:  # only the digests of the user's keys are kept
            own_key = secrets.token_hex(32)
            whole.access.add_keys(frozenset([digest(own_key.encode())]))

        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "caravan.deploy.launch.keeper"],
                stdin=theirs.fileno(),
                start_new_session=True,  # Ctrl-C in a notebook or a prompt ends only the call
            )
        self._stop = weakref.finalize(self, _stop, process, ours, os.getpid())
        try:
            self.url = _start(ours, whole)
        except BaseException:
            self.close()
            raise
        self._connection = Connection(self.url, own_key)

    def generate(self, prompt: TextOrChat, **fields: Any) -> str:
        """The text that continues a string, or that answers a list of messages."""
        return calls.text_of(self._open().post(*calls.text_request(prompt, fields, stream=False)))

    def stream(self, prompt: TextOrChat, **fields: Any) -> Iterator[str]:
        """The same text in pieces."""
        events = self._open().events(*calls.text_request(prompt, fields, stream=True))
        with contextlib.closing(events):
            yield from filter(None, map(calls.text_of, events))

    def request(self, path: str, body: Json) -> Any:
        """The whole reply to any POST of the HTTP API."""
        return self._open().post(*calls.whole_request(path, body), may_be_list=True)

    def close(self) -> None:
        """Ends every process of the cluster, and with them the requests under way."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Connection:
        if not self._stop.alive:
            raise ClusterError("this cluster is closed")
        return self._connection


def _start(keeper: socket.socket, config: Config) -> str:
    """Returns the URL."""
    try:
        keeper.sendall(pickle.dumps(config))
        with keeper.makefile("rb") as answers:
            started, text = pickle.load(answers)
    except (EOFError, ConnectionError):
        raise ClusterError("the cluster's process ended as it started; see its output") from None
    if not started:
        raise ClusterError(text)
    return str(text)


def _stop(process: "subprocess.Popen[bytes]", keeper: socket.socket, owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # a fork that exits does not own the cluster
        return
    with keeper, contextlib.suppress(OSError):
        keeper.shutdown(socket.SHUT_RDWR)  # a fork may hold a copy, which closing would leave open
    try:
        process.wait(_STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
