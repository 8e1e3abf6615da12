"""A stage's message as bytes: two sizes, a MessagePack header, and its arrays as they lie."""

import math
import socket
import struct
from typing import Any

import numpy as np
from msgspec import msgpack

from caravan.cluster.backend import Bytes
from caravan.cluster.stages.messages import StageMessage

_SIZES = struct.Struct("<QQ")  # of the arrays, and of the header that follows them
_ALIGNMENT = 16

HEARTBEAT_FRAME = memoryview(_SIZES.pack(0, 0))


def frame_of(message: StageMessage) -> list[memoryview]:
    """The arrays are not copied, so they must stay as they are until they have been sent."""
    buffers: list[memoryview] = []
    size = 0

    def set_aside(array: Any) -> object:
        nonlocal size
        if isinstance(array, np.generic):
            return array.item()
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        offset, padding = size, bytes(-len(data) % _ALIGNMENT)
        buffers.extend(filter(len, (data, memoryview(padding))))
        size += len(data) + len(padding)
        return array.dtype.str, array.shape, offset

    header = msgpack.encode(message, enc_hook=set_aside)
    return [memoryview(_SIZES.pack(size, len(header))), *buffers, memoryview(header)]


def read_frame(connection: socket.socket) -> StageMessage | None:
    """None is a heartbeat. The message's arrays are views of the one buffer that it came in."""
    arrays_size, header_size = _SIZES.unpack(_read(connection, _SIZES.size).data)
    if not header_size:
        return None
    data = _read(connection, arrays_size + header_size)

    def view(_: type, described: tuple[str, list[int], int]) -> object:
        dtype, shape, offset = described
        return np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)

    return msgpack.decode(data[arrays_size:].data, type=StageMessage, dec_hook=view)


def _read(connection: socket.socket, size: int) -> Bytes:
    data = np.empty(size, np.uint8)
    rest = data.data
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionError("the link was closed")
        rest = rest[count:]
    return data
