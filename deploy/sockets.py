"""A machine that loses power or its network closes nothing, so the kernel has to ask."""

import socket


def keep_alive(connection: socket.socket, *, idle_s: int, interval_s: int, probes: int) -> None:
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
