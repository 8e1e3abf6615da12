"""The hosts from which images and sounds may be fetched."""

import ipaddress
import re

_LABEL = r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?"
_PARTS = re.compile(r"(?P<any>\*\.)?(?P<host>\[.*\]|[^:]+?)\.?(:(?P<port>[0-9]{1,5}))?")


def read_host(text: str) -> str:
    """`[*.]NAME[:PORT]` in lower case and ASCII, or an address: IPv6 is short, and in brackets."""
    try:
        if not (parts := _PARTS.fullmatch(text.strip().lower())):
            raise ValueError
        host, port = parts["host"], parts["port"]
        if host.startswith("["):
            host, is_address = f"[{ipaddress.IPv6Address(host[1:-1])}]", True
        else:
            host = host.encode("idna").decode()
            if len(host) > 253 or not re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", host):
                raise ValueError
            if is_address := host.rpartition(".")[2].isdecimal():
                ipaddress.IPv4Address(host)
        if (is_address and parts["any"]) or (port and not 0 < int(port) < 65536):
            raise ValueError
    except ValueError:
        raise ValueError(
            f"{text[:80]!r} should be like example.com, *.example.com or example.com:8443"
        ) from None
    return f"{parts['any'] or ''}{host}{f':{int(port)}' if port else ''}"
