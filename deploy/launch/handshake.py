"""What a machine and the head say to each other before Ray starts there.

Ray's own refusals come late and name no fix. So each side first proves that it has the token,
without sending it; then they compare versions and try each other's ports. The connection stays
open, silent, and its end tells each side that the other has gone.
"""

import contextlib
import hmac
import json
import logging
import secrets
import select
import socket
import threading
import time
from typing import Any

from caravan.deploy.launch.versions import Versions, check_same
from caravan.deploy.ports import NodeAddress
from caravan.deploy.sockets import keep_alive
from caravan.errors import UserError

_PROBE_TIMEOUT_S = 3
_TIMEOUT_S = 10
_MAX_LINE_BYTES = 4096
_MAX_CONNECTIONS = 2048
_BROKEN = (OSError, ValueError, LookupError, TypeError, RecursionError)

logger = logging.getLogger(__name__)


class UnreachableError(UserError):
    """Unlike a refusal, this may pass."""


class _JsonLines:
    """A connection that carries one JSON object on each line."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._reader = connection.makefile("rb", buffering=0)
        connection.settimeout(_TIMEOUT_S)
        # The kernel gives up on a silent peer after 10 to 15 s: later than Ray, and without
        # waking us.
        keep_alive(connection, idle_s=5, interval_s=2, probes=5)

    def send(self, **fields: object) -> None:
        self.connection.sendall(json.dumps(fields).encode() + b"\n")

    def receive(self) -> Any:
        if not (line := self._reader.readline(_MAX_LINE_BYTES)):
            raise ConnectionResetError(0, "the connection was closed")
        return json.loads(line)

    def close(self) -> None:
        _wake(self.connection)
        self._reader.close()
        self.connection.close()


class HandshakeServer:
    """The head's side. It answers from its own threads until it is closed."""

    def __init__(self, endpoint: NodeAddress, token: str, versions: Versions) -> None:
        self._token, self._versions = token, versions
        self._listener = endpoint.listen(endpoint.port)
        self._connections: set[socket.socket] = set()
        self._open = True
        threading.Thread(target=self._accept, name="handshake", daemon=True).start()

    def close(self) -> None:
        self._open = False
        for connection in (self._listener, *self._connections):
            _wake(connection)
        self._listener.close()

    def _accept(self) -> None:
        while self._open:
            try:
                connection, (host, _) = self._listener.accept()
            except OSError:  # closed, or out of descriptors for now
                time.sleep(0.1)
                continue
            if len(self._connections) < _MAX_CONNECTIONS:
                self._connections.add(connection)
                threading.Thread(target=self._handle, args=(connection, host), daemon=True).start()
            else:
                connection.close()

    def _handle(self, connection: socket.socket, host: str) -> None:
        with contextlib.suppress(*_BROKEN), contextlib.closing(_JsonLines(connection)) as line:
            if self._admit(line, host):
                self._wait_for_departure(line)
        self._connections.discard(connection)

    def _admit(self, line: _JsonLines, host: str) -> bool:
        challenge = _challenge()
        line.send(caravan=challenge)
        hello = line.receive()
        if not hmac.compare_digest(hello["proof"], _proof(self._token, "member", challenge)):
            logger.warning("Refused %s: it has the wrong token", host)
            line.send(proof=None)
            return False
        line.send(proof=_proof(self._token, "head", hello["challenge"]), versions=self._versions)
        member = line.receive()
        line.send(reached=all(_answers(member["host"], port) for port in member["ports"]))
        return True

    def _wait_for_departure(self, line: _JsonLines) -> None:
        line.connection.settimeout(None)
        member = line.receive()
        logger.info("%s joined with %s", member["host"], member["devices"])
        with contextlib.suppress(*_BROKEN):
            line.receive()
        if self._open:
            logger.info("%s has left", member["host"])


class HandshakeClient:
    """The side of a machine that joins. `own` has the address that the head sees, unless given."""

    def __init__(self, head: NodeAddress, own: NodeAddress, token: str, versions: Versions) -> None:
        self._head = head
        try:
            self._line = _JsonLines(socket.create_connection(head, _TIMEOUT_S))
        except OSError as error:
            raise UnreachableError(
                f"cannot reach {head} ({error.strerror or error}): check that `caravan serve "
                f"--cluster` runs there, and that its firewall admits TCP ports {head.block_text}"
            ) from None
        self.own = own._replace(host=own.host or self._line.connection.getsockname()[0])
        try:
            self.heads_versions = self._introduce(token)
            check_same(versions, self.heads_versions)
            self._try_ports()
        except BaseException as error:
            self.close()
            if isinstance(error, _BROKEN):
                raise UnreachableError(
                    f"{head} does not answer as the head of a Caravan cluster: "
                    "use the address that `caravan serve --cluster` prints"
                ) from None
            raise

    def announce(self, devices: str) -> None:
        with contextlib.suppress(OSError):  # `wait` will find the head gone
            self._line.send(host=self.own.host, devices=devices)

    def wait(self, timeout_s: float) -> bool:
        """Whether the head is still there afterwards."""
        return not select.select([self._line.connection], [], [], timeout_s)[0]

    def close(self) -> None:
        self._line.close()

    def _introduce(self, token: str) -> Versions:
        proof, challenge = _proof(token, "member", self._line.receive()["caravan"]), _challenge()
        self._line.send(proof=proof, challenge=challenge)
        answer = self._line.receive()
        # The head is about to run code here, so it has to prove itself too.
        if not hmac.compare_digest(answer["proof"] or "", _proof(token, "head", challenge)):
            raise UserError(
                f"the token is not that of the cluster at {self._head}: "
                "copy the line that `caravan serve --cluster` printed at its latest start"
            )
        return dict(answer["versions"])

    def _try_ports(self) -> None:
        head, own = self._head, self.own
        first, *_, last = own.spare_ports()
        with own.listen(first), own.listen(last):
            self._line.send(host=own.host, ports=[first, last])
            reached = self._line.receive()["reached"]
        if not reached:
            raise UnreachableError(
                f"the head cannot reach this machine at {own.host}: let TCP ports {own.block_text}"
                f" in here ({_firewall_fix(own, head)}), or give --node-address"
            )
        if not _answers(head.host, head.gcs_port):
            raise UnreachableError(
                f"port {head.gcs_port} of the head does not answer: let TCP ports "
                f"{head.block_text} in there ({_firewall_fix(head, own)})"
            )


def _challenge() -> str:
    return secrets.token_hex(16)


def _proof(token: str, role: str, challenge: str) -> str:
    return hmac.new(token.encode(), f"{role} {challenge}".encode(), "sha256").hexdigest()


def _answers(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((host, port), _PROBE_TIMEOUT_S):
        return True
    return False


def _firewall_fix(closed: NodeAddress, caller: NodeAddress) -> str:
    ports = closed.block_text.replace("-", ":")
    return f"with ufw, `sudo ufw allow from {caller.host} to any port {ports} proto tcp`"


def _wake(connection: socket.socket) -> None:
    """Ends a call that another thread is blocked in, which closing does not."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
