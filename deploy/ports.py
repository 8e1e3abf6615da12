"""Where the other machines of a cluster reach this one: an address, and a block of ports."""

import contextlib
import ipaddress
import re
import socket
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from caravan.errors import UserError

DEFAULT_PORT = 7400
BLOCK_PORTS = 400  # Ray takes one for each process, and each replica is two
LINK_PORTS_LABEL = "caravan/link-ports"  # "FIRST-LAST", on the nodes that have a block
_LINK_PORTS = 32  # a stage has one to itself only until its neighbour has called
_FEWEST_SPARE_PORTS = 20 + _LINK_PORTS


class NodeAddress(NamedTuple):
    """`port` is the first of the block, where the head greets those that join."""

    host: str
    port: int = DEFAULT_PORT

    @classmethod
    def parse(cls, text: str, what: str) -> Self:
        """Reads HOST, HOST:PORT or :PORT. The host becomes an IPv4 address, or stays empty."""
        match = re.fullmatch(r"([\w.-]*)(?::([0-9]{1,5}))?", text.strip(), re.ASCII)
        if not match:
            raise UserError(f"{what} should be HOST or HOST:PORT, over IPv4, not {text!r}")
        port = int(match[2] or DEFAULT_PORT)
        if not 1024 <= port <= 65536 - BLOCK_PORTS:
            raise UserError(f"the port of {what} should be from 1024 to {65536 - BLOCK_PORTS}")
        try:
            host = match[1] and socket.gethostbyname(match[1])
        except (OSError, UnicodeError):
            raise UserError(f"{what} names no known host: {match[1]}") from None
        if host == "0.0.0.0":
            raise UserError(f"{what} should be one machine's address, not {host}")
        return cls(host, port)

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def block(self) -> range:
        return range(self.port, self.port + BLOCK_PORTS)

    @property
    def block_text(self) -> str:
        return f"{self.block[0]}-{self.block[-1]}"

    @property
    def gcs_port(self) -> int:
        return self.port + 1

    @property
    def link_ports(self) -> range:
        """The ports for the links between a model's stages. Ray gets none of them."""
        return self.block[-_LINK_PORTS:]

    @property
    def labels(self) -> dict[str, str]:
        return {LINK_PORTS_LABEL: f"{self.link_ports[0]}-{self.link_ports[-1]}"}

    def listen(self, port: int) -> socket.socket:
        try:
            return socket.create_server((self.host, port))
        except OSError:
            raise self._refusal(f"port {port} is in use") from None

    def check_free(self) -> None:
        """The two ports that a head cannot choose."""
        for port in (self.port, self.gcs_port):
            self.listen(port).close()

    def spare_ports(self) -> list[int]:
        """The rest of the block, less those in use."""
        spare = [port for port in self.block[2:] if _can_listen(self.host, port)]
        if len(spare) < _FEWEST_SPARE_PORTS:
            raise self._refusal(f"nearly all of ports {self.block_text} are in use")
        return spare

    def _refusal(self, cause: str) -> UserError:
        if not _can_listen(self.host, 0):
            return UserError(f"{self.host} is not an address of this machine")
        other = self.block.stop if self.block.stop + BLOCK_PORTS <= 65536 else DEFAULT_PORT
        return UserError(f"{cause}; choose others with --node-address {self.host}:{other}")


def link_ports_of(labels: dict[str, str]) -> range:
    """The ports that a node's labels allow for links between stages. 0 is any that is free."""
    text = labels.get(LINK_PORTS_LABEL, "0-0")
    match = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text)
    if not (match and int(match[1]) <= int(match[2]) < 65536):
        raise UserError(f"the label {LINK_PORTS_LABEL} should be FIRST-LAST, not {text!r}")
    return range(int(match[1]), int(match[2]) + 1)


def own_address() -> str:
    """That of the default route, or else the only one. Nothing is sent to find it."""
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    addresses = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if name in up
        and entry.family == socket.AF_INET
        and not ipaddress.ip_address(entry.address).is_loopback
    }
    for name in _default_interfaces():
        if name in addresses:
            return addresses[name]
    if len(addresses) == 1:
        return next(iter(addresses.values()))
    has = ", ".join(sorted(addresses.values())) or "no network address"
    raise UserError(f"this machine has {has}; say where others reach it with --node-address HOST")


def _default_interfaces() -> list[str]:
    with contextlib.suppress(OSError):
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
        return [route[0] for route in routes if route[1] == route[7] == "00000000"]
    return []


def _can_listen(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_server((host, port)):
        return True
    return False
