"""The API's listening socket, and connections that notice a dead peer."""

import contextlib
import errno
import os
import socket
import sys

from caravan.errors import UserError


class PortInUseError(UserError):
    pass


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        # `localhost` may list ::1 first, where clients of 127.0.0.1 would find nothing.
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=2048)
    except (socket.gaierror, UnicodeError):
        raise UserError(f"cannot listen on {host}: no such host") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PortInUseError(f"port {port} is in use; choose another with --port") from None
        reason = os.strerror(error.errno) if error.errno else error
        raise UserError(f"cannot listen on {host} port {port}: {reason}") from None


def reserve(host: str, port: int) -> socket.socket:
    """Checks the port, and keeps Linux from handing it to one of Ray's servers while it is idle.

    The socket is bound and does not listen, which still lets `listen` have the port.
    """
    with listen(host, port) as probe:
        holder, address = socket.socket(probe.family), probe.getsockname()
    if sys.platform == "linux":
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with contextlib.suppress(OSError):  # taken just now, which `listen` will report
            holder.bind(address)
    return holder


def keep_alive(connection: socket.socket, *, idle_s: int, interval_s: int, probes: int) -> None:
    """A machine that loses power or its network closes nothing, so the kernel has to ask."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        "TCP_KEEPIDLE": idle_s,
        "TCP_KEEPALIVE": idle_s,  # as macOS calls it
        "TCP_KEEPINTVL": interval_s,
        "TCP_KEEPCNT": probes,
    }
    for option, value in options.items():
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
