"""`python -m benchmarks.delay PORT PORT MS`: a slow wire between two network interfaces.

It does the work of `tc netem`, which not every kernel has. Frames keep their offload headers, so a
large TCP segment passes as one, and costs little CPU time.
"""

import select
import socket
import sys
import time
from collections import deque

_ALL_PROTOCOLS = 0x0003
_SOL_PACKET, _PACKET_VNET_HDR, _PACKET_IGNORE_OUTGOING = 263, 15, 23
_BUFFER_BYTES = 64 << 20
_SO_RCVBUFFORCE = 33
_FRAME_BYTES = 1 << 17


def _open(interface: str) -> socket.socket:
    end = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    end.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
    end.setsockopt(_SOL_PACKET, _PACKET_IGNORE_OUTGOING, 1)
    end.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
    end.bind((interface, _ALL_PROTOCOLS))
    return end


def relay(one: str, other: str, delay_ms: float) -> None:
    ends = [_open(one), _open(other)]
    across = dict(zip(ends, reversed(ends), strict=True))
    on_the_way: deque[tuple[float, socket.socket, bytes]] = deque()
    print("ready", flush=True)
    while True:
        wait_s = max(0.0, on_the_way[0][0] - time.monotonic()) if on_the_way else None
        for end in select.select(ends, [], [], wait_s)[0]:
            due_s = time.monotonic() + delay_ms / 1000
            on_the_way.append((due_s, across[end], end.recv(_FRAME_BYTES)))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            _, end, frame = on_the_way.popleft()
            end.send(frame)


if __name__ == "__main__":
    relay(sys.argv[1], sys.argv[2], float(sys.argv[3]))
